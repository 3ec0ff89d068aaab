"""What a post-training method is, and what the methods of one call share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar

from bittrue.calibration.observation import Statistics
from bittrue.calibration.ranges import apply_statistics
from bittrue.methods.judging import Judge
from bittrue.methods.remedies import Rung
from bittrue.methods.samples import Sample, observed, updated
from bittrue.model.quantized_model import Improvement, QuantizedModel
from bittrue.numerics import ranges

_AMPLE_DB = 3.0


@dataclass
class Job:
    qmodel: QuantizedModel
    _samples: list[Sample]
    _fitting: list[Sample]
    statistics: Statistics  # of calibration. A method that rescales tensors replaces them
    is_thorough: bool
    range_method: ranges.Method
    percentile: float
    progress: bool | None
    free: Collection[Rung] = ()  # what the user has left for `quantize` to raise
    fits: Callable[[], bool] = lambda: True  # whether the file is within its limits of memory
    rounds_weights: bool = True
    judge: Judge | None = None
    tried: list[Improvement] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)  # what one method works out for another

    def __post_init__(self) -> None:
        self.calibration = self.qmodel.plan.grids, self.statistics

    @property
    def samples(self) -> list[Sample]:
        return updated(self.qmodel, self._samples)

    @property
    def fitting(self) -> list[Sample]:
        """Those that are not held back for the judge."""
        return updated(self.qmodel, self._fitting)

    @property
    def has_narrow_weights(self) -> bool:
        return any(weight.format.bits < 8 for weight in self.qmodel.plan.weights.values())

    @property
    def is_ample(self) -> bool:
        """Whether it scales its tokens and is well past its aim. Dear methods then gain 1 dB."""
        if self.is_thorough or self.has_narrow_weights or self.judge is None:
            return False
        return self.qmodel.simulation.setup.options.per_token and self.judge.margin > _AMPLE_DB

    def set_ranges(self) -> None:
        apply_statistics(self.qmodel, self.statistics, self.range_method, self.percentile)

    def observe(self) -> None:
        """Calibrate for a new plan. What it shares with the last has seen all of the data."""
        plan, (grids, old) = self.qmodel.plan, self.calibration
        self.statistics = new = observed(self.qmodel, self.samples)
        for key, grid in plan.grids.items():
            if grids.get(key) == grid and not self.qmodel.quantizers.factors(grid.scaling):
                new.histograms[key] = old.histograms[key]
        for key, extremes in old.channels.items():
            if key in new.channels and new.channels[key].shape == extremes.shape:
                new.widen(key, extremes)
        self.set_ranges()


class Method:
    """It is made when its turn comes, and undone unless it helps on the held-back samples."""

    name: ClassVar[str]  # in `qmodel.improvements`
    is_judged: ClassVar[bool] = True

    def __init__(self, job: Job) -> None:
        self.job, self.qmodel = job, job.qmodel

    @property
    def detail(self) -> str:
        """What it has done to the model, and what that costs."""
        return ""

    def applies(self) -> bool:
        return True

    def run(self) -> None:
        raise NotImplementedError

    def may_appeal(self) -> bool:
        """Whether a loss is judged again without the mean error, and with float weights.

        Rounding removes most of both later, and they can hide what a change gains.
        """
        return False
