"""Folding the factors that smooth a layer's input into the norm that gives it."""

from dataclasses import replace

from bittrue.ir import ops
from bittrue.ir.program import Program
from bittrue.ir.values import Value

_NORMS = ("layer_norm", "rms_norm")


def fold_smoothing(program: Program) -> Program:
    """The norm gets a second weight and bias. A file leaves out the first, if nothing reads it."""
    makers = {op.output: op for op in program}

    def rewrite(op: ops.Op) -> list[ops.Op]:
        if not (isinstance(op, ops.Quantize) and op.factors):
            return [op]
        chain, (gain, shift) = [makers.get(op.inputs[0])], op.factors
        if isinstance(last := chain[0], ops.FloatOp) and last.call.op == "reshape":
            chain.insert(0, makers.get(last.call.first))
        if not isinstance(norm := chain[0], ops.Exact) or norm.call.op not in _NORMS:
            return [op]
        weight, bias = (norm.call.args.get(key) for key in ("weight", "bias"))
        if list(norm.call.args["normalized_shape"]) != [len(gain)] or len(norm.inputs) > 1:
            return [op]
        stem = op.output.name.removesuffix("/codes")
        offset = ((0 if bias is None else bias.data) - shift) * gain
        folded = {
            "weight": Value.constant(f"{stem}/weight", gain * (weight.data if weight else 1)),
            "bias": Value.constant(f"{stem}/bias", offset) if offset.any() else None,
        }
        y = replace(norm.output, name=f"{stem}/smoothed")
        steps: list[ops.Op] = [
            replace(norm, aten=replace(norm.call, args=norm.call.args | folded), output=y)
        ]
        for move in filter(None, chain[1:]):
            moved = move.reading(*(y if x == norm.output else x for x in move.inputs))
            steps.append(replace(moved, output=replace(move.output, name=f"{stem}/moved")))
        return [*steps, replace(op, inputs=(steps[-1].output,), factors=None)]

    return program.rewritten(rewrite)
