"""Quantize a PyTorch model so that the device computes the numbers that you measured."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bittrue.errors import QuantizationError, QuantizationWarning

if TYPE_CHECKING:
    from bittrue.algorithms.recipe import quantize
    from bittrue.exporters import export
    from bittrue.runtimes.verification import verify
    from bittrue.simulation.calibration import calibrate
    from bittrue.simulation.checkpoint import load, save
    from bittrue.simulation.model import QuantizedModel
    from bittrue.simulation.preparation import prepare
    from bittrue.targets import Target

# Imported on first use, so that `bittrue --help` does not wait for torch.
_HOMES = {
    "QuantizedModel": "simulation.model",
    "Target": "targets",
    "calibrate": "simulation.calibration",
    "export": "exporters",
    "load": "simulation.checkpoint",
    "prepare": "simulation.preparation",
    "quantize": "algorithms.recipe",
    "save": "simulation.checkpoint",
    "verify": "runtimes.verification",
}

__all__ = [
    "QuantizationError",
    "QuantizationWarning",
    "QuantizedModel",
    "Target",
    "calibrate",
    "export",
    "load",
    "prepare",
    "quantize",
    "save",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bittrue' has no attribute {name!r}")
    return getattr(import_module(f"bittrue.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
