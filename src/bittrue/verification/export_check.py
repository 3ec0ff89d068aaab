"""Running a fresh file against `eval()`, on inputs that are made up for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from bittrue.backends.protocol import RuntimeFailure
from bittrue.capture.calls import BATCH, Call
from bittrue.capture.checking import isolated
from bittrue.errors import QuantizationError, advice, first_line
from bittrue.graph.nodes import Graph
from bittrue.model.quantized_model import QuantizedModel
from bittrue.verification.causes import Cause, Difference
from bittrue.verification.comparison import differences
from bittrue.verification.differences import Locator
from bittrue.verification.made_up_inputs import made_up, size_trials
from bittrue.verification.runner import Piece, Runner


def check_file(
    qmodel: QuantizedModel, graph: Graph, scratch: Path, file: Path, unsigned: bool
) -> list[str]:
    """Raise if `scratch`, made from `graph`, computes another function. Returns warnings.

    `file` is the name that it is to take. With `unsigned`, int8 weights are run as uint8.
    """
    try:
        on_cpu = "onnxruntime" if file.suffix.lower() == ".onnx" else None
        runner = Runner(qmodel, scratch, on_cpu, unsigned)
    except RuntimeFailure as failure:
        abilities = qmodel.target.abilities
        if abilities.compiled and not abilities.runtime:  # the one that it is for is not here
            return [
                f"{str(file)!r} is unchecked: ONNX Runtime cannot load it {failure.reason}. "
                "Replace that layer, or try the file on the runtime that it is for."
            ]
        raise QuantizationError(
            f"The export to {str(file)!r} fails its check: its runtime cannot load it "
            f"{failure.reason}. Nothing was written, and any earlier file is intact. Write that "
            "layer with other operations." + advice(" check=False writes the file as it is.", "")
        ) from failure
    with isolated(qmodel.simulation.device), runner.drawing():
        whole = graph is qmodel.simulation.graph  # the runner may have a view of the model
        graph = runner.qmodel.simulation.graph if whole else graph
        return _Check(runner, Locator(runner), graph, file).run()


@dataclass
class _Check:
    runner: Runner
    locator: Locator
    graph: Graph
    file: Path
    obstacle: str = ""  # why the model last refused a made-up input

    def run(self) -> list[str]:
        qmodel = self.runner.qmodel
        axes = qmodel.simulation.axes
        sizes = {
            name: self.graph[node].example[axis]
            for node, dynamic in zip(self.graph.inputs, axes, strict=True)
            for axis, name in dynamic.items()
        }
        dynamic = self.graph is qmodel.simulation.graph
        tried: list[dict[str, int]] = []
        notes = []
        for choices in size_trials(sizes, tried) if dynamic else [[sizes]]:
            for trial in choices:
                if found := next(self._valid(trial), None):
                    notes += self._compare(trial, *found)
                    tried.append(trial)
                    break
        verifying = advice("bittrue.verify", "bittrue verify")
        if not tried:
            return [
                f"{str(self.file)!r} is unchecked: the model takes no input that was made up for "
                f"it ({self.obstacle}). Run {verifying} on your own data."
            ]
        if dynamic and (fixed := [n for n in sizes if len({trial[n] for trial in tried}) < 2]):
            notes.append(
                f"{str(self.file)!r} is unchecked at other sizes of the axis {fixed[0]!r}: the "
                f"model took none that was tried ({self.obstacle}). Run {verifying} on "
                "your own data."
            )
        return list(dict.fromkeys(notes))

    def _valid(self, sizes: dict[str, int], seed: int = 0) -> Iterator[tuple[Call, list]]:
        """Inputs of these sizes that the model takes, with its outputs."""
        qmodel = self.runner.qmodel
        for call in map(self.runner.as_taken, made_up(qmodel, sizes, seed)):
            try:
                outputs = qmodel.simulation.run(call)
            except Exception as error:  # the model's own code may raise anything
                self.obstacle = first_line(error)
                if not qmodel.simulation.setup.variants.main.accepts(call):
                    return  # other values would not help, and each attempt is a capture
                continue
            if any(torch.as_tensor(y).isnan().any() for y in outputs):
                self.obstacle = "it returns NaN"
                continue
            yield call, outputs

    def _difference(self, call: Call, expected: list) -> Difference | None:
        try:
            piece = Piece(call, None, self.runner.run(call))
        except RuntimeFailure as failure:
            # The graph holds for certain sizes only, and a file may refuse the others.
            if not self.runner.qmodel.simulation.setup.variants.main.accepts(call):
                return None
            raise self._refusal(call, f"it fails {failure.reason}") from failure
        for name, steps in differences(self.runner, piece, expected):
            if steps.any():
                return self.locator.explain(piece, name)
        return None

    def _compare(self, sizes: dict[str, int], call: Call, expected: list) -> list[str]:
        found = self._difference(call, expected)
        # A fused float kernel can tip a threshold once, but a wrong fusion does so on any input.
        if found and found.cause is Cause.OPTIMIZER:
            again = next(self._valid(sizes, seed=1), None)
            found = self._difference(*again) if again else found
        if found is None or found.cause.gravity < Cause.RANDOM.gravity:
            return []
        if found.cause is Cause.RANDOM:
            return [f"{str(self.file)!r} is unchecked at {found.layer!r}: {found}."]
        nodes = self.graph.nodes
        place = nodes[found.layer].place if found.layer in nodes else repr(found.layer)
        raise self._refusal(call, f"it differs from eval() first at {place}; {found}")

    def _refusal(self, call: Call, problem: str) -> QuantizationError:
        shapes = [tuple(tensor.shape) for tensor in call.tensors]
        sizes = call.sizes(self.runner.qmodel.simulation.axes)
        remedy = "Write that layer with other operations"
        if self.graph is self.runner.qmodel.simulation.graph and sizes.keys() - {BATCH}:
            remedy += advice(", or take that axis out of dynamic_shapes", "")
        elif self.graph is self.runner.qmodel.simulation.graph and sizes:
            remedy += advice(", or export for one batch_size", "")
        return QuantizationError(
            f"The export to {str(self.file)!r} fails its check on inputs of shape {shapes}: "
            f"{problem}. Nothing was written, and any earlier file is intact. {remedy}."
            + advice(" check=False writes the file as it is.", "")
        )
