"""One time step of a recurrence, on PyTorch's tensors."""

import torch
from torch import Tensor

from bittrue.execution import products
from bittrue.ir import gates, ops
from bittrue.ir.recurrence import Cell, Function
from bittrue.ir.types import Grid
from bittrue.targets.arithmetic import Arithmetic


def _snap(grid: Grid) -> Function:
    return lambda x: grid.dequantize(grid.quantize(x))


def cell(op: ops.Scan, arithmetic: Arithmetic) -> Cell:
    above = gates.rises().cumsum(0)  # laid out so that a negative index finds its entry
    table = (torch.cat([torch.zeros(1), above, -above.flip(0)]) + 2**15).to(op.hidden.unit.device)

    def product(linear: ops.Linear) -> Function:
        source = linear.inputs[0].grid
        if not linear.in_float:
            kernel = products.layer(linear, arithmetic)
            return lambda x: kernel(source.quantize(x))
        matrix, bias = linear.weight.real.T, linear.real_bias
        return lambda x: _snap(source)(x) @ matrix + bias

    def look_up(x: Tensor) -> Tensor:
        return table[x.nan_to_num().round_().clamp_(-gates.REACH, gates.REACH).long()]

    return gates.cell_of(op, product, _snap, look_up)
