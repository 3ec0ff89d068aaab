"""Numbers that stand in for random ones while a file is compared with the model."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DRAWN = "randn_like", "rand_like"
_COUNT = 65_521  # a prime, so that the rows of a tensor differ


@cache
def table(kind: str) -> Tensor:
    """A tensor of any size is filled with this, over and over."""
    draw, seeded = getattr(torch, kind.removesuffix("_like")), torch.Generator().manual_seed(0)
    return draw(_COUNT, generator=seeded, dtype=torch.float32, device="cpu")


class _FixedDraws(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if (kind := getattr(function, "__name__", "").partition(".")[0]) not in DRAWN:
            return result
        places = torch.arange(result.numel(), device="cpu") % _COUNT
        return table(kind)[places].view(result.shape).to(result)


def fixed_draws(ops: Iterable[str]) -> Any:
    """A context in which each run of these operations draws the same numbers."""
    return nullcontext() if set(DRAWN).isdisjoint(ops) else _FixedDraws()
