"""The time step of a `Scan`, for any kind of tensor: PyTorch's, or those of a file being written.

Libraries differ in the last bit of sigmoid, and a recurrence would feed that back. So its gates
come from a table.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from bittrue.ir import ops
from bittrue.ir.recurrence import Cell, Function
from bittrue.ir.types import Grid

# The table has this many entries per unit, and this many on each side of zero.
PER_UNIT, REACH = 256, 12 * 256


@cache
def rises() -> Tensor:
    """How much sigmoid grows, in 65536ths, from each entry at or above zero to the next."""
    x = torch.arange(REACH + 1, dtype=torch.float64) / PER_UNIT
    return (x.sigmoid() * 2**16).round().diff().float()


def cell_of(
    op: ops.Scan,
    product: Callable[[ops.Linear], Function],
    snap: Callable[[Grid], Function],
    look_up: Function,
) -> Cell:
    """`snap` rounds to a grid, and `look_up` gives sigmoid in 65536ths at the nearest entry."""
    projection = product(op.projection) if op.projection else None
    cell = Cell(
        op.call.args["mode"],
        product(op.hidden),
        projection,
        snap(op.hidden.inputs[0].grid),
        sigmoid=lambda x: look_up(x * PER_UNIT) * 2.0**-16,
        tanh=lambda x: look_up(x * (2 * PER_UNIT)) * 2.0**-15 - 1.0,
    )
    return replace(cell, snap_cell=snap(op.cell)) if op.cell else cell
