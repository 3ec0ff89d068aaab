"""Trying overrides on a twin of the model, before they are offered."""

from dataclasses import dataclass, replace
from typing import Any

from bittrue.errors import QuantizationError
from bittrue.methods.escalation import change_options
from bittrue.methods.judging import Judge
from bittrue.methods.reconstruction import reconstruct
from bittrue.methods.samples import Sample, seeded, snapshot, updated
from bittrue.model.quantized_model import QuantizedModel, twin_of

_LEAST_GAIN_DB = 0.5


@dataclass(frozen=True)
class Trial:
    """The judge's SQNR in dB, without the overrides and with them."""

    before: float
    after: float | None  # None if they give no model

    @property
    def helps(self) -> bool:
        return self.after is not None and self.after > self.before + _LEAST_GAIN_DB

    def __str__(self) -> str:
        if self.after is None:
            return "The overrides that the worst tensors call for do not go together."
        tried = f"from {self.before:.1f} to {self.after:.1f} dB"
        if self.helps:
            return f"Tried together, these overrides take the outputs {tried}."
        return f"Overrides for the worst tensors took the outputs {tried}, so none is offered."


def tried(qmodel: QuantizedModel, samples: list[Sample], overrides: dict[str, Any]) -> Trial:
    setup = qmodel.simulation.setup
    with seeded(qmodel):
        twin = twin_of(qmodel, setup.variants.main, qmodel.target, setup.options)
        twin.simulation.adopt(setup.options, setup.plan)
        twin.quantizers.load_state_dict(snapshot(qmodel))
        judge = Judge(twin, samples)
        before = judge()
        try:
            change_options(twin, replace(setup.options, overrides=overrides), samples)
            if qmodel.quantizers.corrected_weights.any():
                reconstruct(twin, updated(twin, samples), None, False)
            return Trial(before, judge())
        except QuantizationError:
            return Trial(before, None)
