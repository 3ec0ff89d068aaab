"""The summary of one exported file: size, agreement with float, exactness and latency."""

import builtins
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.analysis.first_output import FirstOutput
from bittrue.analysis.language import Continuation, TextScores
from bittrue.backends.onnx.pair import Pair
from bittrue.backends.protocol import DRAWS_KEY, ENCODER
from bittrue.capture.calls import BATCH, Call
from bittrue.capture.language import is_language_model
from bittrue.errors import QuantizationError
from bittrue.exporting.footprint import Footprint, footprint_of
from bittrue.exporting.formats import export
from bittrue.exporting.vela import Compilation, compiled
from bittrue.files import temporary_folder
from bittrue.graph.float_run import FloatRun
from bittrue.methods.measures import Measures
from bittrue.methods.samples import decibels, is_passed, logits_of
from bittrue.model.padding import tokens_of, without_padding
from bittrue.model.quality import Quality
from bittrue.model.quantized_model import QuantizedModel, twin_of
from bittrue.numerics.fixed_draws import DRAWN
from bittrue.planning import Options
from bittrue.terminal import stage
from bittrue.verification.comparison import compare
from bittrue.verification.runner import Piece, Runner


@dataclass(frozen=True)
class Score:
    """A task's own metric. `drop` is how much worse the file is than the float model."""

    name: str
    quantized: float
    float: float
    drop: builtins.float


@dataclass(frozen=True)
class Example:
    """One sample's results: two texts, or two pictures as a page holds them."""

    name: str
    float: str
    quantized: str
    is_picture: bool


@dataclass(frozen=True)
class Verdict:
    """Shares run from 0 to 1. What does not apply to the model or the data is None."""

    data: str  # what the figures were measured on
    samples: int
    bytes: int
    float_bytes: int
    sqnr: float  # in dB, the mean over the outputs
    agreement: float | None  # with the float model's top class
    accuracy: float | None
    float_accuracy: float | None
    exact: bool
    float_rounding_only: bool
    max_steps: float
    first_difference: str | None
    float_ops: dict[str, int]
    milliseconds: float | None  # for one sample; None for an accelerator, which is not here
    float_milliseconds: float | None
    runtime: str
    rounding_only: bool
    cause: str | None
    vela: Compilation | None = None
    cosine: float | None = None  # of an embedding with the float model's: the mean, and the least
    least_cosine: float | None = None
    perplexity: float | None = None  # of a language model
    float_perplexity: float | None = None
    kl: float | None = None  # of its probabilities from the float model's, in nats a token
    continuations: tuple[Continuation, ...] = ()
    quality: Quality = field(default_factory=lambda: Quality((), 0))
    metric: Score | None = None
    examples: tuple[Example, ...] = ()
    memory: Footprint | None = None


@torch.no_grad()
def judge_file(
    qmodel: QuantizedModel,
    path: Path,
    data: Iterable[Any],
    what: str,
    labels: Tensor | None = None,
    runtime: str | None = None,
    watch: Callable[[list[Tensor], list[Tensor]], None] | None = None,
) -> Verdict:
    """`labels` has one class for each row of `data`. `watch` sees both models' outputs."""
    runtime = runtime or qmodel.target.abilities.runtime or "onnxruntime"
    runner, axes = Runner(qmodel, path, runtime), qmodel.simulation.axes
    qmodel = runner.qmodel  # with the file's outputs
    energies = torch.zeros(len(runner.session.outputs), 2).double()
    main = qmodel.simulation.graph
    logits = logits_of(main)
    every, fixed = Measures(), DRAWN * (DRAWS_KEY in runner.session.metadata)
    # Such outputs cannot be laid beside float's, value by value.
    differs = any(node.impure and node.op not in fixed for node in main) or any(
        map(partial(is_passed, main), main.outputs)
    )
    measures = FirstOutput(main, logits or 0)
    text = TextScores()
    counts: list[int] = []
    last: list[Call] = []

    def visit(piece: Piece) -> None:
        graph = qmodel.simulation.graph_for(piece.call)
        expected = runner.cropped(piece, FloatRun(graph, qmodel.model, piece.call.tensors).run())
        actual = runner.cropped(piece, piece.outputs)
        tokens = tokens_of(graph, [x.cpu() for x in piece.call.tensors])
        tokens = None if tokens is None else tokens[: piece.rows]
        for slot, (f, y) in enumerate(zip(expected, actual, strict=True)):
            if f.is_floating_point() and f.numel() == y.numel() and logits in (None, slot):
                pair = torch.stack([without_padding(x, tokens) for x in (f, f - y.view(f.shape))])
                energies[slot] += pair.nan_to_num(0, 0, 0).double().square().reshape(2, -1).sum(1)
        measures.add(expected[logits or 0], actual[logits or 0], tokens)
        if is_language_model(qmodel.model, piece.call) and expected[logits or 0].dim() == 3:
            ids = piece.call.tensors[piece.call.names.index("input_ids")][: piece.rows].cpu()
            text.add(expected[logits or 0], actual[logits or 0], ids, tokens)
        counts.append(piece.rows or piece.call.sizes(axes).get(BATCH, 1))
        if not differs:
            inputs = [x.cpu() for x in piece.call.tensors]
            every.add(graph, inputs, tokens, counts[-1], expected, actual)
        if watch:
            watch(expected, actual)
        last[:] = [piece.call]

    checked = compare(runner, data, None, visit)
    ratios = [decibels(signal, noise) for signal, noise in energies.tolist() if signal]
    chosen = torch.cat(measures.classes, 1) if measures.classes else None
    scores = (
        [None] * 2
        if chosen is None or labels is None
        else (chosen == labels).double().mean(1).tolist()
    )
    graphs = [path.with_name(ENCODER), path] if isinstance(runner.session, Pair) else [path]
    files = [file.with_name(file.name + ending) for file in graphs for ending in ("", ".data")]
    return Verdict(
        what,
        sum(counts),
        sum(file.stat().st_size for file in files if file.exists()),
        sum(4 * t.numel() for t in (*qmodel.model.parameters(), *qmodel.model.buffers())),
        statistics.mean(ratios or [0.0]),
        measures.agreement,
        scores[1],
        scores[0],
        checked.exact,
        checked.float_rounding_only,
        checked.max_steps,
        checked.first_difference,
        dict(Counter(checked.float_ops).most_common()),
        *_latencies(qmodel, runner, last[0].resized(axes, {BATCH: runner.batch_size or 1})),
        checked.runtime,
        checked.rounding_only,
        checked.cause,
        vela := compiled(path, qmodel.target),
        *measures.cosines,
        *text.figures,
        quality=(differs and qmodel.quality) or every.quality(),
        memory=footprint_of(path, qmodel.target, vela),
    )


def _float_twin(qmodel: QuantizedModel) -> QuantizedModel:
    options = Options(overrides={"*": "float"}, seq2seq=qmodel.simulation.setup.options.seq2seq)
    main = qmodel.simulation.setup.variants.main
    twin = twin_of(qmodel, replace(main, graph=main.graph.captured), qmodel.target, options)
    twin.simulation.setup.variants.take_parts(qmodel.simulation.setup.variants)
    twin.quantizers.set_ranges([])
    return twin


def _latencies(
    qmodel: QuantizedModel, runner: Runner, call: Call
) -> tuple[float | None, float | None]:
    """Medians of interleaved runs of the file and of the same graph in float, in milliseconds."""
    abilities = qmodel.target.abilities
    if abilities.compiled and (abilities.integers_only or not abilities.runtime):
        return None, None
    inputs, sessions = call.arrays(), [runner.session]
    with stage("Timing"), temporary_folder() as folder:
        try:
            file, is_pair = folder / f"float{abilities.suffix}", isinstance(runner.session, Pair)
            with warnings.catch_warnings(action="ignore"):  # of files that only a client needs
                twin = export(_float_twin(qmodel), file, check=False, cache=is_pair)
            sessions.append(
                runner.backend.run(twin, runner.session.mode if abilities.runtime else "kernels")
            )
            sessions[1].run(inputs)
        except QuantizationError:
            sessions = [runner.session]
        for pair in (each for each in sessions if isinstance(each, Pair)):
            pair.one_by_one = sys.maxsize  # as a client generates
        times: list[list[float]] = [[] for _ in sessions]
        while len(times[0]) < 3 or (len(times[0]) < 30 and sum(map(sum, times)) < 2000):
            for each, taken in zip(sessions, times, strict=True):
                start = time.perf_counter()
                each.run(inputs)
                taken.append(1000 * (time.perf_counter() - start))
    ours, *theirs = map(statistics.median, times)
    return ours, next(iter(theirs), None)
