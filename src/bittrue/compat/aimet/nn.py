"""`aimet_torch.nn`."""

from bittrue.compat.aimet.model import compute_encodings
from bittrue.compat.unknown_names import lacking

__all__ = ["compute_encodings"]
__getattr__ = lacking(__name__)
