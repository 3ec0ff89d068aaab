"""`qmodel.encodings`: reading, setting and freezing one tensor's grid."""

import glob
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from bittrue.errors import QuantizationError, suggest
from bittrue.lowering.integers import OneLayer, grids_alone
from bittrue.model.encodings.encoding import Encoding
from bittrue.model.encodings.module_tensors import ModuleTensors, module_tensors
from bittrue.model.encodings.replanning import replan
from bittrue.model.simulation import Simulation
from bittrue.numerics.formats import Format
from bittrue.numerics.levels import fit
from bittrue.planning import Kind, Step
from bittrue.planning.weight_ranges import full_range, may_be_narrowed, narrowed


class Encodings:
    """What `qmodel.encodings` returns.

    Tensors are named as in the plan, and an activation also by the last operation that is fused
    into its layer. A weight's encoding is that of the deployed weight, with batch norm folded in.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def modules(self) -> dict[str, ModuleTensors]:
        """The `.inputs`, `.output` and `.weights` of each module without children."""
        return module_tensors(self._simulation.model, self._simulation.graph)

    def _find(self, name: str) -> tuple[bool, Step | None]:
        """Whether the tensor is a weight, and the step that quantizes it."""
        plan, graph = self._simulation.plan, self._simulation.graph
        layer = name.removesuffix(".weight")
        if layer != name and layer in graph.nodes and layer not in graph.constants:
            return True, plan.layers.get(layer)
        step = plan.producers.get(name) or next((s for s in plan.steps if s.name == name), None)
        if step is None and (name not in graph.nodes or name in graph.constants):
            rows = [row.name for row in plan if row.kind != "bias"]
            raise QuantizationError(f"The plan has no tensor {name!r}. {suggest(name, rows)}")
        return False, step if step and step.grid else None

    def _quantized(self, name: str) -> tuple[bool, Step, Format]:
        is_weight, step = self._find(name)
        if step is None:
            raise QuantizationError(
                f"{name!r} is not quantized: it is float, or inside a fused layer. See qmodel.plan."
            )
        plan = self._simulation.plan
        entry = plan.weights[step.weight or ""] if is_weight else plan.grids[step.grid or ""]
        return is_weight, step, entry.format

    def format(self, name: str) -> Format | None:
        """The tensor's format, or None if it is not quantized."""
        return self._quantized(name)[2] if self._find(name)[1] else None

    def group(self, name: str) -> str:
        """The name under which the tensor shares its encoding with others."""
        is_weight, step, _ = self._quantized(name)
        return (step.weight if is_weight else step.grid) or ""

    def owns_grid(self, name: str) -> bool:
        """Whether the activation is rounded here, and not merely moved, fused away or float."""
        step = self._simulation.plan.producers.get(name)
        return step is not None and step.kind is not Kind.MOVE

    @torch.no_grad()
    def get(self, name: str) -> Encoding | None:
        """The tensor's encoding, or None if it is not quantized or has no range yet."""
        if self._find(name)[1] is None:
            return None
        (is_weight, step, fmt), q = self._quantized(name), self._simulation
        deployment = q.deployment() if q.quantizers.calibrated else None
        if is_weight and deployment and (weight := deployment.numbers[step.name].weight):
            return Encoding.of(fmt, weight.scale.tolist(), weight.type.zero_point)
        if is_weight:
            scale, low, _ = OneLayer(q.layer(step)).levels(q.quantizers.current_clips())
            return Encoding.of(fmt, scale.tolist(), -int(low[0]))
        key = step.grid or ""
        if not q.quantizers.current_ranges()[q.quantizers.grid_index[key]].any():
            return None
        grids = (
            deployment.grids
            if deployment
            else grids_alone(q.plan, q.graph, q.quantizers, q.constants())
        )
        return Encoding.of(fmt, [grids[key].scale], grids[key].zero_point)

    @torch.no_grad()
    def set(self, name: str, encoding: Encoding) -> None:
        """Give the tensor this encoding. Calibration replaces it unless it is frozen."""
        if self.is_frozen(name):
            raise QuantizationError(f"{name!r} is frozen. Thaw it before setting its encoding.")
        is_weight, step, fmt = self._quantized(name)
        if fmt.block:
            raise QuantizationError(
                f"{name!r} is in blocks, whose scales an encoding cannot give. Prepare that layer "
                "without block_size."
            )
        span = (
            self._simulation.quantizers.clip_spans[step.weight or ""] if is_weight else slice(0, 1)
        )
        q, wanted = self._simulation, replace(fmt, bits=encoding.bits)
        if is_weight and q.plan.hardware.portable:  # it keeps -128 if the encoding has that code
            narrow = may_be_narrowed(wanted, q.target) and encoding.offset == -127
            wanted = replace(wanted, scheme="narrow" if narrow else q.target.weights.scheme)
        ends = _range_for(encoding, wanted, span.stop - span.start, name)
        fixed = None if is_weight else self._simulation.plan.grids[step.grid or ""].fixed
        if fixed and not torch.allclose(
            ends.flatten(), torch.tensor(fixed).float(), atol=encoding.scale[0]
        ):
            raise QuantizationError(
                f"The target fixes the range of {name!r} at {fixed[0]:g} to {fixed[1]:g}, so it "
                "cannot be set. Use a target without that entry in fixed_ranges."
            )
        if encoding.bits != fmt.bits:
            self.set_bits(name, encoding.bits)
        if self.format(name) != wanted and is_weight:
            others = set(full_range(q.plan, q.target)) ^ {self.group(name)}
            q.reformat(q.target, narrowed(q.plan, q.target, but=others))
        self._store(name, ends)

    def _store(self, name: str, ends: Tensor) -> None:
        (is_weight, step, _), quantizers = self._quantized(name), self._simulation.quantizers
        if is_weight:
            span = quantizers.clip_spans[step.weight or ""]
            quantizers.pins()[2][:, span] = ends
            quantizers.weight_clip[span], quantizers.weight_gain[span] = 1, 0
            quantizers.paired[span] = 0
            return
        index = quantizers.grid_index[step.grid or ""]
        quantizers.ranges[index], quantizers.range_gains[index] = ends.flatten(), 0
        quantizers.calibrated.fill_(float(quantizers.current_ranges().any(1).all()))

    def set_range(self, name: str, low: Any, high: Any) -> None:
        """Set the finest scale of the tensor's format that covers the range."""
        fmt = self._quantized(name)[2]
        ends = [torch.as_tensor(end).detach().float().cpu().flatten() for end in (low, high)]
        Encoding.from_range(ends[0].tolist(), ends[1].tolist(), fmt.bits, False)  # is it a range?
        scale, first, _ = fit(ends[0], ends[1], fmt)
        self.set(name, Encoding.of(fmt, scale.tolist(), -int(first[0])))

    def set_bits(self, name: str, bits: int | Literal["float"]) -> None:
        """Change the tensor's bit width, or make it `"float"`.

        That plans the model again and keeps the other ranges, so build optimizers afterwards.
        """
        self.set_widths({name: bits})

    def set_widths(self, widths: Mapping[str, int | Literal["float"]]) -> None:
        """`set_bits` for many tensors, which plans the model only once."""
        q, changes = self._simulation, dict[tuple[str, str], Any]()
        for name, bits in widths.items():
            is_weight, step = self._find(name)
            key = "weight_bits" if is_weight else "activation_bits"
            nodes = [name.removesuffix(".weight") if is_weight else step.output if step else name]
            if q.graph.probes.get(nodes[0], ("", ""))[1] == "cell":
                key = "cell_bits"
            elif step and is_weight:
                nodes = [s.name for s in q.plan.layers.values() if s.weight == step.weight]
            elif step and bits != "float" and not step.within:
                for source in (q.plan.producers[operand] for operand in step.operands):
                    if source.kind is Kind.QUANTIZE:  # it would follow the layer that reads it
                        own = q.plan.grids[source.grid or ""].format.bits
                        changes.setdefault((source.output, key), own)
            changes |= {(node, key): bits for node in nodes}
        overrides = dict(q.setup.options.overrides)
        for (node, key), width in changes.items():
            earlier = overrides.pop(pattern := glob.escape(node), {})
            overrides[pattern] = ({} if earlier == "float" else earlier) | {key: width}
            if (key, width) == ("cell_bits", "float"):
                del overrides[pattern][key]
        if changes:
            replan(q, replace(q.setup.options, overrides=overrides))

    @torch.no_grad()
    def freeze(self, name: str, frozen: bool = True) -> None:
        """Keep calibration and training from changing the tensor's range."""
        (is_weight, step, _), quantizers = self._quantized(name), self._simulation.quantizers
        if frozen == self.is_frozen(name):
            return
        if (encoding := self.get(name)) is None:
            raise QuantizationError(f"{name!r} has no range to freeze. Calibrate, or set one.")
        if is_weight:
            if frozen:
                self.set(name, encoding)
            span = quantizers.clip_spans[step.weight or ""]
            quantizers.pins()[1][span], quantizers.weight_gain[span] = frozen, 0
        else:
            index = quantizers.grid_index[step.grid or ""]
            self._store(name, quantizers.current_ranges()[index])
            quantizers.pins()[0][index] = frozen

    def is_frozen(self, name: str) -> bool:
        """Whether calibration and training leave the range alone."""
        (is_weight, step), quantizers = self._find(name), self._simulation.quantizers
        if step is None or quantizers.frozen is None:
            return False
        if is_weight:
            return quantizers.is_frozen(step.weight or "")
        return bool(quantizers.frozen[quantizers.grid_index[step.grid or ""]])


def _range_for(encoding: Encoding, fmt: Format, channels: int, name: str) -> Tensor:
    """The range, (2, channels), from which `fit` makes this very encoding."""

    def refuse(problem: str, remedy: str) -> QuantizationError:
        return QuantizationError(f"The encoding for {name!r} {problem}. {remedy}.")

    if len(encoding.scale) not in (1, channels):
        remedy = "Use the target and the model that it was made for"
        raise refuse(f"has {len(encoding.scale)} scales, and the tensor takes {channels}", remedy)
    if not all(1e-38 < scale < 1e33 for scale in encoding.scale):
        raise refuse("has a scale that is not positive, or beyond float32", "Check its values")
    scale, half = torch.tensor(encoding.scale).expand(channels), 2 ** (fmt.bits - 1)
    if fmt.scheme == "asymmetric" or (fmt.scheme, encoding.offset) == ("unsigned", 0):
        first, last = encoding.offset, encoding.offset + 2 * half - 1
    elif encoding.offset in (-half, 1 - half):
        first, last = (fmt.scheme == "narrow") - half, half - 1
    else:
        raise refuse(
            f"has the offset {encoding.offset}, and the target's encoding there is {fmt.scheme}",
            "Use a target, or an AIMET configuration, with that symmetry",
        )
    if not first <= 0 <= last:
        raise refuse(f"has the offset {encoding.offset}, which leaves out zero", "Check its values")
    # Float32 rounds on the way there and back, so the neighbours of each end are tried too.
    nudges = 1 + 2.0**-24 * torch.tensor([0, 1, -1, 2, -2, 3, -3, 4, -4], dtype=torch.float64)
    exact = torch.stack([first * scale.double(), last * scale.double()])
    options = (torch.cartesian_prod(nudges, nudges)[:, :, None] * exact).float()
    found = fit(options[:, 0], options[:, 1], replace(fmt, coverage="whole")).scale
    best = (found - scale).abs().argmin(0)
    ends = options[best, :, torch.arange(channels)].T
    if not torch.allclose(fit(ends[0], ends[1], fmt).scale, scale, rtol=1e-4, atol=2.0**-39):
        raise refuse(f"has a scale that {fmt} cannot take", "Use the target that it was made for")
    return ends
