"""A part of the graph, with weights between their codes and only some activations rounded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.graph.float_run import detached
from bittrue.graph.nodes import Node
from bittrue.quantized.layers import Layer
from bittrue.quantized.quantizers import Quantizers
from bittrue.training.program import TrainingProgram
from bittrue.training.run import TrainingRun, TrainingSettings


class Coins:
    """Random zeros and ones. Drawing them afresh would take longer than the layers do."""

    def __init__(self) -> None:
        self._pool = torch.empty(0)

    def like(self, x: Tensor) -> Tensor:
        if len(self._pool) < 2 * x.numel():
            self._pool = torch.randint(2, (2 * x.numel(),), dtype=x.dtype).to(x.device)
        start = int(torch.randint(len(self._pool) - x.numel() + 1, ()))
        return self._pool.as_strided(x.shape, torch.empty_like(x, device="meta").stride(), start)


class SoftRun(TrainingRun):
    def __init__(
        self,
        program: TrainingProgram,
        model: nn.Module,
        quantizers: Quantizers,
        inputs: Sequence[Tensor],
        weights: Mapping[str, Tensor],
        coins: Coins | None = None,
    ) -> None:
        """`weights` are canonical, by key. With `coins`, half of the activations stay unrounded."""
        super().__init__(program, model, quantizers, TrainingSettings(), inputs, detached)
        self._weights, self._coins = weights, coins
        self._keeps, self._learns_rounding = False, True

    def through(self, nodes: Sequence[Node], values: Mapping[str, Any]) -> dict[str, Any]:
        """The values that it was given, and those of `nodes`."""
        self.values = dict(values)
        for node in nodes:
            self.advance(node)
        return self.values

    def _weight(self, layer: Layer, weight: Tensor, packs: bool = False) -> Tensor:
        if layer.key in self._weights:
            return layer.operator.native(layer.node, self._weights[layer.key])
        return super()._weight(layer, weight, packs)

    def _snap(self, name: str, x: Tensor) -> Tensor:
        rounded = self._snapped(name, x.clone() if name in self.program.overwritable else x)
        if self._coins is None or self.program.bits_of(name) >= 8:
            return rounded
        return x.clamp(*self.program.sites[name][1].bounds).lerp(rounded, self._coins.like(rounded))
