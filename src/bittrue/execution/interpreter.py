"""Running a program as the device does. This is `eval()`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from bittrue.execution.kernels import kernel_for
from bittrue.execution.values import Kernel, Values
from bittrue.ir.ops import Op
from bittrue.ir.program import Program, Stage
from bittrue.numerics.precision import DIRECT_SUMS, FULL_PRECISION
from bittrue.targets.arithmetic import ARITHMETIC

# It is called after each stage, whose inputs are still there. It may replace the stage's result.
Tap = Callable[[Stage, Values], None]


class Interpreter:
    def __init__(self, program: Program) -> None:
        self.program, self._arithmetic = program, ARITHMETIC[program.arithmetic]
        self._kernels: dict[Op, Kernel] = {}

    @torch.no_grad()
    def run(self, inputs: Sequence[Tensor], tap: Tap | None = None) -> list[Any]:
        program, values = self.program, self.start(inputs)
        # Setting its flags once is quicker than for each layer. A GPU's float layers want cuDNN.
        direct = DIRECT_SUMS if values.device.type == "cpu" else nullcontext()
        with torch.autocast(values.device.type, enabled=False), direct, FULL_PRECISION:
            for stage, dead in zip(program.stages, program.dead_after, strict=True):
                self.advance(stage.ops, values)
                if tap:
                    tap(stage, values)
                values.forget(dead)
        outputs = (values[output] for output in program.outputs.values())
        return [y.to(inputs[0].device) if isinstance(y, Tensor) else y for y in outputs]

    def start(self, inputs: Sequence[Tensor]) -> Values:
        names = [value.name for value in self.program.inputs]
        moved = (x.to(self.program.device) for x in inputs)
        return Values(dict(zip(names, moved, strict=True)), self.program.device)

    def advance(self, ops: Sequence[Op], values: Values) -> Any:
        """Run these operations, which need not be the program's own, and give the last result."""
        with FULL_PRECISION:
            for op in ops:
                if op not in self._kernels:
                    self._kernels[op] = kernel_for(op, self._arithmetic)
                values[op.output] = within_limits(op, self._kernels[op](values))
        return values[ops[-1].output]


def within_limits(op: Op, result: Any) -> Any:
    low, high = op.limits
    return result if low is None and high is None else result.clamp(low, high)
