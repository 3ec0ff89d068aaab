"""Whether an input or an output of four axes has its channels first, as PyTorch's images do."""

from collections.abc import Iterable

from bittrue.ir import ops
from bittrue.ir.groups import TRANSPOSES
from bittrue.ir.layout import Laid, plain
from bittrue.ir.program import Program
from bittrue.ir.values import Value

_COLOURS = 1, 3, 4
_ON_IMAGES = "conv", "pool", "upsample", "batch_norm", "pixel_"


def has_channels_first(program: Program, end: Value) -> bool:
    """The nearest layer over images tells. Where there is none, the shape does."""
    inward = end in program.inputs
    axes = {end: 1}  # where the end's second axis is in each tensor, from the end inward
    for op in _inward(program, inward):
        near, far = (op.inputs, [op.output]) if inward else ([op.output], op.inputs)
        if (known := next((x for x in near if x in axes), None)) is None:
            continue
        if _is_on_images(op):
            return axes[known] == 1
        for x in (x for x in far if x.rank == 4):
            if op.aten and op.call.op in TRANSPOSES:
                places = Laid(op.inputs[0].example, plain(4)).order_after(op.call)
                axes[x] = places[axes[known]] if inward else places.index(axes[known])
            elif not (op.aten and op.call.op == "reshape") or x.example == known.example:
                axes[x] = axes[known]
    return not (end.example[3] in _COLOURS and end.example[1] not in _COLOURS)


def _inward(program: Program, from_inputs: bool) -> Iterable[ops.Op]:
    return program if from_inputs else reversed(list(program))


def _is_on_images(op: ops.Op) -> bool:
    named = op.aten is not None and any(part in op.call.op for part in _ON_IMAGES)
    return named or isinstance(op, ops.Conv)
