"""The part of the calibration data that methods with several passes keep in memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.data_pass import feed, is_function
from bittrue.calibration.observation import Statistics
from bittrue.calibration.ranges import observe_again
from bittrue.capture.calls import BATCH
from bittrue.errors import QuantizationError
from bittrue.graph.float_run import FloatRun
from bittrue.graph.nodes import Graph
from bittrue.graph.transformers.kept import is_long
from bittrue.ir.composites import PASSED
from bittrue.model import batches
from bittrue.model.padding import tokens_of
from bittrue.model.quantized_model import QuantizedModel
from bittrue.numerics.fixed_draws import fixed_draws

# Layer-by-layer methods hold every sample's live activations twice: in float and as codes.
MEMORY_BYTES = 3 * 2**30
MAX_SAMPLES = 1024
_CHUNK, _CHUNK_BYTES = 8, 4e8  # rows, and all their activations, which a backward pass holds
_ENOUGH_ROWS, _ENOUGH_VALUES = 32, 2**25
_STEP_VALUES = 2**18  # of an input
# A language model's samples are counted in tokens. They may take this, or a quarter of its size.
_TOKEN_BYTES, _MOST_TOKENS, _CHUNK_TOKENS = 2**28, 2**16, 512


@dataclass(frozen=True)
class Sample:
    """A few rows of one batch."""

    graph: Graph
    inputs: list[Tensor]
    rows: int

    @cached_property
    def tokens(self) -> Tensor | None:
        return tokens_of(self.graph, self.inputs)


def _length(graph: Graph, inputs: list[Tensor]) -> int:
    """The tokens in a row of a language model's input. Any other row counts as one."""
    if not graph.is_language:
        return 1
    texts = (
        x.shape[1] for n, x in zip(graph.inputs, inputs, strict=True) if n.endswith("input_ids")
    )
    frames = (node.example[-2] for node in graph if node.op == "linear" and is_long(node))
    return max(1, *texts, *frames)


def _bytes_per_row(graph: Graph) -> tuple[float, float]:
    """Of the activations that are live at once, and of all of them."""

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
    rows = (graph[graph.inputs[0]].example or (1,))[0]
    return peak / rows, sum(map(size, graph.nodes)) / rows


def _most_tokens(qmodel: QuantizedModel) -> float:
    graph = qmodel.simulation.graph
    widest = max(
        (graph[node.first].example[-1] for node in graph if node.op == "linear"), default=1
    )
    allowed = max(_TOKEN_BYTES, sum(p.numel() for p in qmodel.model.parameters()))
    return min(_MOST_TOKENS, allowed / (4 * 4 * widest))  # two such tensors, in two runs


def _are_enough(samples: list[Sample], rows: int) -> bool:
    """A chunk that was cut from a batch has over half of `rows`, and will do."""
    return 2 * sum(s.rows * _length(s.graph, s.inputs) for s in samples) > rows


def last_few(samples: list[Sample]) -> list[Sample]:
    """Enough for a verdict. In a single row, a value that happens to be near 0 looks ruined."""
    tails = (samples[-count:] for count in range(1, len(samples)))
    return next((tail for tail in tails if _are_enough(tail, _CHUNK)), samples)


class Reservoir:
    """Keeps an evenly spread, bounded share of a stream of unknown length.

    With `first_only` it keeps the first few rows, which are enough for a verdict.
    """

    def __init__(self, qmodel: QuantizedModel, first_only: bool = False) -> None:
        self.samples: list[Sample] = []
        self._first_only = first_only
        self._main, self._seen, self._stride = qmodel.simulation.setup.variants.main, 0, 1
        live, every = _bytes_per_row(self._main.graph)
        self._chunk = min(max(int(_CHUNK_BYTES / (every + 1)), 2), _CHUNK)
        self._most = min(MAX_SAMPLES, MEMORY_BYTES / (1.5 * live + 1))
        self._most = _most_tokens(qmodel) if self._main.graph.is_language else self._most

    @property
    def _is_closed(self) -> bool:
        return self._first_only and _are_enough(self.samples, self._chunk)

    def __call__(self, graph: Graph, inputs: list[Tensor]) -> None:
        if self._is_closed:
            return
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
        chunk = min(max(_CHUNK_TOKENS // _length(graph, inputs), 1), self._chunk)
        for rows in torch.arange(total).tensor_split(math.ceil(total / chunk)):
            self._offer(
                Sample(
                    graph,
                    [x[rows] if b else x for x, b in zip(inputs, batched, strict=True)],
                    len(rows),
                )
            )

    def _offer(self, sample: Sample) -> None:
        if self._seen % self._stride == 0 and not self._is_closed:
            with torch.inference_mode(False):  # loaders may reuse their buffers
                self.samples.append(
                    Sample(sample.graph, [x.detach().clone() for x in sample.inputs], sample.rows)
                )
        self._seen += 1
        held = sum(s.rows * _length(s.graph, s.inputs) for s in self.samples)
        if len(self.samples) > 4 and held > self._most:
            self.samples, self._stride = self.samples[::2], self._stride * 2


def split(qmodel: QuantizedModel, sample: Sample) -> list[Sample]:
    """A quarter of its rows apart from the others, so that a lone sample has some to hold back."""
    main = qmodel.simulation.setup.variants.main
    places = [[axis for axis, name in axes.items() if name == BATCH] for axes in main.axes]
    if sample.graph is not main.graph or not any(places):
        return [sample]
    total = next(x.shape[own[0]] for x, own in zip(sample.inputs, places, strict=True) if own)

    def part(start: int, rows: int) -> Sample:
        pairs = zip(sample.inputs, places, strict=True)
        inputs = [x.narrow(own[0], start, rows) if own else x for x, own in pairs]
        return Sample(sample.graph, inputs, rows)

    held = math.ceil(total / 4)
    parts = [part(0, total - held), part(total - held, held)]
    fit = total > 1 and all(main.fits([x.shape for x in each.inputs]) for each in parts)
    return parts if fit else [sample]


def merged(qmodel: QuantizedModel, samples: list[Sample]) -> list[Sample]:
    """Small samples of one shape joined, while enough remain. A gradient step costs less so."""
    main, joined = qmodel.simulation.setup.variants.main, list[Sample]()
    most = min(_ENOUGH_ROWS, sum(sample.rows for sample in samples) // _CHUNK)
    if main.graph.is_language or not all(axes.get(0) == BATCH for axes in main.axes):
        return samples
    for sample in samples:
        pairs = list(zip(joined[-1].inputs, sample.inputs, strict=True)) if joined else []
        alike = pairs and all(x.shape[1:] == y.shape[1:] for x, y in pairs)
        if alike and sample.graph is main.graph and (rows := joined[-1].rows + sample.rows) <= most:
            inputs = [torch.cat(pair) for pair in pairs]
            if inputs[0].numel() <= _STEP_VALUES and main.fits([x.shape for x in inputs]):
                joined[-1] = Sample(sample.graph, inputs, rows)
                continue
        joined.append(sample)
    return joined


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
def seeded(qmodel: QuantizedModel) -> Iterator[None]:
    """And in float32, whatever modes the caller has set."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(qmodel.simulation.device.type, enabled=False),
        torch.random.fork_rng([]),
        fixed_draws(node.op for node in qmodel.simulation.graph),
    ):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def undone_on_error(qmodel: QuantizedModel) -> Iterator[None]:
    """Run a method: seeded, and with no trace if it fails or is interrupted."""
    restore = restorer(qmodel)
    try:
        with seeded(qmodel):
            yield
    except BaseException:
        restore()
        raise


def restorer(qmodel: QuantizedModel) -> Callable[[], None]:
    """A function that brings back the present plan, ranges and corrections."""
    saved, setup, target = snapshot(qmodel), qmodel.simulation.setup, qmodel.target
    main, options, plan = setup.variants.main, setup.options, setup.plan
    told = qmodel.improvements, qmodel.quality, qmodel.curve

    def restore() -> None:
        if setup.options != options:
            qmodel.simulation.switch(main, target, options, plan)
        qmodel.simulation.reformat(target, plan)
        qmodel.quantizers.load_state_dict(saved)
        qmodel.improvements, qmodel.quality, qmodel.curve = told

    return restore


def snapshot(qmodel: QuantizedModel) -> dict[str, Tensor]:
    return {key: value.clone() for key, value in qmodel.quantizers.state_dict().items()}


def decibels(signal: float, noise: float) -> float:
    return 10 * math.log10((signal + 1e-30) / (noise + 1e-15 * signal + 1e-30))


def changed(samples: list[Sample], change: Callable[[Graph], Graph]) -> list[Sample]:
    graphs = {id(sample.graph): sample.graph for sample in samples}
    graphs = {key: change(graph) for key, graph in graphs.items()}
    return [replace(sample, graph=graphs[id(sample.graph)]) for sample in samples]


def updated(qmodel: QuantizedModel, samples: list[Sample]) -> list[Sample]:
    """With their graphs as they are now, since a method may have rewritten the model's."""
    return changed(samples, qmodel.simulation.setup.variants.updated)


def observed(qmodel: QuantizedModel, samples: list[Sample]) -> Statistics:
    return observe_again(qmodel, [(s.graph, s.inputs) for s in updated(qmodel, samples)])


def logits_alone(graph: Graph) -> Graph:
    """A language model also returns every layer's keys and values, which would fill the memory."""
    logits = logits_of(graph)
    return graph if logits is None else graph.returning({"logits": graph.outputs[logits]})


def is_passed(graph: Graph, name: str) -> bool:
    """Whether it is a result of nodes that pass through, and so may have any size."""
    return graph[name].op == "operator.getitem" and graph[graph[name].first].op == PASSED


def judged(graph: Graph) -> Graph:
    """With the floats that each whole output is chosen by, such as an argmax's, in its place."""
    outputs: dict[str, str] = {}
    for label, output in zip(graph.output_names, graph.outputs, strict=True):
        pending, found = [output], list[str]()
        for name in pending:  # grows as it goes
            node = graph[name]
            is_real = node.dtype is not None and (node.is_float or node.dtype.is_complex)
            if is_real and not is_passed(graph, name):
                found.append(name)
            elif name not in graph.known:
                pending += [other for other in node.inputs if other not in pending]
        found = [name for name in found if name == output or name not in graph.known]
        outputs |= {label + f" ({name})" * bool(index): name for index, name in enumerate(found)}
    return graph if list(outputs.values()) == graph.outputs else graph.returning(outputs)


def logits_of(graph: Graph) -> int | None:
    """Which of a language model's outputs they are."""
    pairs = enumerate(graph.outputs if graph.is_language else ())
    return next((index for index, name in pairs if graph[name].rank == 3), None)


def thinned(qmodel: QuantizedModel, samples: list[Sample], stride: int) -> list[Sample]:
    """Up to `stride` times fewer, for statistics that every position of an image adds to."""
    graph, rows = qmodel.simulation.graph, sum(sample.rows for sample in samples)
    maps = (graph[grid.observed] for grid in qmodel.plan.grids.values())
    each = sum(math.prod(node.example[1:]) for node in maps if node.rank > 3)
    most = min(rows // _ENOUGH_ROWS, rows * each // _ENOUGH_VALUES)
    return samples[:: max(min(stride, most), 1)]
