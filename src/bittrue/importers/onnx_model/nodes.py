"""The modules that stand for single nodes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.importers.onnx_model import known
from bittrue.importers.onnx_model.known import Known
from bittrue.importers.onnx_model.operators import CONVERTERS
from bittrue.importers.onnx_model.operators.table import Place

_RANKED = "Gather", "Clip", "Range"  # in these a number stands for a tensor with no axes only


def as_tensor(x: Any, place: Place) -> Any:
    return x.tensor(place) if isinstance(x, Known) else x


class Operation(nn.Module):
    """`held` has the node's constant inputs by position: small ones, and the names of others.

    `per_sample` are the positions of those that are written for a batch of one.
    """

    def __init__(self, kind: str, attributes: dict[str, Any], context: dict[str, int]) -> None:
        super().__init__()
        self.kind, self.attributes, self.context = kind, attributes, context
        self.held: dict[int, Known | str] = {}
        self.per_sample: tuple[int, ...] = ()

    def extra_repr(self) -> str:
        return self.kind.removeprefix("bittrue.")

    def forward(self, *given: Any, place: Place) -> Any:
        inputs = list(given)
        for position, value in sorted(self.held.items()):
            inputs.insert(position, getattr(self, value) if isinstance(value, str) else value)
        for position in self.per_sample if place.batch is not None else ():
            inputs[position] = _for_batch(inputs[position], self.kind, place)
        if (result := known.compute(self.kind, inputs, self.attributes)) is not None:
            return result
        converter = CONVERTERS[self.kind]
        names = [converter.name_of(position) for position in range(len(inputs))]
        pairs = list(zip(names, inputs, strict=True))
        ranks = [x.dim() for name, x in pairs if isinstance(x, Tensor) and name != "condition"]
        most = 0 if self.kind in _RANKED else max(ranks, default=-1)
        for position, (name, x) in enumerate(pairs):
            if x is not None and name in converter.plain:
                inputs[position] = x.tolist()
            elif name in converter.either and _is_number(x, most):
                inputs[position] = x.array.item()
            else:
                inputs[position] = as_tensor(x, place)
        wanted = converter.signature.parameters
        context = {k: v for k, v in {**self.context, "place": place}.items() if k in wanted}
        result = converter.function(*inputs, **self.attributes, **context)
        return result.to(place.dtype(pairs[0][1].dtype)) if self.kind == "Range" else result


def _is_number(x: Any, most_axes: int) -> bool:
    small = isinstance(x, Known) and x.array.size == 1 and x.array.ndim <= most_axes
    return small and x.dtype != torch.bool


def _for_batch(x: Any, kind: str, place: Place) -> Any:
    if kind == "Concat":
        x = as_tensor(x, place)
        return x.expand(place.batch, *x.shape[1:])
    first, *rest = x.tolist()
    return Known.of([place.batch if first == 1 else first * place.batch, *rest], x.dtype)


class BatchNorm(nn.BatchNorm2d):
    """For any number of axes. It follows the batches in training, as the original did."""

    def forward(self, x: Tensor, *, place: Place) -> Tensor:  # type: ignore[override]
        if self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        statistics = self.running_mean, self.running_var
        momentum = self.momentum or 0.0
        return F.batch_norm(
            x, *statistics, self.weight, self.bias, self.training, momentum, self.eps
        )
