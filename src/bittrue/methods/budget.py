"""What the closed loop aims at: the judge's own figures, or the drop that the user has allowed."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bittrue.errors import QuantizationError, advice
from bittrue.methods.judging import Judge
from bittrue.model.quantized_model import QuantizedModel

Metric = Callable[[Any], float]
_LEAST_STEP_DB, _MOST_STEP_DB = 3.0, 10.0


class BudgetError(QuantizationError):
    """No model that `quantize` found is within `max_drop` of float."""

    nearest: QuantizedModel


class UncountedBudget(QuantizationError):
    """There is no metric, and no output whose agreement with float could stand for one."""


class Goal:
    """The judge's own aim for each output."""

    is_stated, rounds = False, 3

    @property
    def is_met(self) -> bool:
        """Whether a stated one was, when it was last asked."""
        return False

    def require_a_count(self, judge: Judge) -> None:
        """Raise, before any search, if it cannot be told whether this is met."""

    def shortfall(self, judge: Judge) -> float:
        """The dB by which the noise should fall, for the model as the judge last saw it."""
        return -judge.margin

    def check(self) -> None:
        """Raise if the result may not be used."""


def check_metric(metric: Any) -> None:
    if metric is not None and not callable(metric):
        raise QuantizationError(
            f"metric is a {type(metric).__name__}. Pass a function that takes a model and returns "
            "a number, higher being better."
        )


def check_budget(metric: Any, max_drop: Any) -> None:
    check_metric(metric)
    if metric is not None and max_drop is None:
        raise QuantizationError(
            "quantize has a metric, but no max_drop to hold it to. Give the drop that you allow, "
            "in the metric's own units."
        )
    is_number = isinstance(max_drop, int | float) and not isinstance(max_drop, bool)
    if max_drop is not None and not (is_number and 0 <= max_drop < math.inf):
        raise QuantizationError(f"max_drop={max_drop!r} is not usable. Give a number from 0 on.")


def scored(metric: Metric, model: nn.Module, which: str) -> float:
    with torch.no_grad():
        value = metric(model)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise QuantizationError(
            f"The metric gives {value!r:.80} for the {which} model. Return one number."
        ) from None


class Budget(Goal):
    """With no metric, it counts points of agreement with float on the held-back samples."""

    is_stated, rounds = True, 10

    def __init__(self, qmodel: QuantizedModel, metric: Metric | None, max_drop: float) -> None:
        self._qmodel, self._metric, self._max_drop = qmodel, metric, max_drop
        self._least = self._drop = math.inf
        self._float = 100.0 if metric is None else scored(metric, qmodel.model, "float")
        if not math.isfinite(self._float):
            raise QuantizationError(
                f"The metric gives {self._float} for the float model. Return a finite number."
            )

    @property
    def is_met(self) -> bool:
        return self._drop <= self._max_drop + 1e-9

    def _agreement(self, judge: Judge) -> float:
        found = [x.agreement for x in judge.quality.outputs if x.agreement is not None]
        if not found:
            raise UncountedBudget(
                "max_drop counts points of agreement with float's choices, and no output of this "
                "model has scores to choose by. Pass a metric too."
            )
        return 100 * min(found)

    def require_a_count(self, judge: Judge) -> None:
        if self._metric is None:
            self._agreement(judge)

    def shortfall(self, judge: Judge) -> float:
        if self._metric is None:
            value = self._agreement(judge)
        else:
            value = scored(self._metric, self._qmodel, "quantized")
        self._drop = math.inf if math.isnan(value) else self._float - value
        self._least = min(self._least, self._drop)
        if self.is_met:
            return 0.0
        # Most metrics fall in step with the noise's energy.
        step = 10 * math.log10(self._drop / (self._max_drop + 1e-30))
        return min(max(step, _LEAST_STEP_DB), _MOST_STEP_DB)

    def check(self) -> None:
        if not self.is_met:
            what = "the metric" if self._metric else "the agreement with float"
            error = BudgetError(
                f"No model is within {advice('max_drop=', '--max-drop ')}{self._max_drop:g} of "
                f"float, for which {what} is {self._float:.6g}. The best reached "
                f"{self._float - self._least:.6g}, a drop of {self._least:.3g}. Allow that much, "
                "calibrate on more data, or train with quantization."
            )
            error.nearest = self._qmodel
            raise error
