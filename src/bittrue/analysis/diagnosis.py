"""`analyze`: which tensors cost the accuracy, why, and what to change."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bittrue.analysis import causes, harm
from bittrue.analysis.profiles import Profile, profiles
from bittrue.analysis.trial import Trial, tried
from bittrue.analysis.verdict import Verdict, judge_file
from bittrue.errors import QuantizationError
from bittrue.exporting.formats import device_ends, export
from bittrue.files import PathLike, as_path, staged, temporary_folder
from bittrue.files.ownership import sealed
from bittrue.methods.isolation import Errors, Key
from bittrue.methods.judging import short_texts
from bittrue.methods.samples import Sample, collect, decibels, undone_on_error
from bittrue.model.curve import Curve
from bittrue.model.host import needs_float64
from bittrue.model.quantized_model import Improvement, QuantizedModel, unwrap
from bittrue.planning import Kind, Plan
from bittrue.reporting import html, text

# A tensor gets advice if it alone brings the outputs below this SQNR, and causes this share of
# the noise of all the tensors.
_GOOD_ENOUGH, _NOTABLE = 35.0, 0.03


@dataclass(frozen=True)
class LayerReport:
    """One weight or activation. Shares run from 0 to 1, and SQNR is in dB."""

    name: str  # of the layer
    kind: str  # "weight" or "activation"
    position: int  # in the order of execution
    format: str
    sqnr: float  # of the model's outputs, with this tensor alone quantized
    measured: bool  # False if `sqnr` is a first-order estimate
    share: float  # of all the tensors' noise
    metric_drop: float | None
    accumulated: float | None  # the SQNR of this activation in the quantized model
    clipped: float
    levels_used: float
    spread: float  # the widest channel over the median one
    cause: str
    advice: str
    overrides: dict[str, Any]
    profile: Profile = field(repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Analysis:
    """What `analyze` returns. Print it for a table.

    - `layers` has an entry for each quantized tensor, with the most harmful first.
    - `overrides` is ready for `quantize`. It holds the model's own, and those that the worst
      tensors call for if, tried together, they help. `trial` has the SQNR `before` and `after`.
    - `verdict` describes the exported file: its size, its agreement with float and its latency.
    """

    model: str
    target: str
    layers: list[LayerReport]  # the most harmful first
    overrides: dict[str, Any]
    verdict: Verdict | None
    problem: str | None  # why there is no verdict
    plan: Plan
    about: tuple[tuple[str, str], ...] = ()  # further rows of the summary
    warnings: tuple[str, ...] = ()
    trial: Trial | None = None
    improvements: tuple[Improvement, ...] = ()
    curve: Curve | None = None

    def __repr__(self) -> str:
        return text.analysis(self)

    def _repr_html_(self) -> str:
        return html.fragment(self)

    def to_html(self, path: PathLike) -> Path:
        """Write one page that needs no other file and no network."""
        file, page = as_path(path), html.page(self)
        with staged(file) as scratch:
            scratch.write_text(sealed(page, "<!-- {} -->"), "utf-8")
        return file


@needs_float64
def analyze(
    qmodel: QuantizedModel,
    data: Any,
    *,
    metric: Callable[[QuantizedModel], float] | None = None,
    samples: int = 32,
    progress: bool | None = None,
) -> Analysis:
    """Rank every quantized tensor by its harm to the outputs, on about `samples` rows of `data`.

    With `metric`, higher being better, the ranking follows that instead. It is called once for
    each tensor, with a model in which only that one is quantized.
    """
    qmodel = unwrap(qmodel, "analyze")
    qmodel.simulation.require_calibration("Analysis")
    if type(samples) is not int or samples < 1:
        raise QuantizationError(f"samples={samples!r} is not usable. Give a positive integer.")
    chosen = _spread(collect(qmodel, data, progress), samples)
    return diagnose(qmodel, chosen, _verdict(qmodel, chosen), metric, progress)


def _verdict(qmodel: QuantizedModel, samples: list[Sample]) -> Verdict | str:
    """The analysis stands even if the model cannot be exported; then this gives the reason."""
    calls = [
        qmodel.simulation.example.with_tensors(s.inputs)
        for s in samples
        if s.graph is qmodel.simulation.graph
    ]
    if not calls:
        return (
            "The data differs from the example in its inputs or a fixed size, so no file takes it."
        )
    with temporary_folder() as folder:
        try:
            path = folder / f"model{qmodel.target.abilities.suffix}"
            export(qmodel, path, check=False, **device_ends(qmodel))  # it is compared next
            return judge_file(qmodel, path, calls, "the analysis data")
        except QuantizationError as error:
            return str(error).replace(str(folder), "")


def _spread(samples: list[Sample], rows: int) -> list[Sample]:
    count = math.ceil(len(samples) * min(rows / sum(s.rows for s in samples), 1))
    return [samples[index * len(samples) // count] for index in range(count)]


def diagnose(
    qmodel: QuantizedModel,
    samples: list[Sample],
    verdict: Verdict | str,
    metric: Callable[[QuantizedModel], float] | None = None,
    progress: bool | None = None,
) -> Analysis:
    with undone_on_error(qmodel):
        errors = Errors(qmodel)
        samples = short_texts(qmodel, samples) if qmodel.simulation.graph.is_language else samples
        noise, measured = harm.output_noise(errors, samples, progress)
        shapes = profiles(errors, samples)
        drops = harm.metric_drops(errors, metric, progress) if metric else {}
    places, total = places_of(qmodel.plan), sum(noise.values()) + 1e-30
    layers, overrides = [], dict(qmodel.simulation.setup.options.overrides)
    for key in sorted(shapes, key=lambda key: (-drops.get(key, 0), -noise[key])):
        profile, alone = shapes[key], decibels(1, noise[key])
        cause = causes.cause_of(errors, key, profile)
        notable = alone < _GOOD_ENOUGH and noise[key] / total > _NOTABLE
        remedy = causes.remedy(errors, key, cause)
        planned: Any = (qmodel.plan.weights if key[0] == "weight" else qmodel.plan.grids)[key[1]]
        layers.append(
            LayerReport(
                places[key][0],
                key[0],
                places[key][1],
                str(planned.format),
                alone,
                key in measured,
                noise[key] / total,
                drops.get(key),
                profile.accumulated,
                profile.clipped,
                profile.levels_used,
                profile.spread,
                cause,
                causes.advice_for(qmodel, cause),
                remedy,
                profile,
            )
        )
        for name, change in remedy.items() if notable else ():
            old = overrides.pop(name, {})
            overrides[name] = "float" if "float" in (old, change) else old | change
    own = dict(qmodel.simulation.setup.options.overrides)
    trial = tried(qmodel, samples, overrides) if overrides != own else None
    overrides = overrides if trial and trial.helps else own
    found, problem = (None, verdict) if isinstance(verdict, str) else (verdict, None)
    name = type(qmodel.model).__name__
    return Analysis(
        name,
        qmodel.target.name,
        layers,
        overrides,
        found,
        problem,
        qmodel.plan,
        trial=trial,
        improvements=qmodel.improvements,
        curve=qmodel.curve,
    )


def places_of(plan: Plan) -> dict[Key, tuple[str, int]]:
    """The layer that each tensor belongs to, and the tensor's position."""
    places: dict[Key, tuple[str, int]] = {}
    for step in plan.steps:
        if step.weight:
            places.setdefault(("weight", step.weight), (step.name, len(places)))
        if step.grid == step.name:
            name = step.output if step.kind is Kind.QUANTIZE else step.name
            places["activation", step.name] = name, len(places)
    return places
