"""Scoring a model against its float original, on a few samples."""

import statistics
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.folded_run import FoldedRun, Folding
from bittrue.errors import ON_COMMAND_LINE, QuantizationError, QuantizationWarning
from bittrue.graph.nodes import Graph
from bittrue.graph.transformers.norms import is_norm
from bittrue.ir.values import as_pairs
from bittrue.methods.isolation import Errors, IsolatedRun
from bittrue.methods.samples import (
    Sample,
    changed,
    decibels,
    logits_alone,
    seeded,
)
from bittrue.model.padding import without_padding
from bittrue.model.quantized_model import QuantizedModel

FAR_DB = 10.0
FAR_KL = 0.3  # nats a token, which adds about a third to the perplexity
_ENOUGH_VALUES = 1000
_TEXTS, _TOKENS = 4, 64  # each token has a logit for every word


def divergence(expected: Tensor, actual: Tensor) -> Tensor:
    """For each token's logits, the KL divergence of their probabilities from the expected ones."""
    f, y = (x.flatten(0, -2).log_softmax(-1) for x in (expected, actual))
    return (
        (f.exp() * (f - y)).nan_to_num(0.0, 0.0, 0.0).sum(-1).where(~y.isnan().all(-1), torch.inf)
    )


def _last_norm(graph: Graph) -> Graph:
    """The graph that returns what its last norm gives, in place of its outputs."""
    norms = [node.name for node in graph.captured if is_norm(node) and node.name in graph.nodes]
    return graph.returning({"norm": norms[-1]}) if norms else graph


def short_texts(qmodel: QuantizedModel, samples: list[Sample]) -> list[Sample]:
    """One row each of a few of them, cut where its tokens are if the model takes any length."""
    main, short = qmodel.simulation.setup.variants.main, []
    for sample in samples[:: max(len(samples) // _TEXTS, 1)][:_TEXTS]:
        start = 0 if sample.tokens is None else int(sample.tokens[0].int().argmax())
        inputs = [x[:1, start : start + _TOKENS] if x.dim() == 2 else x for x in sample.inputs]
        fits = sample.graph is main.graph and main.fits([x.shape for x in inputs])
        short.append(replace(sample, inputs=inputs, rows=1) if fits else sample)
    return changed(short, logits_alone)


class Judge:
    """Scores a model by the mean SQNR of its outputs on some samples, in dB.

    A transformer's few logits would be decided by one or two samples, so its last norm stands in.
    A language model's count without each token's mean, which changes no probability.
    """

    def __init__(self, qmodel: QuantizedModel, samples: list[Sample]) -> None:
        graph = qmodel.simulation.graph
        self._qmodel, self._centres = qmodel, graph.is_language
        self._samples = samples = short_texts(qmodel, samples) if graph.is_language else samples
        folding = Folding(qmodel.simulation)
        self._expected = [FoldedRun(folding, s.graph, s.inputs).run() for s in samples]
        count = sum(torch.as_tensor(y).numel() for outputs in self._expected for y in outputs)
        if graph.is_transformer and count < _ENOUGH_VALUES and not graph.is_language:
            self._samples = samples = changed(samples, _last_norm)
            self._expected = [FoldedRun(folding, s.graph, s.inputs).run() for s in samples]

    def __call__(self) -> float:
        return _mean(self._energies(self._deployed()))

    def problem(self) -> str | None:
        """Set if the model is far from float."""
        outputs = list(self._deployed())
        triples = zip(self._samples, self._expected, outputs, strict=True)
        rows = [
            divergence(*(without_padding(x[0], s.tokens) for x in pair))
            for s, *pair in triples
            if self._centres
        ]
        if rows and (kl := float(torch.cat(rows).mean())) > FAR_KL:
            return f"its next-token probabilities are a KL divergence of {kl:.2g} away"
        heard = [pair for pair in self._energies(iter(outputs)) if pair[0] > 0]
        far = heard and (score := _mean(heard)) < FAR_DB
        return f"the SQNR of its outputs is {score:.1f} dB" if far else None

    def _deployed(self) -> Iterator[list[Any]]:
        simulation = self._qmodel.simulation
        graphs = {id(sample.graph): sample.graph for sample in self._samples}
        interpreters = {key: simulation.interpreter(graph) for key, graph in graphs.items()}
        return (interpreters[id(s.graph)].run(s.inputs) for s in self._samples)

    def with_float_weights(self) -> float:
        errors = Errors(self._qmodel)
        amounts = {key: 1 for key in errors.keys if key[0] == "activation"}
        runs = (IsolatedRun(errors, s.graph, s.inputs, amounts).run() for s in self._samples)
        return _mean(self._energies(runs))

    def _energy(self, x: Tensor, sample: Sample) -> Tensor:
        x = without_padding(x, sample.tokens).nan_to_num(0, 0, 0)
        x = x.sub_(x.mean(-1, keepdim=True)) if self._centres else x
        return x.cpu().double().square_().sum()

    def _energies(self, outputs: Iterator[list[Any]]) -> list[Tensor]:
        """Of each float output: that of its signal, and that of its noise."""
        energies: dict[str, Any] = {}
        for sample, expected, actual in zip(self._samples, self._expected, outputs, strict=True):
            for name, f, y in zip(sample.graph.output_names, expected, actual, strict=True):
                f, y = (as_pairs(x) if isinstance(x, Tensor) else x for x in (f, y))
                if isinstance(f, Tensor) and f.is_floating_point() and f.shape == y.shape:
                    pair = torch.stack([self._energy(x, sample) for x in (f, f - y)])
                    energies[name] = energies.get(name, 0) + pair
        return list(energies.values())


def _mean(energies: list[Tensor]) -> float:
    return statistics.fmean([decibels(*pair) for pair in energies] or [0.0])


def warn_if_far(qmodel: QuantizedModel, samples: list[Sample]) -> None:
    """The command scores its file on more data, and says so itself."""
    if ON_COMMAND_LINE.get() or not samples or any(node.impure for node in samples[0].graph):
        return
    problem = None
    # A model that cannot be deployed says why when it is first run.
    with suppress(QuantizationError), seeded(qmodel):
        problem = Judge(qmodel, samples).problem()
    if problem:
        warnings.warn(
            f"The quantized model is far from the float one: {problem} on some of the data. "
            "bittrue.analyze names the layers that do the harm. Give those more bits or a "
            "block_size, or raise the effort.",
            QuantizationWarning,
            stacklevel=3,
        )
