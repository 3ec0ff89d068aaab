"""`quantize`: prepare, calibrate and improve in one call."""

import inspect
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

import torch.distributed as dist
from torch import nn

from bittrue.calibration.data_pass import is_function
from bittrue.calibration.observation import Statistics
from bittrue.calibration.ranges import (
    OnNonfinite,
    apply_statistics,
    check_options,
    observe,
)
from bittrue.errors import (
    ON_COMMAND_LINE,
    QuantizationError,
    QuantizationWarning,
    check_choice,
    suggest,
)
from bittrue.methods.budget import Budget, Goal, Metric, check_budget
from bittrue.methods.judging import Judge
from bittrue.methods.recipe import Effort, improve
from bittrue.methods.remedies import Rung
from bittrue.methods.samples import (
    Reservoir,
    Sample,
    last_few,
    restorer,
    seeded,
    snapshot,
    updated,
)
from bittrue.model import batches
from bittrue.model.encodings.file_scales import keep_file_scales
from bittrue.model.host import with_float64
from bittrue.model.preparation import prepare, require_float_model
from bittrue.model.quantized_model import QuantizedModel
from bittrue.numerics import ranges
from bittrue.quantizing.memory_budget import MemoryBudget, check_memory
from bittrue.targets import Target
from bittrue.terminal import stage
from bittrue.training.guard import is_distributed

_ATTEMPTS = 3


@dataclass(frozen=True)
class _Resumed:
    """A stream whose first batch has been taken out, and is put back."""

    first: Any
    rest: Iterator[Any]
    length: int | None

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain([self.first], self.rest)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the length is unknown")
        return self.length


def quantize(
    model: nn.Module,
    data: Any,
    *,
    effort: Effort = "default",
    example_inputs: Any = None,
    method: ranges.Method = "auto",
    percentile: float = 99.99,
    on_nonfinite: OnNonfinite = "raise",
    distributed: bool = True,
    progress: bool | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    max_flash: int | None = None,
    max_ram: int | None = None,
    **prepare_options: Any,
) -> QuantizedModel:
    """Prepare, calibrate and improve a model in one call. `model` is not changed.

    The effort `"fast"` only calibrates. `"default"` and `"best"` then try improvements, and keep
    each one that helps on a held-back part of `data`; `qmodel.improvements` lists them. The first
    batch is the example, unless you give `example_inputs`. The other keywords are those of
    `calibrate` and `prepare`.

    While the model is then too far from float, they give more bits to the tensors that do the harm.
    Bit widths that you have set are kept. The result is in eval mode, and `qmodel.quality` has
    the verdict. You get a warning if that is poor.

    With `max_drop`, the search goes on, from the bit widths that you set, until `metric(model)` is
    at most that far below the float model's. Higher is better. With no `metric`, it counts points
    of agreement with float. If no model meets it, the error gives the best that was reached.

    `max_flash` is the most bytes for the whole file, and `max_ram` for a microcontroller's arena.
    The layers that lose least get fewer bits until the file fits, and none gets more past that.
    If no model fits, the error gives the least that was reached and the layer that sets it.
    """
    require_float_model(model)
    check_choice("effort", effort, get_args(Effort))
    check_options(method, percentile, on_nonfinite)
    check_budget(metric, max_drop)
    check_memory(max_flash, max_ram, Target.load(prepare_options.get("target", "onnxruntime")))
    known = [*inspect.signature(prepare).parameters, *inspect.signature(quantize).parameters]
    if unknown := [key for key in prepare_options if key not in known]:
        raise QuantizationError(
            f"quantize has no option {unknown[0]!r}. {suggest(unknown[0], known)}"
        )
    if example_inputs is None:
        if is_function(data):
            raise QuantizationError(
                "The data is a function, so it gives no example. Pass example_inputs."
            )
        length, stream, end = batches.count(data), batches.iterate(data, "calibration"), object()
        if (first := next(stream, end)) is end:
            raise batches.no_data("calibration")
        data, example_inputs = _Resumed(first, stream, length), batches.example_from(model, first)
    with stage("Tracing the model", progress):
        qmodel = prepare(model, example_inputs, **prepare_options).eval()
    is_bound = (max_drop, max_flash, max_ram) != (None,) * 3
    reservoir = Reservoir(qmodel, first_only=effort == "fast" and not is_bound)
    with with_float64(qmodel):
        statistics = observe(qmodel, data, on_nonfinite, distributed, progress, reservoir)
        apply_statistics(qmodel, statistics, method, percentile)
        if keep_file_scales(qmodel.simulation) and not is_bound:
            effort = "fast"  # its weights lie on their codes, and may have been trained there
        goal = Goal() if max_drop is None else Budget(qmodel, metric, max_drop)
        free = list(Rung) if goal.is_stated else _left_free(prepare_options)
        options = {"method": method, "percentile": percentile, "progress": progress, "goal": goal}
        if max_flash is None and max_ram is None:
            improve(qmodel, reservoir.samples, statistics, effort, free=free, **options)  # type: ignore[arg-type]
        else:
            budget = MemoryBudget(qmodel, max_flash, max_ram)
            _improve_within(budget, qmodel, reservoir.samples, statistics, effort, free, options)
        if (effort != "fast" or is_bound) and distributed and is_distributed():
            _take_first_ranks(qmodel)
    goal.check()
    if not goal.is_stated:
        _warn_if_poor(qmodel)
    return qmodel


def _improve_within(
    budget: MemoryBudget,
    qmodel: QuantizedModel,
    samples: list[Sample],
    statistics: Statistics,
    effort: Effort,
    free: list[Rung],
    options: dict[str, Any],
) -> None:
    """Rounding changes how well Vela compresses the weights, so the file is measured again."""
    with seeded(qmodel):
        restore, before = restorer(qmodel), Judge(qmodel, updated(qmodel, last_few(samples)))()
    for _ in range(_ATTEMPTS):
        with seeded(qmodel):
            found = budget.narrow(samples, effort != "fast", options["progress"])
            after = Judge(qmodel, updated(qmodel, last_few(samples)))()
        rungs = [rung for rung in free if rung is Rung.ACTIVATIONS or not budget.narrowed]
        improve(
            qmodel, samples, found or statistics, effort, free=rungs, fits=budget.fits, **options
        )
        if budget.fits():
            qmodel.improvements = (*budget.told(before, after), *qmodel.improvements)
            return
        budget.tighten()
        restore()
    raise QuantizationError(
        "Rounding the weights took the file past its limit, at each attempt. Allow a little more, "
        "or take the effort fast."
    )


def _left_free(options: dict[str, Any]) -> list[Rung]:
    keys = {Rung.ACTIVATIONS: ["activation_bits"], Rung.WEIGHTS: ["weight_bits", "block_size"]}
    free = [rung for rung in keys if all(options.get(key) is None for key in keys[rung])]
    return free + [Rung.FLOAT] * (len(free) == len(keys))


def _warn_if_poor(qmodel: QuantizedModel) -> None:
    """The command scores its file on more data, and says so itself."""
    if qmodel.quality and not qmodel.quality.good and not ON_COMMAND_LINE.get():
        warnings.warn(
            f"The quantized model is far from the float one: {qmodel.quality.problem}. "
            "bittrue.analyze names the layers that do the harm. Give those more bits or a "
            "block_size, or raise the effort.",
            QuantizationWarning,
            stacklevel=3,
        )


def _take_first_ranks(qmodel: QuantizedModel) -> None:
    state, simulation = {k: value.cpu() for k, value in snapshot(qmodel).items()}, qmodel.simulation
    shared: list[Any] = [state, simulation.setup.options, qmodel.plan]
    shared += qmodel.improvements, qmodel.quality
    dist.broadcast_object_list(shared)
    state, options, plan, *told = shared
    if options != simulation.setup.options:
        simulation.switch(
            simulation.rewritten(qmodel.target, options), qmodel.target, options, plan
        )
    simulation.reformat(qmodel.target, plan)
    qmodel.quantizers.load_state_dict(state)
    qmodel.improvements, qmodel.quality = told
