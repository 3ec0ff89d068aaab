"""Scoring a model against its float original, on a few samples."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from bittrue.calibration.folded_run import FoldedRun, Folding
from bittrue.graph.nodes import Graph
from bittrue.graph.transformers.norms import is_norm
from bittrue.methods.isolation import Errors, IsolatedRun
from bittrue.methods.measures import Measures
from bittrue.methods.samples import Sample, changed, judged, logits_alone, updated
from bittrue.model.quality import Quality
from bittrue.model.quantized_model import QuantizedModel

_ENOUGH_VALUES = 1000
_TEXTS, _TOKENS = 4, 64  # each token has a logit for every word
_GUIDE = "last norm"


def _with_last_norm(graph: Graph) -> Graph:
    norms = [node.name for node in graph.captured if is_norm(node) and node.name in graph.nodes]
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    return graph.returning(outputs | {_GUIDE: norms[-1]}) if norms else graph


def short_texts(qmodel: QuantizedModel, samples: list[Sample]) -> list[Sample]:
    """One row each of a few of them, cut where its tokens are if the model takes any length."""
    main, short = qmodel.simulation.setup.variants.main, []
    for sample in samples[:: max(len(samples) // _TEXTS, 1)][:_TEXTS]:
        start = 0 if sample.tokens is None else int(sample.tokens[0].int().argmax())
        inputs, rows = (
            [x[:1, start : start + _TOKENS] if x.dim() == 2 else x for x in sample.inputs],
            1,
        )
        if qmodel.simulation.setup.options.seq2seq:  # its texts are short, and its input is whole
            pairs, rows = zip(sample.graph.inputs, sample.inputs, strict=True), sample.rows
            inputs = [x[:, :_TOKENS] if name.startswith("decoder_") else x for name, x in pairs]
        fits = sample.graph is main.graph and main.fits([x.shape for x in inputs])
        short.append(replace(sample, inputs=inputs, rows=rows) if fits else sample)
    return changed(short, logits_alone)


def _with_same_draws(run: Callable[[Sample], list[Any]], sample: Sample) -> list[Any]:
    """A model may draw random numbers, and those are no error."""
    with torch.random.fork_rng(
        [device] if (device := sample.inputs[0].device).type == "cuda" else []
    ):
        torch.manual_seed(0) if device.type == "cuda" else torch.default_generator.manual_seed(0)
        return run(sample)


class Judge:
    """Calling it scores the model as it is now, by one SQNR in dB.

    A few logits would be decided by one or two samples, so the last layer norm, if any, stands in
    for them in that score. The `quality` is always that of the real outputs.
    """

    def __init__(self, qmodel: QuantizedModel, samples: list[Sample]) -> None:
        graph = qmodel.simulation.graph
        self._qmodel, self._graphs = qmodel, dict[int, tuple[Graph, Graph]]()
        self._given = short_texts(qmodel, samples) if graph.is_language else samples
        values = sum(
            torch.Size(graph[name].example[1:]).numel()
            for name in graph.outputs
            if graph[name].rank
        )
        is_few = values * sum(sample.rows for sample in samples) < _ENOUGH_VALUES
        self._is_guided = is_few and not graph.is_language
        folding = Folding(qmodel.simulation)
        self._expected = [
            _with_same_draws(lambda s: FoldedRun(folding, s.graph, s.inputs).run(), sample)
            for sample in self._samples()
        ]
        self.last = Measures()

    def _samples(self) -> list[Sample]:
        def as_judged(graph: Graph) -> Graph:
            if id(graph) not in self._graphs:  # the interpreter knows a graph by its identity
                own = judged(logits_alone(graph))
                own = _with_last_norm(own) if self._is_guided else own
                self._graphs[id(graph)] = graph, own
            return self._graphs[id(graph)][1]

        return changed(updated(self._qmodel, self._given), as_judged)

    def _measured(self, run: Callable[[Sample], list[Any]]) -> Measures:
        measures = Measures()
        for s, expected in zip(self._samples(), self._expected, strict=True):
            measures.add(s.graph, s.inputs, s.tokens, s.rows, expected, _with_same_draws(run, s))
        return measures

    def score(self, measures: Measures, unbiased: bool = False) -> float:
        return measures.score(unbiased, _GUIDE if _GUIDE in measures.each else None)

    def measure(self) -> None:
        simulation = self._qmodel.simulation
        self.last = self._measured(lambda s: simulation.interpreter(s.graph).run(s.inputs))

    def __call__(self) -> float:
        self.measure()
        return self.score(self.last)

    @property
    def quality(self) -> Quality:
        """At the last measurement."""
        return self.last.quality(but=_GUIDE)

    @property
    def margins(self) -> dict[str, float]:
        return self.last.margins(but=_GUIDE)

    @property
    def margin(self) -> float:
        """That of the output that falls furthest short of its aim, in dB."""
        return min(self.margins.values(), default=math.inf)

    def _with_only(self, grids: Collection[str]) -> Measures:
        errors, amounts = Errors(self._qmodel), {("activation", key): 1 for key in grids}
        return self._measured(lambda s: IsolatedRun(errors, s.graph, s.inputs, amounts).run())

    def margin_with(self, grids: Collection[str]) -> float:
        """If nothing but these grids were quantized."""
        return min(self._with_only(grids).margins(but=_GUIDE).values(), default=math.inf)

    def with_float_weights(self) -> float:
        return self.score(self._with_only(self._qmodel.plan.grids))
