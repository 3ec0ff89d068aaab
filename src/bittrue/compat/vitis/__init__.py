"""The calls of AMD's Vitis AI quantizer, `pytorch_nndct`."""

import sys

from bittrue.compat.unknown_names import lacking
from bittrue.compat.vitis import nn
from bittrue.compat.vitis.exports import dump_xmodel
from bittrue.compat.vitis.inspector import Inspector
from bittrue.compat.vitis.qat import QatProcessor
from bittrue.compat.vitis.quantizer import torch_quantizer

__all__ = ["Inspector", "QatProcessor", "dump_xmodel", "nn", "torch_quantizer"]
__getattr__ = lacking(__name__)
apis = sys.modules[f"{__name__}.apis"] = sys.modules[__name__]
