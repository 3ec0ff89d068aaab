"""Modules that models for AMD's QAT are written with. Here a model needs none of them."""

import sys

from torch import nn

from bittrue.compat.unknown_names import lacking
from bittrue.compat.vitis.nn import functional

__all__ = ["DeQuantStub", "QuantStub", "functional"]
__getattr__ = lacking(__name__)
modules = sys.modules[f"{__name__}.modules"] = sys.modules[__name__]


class QuantStub(nn.Identity):
    """The whole model is quantized, wherever the stubs stand."""


class DeQuantStub(nn.Identity):
    pass
