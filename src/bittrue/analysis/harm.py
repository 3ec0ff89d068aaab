"""Each tensor's own harm to the outputs: estimated for all at once, then measured for the worst."""

from collections.abc import Callable
from typing import Any

import torch

from bittrue.graph.float_run import FloatRun
from bittrue.methods.isolation import Errors, IsolatedRun, Key
from bittrue.methods.measures import Measures
from bittrue.methods.samples import Sample, changed, judged
from bittrue.methods.sensitivity import signed_terms
from bittrue.terminal import progress as progress_bar

MEASURED = 12


def output_noise(
    errors: Errors, samples: list[Sample], progress: bool | None
) -> tuple[dict[Key, float], set[Key]]:
    """Per tensor, the outputs' noise over their signal, as the judge weighs them;
    and the tensors measured directly.

    One backward pass with random signs gives a first-order estimate for every tensor, so the
    cost grows with the model's size and not with its square.
    """
    model, samples = errors.qmodel.model, changed(samples, judged)
    expected = [FloatRun(s.graph, model, s.inputs).run() for s in samples]
    units = Measures()
    noise = torch.zeros(len(errors.keys), dtype=torch.float64)
    total = len(samples) + min(MEASURED, len(errors.keys))
    with progress_bar("Measuring each tensor's harm", total, progress) as advance:
        for sample in samples:
            with torch.enable_grad():
                zeros = torch.zeros(
                    len(errors.keys), device=errors.qmodel.simulation.device, requires_grad=True
                )
                amounts = dict(zip(errors.keys, zeros.unbind(), strict=True))
                outputs = IsolatedRun(errors, sample.graph, sample.inputs, amounts).run()
                terms = signed_terms(sample, outputs, units)
                if terms:
                    noise += (
                        torch.autograd.grad(terms, zeros)[0].cpu().double().nan_to_num().square()
                    )
            advance()
        found = dict(zip(errors.keys, (noise / max(units.samples, 1)).tolist(), strict=True))
        worst = sorted(found, key=lambda key: -found[key])[:MEASURED]
        for key in worst:
            measures = Measures()
            for s, wanted in zip(samples, expected, strict=True):
                outputs = IsolatedRun(errors, s.graph, s.inputs, {key: 1.0}).run()
                measures.add(s.graph, s.inputs, s.tokens, s.rows, wanted, outputs)
            found[key] = 10 ** (-measures.score() / 10) if measures.each else 0.0
            advance()
    return found, set(worst)


def metric_drops(
    errors: Errors, metric: Callable[[Any], float], progress: bool | None
) -> dict[Key, float]:
    """How far the user's metric falls when one tensor alone is quantized."""

    def score(amounts: dict[Key, float]) -> float:
        with errors.qmodel.simulation.intercepted(
            lambda g, x: IsolatedRun(errors, g, x, amounts).run()
        ):
            return float(metric(errors.qmodel))

    drops, baseline = {}, score({})
    with progress_bar("Scoring each tensor", len(errors.keys), progress) as advance:
        for key in errors.keys:
            drops[key] = baseline - score({key: 1.0})
            advance()
    return drops
