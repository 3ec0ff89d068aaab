"""The plan: the one decision that simulation, export, checkpoints and reports all read."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from torch import Tensor

from bittrue.graph.nodes import Graph
from bittrue.numerics.formats import UNBOUNDED, Bounds, Format
from bittrue.operators import Operator, operator_for
from bittrue.operators.approximations import Approximation, approximation
from bittrue.operators.convolution import CHANNEL_AFFINE
from bittrue.planning.reasons import Reason
from bittrue.targets.abilities import ABILITIES, Abilities, Form
from bittrue.targets.target import ArithmeticName, BiasOverflow, Shifts, Transformers
from bittrue.terminal import table


class Kind(enum.StrEnum):
    QUANTIZE = "quantize"  # puts a float tensor on a grid; float readers still see the original
    INTEGER = "integer"  # an integer kernel, or a table over its input's codes
    EMULATED = "emulated"  # operands and result are on grids, but the runtime computes in float
    MOVE = "move"  # rearranges or clamps codes
    JOIN = "join"  # concatenates codes into a model output, each slice keeping its own grid
    LOOKUP = "lookup"  # reads rows of an integer table
    RECURRENT = "recurrent"  # a loop over time that uses the encodings of the steps `within` it
    PER_TOKEN = "per_token"  # an integer product, whose float factor is scaled for each token
    FLOAT = "float"


@dataclass(frozen=True)
class Step:
    """One operation of the deployed model. All strings but `rule` are node names or keys."""

    name: str
    kind: Kind
    output: str  # the last node fused into the step
    rule: str
    operands: tuple[str, ...] = ()  # what it reads as codes
    folded: tuple[str, ...] = ()  # per-channel affine nodes, such as batch norm
    clamps: tuple[str, ...] = ()
    grid: str | None = None  # a key of `Plan.grids`; None if the result is float
    weight: str | None = None  # a key of `Plan.weights`
    bounds: Bounds = UNBOUNDED
    reads_scaled: str | None = None  # a key of `Plan.scalings`, which its weight undoes
    writes_scaled: str | None = None  # the one that it applies to its result
    scaling: str | None = None  # the one that its result is held in, if its grid holds several
    within: str | None = None  # the recurrence that does this step's work
    repeats: str | None = None  # the first that does its work in an unrolled loop, maybe itself
    activation: str | None = None  # a function other than a clamp, applied before any rounding
    reason: Reason = Reason.OTHER  # of a float step, whose `rule` is that reason's sentence
    fix: str = ""  # what would let a float step run in integers
    index_bits: int = 0  # set if a float step takes its formula from `ir.exact`
    token_bits: int = 0  # set for a linear layer that puts each token on a grid of its own

    @property
    def covers(self) -> tuple[str, ...]:
        fused = *self.folded, *self.clamps, *filter(None, [self.activation])
        return () if self.kind is Kind.QUANTIZE else (self.name, *fused)

    @property
    def has_bias(self) -> bool:
        """Whether it is an integer layer, whose bias can be corrected."""
        return bool(self.weight and (self.operands or self.token_bits))

    @property
    def last_folded(self) -> str:
        """The node that holds the layer's result before any clamp."""
        return (self.name, *self.folded)[-1]

    def approximation(self, plan: "Plan", graph: Graph) -> Approximation | None:
        """How the step's activation, or else its own node, departs from the model."""
        if self.kind is not Kind.INTEGER:
            return None
        return approximation(graph[self.activation or self.name], graph, plan.hardware.arithmetic)

    def operator(self, graph: Graph) -> Operator:
        return CHANNEL_AFFINE if self.name in self.folded else operator_for(graph[self.name])


@dataclass(frozen=True)
class GridPlan:
    """A range that one or more activations share."""

    format: Format
    observed: str  # the node whose values set it
    window: Bounds = UNBOUNDED  # outside it, no reader tells the values apart
    scaling: str | None = None  # that of `observed`
    also: tuple[str, ...] = ()  # further nodes that set it
    fixed: Bounds | None = None  # the target's range for it, whatever the data
    margin: float = 0.0  # how far it reaches below its range, to hold masked scores
    planned: Format | None = None  # the format that it had before it was widened

    @property
    def nodes(self) -> tuple[str, ...]:
        return self.observed, *self.also

    @property
    def held_window(self) -> Bounds:
        """The window of the values that it holds. Scaled ones are clamped before they are seen."""
        return UNBOUNDED if self.scaling else self.window

    def never_clips(self, graph: Graph) -> bool:
        """A transformer's wide grids gain nothing by it, and no data can change its constants."""
        return graph.is_transformer and (self.format.bits > 12 or self.observed in graph.known)


@dataclass(frozen=True)
class ScalingPlan:
    """Tensors that may be held as `(x - shift) * gain`, channel by channel, at no cost.

    The layers that write them apply the factors, and those that read them undo them. The
    factors are 1 and 0 until equalization or smoothing sets them.
    """

    channels: int
    axis: int
    shiftable: bool
    smoothed: bool  # it enters from a float stretch, and calibration sets the factors
    # "tokens" enter layers that scale each one, and have no grid. "kept" are keys or values.
    holds: Literal["activations", "tokens", "kept"] = "activations"
    heads: int = 0  # set if the channels are those of (batch, heads, tokens, width)

    def shaped(self, factor: Tensor, rank: int) -> Tensor:
        """To broadcast against one of the tensors."""
        if self.heads:
            return factor.view(self.heads, 1, -1)
        return factor.view(-1, *[1] * (rank - self.axis - 1))


@dataclass(frozen=True)
class WeightPlan:
    format: Format
    step: str  # the first layer that uses it
    paired: bool = False  # calibration leaves room for it to be stored signed: see numerics.pairs
    rotation: int = 1  # how many of its inputs may be turned together: see hadamard_rotation
    pruned: bool = False  # set by calibration. It is then not turned, which would fill its zeros

    @property
    def turned(self) -> int:
        return 1 if self.pruned else self.rotation


@dataclass(frozen=True)
class Hardware:
    """What the target says about all steps alike."""

    arithmetic: ArithmeticName = "onnxruntime"
    bias_bits: int = 32
    form: Form = "onnxruntime"
    shifts: Shifts | None = None
    # A table's scale is moved off rounding ties by 2 ** -first_stretch, and then by ever more.
    first_stretch: int = 20
    portable: bool = False  # whether x86-64 and Arm64 must give the same codes
    bias_overflow: BiasOverflow = "coarsen_input"  # what gives way if a bias passes 16 bits
    transformers: Transformers = "float"  # which it is too if the model is none
    by_bytes: bool = (
        False  # 8-bit kernels take wide activations a byte at a time, as in transformers
    )

    @property
    def abilities(self) -> Abilities:
        return ABILITIES[self.form]

    @property
    def kernels(self) -> str:
        """The key of `ARITHMETIC` by which a program runs."""
        is_micro = (self.arithmetic, self.form) == ("litert", "tflite-micro")
        return "tflite-micro" if is_micro else self.arithmetic

    @property
    def is_onnx_runtime(self) -> bool:
        return self.arithmetic == self.form == "onnxruntime"

    @property
    def differs_by_cpu(self) -> bool:
        return self.is_onnx_runtime or self.arithmetic in ("xnnpack", "executorch")

    @property
    def clamps_by_channel(self) -> bool:
        """Whether a ReLU6 can end at another code in each channel."""
        return self.is_onnx_runtime


@dataclass(frozen=True)
class Row:
    name: str
    kind: str  # "activation", "weight" or "bias"
    format: Format | None  # None: float
    group: str  # tensors of one group share their scale
    rule: str


@dataclass(frozen=True, repr=False)
class Plan:
    """Iterate over it for one `Row` per tensor, or index it by a tensor's name."""

    steps: tuple[Step, ...]
    grids: dict[str, GridPlan]
    weights: dict[str, WeightPlan]
    # Tensors that are no floats, such as sizes and masks: there is nothing to decide about them.
    unlisted: tuple[str, ...] = ()
    scalings: dict[str, ScalingPlan] = field(default_factory=dict)
    hardware: Hardware = Hardware()
    # The unsigned grids whose ranges go below zero. It is no decision, so it is no field.
    signed = frozenset[str]()

    def with_signed(self, grids: frozenset[str]) -> "Plan":
        """An equal plan, whose rows show these grids as symmetric."""
        vars(plan := replace(self))["signed"] = grids
        return plan

    @cached_property
    def producers(self) -> dict[str, Step]:
        """The step that puts each node on a grid."""
        return {step.output: step for step in self.steps if step.grid is not None}

    @cached_property
    def layers(self) -> dict[str, Step]:
        return {step.name: step for step in self.steps if step.weight is not None}

    @property
    def widened(self) -> set[str]:
        return {key for key, grid in self.grids.items() if grid.planned}

    @cached_property
    def scales_tokens(self) -> bool:
        return any(step.kind is Kind.PER_TOKEN for step in self.steps)

    @property
    def can_decode(self) -> bool:
        """Whether its attention reads keys and values in the form that a cache keeps."""
        return self.hardware.transformers == "per_token"

    def scaling_of(self, name: str) -> str | None:
        """The scaling in which a node's codes are held."""
        step = self.producers.get(name)
        return (step.scaling or self.grids[step.grid or ""].scaling) if step else None

    def is_kept(self, grid: str) -> bool:
        """Whether the grid holds such keys or values."""
        return bool((key := self.grids[grid].scaling) and self.scalings[key].holds == "kept")

    def parts(self, name: str, graph: Graph) -> dict[str, Step]:
        """A recurrence's products ("hidden", "projection") and the grid of its "cell"."""
        return {graph.probes[step.output][1]: step for step in self._inner.get(name, ())}

    @cached_property
    def _inner(self) -> dict[str | None, list[Step]]:
        inner: dict[str | None, list[Step]] = {}
        for step in self.steps:
            inner.setdefault(step.within, []).append(step)
        return inner

    @cached_property
    def rows(self) -> tuple[Row, ...]:
        rows, unlisted = [], set(self.unlisted)
        for step in self.steps:
            if step.weight is not None:
                fmt = self.weights[step.weight].format
                rule = f"with {', '.join(step.folded)} folded in" if step.folded else "weight"
                rows.append(Row(f"{step.name}.weight", "weight", fmt, step.weight, rule))
                if step.operands:
                    rows.append(self._bias_row(step.name, fmt))
            if step.name not in unlisted:
                grid = self.grids[step.grid].format if step.grid else None
                grid = (
                    replace(grid, scheme="symmetric") if grid and step.grid in self.signed else grid
                )
                rows.append(Row(step.name, "activation", grid, step.grid or "", step.rule))
        return tuple(rows)

    def bias_bits(self, layer: Step) -> int:
        """A bias of 16 bits goes with 8-bit operands only."""
        source = self.grids[self.producers[layer.operands[0]].grid or ""].format
        wide = max(source.bits, self.weights[layer.weight or ""].format.bits) > 8
        return 32 if wide and self.hardware.bias_bits == 16 else self.hardware.bias_bits

    def _bias_row(self, name: str, weight: Format) -> Row:
        if self.hardware.bias_bits == 8:
            return Row(f"{name}.bias", "bias", replace(weight, bits=8), "", "its own fix position")
        wide = Format(self.bias_bits(self.layers[name]), "symmetric", weight.per_channel)
        return Row(f"{name}.bias", "bias", wide, "", "input scale times weight scale")

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def __repr__(self) -> str:
        lines = [
            (row.name, row.format or "float", "" if row.group == row.name else row.group, row.rule)
            for row in self.rows
        ]
        return table([("tensor", "format", "shares scale with", "rule"), *lines])


def approximated(plan: Plan, graph: Graph) -> dict[str, str]:
    """Each node that the target approximates, and how."""
    pairs = ((step.activation or step.name, step.approximation(plan, graph)) for step in plan.steps)
    return {name: found.note for name, found in pairs if found}
