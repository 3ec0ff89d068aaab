"""The tensors of one run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from bittrue.ir.values import Value


@dataclass
class Values:
    """Codes are held centred, as whole float32 numbers, for which PyTorch's kernels are fastest."""

    held: dict[str, Any]
    device: torch.device

    def __getitem__(self, value: Value) -> Any:
        return value.data if value.is_constant else self.held[value.name]

    def __setitem__(self, value: Value, result: Any) -> None:
        self.held[value.name] = result

    def real(self, value: Value) -> Any:
        return value.type.dequantize(self[value]) if value.type else self[value]

    def copy(self) -> "Values":
        return Values(dict(self.held), self.device)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.held.pop(name, None)


Kernel = Callable[[Values], Any]
