"""`train()`: the float graph with fake quantization at the planned tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bittrue.graph.float_run import Constants, FloatRun, Tap
from bittrue.graph.nodes import Node
from bittrue.ir.geometry import per_axis
from bittrue.ir.recurrence import Cell, Function
from bittrue.ir.values import Ref, map_refs
from bittrue.numerics import fused_norm, kernels
from bittrue.numerics.channel_factors import Factors
from bittrue.numerics.compact_layers import (
    Geometry,
    MaxPool,
    Packed,
    PackedWeight,
    Snapping,
    compact_layer,
)
from bittrue.numerics.device_constants import indices
from bittrue.numerics.fake_quant import fake_quantize, level_table
from bittrue.numerics.formats import Format, Rounding
from bittrue.numerics.levels import Levels
from bittrue.planning import Kind, Step
from bittrue.quantized.layers import Layer, along
from bittrue.quantized.quantizers import Quantizers
from bittrue.quantized.weights import Extremes, Weights
from bittrue.training.program import TrainingProgram
from bittrue.training.weight_rounding import WeightRounding
from bittrue.training.weight_tables import weight_tables

COMPACT_FROM = 2**15  # elements of a weight or an activation
FUSED_FROM = 2**18  # below this, the fused call costs more than it saves


@dataclass(frozen=True)
class TrainingSettings:
    freeze_batch_norm: bool = False
    stochastic_rounding: bool = False
    guard: bool = True


def _is_special(layer: Layer) -> bool:
    return bool(layer.input_factors or layer.format.block or layer.rotation > 1)


def _weight_factors(layer: Layer, weight: Tensor) -> Factors | None:
    """Those of a linear layer whose input is only scaled, if the CPU's kernels can apply them."""
    if not layer.input_factors or layer.is_shifted or layer.format.block or layer.rotation > 1:
        return None
    gain = layer.input_factors[0].reciprocal()
    factors = Factors(gain, torch.zeros_like(gain))
    is_plain = layer.node.op == "linear" and weight.is_contiguous()
    return factors if is_plain and factors.can_fuse(weight) else None


class TrainingRun(FloatRun):
    def __init__(
        self,
        program: TrainingProgram,
        model: nn.Module,
        quantizers: Quantizers,
        settings: TrainingSettings,
        inputs: Sequence[Tensor],
        tap: Tap | None = None,
        extremes: Extremes | None = None,
    ) -> None:
        super().__init__(program.graph, model, inputs, program.channels_last, tap)
        self.program, self.quantizers, self.settings = program, quantizers, settings
        self.bound, self.flags, channels = (
            program.bound,
            quantizers.flags(),
            program.resolver.channels,
        )
        with torch.autocast(self.device.type, enabled=False):
            constants = Constants(program.main, model, self.device)
            measured = Weights(channels, quantizers, constants, extremes)
            resolved = program.resolver.resolve(measured, searches=quantizers.is_still_on_cpu())
        self.resolved = resolved
        self.layers = {layer.step.name: layer for layer in measured.layers}
        self.weight_tables = weight_tables(resolved, self.device)
        if (learned := quantizers.learned_offsets) is not None:  # the others need no gradient
            kept = (name for name, layer in self.layers.items() if layer.key not in learned)
            self.weight_tables |= {name: self.weight_tables[name].detach() for name in kept}
        self._bias_errors = resolved.bias_errors().to(self.device)
        self.factors = {key: quantizers.factors(key, self.flags) for key in self.flags.scaled}
        bounds, self._reach_limits, self.slack = program.tensors(self.device, self.flags.scaled)
        rows = indices(program.grid_rows, self.device)
        levels = Levels(*torch.stack(resolved.grids).to(self.device).index_select(1, rows))
        self.tables = level_table(levels, bounds).unbind(0)
        self.reach: list[tuple[int, Tensor]] = []  # per site, in the order of execution
        self.weight_reach: list[Tensor] = []
        # Without it, the run finds how far each activation reaches with no range in its way.
        self.rounds = True
        self.before_node: Callable[[Node], None] | None = None
        self._entered: dict[str, Tensor] = {}
        self._norms: dict[str, fused_norm.Norm] = {}  # by the site that will apply each
        self._packed = WeakIdKeyDictionary()
        self._packed_weights: dict[str, PackedWeight] = {}  # by layer
        self._learns_rounding = quantizers.learned_offsets is not None  # and not the float weights
        self._keeps = torch.is_grad_enabled() and not torch.is_autocast_enabled(self.device.type)

    def _rounding(self, fmt: Format) -> Rounding:
        return "stochastic" if self.settings.stochastic_rounding else fmt.rounding

    def _factors(self, step: Step) -> tuple[Tensor, Tensor] | None:
        return self.factors.get(self.program.plan.scaling_of(step.output) or "")

    def compute(self, node: Node, /, **replaced: Any) -> Any:
        program, bound = self.program, self.bound
        if self.before_node:
            self.before_node(node)
        if node.name in bound.loops:
            return self._recur(node, bound.loops[node.name])
        if node.op == "linear" and node.name in self.graph.probes:
            return None
        if node.name in program.fused and not program.clamps_first(
            program.sites[node.name][1], self.flags.scaled
        ):
            return self.values[node.first.name]
        if entries := bound.entries.get(node.name):

            def read(ref: Ref) -> Any:
                if ref.name not in entries:
                    return self.values[ref.name]
                if ref.name not in self._entered:
                    self._entered[ref.name] = self._snap(entries[ref.name], self.values[ref.name])
                return self._entered[ref.name]

            replaced = {key: map_refs(value, read) for key, value in node.args.items()}
        if (step := bound.biases.get(node.name)) and "bias" in node.args:
            replaced["bias"] = self._corrected(step, self._arguments(node, replaced)["bias"], node)
        if operator := bound.kernels.get(node.name):
            replaced |= operator.as_deployed(self._arguments(node, replaced))
        if node.name in bound.weights:
            layer, weight = self.layers[node.name], self.values[node.args["weight"].name]
            if bits := layer.step.token_bits:
                replaced["input"] = layer.on_token_grids(self.values[node.first.name], bits)
            return self._layer(layer, node, weight, replaced)
        if node.name in program.norms and self._defers(node, self._arguments(node, replaced)):
            return replaced.get("input", self.values[node.first.name])
        if node.op == "max_pool2d" and self._is_plain(args := self._arguments(node, replaced)):
            x = args["self"]
            if x.numel() >= COMPACT_FROM and kernels.is_dense(x):
                return MaxPool.apply(*args.values())
        if (found := bound.approximations.get(node.name)) is None:
            return super().compute(node, **replaced)
        x = next(iter(replaced.values())) if replaced else self.values[node.first.name]
        if found.gain:
            return super().compute(node, **replaced) * found.gain(x)
        return found.function and found.function(x)

    def arranged(self, node: Node, x: Tensor) -> Tensor:
        """Channels last makes PyTorch transpose the weight three times a step, and a large one
        costs more than the layout gains.
        """
        weight = self.values[node.args["weight"].name]
        is_large = weight.numel() > max(x.numel(), COMPACT_FROM) and weight.shape[2:].numel() > 1
        if is_large and weight.is_contiguous() and x.is_cpu:
            return x.contiguous()
        return super().arranged(node, x)

    def _arguments(self, node: Node, replaced: dict[str, Any]) -> dict[str, Any]:
        return map_refs(node.args, lambda ref: self.values[ref.name]) | replaced

    def _is_plain(self, args: dict[str, Any]) -> bool:
        """Whether the call will have a backward pass, in float32."""
        tensors = [value for value in args.values() if isinstance(value, Tensor)]
        return self._keeps and all(t.dtype == torch.float32 and t.numel() for t in tensors)

    def _defers(self, node: Node, args: dict[str, Any]) -> bool:
        """Leave a batch norm to the quantizer after it, if the two can be fused."""
        step, x = self.program.norms[node.name], args["input"]
        given = [args[field.name] for field in fields(fused_norm.Norm)]
        plain = self._is_plain(args) and all(value is not None for value in given)
        apart = step.clamps and self.program.clamps_first(step, self.flags.scaled)
        if key := self.program.plan.scaling_of(step.output):
            apart = apart or self.program.plan.scalings[key].axis != 1
        if apart or self.settings.stochastic_rounding or not plain:
            return False
        if fuses := x.numel() >= FUSED_FROM and fused_norm.can_fuse(x):
            self._norms[step.output] = fused_norm.Norm(*given)
        return fuses

    def _layer(self, layer: Layer, node: Node, weight: Tensor, replaced: dict[str, Any]) -> Tensor:
        args, fmt = self._arguments(node, replaced), layer.format
        compact = layer.operator.kernel in ("conv", "linear") and self._is_plain(args)
        compact &= not isinstance(args.get("padding"), str)
        is_large = compact and weight.numel() >= COMPACT_FROM and kernels.is_dense(weight)
        table = snapping = None
        factors = _weight_factors(layer, weight) if is_large else None
        if (
            is_large
            and (factors or not _is_special(layer))
            and not self.settings.stochastic_rounding
        ):
            offset, table = self.quantizers.offset(layer.key), self.weight_tables[layer.step.name]
            offset = offset if offset is None else offset.view(weight.shape)
            if offset is not None and offset.requires_grad:  # it then takes the weight's gradient
                args["weight"], offset = offset, weight
            snapping = Snapping(fmt.rounding, offset, factors)
        else:
            args["weight"] = self._weight(layer, weight, packs=is_large)
        if layer.input_factors and layer.is_shifted and "bias" in args:
            # The deployed bias undoes the input's shift with the unrounded weight.
            error = layer.operator.canonical(layer.node, (weight - args["weight"]).float())
            error = error if self._learns_rounding else error.detach()
            missed = (error * layer.by_input_channel(layer.input_factors[1])).flatten(1).sum(1)
            args["bias"] = (missed if args["bias"] is None else args["bias"] + missed).to(
                weight.dtype
            )
        packed = self._packed.get(args["input"]) if compact else None
        packed_weight = self._packed_weights.get(layer.step.name) if is_large else None
        if not (packed or snapping or packed_weight):
            return super().compute(node, **args)
        x, geometry = self.arranged(node, args["input"]), None
        if layer.operator.kernel == "conv":
            keys = "stride", "padding", "dilation"
            stride, padding, dilation = (per_axis(args[key], weight.dim() - 2) for key in keys)
            geometry = Geometry(stride, padding, dilation, args["groups"])
        if packed and x is not args["input"]:
            packed = packed._replace(codes=self.arranged(node, packed.codes))
        kept = packed, table, snapping, packed_weight
        y = compact_layer(x, args["weight"], args["bias"], geometry, *kept)
        if snapping and snapping.reach is not None:
            self.weight_reach.append(snapping.reach)
        return y

    def _bias_change(self, step: Step) -> Tensor:
        """What bias correction and rounding add to a layer's result."""
        offset = self.quantizers.bias_offset[self.quantizers.bias_spans[step.name]]
        if step.name in self.program.unsettled_biases:
            return offset.clone()
        error = self._bias_errors[self.program.resolver.channels.spans[step.name]]
        factors = self.layers[step.name].output_factors
        return offset + (error / factors[0] if factors else error)

    def _corrected(self, step: Step, bias: Tensor | None, node: Node) -> Tensor:
        """An operation that adds a bias anyway makes the change at no cost."""
        change = self._bias_change(step)
        like = self.values[(node.args["weight"] or node.first).name] if bias is None else bias
        return change.to(like.dtype) if bias is None else bias + change.to(like.dtype)

    def result(self, node: Node, value: Any) -> Any:
        if (step := self.bound.biases.get(node.name)) and "bias" not in node.args:
            axis = value.dim() - 1 if self.program.main[step.name].op == "linear" else 1
            value = value + along(self._bias_change(step), axis, value.dim()).to(value.dtype)
        site = self.program.sites.get(node.name)
        return self._snap(node.name, value) if site and site[1].kind is not Kind.QUANTIZE else value

    def _recur(self, node: Node, parts: dict[str, Step]) -> list[Tensor]:
        args = map_refs(node.args, lambda ref: self.values[ref.name])

        def snap(part: str) -> Function:
            return partial(self._snap, (*parts[part].operands, parts[part].output)[0])

        def product(part: str, weight: Tensor, bias: Tensor | None) -> Function:
            name, offset = parts[part].name, self._bias_change(parts[part]).to(weight.dtype)
            shift = offset if bias is None else bias + offset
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
        if self.rounds:
            return self._snapped(name, x)
        self._snapped(name, x.clone())
        return x.clamp(*self.program.sites[name][1].bounds)

    def _snapped(self, name: str, x: Tensor) -> Tensor:
        index, step = self.program.sites[name]
        planned, dtype = self.program.plan.grids[step.grid or ""], x.dtype
        factors, codes = None, None
        if found := self._factors(step):
            scaling = self.program.plan.scalings[self.program.plan.scaling_of(name) or ""]
            factors = Factors(*(scaling.shaped(factor, x.dim()) for factor in found))
        table = self.tables[index].detach() if name in self.program.settled else self.tables[index]
        large = self._keeps and dtype == torch.float32 and x.numel() >= max(COMPACT_FROM, 1)
        if large and name in self.program.read_by_layers and kernels.is_dense(x):
            codes = torch.empty_like(x, dtype=torch.uint8)
        in_place, rounding = name in self.program.overwritable, self._rounding(planned.format)
        if step.clamps and self.program.clamps_first(step, self.flags.scaled):
            in_place = False  # the clamp has run, and keeps its result
        if norm := self._norms.pop(name, None):
            y, reach = fused_norm.normalized_and_snapped(x, norm, table, rounding, factors, codes)
        else:
            y, reach = fake_quantize(x, table, rounding, in_place, factors, codes)
        self.reach.append((index, reach))
        if codes is not None and codes.stride() == y.stride():
            self._packed[y] = Packed(codes, table.detach(), factors)
        return self._cast(y, dtype)

    def _cast(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Under autocast a snapped value stays float32: half precision would leave the grid."""
        return y if y.dtype == dtype or torch.is_autocast_enabled(self.device.type) else y.to(dtype)

    def _weight(self, layer: Layer, weight: Tensor, packs: bool = False) -> Tensor:
        """Quantize the weight as it will be once folded, but leave it in its own units.

        Batch norm then runs as usual, and nothing is multiplied or divided by gamma.
        """
        w = layer.operator.canonical(layer.node, weight)
        table, rounding = self.weight_tables[layer.step.name], self._rounding(layer.format)
        if _is_special(layer):
            w, reach, packed = WeightRounding(layer, table, rounding)(w, packs)
        else:
            offset, packed = self.quantizers.offset(layer.key), None
            w, reach = fake_quantize(
                w if offset is None else w + offset.view(w.shape), table, rounding
            )
        self.weight_reach.append(reach)
        if packed:
            self._packed_weights[layer.step.name] = packed
        return self._cast(layer.operator.native(layer.node, w), weight.dtype)

    def rounded_weight(self, layer: Layer) -> Tensor:
        """As this run computes with it, in the shape and the units of `layer.raw`."""
        if packed := self._packed_weights.get(layer.step.name):
            return packed.decode(packed.codes)
        own = self.layers[layer.step.name]
        weight = self._weight(own, own.operator.native(own.node, own.raw))
        return own.operator.canonical(own.node, weight)

    def grid_reach(self) -> Tensor:
        """Per grid, how far this batch reached below and above zero, as far as readers care."""
        total = torch.zeros_like(self.quantizers.ranges)
        if self.reach:
            sites = indices([index for index, _ in self.reach], self.device)
            reach = torch.stack([reach for _, reach in self.reach])
            reach = torch.minimum(reach, self._reach_limits.index_select(0, sites))
            rows = indices(self.program.grid_rows, self.device).index_select(0, sites)
            total.scatter_reduce_(0, rows[:, None].expand(-1, 2), reach, "amax")
        if self.program.gated_rows:
            rows = indices(self.program.gated_rows, self.device)
            total[rows, 0] = -self.quantizers.current_ranges().detach()[rows, 0]
        return total
