"""Keeping the HTP from computing a layer on another grid than its own."""

from dataclasses import replace

from bittrue.ir import ops
from bittrue.ir.program import Program


def regrid_first(program: Program) -> Program:
    """Unless an operand of a concat or a clamp is moved first, its layer is computed again."""
    entered = set()  # moving a tensor that was just quantized would make it skip its first grid
    for op in program:
        if isinstance(op, ops.Quantize) or (
            isinstance(op, ops.Convert) and op.inputs[0] in entered
        ):
            entered.add(op.output)
    rearranged = {op.output for op in program if isinstance(op, ops.Move)}

    def rewrite(op: ops.Op) -> list[ops.Op]:
        clamps = isinstance(op, ops.Rescale) and op.inputs[0] not in entered
        if not (clamps or isinstance(op, ops.Concat)) or (out := op.output.type) is None:
            return [op]
        moved = {
            x: replace(x, name=f"{op.call.name}/moved{index}", type=out.unclamped())
            for index, x in enumerate(op.inputs)
            if (x.grid.scale, x.grid.zero_point) != (out.scale, out.zero_point)
        }
        before: list[ops.Op] = []
        for x, y in moved.items():
            if x in rearranged and x.grid.storage_bits == 8:  # or the change goes back through it
                before.append(ops.Fence(inputs=(x,), output=replace(x, name=f"{y.name}/fenced")))
                x = before[-1].output
            before.append(ops.Convert(inputs=(x,), output=y))
        return [*before, op.reading(*(moved.get(x, x) for x in op.inputs))]

    return program.rewritten(rewrite)


def fence_activations(program: Program) -> Program:
    """From v73 on, a layer takes in these activations, and its own rounding is lost."""
    layers = {op.output for op in program if isinstance(op, ops.Weighted)}

    def rewrite(op: ops.Op) -> list[ops.Op]:
        is_table = isinstance(op, ops.Table) and op.call.op in ("hardswish", "leaky_relu")
        if not (is_table or isinstance(op, ops.PRelu)) or (x := op.inputs[0]) not in layers:
            return [op]
        fenced = replace(x, name=f"{op.call.name}/fenced")
        return [ops.Fence(inputs=(x,), output=fenced), op.reading(fenced)]

    return program.rewritten(rewrite)
