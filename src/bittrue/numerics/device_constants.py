"""Small constant tensors that stay on their device. Copying one there makes a GPU wait."""

from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_COPIES = WeakTensorKeyDictionary()


@lru_cache(maxsize=512)
def kept_on_device(
    make: Callable[..., Tensor], device: torch.device, *arguments: Hashable
) -> Tensor:
    """`make(*arguments)` on `device`. It is shared, and must not be changed."""
    with torch.inference_mode(False):
        return _sent(make(*arguments), device)


def kept_copy(value: Tensor, device: torch.device) -> Tensor:
    """The same for a tensor that never changes. Its copy lasts as long as it does."""
    if value.device == device:
        return value
    if (copy := _COPIES.get(value)) is None or copy.device != device:
        with torch.inference_mode(False):
            copy = _COPIES[value] = _sent(value, device)
    return copy


def _sent(value: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and value.is_cpu:
        return value.contiguous().pin_memory().to(device, non_blocking=True)
    return value.to(device)


def indices(values: list[int], device: torch.device) -> Tensor:
    return kept_on_device(_long, device, tuple(values))


def _long(values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.long)
