"""Small constant tensors that stay on their device. Copying one there makes a GPU wait."""

from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=512)
def kept_on_device(
    make: Callable[..., Tensor], device: torch.device, *arguments: Hashable
) -> Tensor:
    """`make(*arguments)` on `device`. It is shared, and must not be changed."""
    with torch.inference_mode(False):
        value = make(*arguments)
        return (
            value.pin_memory().to(device, non_blocking=True)
            if device.type == "cuda"
            else value.to(device)
        )


def indices(values: list[int], device: torch.device) -> Tensor:
    return kept_on_device(_long, device, tuple(values))


def _long(values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.long)
