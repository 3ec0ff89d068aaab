"""The calls of Qualcomm's AIMET."""

from bittrue.compat.aimet.definitions import (
    QcQuantizeOpMode,
    QuantizationDataType,
    QuantScheme,
    TfEncoding,
)
from bittrue.compat.aimet.quantsim import (
    QuantizationSimModel,
    load_checkpoint,
    load_encodings_to_sim,
    save_checkpoint,
)
from bittrue.compat.aimet.recurrent import QcQuantizeRecurrent

__all__ = [
    "QcQuantizeOpMode",
    "QcQuantizeRecurrent",
    "QuantScheme",
    "QuantizationDataType",
    "QuantizationSimModel",
    "TfEncoding",
    "load_checkpoint",
    "load_encodings_to_sim",
    "save_checkpoint",
]
