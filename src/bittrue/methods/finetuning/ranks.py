"""What the processes of one run tell each other. Alone, a process is its own only rank."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from bittrue.training.guard import is_distributed


class Ranks:
    def __init__(self, device: torch.device, distributed: bool) -> None:
        self._device = device
        self.count = dist.get_world_size() if distributed and is_distributed() else 1
        self.is_first = self.count == 1 or dist.get_rank() == 0

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        pending = [dist.all_reduce(x, async_op=True) for x in tensors if self.count > 1]
        for work in pending:
            work.wait()

    def mean(self, values: Sequence[float]) -> list[float]:
        if self.count == 1:
            return list(values)
        self.add_up([total := torch.tensor(values, dtype=torch.float64, device=self._device)])
        return (total / self.count).tolist()

    def take_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            dist.broadcast(tensor, 0)
