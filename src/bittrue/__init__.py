"""Quantize a PyTorch model so that the device computes the numbers that you measured."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bittrue.errors import QuantizationError, QuantizationWarning

if TYPE_CHECKING:
    from bittrue.algorithms.equalization import equalize
    from bittrue.algorithms.mixed_precision import mix_precision
    from bittrue.algorithms.recipe import quantize
    from bittrue.algorithms.reconstruction import adaround, correct_bias
    from bittrue.analysis.diagnosis import analyze
    from bittrue.analysis.inspection import inspect
    from bittrue.exporting import export
    from bittrue.importers import load_encodings
    from bittrue.importers.onnx_model import from_onnx
    from bittrue.simulation.calibration.ranges import calibrate
    from bittrue.simulation.encodings.encoding import Encoding
    from bittrue.simulation.model import QuantizedModel
    from bittrue.simulation.preparation import prepare
    from bittrue.simulation.storage.checkpoint import load, save
    from bittrue.targets import Target
    from bittrue.training.batch_norm import reestimate_batch_norm
    from bittrue.training.gradboost import GradBoost
    from bittrue.training.oscillation import oscillation_penalty
    from bittrue.verification.comparison import verify

# Imported on first use, so that `bittrue --help` does not wait for torch.
_HOMES = {
    "Encoding": "simulation.encodings.encoding",
    "GradBoost": "training.gradboost",
    "QuantizedModel": "simulation.model",
    "Target": "targets",
    "adaround": "algorithms.reconstruction",
    "analyze": "analysis.diagnosis",
    "calibrate": "simulation.calibration.ranges",
    "correct_bias": "algorithms.reconstruction",
    "equalize": "algorithms.equalization",
    "export": "exporting",
    "from_onnx": "importers.onnx_model",
    "inspect": "analysis.inspection",
    "load": "simulation.storage.checkpoint",
    "load_encodings": "importers",
    "mix_precision": "algorithms.mixed_precision",
    "oscillation_penalty": "training.oscillation",
    "prepare": "simulation.preparation",
    "quantize": "algorithms.recipe",
    "reestimate_batch_norm": "training.batch_norm",
    "save": "simulation.storage.checkpoint",
    "verify": "verification.comparison",
}

__all__ = [
    "Encoding",
    "GradBoost",
    "QuantizationError",
    "QuantizationWarning",
    "QuantizedModel",
    "Target",
    "adaround",
    "analyze",
    "calibrate",
    "correct_bias",
    "equalize",
    "export",
    "from_onnx",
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
