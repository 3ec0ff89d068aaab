"""Quantize a PyTorch model so that the device computes the numbers that you measured."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bittrue.errors import QuantizationError, QuantizationWarning

if TYPE_CHECKING:
    from bittrue.analysis.diagnosis import Analysis, analyze
    from bittrue.analysis.inspection import Inspection, inspect
    from bittrue.calibration.ranges import calibrate
    from bittrue.exporting.formats import export
    from bittrue.importers import load_encodings
    from bittrue.importers.onnx_model import from_onnx
    from bittrue.importers.tflite_model import from_tflite
    from bittrue.methods.adaround.learning import adaround
    from bittrue.methods.batch_norm import reestimate_batch_norm
    from bittrue.methods.cross_layer_equalization import equalize
    from bittrue.methods.finetuning.finetune import finetune
    from bittrue.methods.mixed_precision import mix_precision
    from bittrue.methods.oscillation import oscillation_penalty
    from bittrue.methods.reconstruction import correct_bias
    from bittrue.model.curve import Curve
    from bittrue.model.encodings.editing import Encodings
    from bittrue.model.encodings.encoding import Encoding
    from bittrue.model.preparation import prepare
    from bittrue.model.quality import Quality
    from bittrue.model.quantized_model import Improvement, QuantizedModel
    from bittrue.model.storage.checkpoint import load, save
    from bittrue.quantizing.one_call import quantize
    from bittrue.targets import Target
    from bittrue.training.gradboost import GradBoost
    from bittrue.verification.comparison import verify
    from bittrue.verification.result import Verification

# Imported on first use, so that `bittrue --help` does not wait for torch.
_HOMES = {
    "Analysis": "analysis.diagnosis",
    "Curve": "model.curve",
    "Encoding": "model.encodings.encoding",
    "Encodings": "model.encodings.editing",
    "GradBoost": "training.gradboost",
    "Improvement": "model.quantized_model",
    "Inspection": "analysis.inspection",
    "Quality": "model.quality",
    "QuantizedModel": "model.quantized_model",
    "Target": "targets",
    "Verification": "verification.result",
    "adaround": "methods.adaround.learning",
    "analyze": "analysis.diagnosis",
    "calibrate": "calibration.ranges",
    "correct_bias": "methods.reconstruction",
    "equalize": "methods.cross_layer_equalization",
    "export": "exporting.formats",
    "finetune": "methods.finetuning.finetune",
    "from_onnx": "importers.onnx_model",
    "from_tflite": "importers.tflite_model",
    "inspect": "analysis.inspection",
    "load": "model.storage.checkpoint",
    "load_encodings": "importers",
    "mix_precision": "methods.mixed_precision",
    "oscillation_penalty": "methods.oscillation",
    "prepare": "model.preparation",
    "quantize": "quantizing.one_call",
    "reestimate_batch_norm": "methods.batch_norm",
    "save": "model.storage.checkpoint",
    "verify": "verification.comparison",
}

__all__ = [
    "Analysis",
    "Curve",
    "Encoding",
    "Encodings",
    "GradBoost",
    "Improvement",
    "Inspection",
    "Quality",
    "QuantizationError",
    "QuantizationWarning",
    "QuantizedModel",
    "Target",
    "Verification",
    "adaround",
    "analyze",
    "calibrate",
    "correct_bias",
    "equalize",
    "export",
    "finetune",
    "from_onnx",
    "from_tflite",
    "inspect",
    "load",
    "load_encodings",
    "mix_precision",
    "oscillation_penalty",
    "prepare",
    "quantize",
    "reestimate_batch_norm",
    "save",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bittrue' has no attribute {name!r}")
    return getattr(import_module(f"bittrue.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
