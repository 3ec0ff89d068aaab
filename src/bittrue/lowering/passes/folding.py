"""Working out what no input's values can change, in a program whose sizes are all fixed."""

import math
from dataclasses import replace

import torch

from bittrue.execution import Interpreter, Values
from bittrue.ir import ops
from bittrue.ir.program import Program
from bittrue.ir.values import Value, map_refs

_PICKS = ("index", "gather", "index_select", "expand", "slice")


def fold_constants(program: Program) -> Program:
    """Positions, rotary tables and causal masks become constants, and masks lose idle steps."""
    interpreter, known = Interpreter(program), dict[Value, Value]()
    makers: dict[Value, ops.Op] = {}
    returned, device = set(program.outputs.values()), _device(program)

    def rewrite(op: ops.Op) -> list[ops.Op]:
        op = op.reading(*(known.get(x, x) for x in op.inputs))
        unread = op.aten is not None and op.aten.reads_shapes_only
        fixed = unread or all(x.is_constant for x in op.inputs)
        if fixed and op.output not in returned and not (op.aten and op.aten.impure):
            blank = (x for x in op.inputs if not x.is_constant)
            given = {x.name: torch.zeros(x.example, dtype=x.dtype, device=device) for x in blank}
            data = interpreter.advance([op], Values(given, device))
            known[op.output] = replace(op.output, is_constant=True, data=data)
            return []
        makers[op.output] = op = _with_least_mask(_as_reshape(op), makers)
        return [op]

    folded, live = program.rewritten(rewrite), set(returned)
    for op in reversed(list(folded)):
        live.update(op.inputs if op.output in live else ())
    stages = folded.rewritten(lambda op: [op] * (op.output in live)).stages
    return replace(program, stages=tuple(stage for stage in stages if stage.ops))


def _device(program: Program) -> torch.device:
    layers = (op for op in program if isinstance(op, ops.Weighted))
    return next((op.weight.codes.device for op in layers), torch.device("cpu"))


def _as_reshape(op: ops.Op) -> ops.Op:
    """A mask is often indexed by its own positions."""
    varying = [x for x in op.inputs if not x.is_constant]
    if not isinstance(op, ops.FloatOp) or op.call.op not in _PICKS or varying != [op.call.first]:
        return op
    x, count = op.call.first, math.prod(op.output.example)
    if count != math.prod(x.example):
        return op
    places = torch.arange(count, device="cpu")

    def read(value: Value) -> object:
        return places.view(x.example) if value == x else torch.as_tensor(value.data).cpu()

    if not torch.equal(op.call.apply(map_refs(op.call.args, read)).flatten(), places):
        return op
    args = {"self": x, "shape": list(op.output.example)}
    return replace(
        op, inputs=(x,), aten=replace(op.call, op="reshape", overload="default", args=args)
    )


def _with_least_mask(op: ops.Op, makers: dict[Value, ops.Op]) -> ops.Op:
    """A softmax broadcasts its mask itself, and needs none that is true throughout."""
    if not isinstance(op, ops.Softmax) or (keep := op.keep) is None:
        return op
    while (maker := makers.get(keep)) and maker.call.op in ("expand", "__and__"):
        needed = [x for x in maker.call.args.values() if isinstance(x, Value) and not _is_true(x)]
        if len(needed) != 1 or needed[0].dtype != torch.bool:
            break
        keep = needed[0]
    call = replace(op.call, args=op.call.args | {"keep": None if _is_true(keep) else keep})
    return replace(op, inputs=(op.inputs[0], *filter(None, [call.args["keep"]])), aten=call)


def _is_true(x: Value) -> bool:
    return x.is_constant and bool(torch.as_tensor(x.data).all())
