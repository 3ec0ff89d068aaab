"""Functions as modules."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from bittrue.compat.unknown_names import lacking

__getattr__ = lacking(__name__)


def _module(name: str, function: Callable[..., Any]) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return type(name, (nn.Module,), {"forward": forward, "__module__": __name__})


Add = _module("Add", torch.add)
AddScalar = _module("AddScalar", torch.add)
Cat = _module("Cat", torch.cat)
Clamp = _module("Clamp", torch.clamp)
Interpolate = _module("Interpolate", F.interpolate)
Matmul = _module("Matmul", torch.matmul)
Max = _module("Max", torch.max)
Mean = _module("Mean", torch.mean)
Mul = _module("Mul", torch.mul)
Pad = _module("Pad", F.pad)
Softmax = _module("Softmax", F.softmax)
Sqrt = _module("Sqrt", torch.sqrt)
Sub = _module("Sub", torch.sub)
Sum = _module("Sum", torch.sum)
Transpose = _module("Transpose", torch.transpose)
Upsample = _module("Upsample", F.interpolate)
