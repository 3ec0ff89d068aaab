"""Calibrating the layers that scale each token, and the keys and values that a cache keeps."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue.calibration.observation import Observation, Observer, Statistics
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.composites import HELD, SCORES
from bittrue.ir.values import Ref, map_refs
from bittrue.model.padding import tokens_of, without_padding
from bittrue.model.simulation import Simulation
from bittrue.numerics.histogram import Histogram
from bittrue.operators import Role, operator_for
from bittrue.planning import Kind, regions
from bittrue.quantized.layers import Layer

ROOM = 1.25  # times the largest key or value that a channel had in calibration
MOST_NOISE = 0.25  # in a head's scores, from the rounding of its keys
_QUERIES = ":queries"


def _moments(x: Tensor) -> Tensor:
    """(3, channels) of (rows, channels): their number, sum and sum of squares."""
    centre = x.mean(0)  # var_mean takes ten times as long along this axis
    variance, mean = (each.cpu().double() for each in ((x - centre).square_().mean(0), centre))
    return len(x) * torch.stack([torch.ones_like(mean), mean, variance + mean**2])


def _rotary_terms(graph: Graph) -> dict[str, str]:
    """The products of `a * cos + b * sin`, each with its `a` or `b`."""
    data, terms = regions.after_layers(graph), {}
    for node in (node for node in graph if node.op == "mul" and len(node.inputs) == 2):
        tokens = [name for name in node.inputs if name in data]
        if len(tokens) == 1 and graph.constants.isdisjoint(node.inputs):
            terms[node.name] = tokens[0]
    return terms


class TokenObservation(Observation):
    """A rotary embedding turns two channels into each other, by angles that calibration on short
    texts never reaches. So a key's bound is the length of its pair, which no angle changes.
    """

    def __init__(self, observer: Observer, graph: Graph, inputs: Sequence[Tensor]) -> None:
        super().__init__(observer, graph, inputs)
        self._steps = {s.name: s for s in self.plan.steps if s.kind is Kind.PER_TOKEN}
        self._terms, self._bounds = _rotary_terms(graph), dict[str, Tensor]()
        self._tokens = tokens_of(graph, inputs)

    def observe(self) -> list[Any]:
        """It stops at the last layer, whose logits are by far the largest tensor."""
        last = next((name for name in reversed(self.graph.nodes) if name in self._steps), "")
        order = list(self.graph.nodes)
        later = set(order[order.index(last) :]) if last else set()
        if not (last and self._steps[last].weight and later.isdisjoint(self.observer.watched)):
            return super().observe()
        for node, dead in zip(self.graph, self.graph.dead_after, strict=True):
            if node.name == last:
                break
            self.advance(node)
            for name in dead:
                del self.values[name]
        self._note_input(self.graph[last])
        return []

    def compute(self, node: Node, /, **replaced: Any) -> Any:
        if node.name in self._steps:
            self._note_input(node)
        self._bounds = {name: x for name, x in self._bounds.items() if name in self.values}
        if node.name in self._terms:
            self._bounds[node.name] = self.values[self._terms[node.name]]
        elif (
            node.op in ("add", "sub")
            and [name in self._terms for name in node.inputs] == [True] * 2
        ):
            self._bounds[node.name] = torch.hypot(*(self._bounds[name] for name in node.inputs))
        elif self._moves_bounds(node):
            self._bounds[node.name] = node.apply(map_refs(node.args, self._bound), self.device)
        return super().compute(node, **replaced)

    def _bound(self, ref: Ref) -> Any:
        return self._bounds.get(ref.name, self.values[ref.name])

    def _moves_bounds(self, node: Node) -> bool:
        moves = node.op in ("cat", "stack", HELD) or operator_for(node).role is Role.MOVE
        return moves and any(n in self._bounds and n not in self._terms for n in node.inputs)

    def _note_input(self, node: Node) -> None:
        key, x = self._steps[node.name].reads_scaled, self.values[node.first.name]
        if self.nonfinite or key is None or not x.numel() or key in self.statistics.moments:
            return
        if node.op == SCORES:
            heads = self.plan.scalings[key].heads
            by_head = x.reshape(len(x), heads, -1, x.shape[-1]).transpose(1, 2) if heads else x
            self.statistics.moments[key + _QUERIES] = _moments(
                by_head.reshape(-1, self.plan.scalings[key].channels)
            )
        elif node.op == "linear":
            found = _moments(without_padding(x, self._tokens).reshape(-1, x.shape[-1]))
            self.statistics.moments[key] = found
            self.nonfinite = None if found.isfinite().all() else node.first.name

    def result(self, node: Node, value: Any) -> Any:
        key = self.observer.watched.get(node.name)
        scaling = self.plan.scalings.get(self.plan.grids[key].scaling or "") if key else None
        if self.nonfinite or not (key and scaling and scaling.holds == "kept" and value.numel()):
            return super().result(node, value)
        size = value.abs().maximum(self._bounds.get(node.name, value).abs())
        size = size.amax((0, 2)).flatten() if scaling.heads else size.flatten(0, -2).amax(0)
        extremes = ROOM * torch.stack([-size, size]).cpu()
        self.statistics.absorb(Statistics({key: Histogram.of(value)}, {key: extremes}))
        self.nonfinite = None if math.isfinite(float(size.max())) else node.name
        return value


def kept_factors(extremes: Tensor, heads: int) -> Tensor:
    """Gain and shift, (2, channels), that bring each channel of keys or values within 1."""
    size = extremes[1].view(heads or 1, -1)
    # A channel that was quiet in calibration need not stay so.
    size = size.maximum(0.5 * size.median(1, keepdim=True).values).maximum(1e-3 * size.max())
    gain = 1 / size.flatten().clamp(min=1e-12) if size.any() else torch.ones(size.numel())
    return torch.stack([gain.to(extremes), torch.zeros_like(extremes[0])])


def token_factors(moments: Tensor, readers: list[Layer]) -> Tensor:
    """Gain and shift, (2, channels), for an input that is then turned.

    After a rotation, the noise of either side follows its mean square. Their sum is least where
    each channel is as large in the input as it is in the weights.
    """
    mean, square = moments[1:] / moments[0]
    spread = (square - mean**2).clamp(min=0).sqrt()
    spread = spread.maximum(0.2 * spread.median()).maximum(1e-3 * square.mean().sqrt()) + 1e-20
    columns = [torch.linalg.vector_norm(layer.raw, dim=0).cpu().double() for layer in readers]
    size = sum(c.square() / (c.square().mean() + 1e-40) for c in columns).sqrt()  # type: ignore[union-attr]
    gain = ((size + 0.01 * size.mean() + 1e-20) / spread).sqrt()
    gain = gain / (gain * spread).square().mean().sqrt() if square.any() else torch.ones_like(gain)
    # A shift costs a step for every token, so it has to remove a good part of the input.
    shifts = (gain * mean).square().sum() > (gain * spread).square().sum()
    return torch.stack([gain, mean * shifts]).float()


def coarse_keys(simulation: Simulation, statistics: Statistics) -> set[str]:
    """The grids of keys whose rounding would blur a softmax, as far as they may be widened."""
    plan, found = simulation.plan, set()
    for key, scaling in plan.scalings.items():
        if (queries := statistics.moments.get(key + _QUERIES)) is not None:
            step = 1 / (127 * kept_factors(statistics.channels[key], scaling.heads)[0])
            noise = (
                (queries[2] / queries[0] * step**2 / 12).view(scaling.heads or 1, -1).sum(1).sqrt()
            )
            found.update([key] * bool(noise.max() > MOST_NOISE))
    return found and found & simulation.free_to_widen(plan, simulation.setup.options).keys()
