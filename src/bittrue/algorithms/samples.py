"""The part of the calibration data that methods with several passes keep in memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bittrue.algorithms.isolation import Errors, IsolatedRun
from bittrue.capture.calls import BATCH
from bittrue.capture.execution import FloatRun
from bittrue.capture.graph import Graph
from bittrue.capture.transformers.norms import is_norm
from bittrue.errors import QuantizationError
from bittrue.simulation import batches
from bittrue.simulation.calibration.data_pass import feed, is_function
from bittrue.simulation.model import QuantizedModel
from bittrue.simulation.padding import tokens_of, without_padding

# Layer-by-layer methods hold every sample's live activations twice: in float and as codes.
MEMORY_BYTES = 3 * 2**30
MAX_SAMPLES = 1024
_CHUNK = 8
_ENOUGH_VALUES = 1000


@dataclass(frozen=True)
class Sample:
    """A few rows of one batch."""

    graph: Graph
    inputs: list[Tensor]
    rows: int

    @cached_property
    def tokens(self) -> Tensor | None:
        return tokens_of(self.graph, self.inputs) if self.graph.spelling else None


def _bytes_per_row(graph: Graph) -> float:
    def size(name: str) -> int:
        node = graph[name]
        return (
            4 * math.prod(node.example)
            if node.shape is not None and name not in graph.constants
            else 0
        )

    live = peak = 0
    for node, dead in zip(graph, graph.dead_after, strict=True):
        live += size(node.name)
        peak = max(peak, live)
        live -= sum(map(size, dead))
    return peak / (graph[graph.inputs[0]].example or (1,))[0]


class Reservoir:
    """Keeps an evenly spread, bounded share of a stream of unknown length."""

    def __init__(self, qmodel: QuantizedModel) -> None:
        self.samples: list[Sample] = []
        self._main, self._seen, self._stride = qmodel.simulation.setup.variants.main, 0, 1
        self._most = min(MAX_SAMPLES, MEMORY_BYTES / (1.5 * _bytes_per_row(self._main.graph) + 1))

    def __call__(self, graph: Graph, inputs: list[Tensor]) -> None:
        batched = [axes.get(0) == BATCH for axes in self._main.axes]
        divisible = graph.inputs == self._main.graph.inputs and all(
            isinstance(graph[name].sizes[0], str)
            for name, b in zip(graph.inputs, batched, strict=True)
            if b
        )
        elsewhere = any(a and n == BATCH for axes in self._main.axes for a, n in axes.items())
        if elsewhere or not (divisible and any(batched)):
            self._offer(Sample(graph, inputs, len(inputs[0]) if inputs[0].dim() else 1))
            return
        total = len(inputs[batched.index(True)])
        for rows in torch.arange(total).tensor_split(math.ceil(total / _CHUNK)):
            self._offer(
                Sample(
                    graph,
                    [x[rows] if b else x for x, b in zip(inputs, batched, strict=True)],
                    len(rows),
                )
            )

    def _offer(self, sample: Sample) -> None:
        if self._seen % self._stride == 0:
            with torch.inference_mode(False):  # loaders may reuse their buffers
                self.samples.append(
                    Sample(sample.graph, [x.detach().clone() for x in sample.inputs], sample.rows)
                )
        self._seen += 1
        if len(self.samples) > 4 and sum(s.rows for s in self.samples) > self._most:
            self.samples, self._stride = self.samples[::2], self._stride * 2


def collect(qmodel: QuantizedModel, data: Any, progress: bool | None) -> list[Sample]:
    reservoir, seen = Reservoir(qmodel), 0

    def run(graph: Graph, inputs: list[Tensor]) -> list[Any]:
        nonlocal seen
        for name, x in zip(graph.inputs, inputs, strict=True):
            if x.isnan().any() or (name in qmodel.plan.grids and x.isinf().any()):
                raise QuantizationError(
                    f"Batch {seen} has NaN or infinity in the input {name!r}. Nothing was "
                    "changed. Remove it."
                )
        seen += 1
        reservoir(graph, inputs)
        return FloatRun(graph, qmodel.model, inputs).run() if is_function(data) else []

    feed(qmodel, data, run, "Reading data", progress)
    if not seen:
        raise batches.no_data("calibration")
    return reservoir.samples


@contextmanager
def undone_on_error(qmodel: QuantizedModel) -> Iterator[None]:
    """Run a method: seeded, in float32, and with no trace if it fails or is interrupted."""
    saved = snapshot(qmodel)
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(qmodel.simulation.device.type, enabled=False),
            torch.random.fork_rng([]),
        ):
            torch.default_generator.manual_seed(0)
            yield
    except BaseException:
        qmodel.quantizers.load_state_dict(saved)
        raise


def snapshot(qmodel: QuantizedModel) -> dict[str, Tensor]:
    return {key: value.clone() for key, value in qmodel.quantizers.state_dict().items()}


def decibels(signal: float, noise: float) -> float:
    return 10 * math.log10((signal + 1e-30) / (noise + 1e-15 * signal + 1e-30))


def _last_norm(graph: Graph) -> Graph:
    """The graph that returns what its last norm gives, in place of its outputs."""
    norms = [node.name for node in graph.captured if is_norm(node) and node.name in graph.nodes]
    if not norms:
        return graph
    shorter = replace(graph, outputs=norms[-1:], output_names=["norm"])
    vars(shorter)["constants"] = graph.constants  # by which it is known as the same capture
    return shorter


class Judge:
    """Scores a model by the mean SQNR of its outputs on some samples, in dB.

    A transformer's few logits would be decided by one or two samples, so its last norm stands in.
    """

    def __init__(self, qmodel: QuantizedModel, samples: list[Sample]) -> None:
        self._qmodel, self._samples = qmodel, samples
        self._expected = [FloatRun(s.graph, qmodel.model, s.inputs).run() for s in samples]
        count = sum(torch.as_tensor(y).numel() for outputs in self._expected for y in outputs)
        graphs = {id(sample.graph): sample.graph for sample in samples}
        if qmodel.simulation.graph.spelling and count < _ENOUGH_VALUES:
            graphs = {key: _last_norm(graph) for key, graph in graphs.items()}
            self._samples = samples = [replace(s, graph=graphs[id(s.graph)]) for s in samples]
            self._expected = [FloatRun(s.graph, qmodel.model, s.inputs).run() for s in samples]

    def __call__(self) -> float:
        simulation = self._qmodel.simulation
        graphs = {id(sample.graph): sample.graph for sample in self._samples}
        interpreters = {key: simulation.interpreter(graph) for key, graph in graphs.items()}
        return self._score(interpreters[id(s.graph)].run(s.inputs) for s in self._samples)

    def with_float_weights(self) -> float:
        errors = Errors(self._qmodel)
        amounts = {key: 1 for key in errors.keys if key[0] == "activation"}
        return self._score(
            IsolatedRun(errors, s.graph, s.inputs, amounts).run() for s in self._samples
        )

    def _score(self, outputs: Iterator[list[Any]]) -> float:
        energies: dict[str, Any] = {}
        for sample, expected, actual in zip(self._samples, self._expected, outputs, strict=True):
            for name, f, y in zip(sample.graph.output_names, expected, actual, strict=True):
                if isinstance(f, Tensor) and f.is_floating_point() and f.shape == y.shape:
                    pair = (
                        torch.stack([without_padding(x, sample.tokens) for x in (f, f - y)])
                        .nan_to_num(0, 0, 0)
                        .cpu()
                        .double()
                        .square()
                        .view(2, -1)
                        .sum(1)
                    )
                    energies[name] = energies.get(name, 0) + pair
        return sum(decibels(*pair) for pair in energies.values()) / max(len(energies), 1)
