"""From graph, target and options to a plan. docs/architecture.md lists the rules."""

from collections.abc import Mapping
from dataclasses import replace

from bittrue.capture.graph import Graph, Node, map_refs
from bittrue.errors import QuantizationError
from bittrue.numerics.formats import Format
from bittrue.operators import Operator, Role, operator_for
from bittrue.operators.approximations import approximation
from bittrue.operators.base import Affine
from bittrue.operators.convolution import CHANNEL_AFFINE
from bittrue.operators.weighted import Weighted
from bittrue.planning import regions, support
from bittrue.planning.options import WEIGHT_KEYS, Options, resolve
from bittrue.planning.plan import GridPlan, Hardware, Kind, Plan, Step, WeightPlan
from bittrue.planning.refining import refine
from bittrue.planning.support import Obstacle
from bittrue.targets import Target

_ENTRY = ":quantized"


def make_plan(
    graph: Graph, target: Target, options: Options, aliases: Mapping[str, list[str]]
) -> Plan:
    planner = _Planner(graph, target, options, aliases)
    for node in graph:
        if (
            node.op != "input"
            and node.name not in graph.constants
            and node.name not in planner.covered
        ):
            planner.add(planner.decide(node))
            planner.put_cell_on_grid(node)
    planner.check_overrides(options)
    unlisted = tuple(step.name for step in planner.steps if not graph[step.output].is_float)
    hardware = Hardware(target.arithmetic, target.bias_bits, target.file.form, target.shifts)
    plan = Plan(tuple(planner.steps), planner.grids, planner.weights, unlisted, hardware=hardware)
    return refine(plan, graph, target, planner.floating)


class _Planner:
    def __init__(
        self, graph: Graph, target: Target, options: Options, aliases: Mapping[str, list[str]]
    ) -> None:
        self.graph, self.target = graph, target
        self.options = options
        self.choices, self.matches = resolve(graph, target, options, aliases)
        self.floating = regions.floating(graph)
        self.feeding_sensitive = regions.feeding_sensitive(graph)
        self.before_layers = regions.before_layers(graph)
        self.only_returned = regions.only_returned(graph)
        self.steps: list[Step] = []
        self.grids: dict[str, GridPlan] = {}
        self.weights: dict[str, WeightPlan] = {}
        self.covered: set[str] = set()
        self.in_float: set[str] = set()
        self.loops: set[str] = set()  # the recurrences that run in integers
        self.grid_of: dict[str, str] = {}
        self._weight_keys: dict[str, str] = {}
        self._weight_uses: dict[str, tuple[str, Format | None]] = {}

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.covered.update(step.covers)
        if step.kind is Kind.FLOAT:
            self.in_float.add(step.name)
        if step.grid is not None:
            self.grid_of[step.output] = step.grid

    def decide(self, node: Node) -> Step:
        graph, operator = self.graph, operator_for(node)
        if operator.role is Role.RECURRENT:
            return self._recurrence(node)
        if node.name in graph.probes and (within := graph.probes[node.name][0]) not in self.loops:
            return Step(node.name, Kind.FLOAT, node.name, f"{within} is float")
        operands = operator.operands(node, graph)
        if affine := self._as_depthwise(node, operator):
            operator, operands = CHANNEL_AFFINE, [affine.operand]
        if obstacle := self._why_float(node, operator, operands):
            if isinstance(operator, Weighted):
                self._note_weight(node, operator, None)
            return Step(node.name, Kind.FLOAT, node.name, obstacle.reason, fix=obstacle.fix)
        if operator.role is Role.LOOKUP:
            assert isinstance(operator, Weighted)
            weight = self._weight(node, operator, ())
            return Step(
                node.name, Kind.LOOKUP, node.name, "rows of an integer table", weight=weight
            )
        if node.op == "cat" and node.name in self.only_returned:
            return self._join(node, operands)
        for name in operands:
            self._put_on_grid(name, node)
        rescales = operator.role is Role.CLAMP and support.is_function(self.target, node, graph)
        if operator.role in (Role.MOVE, Role.CLAMP) and not rescales:
            grid, bounds = self.grid_of[operands[0]], operator.bounds(node)
            return Step(
                node.name,
                Kind.MOVE,
                node.name,
                "keeps its input's grid",
                tuple(operands),
                grid=grid,
                bounds=bounds,
            )
        return self._compute(node, operator, operands)

    def _as_depthwise(self, node: Node, operator: Operator) -> Affine | None:
        """Set if the node is a scale and shift that is best run as a depthwise convolution."""
        affine, chip = operator.affine(node, self.graph), self.target.is_accelerator
        if affine is None or node.rank > 5 or not self._suits_integers(node, [affine.operand]):
            return None
        if chip and affine.operand in self.in_float and self.graph.only_user(affine.operand):
            return None  # the CPU has the tensor anyway
        # An accelerator's grids cannot hold any scalar exactly, but its weights come close.
        scalar = affine.axis is None and chip and node.rank > 1 and isinstance(node.sizes[1], int)
        return affine if affine.axis == 1 or scalar else None

    def _recurrence(self, node: Node) -> Step:
        graph = self.graph
        probes = [name for name, (within, _) in graph.probes.items() if within == node.name]
        globs = [glob for name in (node.name, *probes) if (glob := self.choices[name].float_by)]
        weights = [node.args[key] for key in ("weight", "bias", "projection")]
        if globs:
            reason = f"the override {globs[0]!r}"
        elif "recurrent" not in self.target.integer_ops or "linear" not in self.target.integer_ops:
            reason = "the target has no integer recurrent"
        elif not graph.is_constant(weights):
            reason = "its weight depends on the input"
        else:
            self.loops.add(node.name)
            return Step(node.name, Kind.RECURRENT, node.name, Role.RECURRENT.value)
        return Step(node.name, Kind.FLOAT, node.name, reason)

    def put_cell_on_grid(self, node: Node) -> None:
        within, part = self.graph.probes.get(node.name, ("", ""))
        if part == "cell" and within in self.loops and (bits := self.choices[node.name].cell_bits):
            key = node.name + _ENTRY
            self.grids[key] = GridPlan(self.target.activations.format(bits), node.name)
            self.add(Step(key, Kind.QUANTIZE, node.name, "", grid=key))

    def _available(self, name: str) -> bool:
        """Whether reading the node as codes loses nothing more."""
        if name in self.graph.inputs:
            return not self.choices[name].float_by
        return self.grid_of.get(name) not in (None, name + _ENTRY)

    def _suits_integers(self, node: Node, operands: list[str]) -> bool:
        """Whether an operation without weights of its own is better off in integers."""
        in_stretch = node.name in self.floating or node.name in self.feeding_sensitive
        return not in_stretch and (
            node.name in self.before_layers or any(map(self._available, operands))
        )

    def _why_float(self, node: Node, operator: Operator, operands: list[str]) -> Obstacle | None:
        graph, target = self.graph, self.target
        if glob := self.choices[node.name].float_by:
            return Obstacle(f"the override {glob!r}")
        if operator.role is Role.SENSITIVE:
            known = operator.family(node, graph) in target.integer_ops
            if not (known and self._available(operands[0])):
                return Obstacle(f"{node.op} needs more than a grid's precision")
            return support.beyond_limits(target, node, graph, operator)
        if operator.role is Role.FLOAT:
            return Obstacle(f"the runtime has no integer kernel for {node.op}")
        if not all(regions.is_data(graph[name]) for name in (node.name, *operands)):
            return Obstacle("an operand is not a float32 tensor")
        if lacking := support.missing(target, node, graph, operator):
            return lacking
        if reason := self._refusal(node, operator, operands):
            return Obstacle(reason)
        if beyond := support.beyond_limits(target, node, graph, operator):
            return beyond
        reason = self._why_not_here(node, operator.role, operands)
        return Obstacle(reason) if reason else None

    def _refusal(self, node: Node, operator: Operator, operands: list[str]) -> str | None:
        graph = self.graph
        if operator is not CHANNEL_AFFINE:
            if operator.affine(node, graph) and (
                operator.role is Role.WEIGHTED or self.target.is_accelerator
            ):
                return "it is in a float stretch"
            if reason := operator.refusal(node, graph):
                return reason
        if any(name in graph.constants for name in operands):
            return "its constant operand keeps full precision"
        return None

    def _why_not_here(self, node: Node, role: Role, operands: list[str]) -> str | None:
        """Why an operation that could run in integers is better off without, where it stands."""
        if role in (Role.WEIGHTED, Role.LOOKUP):
            return None
        if role is not Role.ARITHMETIC and not self._available(operands[0]):
            return "its input is float"
        if role in (Role.MOVE, Role.CLAMP):
            return None
        if node.name in self.floating or node.name in self.feeding_sensitive:
            return "next to a softmax, layer norm or mask"
        return None if self._suits_integers(node, operands) else "its input is float"

    def _format(self, *names: str, whole: bool = False) -> Format:
        """The activation format that the last overridden one of these nodes asks for."""
        asked = [bits for name in names if (bits := self.choices[name].activation_bits)]
        bits, activations = (asked or [self.options.activation_bits])[-1], self.target.activations
        return activations.format(bits - (activations.reduce_range and bits == 8 and not whole))

    def _put_on_grid(self, name: str, reader: Node) -> None:
        if name in self.grid_of:
            return
        is_input = name in self.graph.inputs
        key = name if is_input else name + _ENTRY
        self.grids[key] = GridPlan(self._format(reader.name, name), name)
        rule = "model input" if is_input else f"read by the integer layer {reader.name}"
        self.add(Step(key, Kind.QUANTIZE, name, rule, grid=key))

    def _join(self, node: Node, operands: list[str]) -> Step:
        axis = node.args["dim"]
        exact = not self.target.is_accelerator and all(
            name in self.grid_of
            and self._available(name)
            and self.grids[self.grid_of[name]].format.bits <= 8
            and isinstance(self.graph[name].sizes[axis], int)
            for name in operands
        )
        rule = "model output: each slice keeps its own scale"
        if exact:
            return Step(node.name, Kind.JOIN, node.name, rule, tuple(operands))
        return Step(node.name, Kind.FLOAT, node.name, rule)

    def _follower(self, name: str) -> Node | None:
        user = self.graph.only_user(name)
        return (
            user
            if user and not self.choices[user.name].float_by and regions.is_data(user)
            else None
        )

    def _compute(self, node: Node, operator: Operator, operands: list[str]) -> Step:
        graph, last = self.graph, node.name
        folded = [node.name] if operator is CHANNEL_AFFINE else []
        while isinstance(operator, Weighted) and (user := self._follower(last)):
            affine = operator_for(user).affine(user, graph)
            if affine is None or affine.axis not in (None, operator.channel_axis(node)):
                break
            folded.append(last := user.name)
        weight = (
            self._weight(node, operator, tuple(folded)) if isinstance(operator, Weighted) else None
        )
        formats = [self.grids[self.grid_of[name]].format for name in operands]
        formats += [self.weights[weight].format] if weight else []
        step = Step(
            node.name, Kind.INTEGER, last, "", tuple(operands), tuple(folded), weight=weight
        )
        if weight and self._hands_on_sums(node, last):
            if not self._fit_kernels(formats):
                rule = "float: the runtime's integer kernels take 8 bits"
                return replace(step, kind=Kind.EMULATED, rule=rule)
            return replace(step, rule="integer kernel; its whole accumulator is handed on")
        step = self._fuse(step, node, operator)
        family = operator_for(graph[step.output]).family(graph[step.output], graph)
        fixed = self.target.fixed_ranges.get(family)  # type: ignore[call-overload]
        fmt = self._format(*step.covers, whole=fixed is not None)
        window = regions.window_of(graph, step.output)
        self.grids[node.name] = GridPlan(fmt, step.output, window, fixed=fixed)
        kind, rule = Kind.INTEGER, "integer kernel"
        if not self._fit_kernels([*formats, fmt]):
            kind, rule = (
                Kind.EMULATED,
                "computed in float: the runtime's integer kernels take 8 bits",
            )
        elif step.activation and not weight:
            kind, rule = Kind.EMULATED, "computed in float"
        elif operator.role is Role.TABLE and self.target.functions is None:
            rule = f"computed in float, exactly: the runtime has no integer kernel for {node.op}"
        if fused := [*step.clamps, *filter(None, [step.activation])]:
            rule += f", with {', '.join(fused)} fused"
        rule += f"; the target fixes its range at {fixed[0]:g} to {fixed[1]:g}" if fixed else ""
        if found := approximation(
            graph[step.activation or node.name], graph, self.target.arithmetic
        ):
            rule += f"; approximated with {found.note}"
        return replace(step, kind=kind, rule=rule, grid=node.name)

    def _fit_kernels(self, formats: list[Format]) -> bool:
        """Only ONNX Runtime's own kernels stop at 8 bits."""
        return self.target.is_accelerator or all(fmt.bits <= 8 for fmt in formats)

    def _hands_on_sums(self, node: Node, last: str) -> bool:
        in_stretch = node.op == "linear" and (
            last in self.floating or last in self.feeding_sensitive or last in self.graph.probes
        )
        wide = self.choices[node.name].wide_output
        if wide is None:
            wide = self.options.wide_outputs and last in self.only_returned
        return bool(wide or (in_stretch and self.target.wide_outputs))

    def _fuse(self, step: Step, node: Node, operator: Operator) -> Step:
        """The step with the clamps, or else the one activation, that the target runs inside it."""
        graph, family = self.graph, operator.family(node, self.graph)
        step = replace(step, bounds=operator.bounds(node))
        while (user := self._follower(step.output)) and support.fuses(
            self.target, family, user, graph
        ):
            if operator_for(user).role is not Role.CLAMP:
                return (
                    step if step.clamps else replace(step, output=user.name, activation=user.name)
                )
            floor, ceiling = operator_for(user).bounds(user)
            bounds = max(step.bounds[0], floor), min(step.bounds[1], ceiling)
            step = replace(step, output=user.name, clamps=(*step.clamps, user.name), bounds=bounds)
        return step

    def _weight(self, node: Node, operator: Weighted, folded: tuple[str, ...]) -> str:
        choice, ref = self.choices[node.name], operator.weight(node)
        # One number a channel is exact at any width.
        bits = (
            choice.weight_bits if ref else min(self.target.weights.bits, key=lambda b: abs(b - 8))
        )
        per_channel = choice.per_channel if ref else self.target.weights.per_channel
        grouped = operator.kernel == "conv_transpose" and operator.groups(node) > 1
        if operator.kernel in self.target.weights.per_tensor_ops or (
            grouped and self.target.is_accelerator  # no axis of its ONNX weight is the channel
        ):
            per_channel = False
        fmt = self.target.weights.format(bits, per_channel)
        self._note_weight(node, operator, fmt)
        constants = [
            map_refs(
                self.graph[name].args, lambda r: r.name if r.name in self.graph.constants else None
            )
            for name in folded
        ]
        layout = operator.kernel == "conv_transpose" and operator.groups(node)
        identity = repr(
            (ref or node.name, layout, [self.graph[name].op for name in folded], constants)
        )
        key = self._weight_keys.setdefault(identity, f"{node.name}.weight")
        self.weights.setdefault(key, WeightPlan(fmt, node.name))
        return key

    def _note_weight(self, node: Node, operator: Weighted, fmt: Format | None) -> None:
        ref = operator.weight(node)
        if ref is None or (fmt is None and not self.choices[node.name].float_by):
            return
        first, earlier = self._weight_uses.setdefault(ref.name, (node.name, fmt))
        if earlier != fmt:
            raise QuantizationError(
                f"{first!r} and {node.name!r} share the weight {ref.name!r}, but the overrides "
                "make "
                f"it {earlier or 'float'} in one and {fmt or 'float'} in the other. Give both the "
                "same options."
            )

    def check_overrides(self, options: Options) -> None:
        layers = {step.name for step in self.steps if step.weight}
        layers |= {name for name, choice in self.choices.items() if choice.float_by}
        for glob, value in options.overrides.items():
            asked = [
                key for key in (*WEIGHT_KEYS, "wide_output") if value != "float" and key in value
            ]
            parts = {self.graph.probes.get(name, ("", ""))[1] for name in self.matches[glob]}
            if value != "float" and "cell_bits" in value and "cell" not in parts:
                raise QuantizationError(
                    f"The override {glob!r} sets cell_bits, but matches no LSTM. Name one."
                )
            for step in self.steps if "per_channel" in asked and value["per_channel"] else ():
                if (
                    step.weight
                    and step.name in self.matches[glob]
                    and self.choices[step.name].per_channel
                    and step.operator(self.graph).kernel in self.target.weights.per_tensor_ops
                ):
                    raise QuantizationError(
                        f"The override {glob!r} sets per_channel, which the target "
                        f"{self.target.name!r} cannot do for {step.name!r}. Leave that layer out."
                    )
            if asked and layers.isdisjoint(self.matches[glob]):
                raise QuantizationError(
                    f"The override {glob!r} sets {asked[0]}, but matches no deployed layer with "
                    "weights. Name a convolution, linear layer or embedding."
                )
