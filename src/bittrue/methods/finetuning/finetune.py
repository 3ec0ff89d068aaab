"""`finetune`: its arguments, and what is left of the model whatever happens."""

import math
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bittrue.errors import QuantizationError, QuantizationWarning
from bittrue.methods.adam import check_steps
from bittrue.methods.budget import Metric, check_metric
from bittrue.methods.finetuning.checks import Checker, States
from bittrue.methods.finetuning.held_back import Split, as_batches
from bittrue.methods.finetuning.objective import Loss, Objective
from bittrue.methods.finetuning.ranks import Ranks
from bittrue.methods.finetuning.run import GIVEN, Run, Settings
from bittrue.model import batches
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.numerics.fixed_draws import fixed_draws

_PASSES, _FEWEST_STEPS, _MOST_STEPS = 20, 100, 1000
_TURNS = 4


def finetune(
    qmodel: QuantizedModel,
    data: Any,
    *,
    steps: int | None = None,
    loss: Loss | None = None,
    teacher: nn.Module | None = None,
    metric: Metric | None = None,
    lr: float | None = None,
    progress: bool | None = None,
    resume: bool = False,
    distributed: bool = True,
    on_best: Callable[[QuantizedModel], object] | None = None,
) -> QuantizedModel:
    """Train a calibrated model in place to bear its rounding, and return it in eval mode.

    With no `loss` it imitates the float model, and needs no labels. A few batches of `data` are
    held back, and the state that does best on them is kept, which may be the one that it was given.
    `qmodel.curve` has the checks. Ctrl-C leaves the best state so far; after an error, the model is
    unchanged.

    - `steps` is the number of batches to train on: by default 20 passes, from 100 to 1,000 steps.
    - `loss(output, batch)` is your own. It gets each whole batch, on the model's device.
    - `teacher` is a model to imitate in place of the float one. With a `loss`, the two are added.
    - `metric(model)` chooses the best state in place of the held-back loss. Higher is better.
    - `lr` is Adam's highest rate for the weights. By default it is found from the first gradients.
    - `resume` goes on with the run that `qmodel.curve` records, from its best state.
    - `distributed`: under `torch.distributed` every rank calls this with data of its own.
    - `on_best(qmodel)` is called at each better state, which it may `save`.

    What is learned is kept beside the float weights, so `qmodel.model` does not change.
    """
    given, qmodel = qmodel, unwrap(qmodel, "finetune")
    qmodel.simulation.require_calibration("finetune")
    _check(steps, loss, teacher, lr)
    check_metric(metric)
    data, ranks = as_batches(data), Ranks(qmodel.simulation.device, distributed)
    if resume and qmodel.curve is None:
        raise QuantizationError("This model has no run of finetune to resume. Leave out resume.")
    if steps is None and resume and qmodel.curve:
        steps = qmodel.curve.steps
    if steps is None:
        usual = _PASSES * (batches.count(data) or _MOST_STEPS)
        steps = round(ranks.mean([min(max(usual, _FEWEST_STEPS), _MOST_STEPS)])[0])
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(qmodel.simulation.device.type, enabled=False))
        if loss is None:  # the teacher has to draw what the model draws
            stack.enter_context(fixed_draws(node.op for node in qmodel.simulation.graph))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bittrue-")))
        for module in teacher.modules() if teacher else ():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        settings = Settings(steps, lr, on_best, progress, resume)
        objective = Objective(qmodel, loss, teacher)
        _run(qmodel, objective, data, metric, ranks, States(qmodel, folder), settings)
    return given.eval()


def _run(
    qmodel: QuantizedModel,
    objective: Objective,
    data: Any,
    metric: Metric | None,
    ranks: Ranks,
    states: States,
    settings: Settings,
) -> None:
    modes = {module: module.training for module in qmodel.modules()}
    told, interruption = (qmodel.quality, qmodel.curve), None
    states.store(GIVEN)
    try:
        split, checker = _held_back(qmodel.eval(), objective, data, metric, ranks, settings.steps)
        is_trained = objective.is_own_teacher and bool(qmodel.quantizers.extent.any())
        if ranks.mean([is_trained and not checker.first.quality().good])[0]:
            raise QuantizationError(
                "Training has changed this model's float weights, and without rounding they now "
                "compute something else. Pass the original float model as teacher, or a loss."
            )
        run = Run(qmodel, objective, checker, states, ranks, settings)
        try:
            run.train(split)
        except KeyboardInterrupt as error:
            interruption = error
        run.finish()
    except BaseException:
        states.restore(GIVEN)
        qmodel.quality, qmodel.curve = told
        for module, mode in modes.items():
            module.training = mode
        raise
    if interruption:
        raise interruption


def _held_back(
    qmodel: QuantizedModel,
    objective: Objective,
    data: Any,
    metric: Metric | None,
    ranks: Ranks,
    steps: int,
) -> tuple[Split, Checker]:
    """If none of the chosen batches is sound, others are taken."""
    faults: set[str] = set()
    for turn in range(_TURNS):
        held = objective.batches((split := Split(data, steps, turn)).held, "Held-back batch")
        faults |= (checker := Checker(qmodel, objective, held, metric, ranks)).faults
        if not ranks.mean([not checker.held])[0]:
            for fault in sorted(faults):
                message = f"A held-back batch {fault}, so it is dropped. Check the data."
                warnings.warn(message, QuantizationWarning, stacklevel=4)
            return split, checker
    raise QuantizationError(
        "The loss is NaN or infinite on every held-back batch, before any training. The model is "
        "unchanged. Check the data, the targets and the loss."
    )


def _check(steps: Any, loss: Any, teacher: Any, lr: Any) -> None:
    check_steps(steps)
    is_number = isinstance(lr, int | float) and not isinstance(lr, bool)
    if lr is not None and not (is_number and 0 < lr < math.inf):
        raise QuantizationError(f"lr={lr!r} is not usable. Give a number above 0, or leave it out.")
    if loss is not None and not callable(loss):
        raise QuantizationError(
            f"loss is a {type(loss).__name__}. Pass a function loss(output, batch), or leave it "
            "out to imitate the float model."
        )
    if teacher is not None and not isinstance(teacher, nn.Module):
        raise QuantizationError(
            f"teacher is a {type(teacher).__name__}. Pass a torch.nn.Module, or leave it out."
        )
