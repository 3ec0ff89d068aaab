"""The activations' levels as the types of a program, and back."""

import torch

from bittrue.ir.types import Grid, grid_of
from bittrue.numerics.levels import Levels
from bittrue.planning import Plan
from bittrue.quantized.channels import with_no_grid


def as_grids(plan: Plan, levels: Levels) -> dict[str, Grid]:
    grids, rows = {}, torch.stack(levels, 1).tolist()
    for (name, planned), (scale, low, high) in zip(plan.grids.items(), rows, strict=False):
        signed = plan.hardware.abilities.signed_types or plan.is_kept(name)  # it spares a step
        grids[name] = grid_of(scale, low, high, planned.format, signed)
    return grids


def as_levels(grids: dict[str, Grid], device: torch.device) -> Levels:
    rows = [(grid.scale, grid.low, grid.high) for grid in grids.values()]
    table = torch.tensor(rows, dtype=torch.float32, device=device).view(-1, 3)
    return with_no_grid(Levels(*table.unbind(1)))
