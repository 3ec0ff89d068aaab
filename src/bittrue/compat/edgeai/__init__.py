"""The calls of TI's edgeai `xnn`."""

import sys

from bittrue.compat.edgeai import quantize
from bittrue.compat.edgeai.quantize import QuantCalibrateModule, QuantTrainModule
from bittrue.compat.unknown_names import lacking

__all__ = ["QuantCalibrateModule", "QuantTrainModule"]
__getattr__ = lacking(__name__)
xnn = sys.modules[__name__]
quantization = quantize  # its name in later releases
