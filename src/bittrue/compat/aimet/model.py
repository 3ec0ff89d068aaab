"""`sim.model`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import bittrue as bt
from bittrue.compat.aimet.definitions import QuantScheme
from bittrue.compat.aimet.quantizers import attach_quantizers
from bittrue.compat.facade import Facade
from bittrue.compat.recording import Recording
from bittrue.compat.refusals import refuse
from bittrue.compat.unknown_names import checked


class SimModel(Facade):
    def __init__(self, qmodel: bt.QuantizedModel, scheme: QuantScheme, percentile: float) -> None:
        attach_quantizers(qmodel, scheme)
        super().__init__(qmodel)
        self._scheme, self._percentile = scheme, percentile

    def _calibrate(self, run: Callable[[Any], Any]) -> None:
        training, self.training = self.training, False
        try:
            bt.calibrate(
                self.qmodel,
                lambda _: run(self),
                method=self._scheme.method,
                percentile=self._percentile,
                distributed=False,
                quantized_weights=True,
            )
        finally:
            self.training = training


@checked
@contextmanager
def compute_encodings(model: Any) -> Iterator[None]:
    """Calibrate `sim.model` on the batches that pass through it inside the block."""
    if not isinstance(model, SimModel):
        raise refuse("compute_encodings", "model", type(model).__name__, "Give sim.model")
    model.recording = recording = Recording()
    try:
        yield
    finally:
        model.recording = None
        model.qmodel.train(model.training)
    if not recording.calls:
        raise bt.QuantizationError(
            "compute_encodings has seen no data. Call sim.model on some batches inside the block."
        )
    model._calibrate(recording)
