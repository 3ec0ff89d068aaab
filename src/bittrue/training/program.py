"""A bound graph, with what a training step can fuse, overwrite or leave out."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from bittrue.graph.nodes import Graph, Node
from bittrue.ir.groups import CONVOLUTIONS
from bittrue.numerics.formats import UNBOUNDED
from bittrue.planning import Kind, Step
from bittrue.planning.plan import GridPlan
from bittrue.quantized.channels import Channels
from bittrue.quantized.graph import QuantGraph
from bittrue.quantized.quantizers import Quantizers
from bittrue.quantized.resolve import Resolver

_KEEP_NO_RESULT = {"batch_norm", "add", "linear", *CONVOLUTIONS}


def _source(step: Step, graph: Graph) -> Node:
    """The node whose result goes into the step's quantizer, and nowhere else."""
    node = graph[step.output]
    return graph[node.first] if step.clamps and graph.only_user(node.first.name) else node


def _is_disposable(step: Step, graph: Graph) -> bool:
    """Whether nothing but its quantizer reads the step's result, in either pass."""
    return step.kind is not Kind.QUANTIZE and _source(step, graph).op in _KEEP_NO_RESULT


def _slack(grid: GridPlan, graph: Graph) -> float:
    """How many times its range a batch may usually reach. Fewer bits call for more clipping."""
    if grid.never_clips(graph):
        return 1.0
    return max(2 ** (5 - grid.format.bits / 2), 1.5)


class TrainingProgram:
    def __init__(
        self, bound: QuantGraph, quantizers: Quantizers, layers: Iterable[Step] | None = None
    ) -> None:
        """With `layers`, it runs only the part of the graph that has those."""
        plan, main, graph = self.plan, self.main, self.graph = bound.plan, bound.main, bound.graph
        self.bound, present = bound, list(bound.activations.values())
        with torch.inference_mode(False):
            channels = Channels(
                plan, main, quantizers, plan.layers.values() if layers is None else layers
            )
            self.resolver = Resolver(channels, may_wait=channels.device.type == "cpu")
        self.sites = {step.output: (index, step) for index, step in enumerate(present)}
        self.bounds = torch.tensor([step.bounds for step in present]).view(-1, 2)
        order = {key: row for row, key in enumerate(plan.grids)}
        self.grid_rows = [order[step.grid or ""] for step in present]
        # Depthwise kernels are far faster so, and batch norm is then fused with its quantizer.
        self.channels_last = any(
            name not in step.folded
            and (step.folded or step.operator(main).family(main[name], main) == "depthwise_conv")
            for name, step in plan.layers.items()
        )
        written = (graph[name] for node in graph if node.impure for name in node.inputs)
        self.written = list(dict.fromkeys(n.args["path"] for n in written if n.op == "state"))
        self._on_device: dict[object, tuple[Tensor, Tensor, Tensor]] = {}
        self.read_by_layers = {
            name
            for step in bound.weights.values()
            for name in step.operands
            if plan.grids[plan.producers[name].grid or ""].format.bits <= 8
        }
        # A batch's statistics move these by many of their fine steps, so the running ones cannot
        # say which way they will be rounded.
        self.unsettled_biases = {
            step.name
            for step in bound.biases.values()
            if step.operands and plan.bias_bits(step) == 32
            if any(name in graph.nodes and graph[name].args.get("training") for name in step.folded)
        }
        # The quantizer clamps anyway, so a fused ReLU need not run.
        self.fused = {step.output for step in present if step.clamps}
        self.overwritable = {step.output for step in present if _is_disposable(step, graph)}
        sources = {step.output: _source(step, graph) for step in present}
        self.norms = {
            node.name: self.sites[site][1]
            for site, node in sources.items()
            if site in self.overwritable and node.op == "batch_norm"
        }
        # Training does not change the data. Learning the range of an image would cost a backward
        # pass through the first convolution, which is the slowest, for next to nothing at 8 bits.
        self.settled = {
            name
            for name in graph.inputs
            if name in plan.grids
            and plan.grids[name].format.bits >= 8
            and [s.output for s in present if s.grid == name] == [name]
            and any(user.op == "conv2d" for user in graph.users[name])
            and len(plan.grids) > len(graph.inputs)
        }
        grids = list(plan.grids.values())
        windows = torch.tensor([(-g.held_window[0], g.held_window[1]) for g in grids])
        windows = windows.view(-1, 2)
        # Each channel of these dies away at another code, so a batch's lowest value says nothing.
        self.gated_rows = [row for row, g in enumerate(grids) if g.window != g.held_window]
        self.reach_limits = torch.minimum(
            windows[self.grid_rows], self.bounds * torch.tensor([-1, 1])
        )
        self.slack = torch.tensor([_slack(grid, main) for grid in grids]).view(-1, 1)

    def tensors(
        self, device: torch.device, scaled: frozenset[str]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each site's bounds and the reach that its readers care for, and each grid's slack."""
        if (device, scaled) not in self._on_device:
            bounds, limits = self.bounds.clone(), self.reach_limits.clone()
            for index, step in self.sites.values():
                if self.clamps_first(step, scaled):
                    bounds[index], limits[index] = torch.tensor(UNBOUNDED), math.inf
            self._on_device[device, scaled] = (
                bounds.to(device),
                limits.to(device),
                self.slack.to(device),
            )
        return self._on_device[device, scaled]

    def bits_of(self, site: str) -> int:
        return self.plan.grids[self.sites[site][1].grid or ""].format.bits

    def clamps_first(self, step: Step, scaled: frozenset[str]) -> bool:
        """Whether a fused clamp applies to the values before they are rescaled."""
        by_channel = self.plan.hardware.clamps_by_channel
        return by_channel and self.plan.scaling_of(step.output) in scaled
