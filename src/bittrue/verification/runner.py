"""A model's exported file on a runtime, fed with batches of any size."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from bittrue.backends import format_of
from bittrue.backends.onnx import qnn
from bittrue.backends.protocol import DRAWS_KEY, FORM_KEY, PAIR_KEY, Mode, Run, RuntimeFailure
from bittrue.capture.calls import BATCH, Call
from bittrue.capture.seq2seq import TOKEN_MASK
from bittrue.errors import QuantizationError, suggest
from bittrue.ir.values import as_pairs
from bittrue.model.outputs import as_in_file
from bittrue.model.quantized_model import QuantizedModel
from bittrue.numerics.fixed_draws import fixed_draws
from bittrue.verification.ends import WithOwnEnds, with_own_ends


@dataclass(frozen=True)
class Piece:
    """One run of the file. Rows after the first `rows` only fill up a fixed batch size."""

    call: Call
    rows: int | None
    outputs: list[Tensor]


class Runner:
    other_chip: str | None = None  # the one that is emulated, if it is not the target's

    def __init__(
        self,
        qmodel: QuantizedModel,
        path: Path,
        runtime: str | None = None,
        unsigned: bool = False,
    ) -> None:
        """With `unsigned`, the CPU's kernels are given int8 weights as uint8."""
        fmt = format_of(path.suffix)
        if runtime not in (None, *fmt.runtimes):
            remedy = suggest(runtime, fmt.runtimes) if fmt.runtimes else "Leave runtime out."
            raise QuantizationError(
                f"The runtime {runtime!r} is not available for {path.name!r}. {remedy}"
            )
        self.qmodel, self.backend = qmodel, fmt.backend
        opened = self._open(path, runtime, unsigned)
        self.qmodel = qmodel = as_in_file(qmodel, opened.metadata)
        self.program, graph = qmodel.program, qmodel.simulation.graph
        self.session = session = with_own_ends(opened, self.program)
        if FORM_KEY in session.metadata:
            raise QuantizationError(
                f"{str(path)!r} is a float graph for a vendor's tools to quantize, and computes no "
                "integers here. Export the model without form, and verify that file."
            )
        if (len(session.inputs), len(session.outputs)) != (len(graph.inputs), len(graph.outputs)):
            raise QuantizationError(
                f"{str(path)!r} maps {session.inputs} to {session.outputs}, and this model "
                f"{graph.inputs} to {graph.output_names}. Export this model, and verify that file."
            )
        self._axes = qmodel.simulation.axes
        found = [
            (name, shape, axis)
            for name, shape, axes in zip(graph.inputs, session.shapes, self._axes, strict=True)
            for axis in axes
            if axes[axis] == BATCH and axis < len(shape)
        ]
        size = found[0][1][found[0][2]] if found else None
        self.batch_size = size if isinstance(size, int) else None
        self._symbol = graph[found[0][0]].sizes[found[0][2]] if found else None

    def _open(self, path: Path, runtime: str | None, unsigned: bool) -> Run:
        target, offered = self.qmodel.target, format_of(path.suffix).runtimes
        if path.suffix.lower() in (".tflite", ".pte"):
            own = target.abilities.runtime if target.abilities.runtime in offered else offered[0]
            return self.backend.run(path, cast(Mode, runtime or own))
        if runtime == "qnn-htp" or (
            not runtime and target.file.form == "qnn" and qnn.is_installed()
        ):
            if target.arithmetic != "hexagon-v73":
                with suppress(RuntimeFailure):
                    return self.backend.run(path, "htp")
                self.other_chip = qnn.NEWER_CHIP
            return self.backend.run(path, "newer htp", blame=True)
        cpu: Mode = "unsigned" if unsigned else "kernels"
        return self.backend.run(path, "literal" if target.abilities.compiled else cpu, blame=True)

    def reopened(self, mode: Mode, expose: list[str]) -> Run:
        """The same file, which also returns these inner tensors."""
        return with_own_ends(self.backend.run(self.session.path, mode, expose), self.program)

    def drawing(self) -> Any:
        """In here the model draws the numbers that the file is given in place of random ones."""
        return fixed_draws(self.session.metadata.get(DRAWS_KEY, "").split())

    def as_taken(self, call: Call) -> Call:
        """A decoder's file has no mask, since no token attends to the padding after it."""
        if PAIR_KEY not in self.session.metadata:
            return call
        pairs = zip(call.names, call.tensors, strict=True)
        return call.with_tensors([torch.ones_like(x) if n == TOKEN_MASK else x for n, x in pairs])

    def pieces(self, call: Call) -> Iterator[Piece]:
        call = self.as_taken(call)
        total, size = call.sizes(self._axes).get(BATCH), self.batch_size
        if not (total and size) or total == size:
            yield Piece(call, None, self.run(call))
            return
        for start in range(0, total, size):
            rows = min(size, total - start)
            tensors = list(call.tensors)
            for index, axes in enumerate(self._axes):
                for axis in (axis for axis, name in axes.items() if name == BATCH):
                    tensors[index] = tensors[index].narrow(axis, start, rows)
            part = call.with_tensors(tensors).resized(self._axes, {BATCH: size})
            yield Piece(part, rows, self.run(part))

    def run(self, call: Call) -> list[Tensor]:
        return [torch.from_numpy(y) for y in self.session.run(call.arrays())]

    def cropped(self, piece: Piece, outputs: list[Tensor]) -> list[Tensor]:
        """The model's or the file's outputs for a piece, without the rows that fill it up."""
        graph, results = self.qmodel.simulation.graph, []
        for name, y in zip(graph.outputs, outputs, strict=True):
            y = as_pairs(torch.as_tensor(y).cpu())
            sizes = (*graph[name].sizes, *[2] * graph[name].is_complex)
            if piece.rows and self._symbol in sizes and y.dim() == len(sizes):
                y = y[(slice(None),) * sizes.index(self._symbol) + (slice(piece.rows),)]
            results.append(y)
        return results

    def float_nodes(self, call: Call) -> list[tuple[str, str]]:
        run, inputs = self.session, call.arrays()
        if isinstance(run, WithOwnEnds):
            inputs, run = run.given(inputs), run.inner
        return self.backend.float_ops(run, self.program, inputs)
