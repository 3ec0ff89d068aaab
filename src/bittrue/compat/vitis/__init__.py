"""The calls of AMD's Vitis AI quantizer, `pytorch_nndct.apis`."""

from bittrue.compat.vitis.inspector import Inspector
from bittrue.compat.vitis.quantizer import torch_quantizer

__all__ = ["Inspector", "torch_quantizer"]
