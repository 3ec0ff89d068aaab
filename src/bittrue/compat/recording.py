"""Keeping the batches that a script passes through a model, to calibrate on them afterwards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bittrue import torch_private

MAX_BYTES = 2**30


class Recording:
    """Holds all calls, or beyond `MAX_BYTES` an evenly spread share. `calibrate` can take it."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, Any]] = []
        self._seen, self._stride = 0, 1

    def add(self, args: Any, kwargs: Any) -> None:
        if self._seen % self._stride == 0:
            with torch.inference_mode(False):  # loaders may reuse their buffers
                self.calls.append(
                    torch_private.tree_map_only(
                        Tensor, lambda x: x.detach().to("cpu", copy=True), (args, kwargs)
                    )
                )
            size = sum(
                x.nbytes for x in torch_private.tree_leaves(self.calls[-1]) if torch.is_tensor(x)
            )
            if size * len(self.calls) > MAX_BYTES and len(self.calls) > 2:
                self.calls, self._stride = self.calls[::2], self._stride * 2
        self._seen += 1

    def __call__(self, model: Callable[..., Any]) -> None:
        for args, kwargs in self.calls:
            model(*args, **kwargs)
