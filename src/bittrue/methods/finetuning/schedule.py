"""The learning rate of `finetune`, its pull against oscillation, and how much each batch counts."""

import math

_PULL = 0.003, 0.5  # over the rate, at the first step and when the weights settle
_SETTLES_AT = 0.8  # of the steps. Weights then stop flipping, and the rest adapts to their codes
_WARM_UP = 10  # steps, whose batches choose the rate
_FASTEST = 0.06  # in the units of `Corrections`
_LONG_RUN = 1000  # steps. A shorter one cannot repair what the full rate stirs up
_USUAL_SLOPES = 2.0  # a batch whose gradient is larger counts as if it were not


class Schedule:
    """The highest rate is the one at which a step would remove `reach` times the loss, if the loss
    were linear. That follows the noise of the model at hand, whatever its size and widths.
    """

    def __init__(self, steps: int, rate: float | None, reach: float) -> None:
        self._steps, self._rate, self._reach = steps, rate, reach
        self._share = min(steps / _LONG_RUN, 1) ** 0.25
        self._seen, self._losses, self._slopes, self._usual = 0, 0.0, 0.0, 0.0
        self._last = 0.0  # rate
        self.settling = max(round(_SETTLES_AT * steps), 1)

    def rate(self, step: int, loss: float, slope: float) -> float:
        if self._seen < _WARM_UP:
            self._seen += 1
            self._losses, self._slopes = self._losses + abs(loss), self._slopes + slope
        found = self._share * min(self._reach * self._losses / (self._slopes + 1e-30), _FASTEST)
        decay = (1 + math.cos(math.pi * step / self._steps)) / 2
        self._last = (self._rate or found) * self._seen / _WARM_UP * decay
        return self._last

    def pull(self, step: int) -> float:
        """It grows, as in Nagel and others (arXiv 2203.11086), so that early steps are free."""
        share = min(step / self.settling, 1)
        return self._last * _PULL[0] ** (1 - share) * _PULL[1] ** share

    def weight(self, slope: float) -> float:
        """What multiplies this batch's gradient."""
        share = min(_USUAL_SLOPES * self._usual / slope, 1.0) if self._usual and slope else 1.0
        self._usual += (share * slope - self._usual) * (0.1 if self._usual else 1.0)
        return share
