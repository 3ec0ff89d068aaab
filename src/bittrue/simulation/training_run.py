"""`train()`: the float graph with fake quantization at the planned tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue.capture.execution import Constants, FloatRun
from bittrue.capture.graph import Graph, Node, Ref, map_refs
from bittrue.capture.recurrence import Cell, Function
from bittrue.numerics.fake_quant import fake_quantize, level_table
from bittrue.numerics.formats import UNBOUNDED, Format, Levels
from bittrue.numerics.rounding import Rounding
from bittrue.planning import Kind, Plan, Step
from bittrue.simulation.fix_positions import short_bias
from bittrue.simulation.layers import Layer, along
from bittrue.simulation.quantizers import Quantizers
from bittrue.simulation.weight_tables import weight_tables


@dataclass(frozen=True)
class TrainingSettings:
    freeze_batch_norm: bool = False
    stochastic_rounding: bool = False
    guard: bool = True


class TrainingProgram:
    """What the plan asks of each node of one training graph."""

    def __init__(self, plan: Plan, main: Graph, graph: Graph) -> None:
        self.plan, self.main, self.graph = plan, main, graph
        present = [
            s for s in plan.steps if s.grid and s.kind is not Kind.MOVE and s.output in graph.nodes
        ]
        self.sites = {step.output: (index, step) for index, step in enumerate(present)}
        self.bounds = torch.tensor([step.bounds for step in present]).view(-1, 2)
        self.grid_rows = [list(plan.grids).index(step.grid or "") for step in present]
        self.layers = {
            name: step
            for name, step in plan.layers.items()
            if name in graph.nodes and name not in step.folded
        }
        self.corrected = {s.last_folded: s for s in plan.layers.values() if not s.within}
        self.loops = {
            s.name: plan.parts(s.name, main) for s in plan.steps if s.kind is Kind.RECURRENT
        }
        # The quantizer clamps anyway, so a fused ReLU need not run.
        self.fused = {step.output for step in present if step.clamps}
        self.approximations = {
            step.activation or step.name: found
            for step in present
            if (found := step.approximation(plan, main))
        }
        self.entries: dict[str, dict[str, str]] = {}
        for step in plan.steps:
            if step.operands and step.name in graph.nodes:
                ours = step.operator(graph).operands(graph[step.name], graph)
                theirs = step.operator(main).operands(main[step.name], main)
                self.entries[step.name] = {
                    name: planned
                    for name, planned in zip(ours, theirs, strict=False)
                    if planned in step.operands
                    if planned in self.sites and self.sites[planned][1].kind is Kind.QUANTIZE
                }
        grids = list(plan.grids.values())
        windows = torch.tensor([(-g.window[0], g.window[1]) for g in grids]).view(-1, 2)
        self.reach_limits = torch.minimum(
            windows[self.grid_rows], self.bounds * torch.tensor([-1, 1])
        )
        # Fewer bits call for more clipping.
        self.slack = torch.tensor([max(2 ** (5 - g.format.bits / 2), 1.5) for g in grids]).view(
            -1, 1
        )


class TrainingRun(FloatRun):
    def __init__(
        self,
        program: TrainingProgram,
        model: nn.Module,
        quantizers: Quantizers,
        settings: TrainingSettings,
        inputs: Sequence[Tensor],
    ) -> None:
        super().__init__(program.graph, model, inputs)
        self.program, self.quantizers, self.settings = program, quantizers, settings
        plan, constants = program.plan, Constants(program.main, model, self.device)
        self.layers = {
            name: Layer(s, plan, program.main, quantizers, constants)
            for name, s in program.layers.items()
        }
        self.weight_tables = weight_tables(list(self.layers.values()), quantizers)
        self.factors = (
            {key: quantizers.factors(key) for key in plan.scalings}
            if quantizers.is_scaled()
            else {}
        )
        self.has_bias_offsets = plan.hardware.bias_bits == 8 or bool(quantizers.bias_offset.any())
        bounds = program.bounds.to(self.device, copy=True)
        for index, step in program.sites.values():
            if self._clamps_first(step):
                bounds[index] = bounds.new_tensor(UNBOUNDED)
        levels = Levels(*(part[program.grid_rows] for part in quantizers.levels()))
        self.tables = level_table(levels, bounds).unbind(0)
        self._constants = constants
        self.reach: list[tuple[int, Tensor]] = []  # per site, in the order of execution
        self.weight_reach: list[Tensor] = []
        self._entered: dict[str, Tensor] = {}

    def _rounding(self, fmt: Format) -> Rounding:
        return "stochastic" if self.settings.stochastic_rounding else fmt.rounding

    def _factors(self, step: Step) -> tuple[Tensor, Tensor] | None:
        return self.factors.get(self.program.plan.grids[step.grid or ""].scaling or "")

    def _clamps_first(self, step: Step) -> bool:
        """Whether a fused clamp applies to the values before they are rescaled."""
        return self.program.plan.hardware.clamps_by_channel and self._factors(step) is not None

    def compute(self, node: Node, /, **replaced: Any) -> Any:
        program = self.program
        if node.name in program.loops:
            return self._recur(node, program.loops[node.name])
        if node.op == "linear" and node.name in self.graph.probes:
            return None
        if node.name in program.fused and not self._clamps_first(program.sites[node.name][1]):
            return self.values[node.first.name]
        if entries := program.entries.get(node.name):

            def read(ref: Ref) -> Any:
                if ref.name not in entries:
                    return self.values[ref.name]
                if ref.name not in self._entered:
                    self._entered[ref.name] = self._snap(entries[ref.name], self.values[ref.name])
                return self._entered[ref.name]

            replaced = {key: map_refs(value, read) for key, value in node.args.items()}
        if node.name in self.layers:
            replaced["weight"] = self._weight(
                self.layers[node.name], self.values[node.args["weight"].name]
            )
        if (found := program.approximations.get(node.name)) is None:
            return super().compute(node, **replaced)
        x = next(iter(replaced.values())) if replaced else self.values[node.first.name]
        if found.gain:
            return super().compute(node, **replaced) * found.gain(x)
        return found.function and found.function(x)

    def _bias_change(self, step: Step) -> Tensor:
        """What bias correction, and rounding to 8 bits, add to a layer's bias."""
        plan, quantizers = self.program.plan, self.quantizers
        offset = quantizers.bias_offset[quantizers.bias_spans[step.name]]
        if plan.hardware.bias_bits != 8:
            return offset
        layer = self.layers.get(step.name) or Layer(
            step, plan, self.program.main, quantizers, self._constants
        )
        bias = layer.bias()
        codes, scale = short_bias(bias, bias.new_zeros(1), layer.format)
        error = (codes * scale - bias).to(offset)
        return offset + (error / layer.output_factors[0] if layer.output_factors else error)

    def result(self, node: Node, value: Any) -> Any:
        if (
            self.has_bias_offsets
            and (step := self.program.corrected.get(node.name))
            and step.operands
        ):
            offset = self._bias_change(step)
            axis = value.dim() - 1 if self.program.main[step.name].op == "linear" else 1
            value = value + along(offset, axis, value.dim()).to(value.dtype)
        site = self.program.sites.get(node.name)
        return self._snap(node.name, value) if site and site[1].kind is not Kind.QUANTIZE else value

    def _recur(self, node: Node, parts: dict[str, Step]) -> list[Tensor]:
        args = map_refs(node.args, lambda ref: self.values[ref.name])

        def snap(part: str) -> Function:
            return partial(self._snap, (*parts[part].operands, parts[part].output)[0])

        def product(part: str, weight: Tensor, bias: Tensor | None) -> Function:
            name = parts[part].name
            offset = self.quantizers.bias_offset[self.quantizers.bias_spans[name]].to(weight.dtype)
            shift = offset.clone() if bias is None else bias + offset
            return partial(F.linear, weight=self._weight(self.layers[name], weight), bias=shift)

        hidden = product("hidden", args["weight"], args["bias"])
        cell = Cell(args["mode"], hidden, snap_hidden=snap("hidden"))
        if "cell" in parts:
            cell = replace(cell, snap_cell=snap("cell"))
        if "projection" in parts:
            project, enter = product("projection", args["projection"], None), snap("projection")
            cell = replace(cell, projection=lambda x: project(enter(x)))
        return cell.run(*(args[key] for key in ("gates", "h", "c", "live", "reverse")))

    def _snap(self, name: str, x: Tensor) -> Tensor:
        index, step = self.program.sites[name]
        planned, dtype = self.program.plan.grids[step.grid or ""], x.dtype
        if factors := self._factors(step):
            axis = self.program.plan.scalings[planned.scaling or ""].axis
            gain, shift = (along(factor, axis, x.dim()) for factor in factors)
            x = (x - shift) * gain
        y, reach = fake_quantize(x, self.tables[index], self._rounding(planned.format))
        self.reach.append((index, reach))
        return self._cast(y / gain + shift if factors else y, dtype)

    def _cast(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Under autocast a snapped value stays float32: half precision would leave the grid."""
        return y if y.dtype == dtype or torch.is_autocast_enabled(self.device.type) else y.to(dtype)

    def _weight(self, layer: Layer, weight: Tensor) -> Tensor:
        """Quantize the weight as it will be once folded, but leave it in its own units.

        Batch norm then runs as usual, and nothing is multiplied or divided by gamma.
        """
        w = layer.operator.canonical(layer.node, weight)
        if (offset := self.quantizers.offset(layer.key)) is not None:
            w = w + offset.view(w.shape)
        gain = layer.by_input_channel(layer.input_factors[0]) if layer.input_factors else None
        table, rounding = self.weight_tables[layer.step.name], self._rounding(layer.format)
        w, reach = fake_quantize(w if gain is None else w / gain, table, rounding)
        self.weight_reach.append(reach)
        w = w if gain is None else w * gain
        return self._cast(layer.operator.native(layer.node, w), weight.dtype)

    def grid_reach(self) -> Tensor:
        """Per grid, how far this batch reached below and above zero, as far as readers care."""
        total = torch.zeros_like(self.quantizers.ranges)
        if self.reach:
            sites = [index for index, _ in self.reach]
            limits = self.program.reach_limits.to(self.device)[sites]
            for row, index in enumerate(sites if self.factors else ()):
                if self._clamps_first(list(self.program.sites.values())[index][1]):
                    limits[row] = math.inf
            reach = torch.minimum(torch.stack([reach for _, reach in self.reach]), limits)
            rows = torch.tensor([self.program.grid_rows[i] for i in sites], device=self.device)
            total.scatter_reduce_(0, rows[:, None].expand(-1, 2), reach, "amax")
        return total
