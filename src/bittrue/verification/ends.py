"""A file with integer or channels-last ends, run as if it had the model's own."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bittrue.backends.protocol import Run, RuntimeFailure
from bittrue.ir import ops
from bittrue.ir.ends import ENDS_KEY
from bittrue.ir.layout import NCHW, NHWC
from bittrue.ir.program import Program
from bittrue.targets.arithmetic import ARITHMETIC


class WithOwnEnds:
    """Inputs are rounded as `eval()` rounds them, and outputs are read by the file's own scales."""

    def __init__(self, inner: Run, program: Program) -> None:
        self.inner, self._arithmetic = inner, ARITHMETIC[program.arithmetic]
        grids = {op.inputs[0]: op.output.grid for op in program if isinstance(op, ops.Quantize)}
        self._grids = [grids.get(value) for value in program.inputs]
        try:
            ends = json.loads(inner.metadata[ENDS_KEY])
            self._inputs, self._outputs = list(ends["inputs"]), list(ends["outputs"])
            every = [[ends["channels_last"]] * len(side) for side in (self._inputs, self._outputs)]
            self._turned = [list(side) for side in ends.get("turned", every)]
        except (ValueError, LookupError, TypeError, RecursionError):
            start = f"The entry {ENDS_KEY} of {str(inner.path)!r}"
            raise RuntimeFailure.of(start, "cannot be read", "Export the file again.") from None
        self.shapes = [
            [shape[axis] for axis in NCHW] if last and len(shape) == 4 else shape
            for shape, last in zip(inner.shapes, self._turned[0], strict=False)
        ]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def given(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        found = []
        given = zip(inputs, self._inputs, self._grids, self._turned[0], strict=True)
        for x, stored, grid, last in given:
            if stored and grid:
                codes = self._arithmetic.quantize(torch.from_numpy(x), grid)
                x = (codes + stored["zero_point"]).numpy().astype(stored["type"])
            found.append(np.ascontiguousarray(x.transpose(NHWC)) if last and x.ndim == 4 else x)
        return found

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = self.inner.run(self.given(inputs))
        for slot, (stored, last) in enumerate(zip(self._outputs, self._turned[1], strict=False)):
            y = results[slot]
            if stored:
                y = np.asarray(
                    (y.astype(np.float32) - stored["zero_point"]) * np.float32(stored["scale"])
                )
            results[slot] = np.ascontiguousarray(y.transpose(NCHW)) if last and y.ndim == 4 else y
        return results


def with_own_ends(run: Run, program: Program) -> Any:
    return WithOwnEnds(run, program) if ENDS_KEY in run.metadata else run
