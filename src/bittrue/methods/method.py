"""What a post-training method is, and what the methods of one call share."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from bittrue.calibration.observation import Statistics
from bittrue.calibration.ranges import apply_statistics
from bittrue.methods.samples import Sample
from bittrue.model.quantized_model import Improvement, QuantizedModel
from bittrue.numerics import ranges


@dataclass
class Job:
    qmodel: QuantizedModel
    samples: list[Sample]
    fitting: list[Sample]  # those of them that are not held back for the judge
    statistics: Statistics  # of calibration. A method that rescales tensors replaces them
    is_thorough: bool
    range_method: ranges.Method
    percentile: float
    progress: bool | None
    tried: list[Improvement] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)  # what one method works out for another

    @property
    def has_narrow_weights(self) -> bool:
        return any(weight.format.bits < 8 for weight in self.qmodel.plan.weights.values())

    def set_ranges(self) -> None:
        apply_statistics(self.qmodel, self.statistics, self.range_method, self.percentile)


class Method:
    """It is made when its turn comes, and undone unless it helps on the held-back samples."""

    name: ClassVar[str]  # in `qmodel.improvements`
    is_judged: ClassVar[bool] = True

    def __init__(self, job: Job) -> None:
        self.job, self.qmodel = job, job.qmodel

    def applies(self) -> bool:
        return True

    def run(self) -> None:
        raise NotImplementedError

    def may_appeal(self) -> bool:
        """Whether a narrow loss is judged again with float weights.

        Their noise, most of which rounding removes later, can hide what a change gains.
        """
        return False
