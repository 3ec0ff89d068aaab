"""Scripts that train a model without calibrating it first."""

from collections.abc import Callable
from typing import Any

from bittrue.compat.facade import Facade, refuse_tracing
from bittrue.compat.recording import Recording


class FirstBatch:
    """Sets the ranges from the first training batch, and until then from any first batch."""

    def __init__(self) -> None:
        self._provisional = False  # whether the ranges come from an evaluation batch

    def see(self, model: Facade, calibrate: Callable[[Recording], Any], *call: Any) -> None:
        refuse_tracing()
        if not model.qmodel.calibrated or (self._provisional and model.training):
            (batch := Recording()).add(*call)
            calibrate(batch)
            self._provisional = not model.training
