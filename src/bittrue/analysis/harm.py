"""Each tensor's own harm to the outputs: estimated for all at once, then measured for the worst."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.float_run import FloatRun
from bittrue.ir.values import as_pairs
from bittrue.methods.isolation import Errors, IsolatedRun, Key
from bittrue.methods.samples import Sample
from bittrue.terminal import progress as progress_bar

MEASURED = 12


def _floats(outputs: list[Any]) -> list[Tensor]:
    tensors = [as_pairs(y) for y in outputs if isinstance(y, Tensor)]
    return [y.nan_to_num(0, 0, 0) for y in tensors if y.is_floating_point()]


def output_noise(
    errors: Errors, samples: list[Sample], progress: bool | None
) -> tuple[dict[Key, float], set[Key]]:
    """Per tensor, the outputs' noise over their signal; and the tensors measured directly.

    One backward pass with random signs gives a first-order estimate for every tensor, so the
    cost grows with the model's size and not with its square.
    """
    model = errors.qmodel.model
    expected = [_floats(FloatRun(s.graph, model, s.inputs).run()) for s in samples]
    columns = list(zip(*expected, strict=False))
    sizes = [
        (sum(y.double().square().sum() for y in ys) * len(columns)) ** 0.5 + 1e-30 for ys in columns
    ]
    noise = torch.zeros(len(errors.keys), dtype=torch.float64)
    total = len(samples) + min(MEASURED, len(errors.keys))
    with progress_bar("Measuring each tensor's harm", total, progress) as advance:
        for sample in samples:
            with torch.enable_grad():
                zeros = torch.zeros(
                    len(errors.keys), device=errors.qmodel.simulation.device, requires_grad=True
                )
                amounts = dict(zip(errors.keys, zeros.unbind(), strict=True))
                outputs = _floats(IsolatedRun(errors, sample.graph, sample.inputs, amounts).run())
                terms = [
                    (y * (torch.randint(2, y.shape) * 2 - 1).to(y.device)).sum() / size
                    for y, size in zip(outputs, sizes, strict=False)
                    if y.requires_grad
                ]
                if terms:
                    noise += (
                        torch.autograd.grad(terms, zeros)[0].cpu().double().nan_to_num().square()
                    )
            advance()
        found = dict(zip(errors.keys, noise.tolist(), strict=True))
        worst = sorted(found, key=lambda key: -found[key])[:MEASURED]
        for key in worst:
            found[key] = 0.0
            for sample, wanted in zip(samples, expected, strict=True):
                outputs = _floats(
                    IsolatedRun(errors, sample.graph, sample.inputs, {key: 1.0}).run()
                )
                for y, f, size in zip(outputs, wanted, sizes, strict=False):
                    found[key] += float(((y - f).double() / size).square().sum())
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
