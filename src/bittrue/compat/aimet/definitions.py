"""AIMET's enumerations, and what each stands for here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

import bittrue as bt
from bittrue.compat.refusals import refuse
from bittrue.errors import suggest


class QuantScheme(Enum):
    post_training_tf = 1
    min_max = 1
    post_training_tf_enhanced = 2
    training_range_learning_with_tf_init = 3
    training_range_learning_with_tf_enhanced_init = 4
    training_range_learning = 5
    post_training_percentile = 6

    @classmethod
    def of(cls, scheme: Any) -> "QuantScheme":
        """From one of these, one of AIMET's own, or a name."""
        known = dict(cls.__members__)
        known |= {name.removeprefix("post_training_"): value for name, value in known.items()}
        name = getattr(scheme, "name", scheme)
        if not isinstance(name, str) or name not in known:
            raise bt.QuantizationError(
                f"quant_scheme={scheme!r} is unknown. {suggest(name, known)}"
            )
        return known[name]

    @property
    def method(self) -> Literal["auto", "minmax", "percentile"]:
        if "enhanced" in self.name:
            return "auto"
        return "percentile" if "percentile" in self.name else "minmax"

    @property
    def ranges(self) -> Literal["learned", "frozen"]:
        return "learned" if "learning" in self.name else "frozen"


class QuantizationDataType(Enum):
    undefined = 0
    int = 1
    float = 2


class QcQuantizeOpMode(Enum):
    PASSTHROUGH = 1
    ANALYSIS = 2
    ACTIVE = 3
    LEARN_ENCODINGS = 4

    @classmethod
    def of(cls, caller: str, mode: Any) -> "QcQuantizeOpMode":
        if (name := getattr(mode, "name", "")) not in cls.__members__:
            raise refuse(caller, "mode", mode, "Give a QcQuantizeOpMode")
        return cls[name]


# AIMET 1.x passed its options on to a C++ library through these.
MAP_QUANT_SCHEME_TO_PYMO = {scheme: scheme for scheme in QuantScheme}
MAP_ROUND_MODE_TO_PYMO = {mode: mode for mode in ("nearest", "stochastic")}


@dataclass
class QuantParams:
    weight_bw: int = 8
    act_bw: int = 8
    round_mode: str = "nearest"
    quant_scheme: QuantScheme | str = QuantScheme.post_training_tf_enhanced
    config_file: Any = None


@dataclass
class TfEncoding:
    """A quantizer's own encoding passes a change of `min`, `max` or `bw` on to the quantizer."""

    min: float = 0.0
    max: float = 0.0
    delta: float = 0.0
    offset: float = 0.0
    bw: int = 8
    _changed: Callable[[], None] | None = field(default=None, repr=False, compare=False)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("min", "max", "bw") and self._changed:
            self._changed()


def check_rounding(caller: str, rounding: Any) -> str:
    if rounding not in ("nearest", "stochastic", None):
        remedy = 'Give "nearest" or "stochastic" there, and the bits by keyword'
        raise refuse(caller, "rounding_mode", rounding, remedy)
    return rounding or "nearest"


def configure(caller: str, qmodel: bt.QuantizedModel, scheme: QuantScheme, rounding: Any) -> None:
    random = check_rounding(caller, rounding) == "stochastic"
    qmodel.configure_training(ranges=scheme.ranges, stochastic_rounding=random)


def require_integers(caller: str, option: str, data_type: Any) -> None:
    if data_type is not int and getattr(data_type, "name", data_type) != "int":
        raise refuse(caller, option, data_type, "Only integers are simulated")
