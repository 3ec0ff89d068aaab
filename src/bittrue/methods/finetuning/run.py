"""One run of `finetune`: its steps, and the state that it ends in."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bittrue.errors import QuantizationWarning
from bittrue.methods.finetuning.checks import Checker, States, is_better
from bittrue.methods.finetuning.corrections import Corrections, open_up, settle
from bittrue.methods.finetuning.held_back import Split
from bittrue.methods.finetuning.objective import Batch, Objective
from bittrue.methods.finetuning.ranks import Ranks
from bittrue.methods.finetuning.schedule import Schedule
from bittrue.methods.measures import Measures
from bittrue.model.curve import Curve
from bittrue.model.quantized_model import Improvement, QuantizedModel
from bittrue.quantized.weights import Extremes
from bittrue.terminal import progress as progress_bar
from bittrue.training.guard import train_step
from bittrue.training.run import TrainingRun, TrainingSettings

GIVEN, _BEST = "given", "best"
_CHECKS = 10
_REACH, _OWN_LOSS_REACH = 9.0, 2.0  # see `Schedule`. Much of a task's loss cannot be removed
_HINTS = 2.0  # what the inner results count, against the outputs


@dataclass(frozen=True)
class Settings:
    steps: int
    lr: float | None
    on_best: Callable[[QuantizedModel], object] | None
    progress: bool | None
    resume: bool


@dataclass
class Run:
    qmodel: QuantizedModel
    objective: Objective
    checker: Checker
    states: States
    ranks: Ranks
    settings: Settings

    def __post_init__(self) -> None:
        qmodel, past = self.qmodel, self.qmodel.curve if self.settings.resume else None
        self._given = self.checker(past.best.step if past else 0)
        earlier = [x for x in past.checks if x.step < self._given.step] if past else []
        self._checks = [*earlier, self._given]
        self._extremes: Extremes = {}
        self._was = qmodel.quality, qmodel.quantizers.mode, qmodel.quantizers.weight_offset.dtype

    @property
    def _curve(self) -> Curve:
        return Curve(self.settings.steps, tuple(self._checks))

    def train(self, split: Split) -> None:
        qmodel, steps, start = self.qmodel, self.settings.steps, self._given.step
        open_up(qmodel)
        self.ranks.take_first(qmodel.quantizers.state_dict().values())
        samples = [batch.sample for batch in self.checker.held]
        corrections = Corrections(qmodel, samples, self.settings.lr is not None, self.ranks)
        reach = _REACH if self.objective.only_distils else _OWN_LOSS_REACH
        schedule = Schedule(steps, self.settings.lr, reach)
        stream = self.objective.batches(split.stream(start), "Training batch")
        checked = {math.ceil(steps * (index + 1) / _CHECKS) for index in range(_CHECKS)}
        shown = self.settings.progress if self.ranks.is_first else False
        with progress_bar("Fine-tuning", max(steps - start, 0), shown) as advance:
            for step in range(start, steps):
                batch = next(stream, None)
                if self.ranks.mean([batch is None])[0] or batch is None:
                    raise split.ran_out(step - start)
                self._step(batch, step, corrections, schedule)
                if step + 1 == schedule.settling:
                    settle(qmodel)
                if step + 1 in checked:
                    self._judge(step + 1)
                advance()

    def _gradients(
        self, batch: Batch, corrections: Corrections, pull: float
    ) -> tuple[list[Tensor], Tensor, bool]:
        """Also the loss, and whether the guard has reported the batch."""
        qmodel, sample, hints = self.qmodel, batch.sample, self.objective.hints(batch)
        expected = self.objective.expected(batch, hints.teach)
        parts = qmodel.simulation.training_program(sample.graph), qmodel.model, qmodel.quantizers
        with corrections.learning():
            run = TrainingRun(
                *parts, TrainingSettings(), sample.inputs, hints.compare, self._extremes
            )
            actual = train_step(run, sample.inputs, None, follows=False)
            total = loss = self.objective(batch, expected, actual)
            if hints.losses:
                inner = torch.stack(hints.losses).sum()
                total = loss + _HINTS * self._given.loss * (inner + 1e-30).log()
            gradients = [g.contiguous() for g in corrections.adam.gradients(total)]
        corrections.dampen(run, pull)
        is_void = not loss.isfinite() and any(
            torch.is_tensor(y) and y.isnan().any() for y in actual
        )
        return gradients, loss.detach(), bool(is_void)

    def _step(self, batch: Batch, step: int, corrections: Corrections, schedule: Schedule) -> None:
        gradients, loss, is_reported = self._gradients(batch, corrections, schedule.pull(step))
        slope, value = torch.stack([corrections.slope(gradients), loss]).tolist()
        if is_sound := math.isfinite(slope + value):
            share = schedule.weight(slope)
            gradients = gradients if share == 1 else [g.mul_(share) for g in gradients]
        else:
            gradients, slope, value = [g.zero_() for g in gradients], 0.0, 0.0
        if not (is_sound or is_reported):
            warnings.warn(
                f"Training batch {step} has a loss or a gradient that is NaN or infinite, so it is "
                "dropped. Check the targets and the loss function.",
                QuantizationWarning,
                stacklevel=5,
            )
        self.ranks.add_up(gradients)
        any_sound, slope, value = self.ranks.mean([is_sound, slope, value])
        if any_sound:
            corrections.step(gradients, schedule.rate(step, value, slope))

    def _judge(self, step: int) -> None:
        check = self.checker(step)
        if kept := is_better(check, self._curve.best):
            self.states.store(_BEST)
        self._checks.append(replace(check, kept=kept))
        if kept and self.settings.on_best:
            self.qmodel.quality, self.qmodel.curve = None, self._curve
            self.settings.on_best(self.qmodel)

    def finish(self) -> None:
        """Take the best state, in the form that a model is stored in."""
        qmodel, last, (quality, mode, dtype) = self.qmodel, Measures(), self._was
        if kept := (best := self._curve.best) is not self._given:
            self.states.restore(_BEST)
            settle(qmodel, dtype)
            qmodel.quantizers.set_mode(mode)
            qmodel.quantizers.recentring_state = 0, 0  # batch norm has kept its statistics
            kept = is_better(self.checker(best.step, last), self._given)
        if kept:
            quality = last.quality() if self.objective.only_distils else None
        else:
            self.states.restore(GIVEN)
            self._checks = [
                replace(x, kept=x.step <= self._given.step and x.kept) for x in self._checks
            ]
        qmodel.quality, qmodel.curve = quality, self._curve
        if self.objective.only_distils:
            before = self.checker.first.score()
            after = last.score() if last.each else before
            qmodel.improvements += (Improvement("finetune", kept, before, after),)
