"""Working through a large weight a few rows at a time, so that no second copy of it is made."""

from collections.abc import Iterator

from torch import Tensor


def spans(weight: Tensor, elements: int = 2**19) -> Iterator[slice]:
    step = elements // max(weight.shape[1:].numel(), 1) + 1
    return (slice(start, start + step) for start in range(0, max(len(weight), 1), step))
