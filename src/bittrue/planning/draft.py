"""A plan in the making: the steps, grids and weights decided so far."""

import math
from collections.abc import Mapping
from dataclasses import replace

from bittrue.errors import QuantizationError
from bittrue.graph.nodes import Graph, Node
from bittrue.graph.transformers.kept import is_long
from bittrue.ir.values import map_refs
from bittrue.numerics.formats import Format
from bittrue.operators import Role, operator_for
from bittrue.operators.weighted import Weighted
from bittrue.planning import regions
from bittrue.planning.blocks import in_blocks
from bittrue.planning.options import Options, resolve
from bittrue.planning.pieces import written_out
from bittrue.planning.plan import GridPlan, Kind, Step, WeightPlan
from bittrue.planning.sparing import SPARED_BITS, narrow_activations, small_ends
from bittrue.planning.transformers import SHARES, Transformer
from bittrue.targets import Target

_ENTRY = ":quantized"


class Draft:
    def __init__(
        self, graph: Graph, target: Target, options: Options, aliases: Mapping[str, list[str]]
    ) -> None:
        self.graph, self.target = graph, target
        self.options = options
        self.choices, self.matches = resolve(graph, target, options, aliases)
        self.transformer = transformer = Transformer.of(graph, target)
        if transformer.integers_only:
            self.floating, self.feeding_sensitive = regions.masked(graph), set[str]()
        else:
            linear = (n.name for n in graph if n.op == "linear" and n.name not in graph.known)
            by_token = [
                name for name in linear if options.per_token and self.choices[name].per_token
            ]
            self.floating = regions.floating(graph, by_token)
            self.feeding_sensitive = regions.feeding_sensitive(graph, transformer.products)
        is_found = options.knows_pieces and not (target.abilities.compiled or graph.is_transformer)
        self.pieces = written_out(graph) if is_found else set()
        self.floating |= self.pieces
        self.by_bytes = bool(options.raised) and not target.abilities.compiled
        self.before_layers = regions.before_layers(graph)
        self.only_returned = regions.only_returned(graph)
        self._narrow: set[str] | None = None  # the only tensors that get under 8 bits by default
        if options.spares and options.activation_bits < SPARED_BITS in target.activations.bits:
            self._narrow = narrow_activations(graph, small_ends(graph), target.shared_grids)
        self.steps: list[Step] = []
        self.grids: dict[str, GridPlan] = {}
        self.weights: dict[str, WeightPlan] = {}
        self.covered: set[str] = set()
        self.in_float: set[str] = set()
        # Tensors that their readers take as they are, by an override or the target's wish.
        self.unrounded = {n for n in graph.inputs if self.choices[n].activation_bits == "float"}
        self.was_float: set[str] = set()  # those of them that would have had no grid anyway
        self.loops: set[str] = set()  # the recurrences that run in integers
        self.grid_of: dict[str, str] = {}
        self.absorbs: dict[str, str] = {}  # the family whose fusions a partly float node has
        self._weight_keys: dict[str, str] = {}
        self._weight_uses: dict[str, tuple[str, Format | None]] = {}

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.covered.update(step.covers)
        if step.kind is Kind.FLOAT:
            self.in_float.add(step.name)
            node = self.graph[step.name]
            moved = operator_for(node).role is Role.MOVE and self.was_float.intersection(
                node.inputs
            )
            if step.name not in self.unrounded and (moved or self.keeps_float(step.name)):
                self.unrounded.add(step.name)
                self.was_float.add(step.name)
        if step.grid is not None:
            self.grid_of[step.output] = step.grid

    def keeps_float(self, *names: str) -> bool:
        return any(self.choices[name].activation_bits == "float" for name in names)

    def available(self, name: str) -> bool:
        """Whether reading the node as codes loses nothing more."""
        if name in self.unrounded:
            return name not in self.was_float
        if name in self.graph.inputs:
            return not self.choices[name].float_by
        return self.grid_of.get(name) not in (None, name + _ENTRY)

    def suits_integers(self, node: Node, operands: list[str]) -> bool:
        """Whether an operation without weights of its own is better off in integers."""
        in_stretch = node.name in self.floating or node.name in self.feeding_sensitive
        wanted = self.transformer.integers_only or node.name in self.before_layers
        return not in_stretch and (wanted or any(map(self.available, operands)))

    def hands_on_sums(self, node: Node, last: str) -> bool:
        in_stretch = (node.op == "linear" and last not in self.transformer.projections) and (
            last in self.floating or last in self.feeding_sensitive or last in self.graph.probes
        )
        wide = self.choices[node.name].wide_output
        if wide is None:
            wide = self.options.wide_outputs and last in self.only_returned
        users = self.graph.users[last]
        recurs = last in self.graph.probes or any(
            operator_for(u).role is Role.RECURRENT for u in users
        )
        possible = self.target.wide_outputs or (recurs and self.target.abilities.float_sums)
        return bool(wide or (in_stretch and possible))

    def goes_by_bytes(self, weight: Format) -> bool:
        """Whether a layer with such a weight stays exact at any width of its activations."""
        if weight.bits > 8:
            return self.by_bytes and weight.scheme != "asymmetric"
        return self.by_bytes or self.transformer.is_exact

    def follower(self, name: str) -> Node | None:
        user = self.graph.only_user(name)
        return (
            user
            if user and not self.choices[user.name].float_by and regions.is_data(user)
            else None
        )

    def format(self, *names: str, whole: bool = False) -> Format:
        """The activation format that the last overridden one of these nodes asks for."""
        asked = [
            bits for name in names if isinstance(bits := self.choices[name].activation_bits, int)
        ]
        spared = self._narrow is not None and names[-1] not in self._narrow
        default = SPARED_BITS if spared else self.options.activation_bits
        bits, activations = (asked or [default])[-1], self.target.activations
        if self.graph[names[-1]].wide:
            return activations.format(max(activations.bits))
        fmt = activations.format(bits - (activations.reduce_range and bits == 8 and not whole))
        # With one zero point, the queries, keys and values can come from one kernel.
        merges = names[-1] in self.transformer.projections and fmt.scheme == "asymmetric"
        return replace(fmt, scheme="symmetric") if merges else fmt

    def put_on_grid(self, name: str, reader: Node) -> None:
        if name in self.grid_of:
            return
        is_input = name in self.graph.inputs
        key = name if is_input else name + _ENTRY
        self.grids[key] = GridPlan(self.format(reader.name, name), name)
        if name in self.transformer.shares and self.choices[name].activation_bits is None:
            self.grids[key] = replace(SHARES, observed=name)
        elif self.transformer.integers_only and reader.wide and name in self.graph.known:
            self.grids[key] = GridPlan(self.format(reader.name), name)
        rule = "model input" if is_input else f"read by the integer layer {reader.name}"
        self.add(Step(key, Kind.QUANTIZE, name, rule, grid=key))

    def add_grid(self, key: str, step: Step) -> GridPlan:
        last = self.graph[step.output]
        fixed = self.target.fixed_ranges.get(operator_for(last).family(last, self.graph))  # type: ignore[call-overload]
        fmt = self.format(*step.covers, whole=fixed is not None)
        if fixed and fmt.bits > 8 and self.target.activations.wide_scheme:
            fixed = (
                -float(math.ceil(max(map(abs, fixed)))),
                fixed[1],
            )  # a scale of 2 ** -15 for 0..1
        if fixed and fixed[0] == 0 and self.target.abilities.free_zero_points:
            fmt = replace(fmt, scheme="asymmetric")  # no code is spent below a known zero
        self.grids[key] = GridPlan(
            fmt, last.name, regions.window_of(self.graph, last.name), fixed=fixed
        )
        return self.grids[key]

    def put_cell_on_grid(self, node: Node) -> None:
        within, part = self.graph.probes.get(node.name, ("", ""))
        if part == "cell" and within in self.loops and (bits := self.choices[node.name].cell_bits):
            key = node.name + _ENTRY
            self.grids[key] = GridPlan(self.target.activations.format(bits), node.name)
            self.add(Step(key, Kind.QUANTIZE, node.name, "", grid=key))

    def weight(self, node: Node, operator: Weighted, folded: tuple[str, ...]) -> str:
        choice, ref = self.choices[node.name], operator.weight(node)
        # One number a channel is exact at any width.
        bits = min(self.target.weights.bits, key=lambda b: abs(b - 8))
        bits = choice.weight_bits if ref and choice.weight_bits != "float" else bits
        per_channel = choice.per_channel if ref else self.target.weights.per_channel
        grouped = operator.kernel == "conv_transpose" and operator.groups(node) > 1
        if operator.family(node, self.graph) in self.target.weights.per_tensor_ops or (
            grouped and not self.target.abilities.grouped_scales
        ):
            per_channel = False
        fmt = self.target.weights.format(bits, per_channel)
        fmt = in_blocks(fmt, choice.block_size if ref else None, node, self.graph, self.target)
        self.note_weight(node, operator, fmt)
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
        self.weights.setdefault(key, WeightPlan(fmt, node.name, self._gains_by_pairs(node, fmt)))
        return key

    def _gains_by_pairs(self, node: Node, fmt: Format) -> bool:
        """Whether signed weights would give the layer a faster kernel."""
        rules, family = self.target.weights, operator_for(node).family(node, self.graph)
        if family not in ("conv", "linear") or not (rules.safe_pairs and rules.avoid_saturation):
            return False
        # A language model decodes at the speed of the memory, and its encoder does not.
        # A model that needs rotation to reach its aim has no noise to spare.
        encodes = self.options.per_token and (not self.graph.is_language or is_long(node))
        encodes &= not self.options.rotates
        if family == "linear" and self.choices[node.name].per_token and not encodes:
            return False
        # Beside wide activations the weights make all the noise, and pairs would add to it.
        narrow = (self.options.activation_bits or 8) <= 8
        return narrow and fmt == Format(8, "symmetric", per_channel=True)

    def note_weight(self, node: Node, operator: Weighted, fmt: Format | None) -> None:
        ref = operator.weight(node)
        choice = self.choices[node.name]
        if ref is None or not (fmt or choice.float_by or choice.weight_bits == "float"):
            return
        first, earlier = self._weight_uses.setdefault(ref.name, (node.name, fmt))
        if earlier != fmt:
            raise QuantizationError(
                f"{first!r} and {node.name!r} share the weight {ref.name!r}, but the overrides "
                f"make it {earlier or 'float'} in one and {fmt or 'float'} in the other. Give "
                "both the same options."
            )
