"""The form in which a file takes its inputs and gives its outputs."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from bittrue.errors import QuantizationError
from bittrue.ir import ops
from bittrue.ir.channels import has_channels_first
from bittrue.ir.program import Program
from bittrue.ir.types import Grid
from bittrue.ir.values import Value

ENDS_KEY = "bittrue.io"


@dataclass(frozen=True)
class Ends:
    inputs: list[Grid | None]  # set for those that come as codes
    returned: list[Value]  # the real values, or the codes that they would be made from
    turned: tuple[list[bool], list[bool]]  # the inputs and the outputs whose channels move last
    channels_last: bool

    @classmethod
    def of(cls, program: Program, integer: bool, channels_last: bool) -> "Ends":
        outputs = list(program.outputs.values())

        def turned(ends: Iterable[Value]) -> list[bool]:
            return [channels_last and x.rank == 4 and has_channels_first(program, x) for x in ends]

        before = turned(program.inputs)
        # A stream's state comes back in the layout in which it goes in.
        states = {f"next_{x.name}": last for x, last in zip(program.inputs, before, strict=True)}
        after = list(map(states.get, program.outputs, turned(outputs)))
        layout = (before, after), channels_last
        if not integer:
            return cls([None] * len(program.inputs), outputs, *layout)
        codes = {op.output: op.inputs[0] for op in program if isinstance(op, ops.Dequantize)}
        for name, value in program.outputs.items():
            if value.is_float and value not in codes:
                raise _not_integer(f"The output {name!r} comes from a float layer")
        grids = [_grid_of(program, value) if value.is_float else None for value in program.inputs]
        return cls(grids, [codes.get(value, value) for value in outputs], *layout)

    def entries(self, stored: Callable[[Grid], tuple[str, int]]) -> dict[str, str]:
        """The file's metadata. `stored` gives a grid's type and zero point there."""

        def described(grid: Grid | None) -> dict[str, object] | None:
            keys = "type", "zero_point", "scale"
            return dict(zip(keys, (*stored(grid), grid.scale), strict=True)) if grid else None

        sides = {"inputs": self.inputs, "outputs": [value.type for value in self.returned]}
        if not (self.channels_last or any(map(any, sides.values()))):
            return {}
        found = {side: list(map(described, grids)) for side, grids in sides.items()}
        layout = {"channels_last": self.channels_last, "turned": self.turned}
        return {ENDS_KEY: json.dumps(found | layout)}


def _grid_of(program: Program, value: Value) -> Grid | None:
    sizes = "sym_size", "sym_numel"
    readers = [op for op in program if value in op.inputs and not (op.aten and op.call.op in sizes)]
    for op in readers:
        if not isinstance(op, ops.Quantize) or op.factors:
            layer = op.aten.place if op.aten else "smoothing"
            raise _not_integer(f"The input {value.name!r} is read in float, by {layer}")
    return readers[0].output.grid if readers else None


def _not_integer(cause: str) -> QuantizationError:
    return QuantizationError(
        f'{cause}, so the file cannot have io="integer". Leave io out, or change the layers that '
        "bittrue.inspect lists."
    )
