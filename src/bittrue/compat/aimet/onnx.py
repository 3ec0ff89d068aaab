"""`aimet_torch.onnx`."""

from bittrue.compat.aimet.exports import export
from bittrue.compat.unknown_names import lacking

__all__ = ["export"]
__getattr__ = lacking(__name__)
