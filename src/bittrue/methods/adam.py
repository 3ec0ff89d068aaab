"""Adam, for numbers whose sizes lie far apart: each element may have a unit of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from bittrue.errors import QuantizationError

_BETAS = 0.9, 0.99
_HALVED_FROM = 2**16  # elements, whose moments wait in bfloat16. It can follow betas this low


def check_steps(steps: int | None) -> None:
    if steps is not None and (type(steps) is not int or steps < 1):
        raise QuantizationError(f"steps={steps!r} is not usable. Give a whole number from 1 on.")


@dataclass(frozen=True)
class Leaf:
    value: Tensor
    units: tuple[Tensor, ...] = ()  # their product is what a rate of one moves it by

    def in_units(self, x: Tensor) -> Tensor:
        return reduce(torch.mul, self.units, x)


def _no_moments(value: Tensor) -> Tensor:
    dtype = torch.bfloat16 if value.numel() >= _HALVED_FROM else value.dtype
    return value.new_zeros(2, *value.shape, dtype=dtype)


class Adam:
    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves, self._steps = leaves, 0
        self._moments = [_no_moments(leaf.value) for leaf in leaves]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """What is computed in here has `gradients`."""
        had = [leaf.value.requires_grad for leaf in self.leaves]
        try:
            with torch.enable_grad():
                for leaf in self.leaves:
                    leaf.value.requires_grad_()
                yield
        finally:
            for leaf, flag in zip(self.leaves, had, strict=True):
                leaf.value.requires_grad_(flag)

    def gradients(self, loss: Tensor) -> list[Tensor]:
        values = [leaf.value for leaf in self.leaves]
        if not loss.requires_grad:
            return [torch.zeros_like(value) for value in values]
        return list(torch.autograd.grad(loss, values, materialize_grads=True))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rates: Sequence[float]) -> None:
        self._steps += 1
        first, second = (1 - beta**self._steps for beta in _BETAS)
        each = zip(self.leaves, self._moments, gradients, rates, strict=True)
        for leaf, moments, gradient, rate in each:
            mean, square = whole = moments.to(gradient.dtype)
            mean.lerp_(gradient, 1 - _BETAS[0])
            square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
            moments.copy_(whole)
            size = rate * second**0.5 / first
            leaf.value.addcdiv_(leaf.in_units(mean), square.sqrt().add_(1e-16), value=-size)
