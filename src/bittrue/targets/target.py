"""The schema of a target. docs/targets.md describes each key."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    FiniteFloat,
    StrictBool,
    StrictInt,
    StrictStr,
    ValidationError,
    model_validator,
)

from bittrue.errors import QuantizationError
from bittrue.files import PathLike
from bittrue.numerics.formats import Coverage, Format, Scheme
from bittrue.schema import Section, explain
from bittrue.targets import catalogue
from bittrue.targets.abilities import ABILITIES, Abilities, Form
from bittrue.targets.limits import Activation, Family, Kernel, Limit, Move

Bits = Annotated[int, Field(ge=2, le=16, strict=True)]
Number = Annotated[FiniteFloat, Field(strict=True)]
BiasOverflow = Literal["coarsen_input", "coarsen_weight", "saturate"]
Transformers = Literal["integer", "per_token", "float"]
Lift = Literal["never", "row", "square"]
ArithmeticName = Literal[
    "onnxruntime", "exact", "dpu", "hexagon", "hexagon-v73", "fbgemm", "qnnpack", "tidl",
    "litert", "xnnpack", "executorch",
]  # fmt: skip
Pass = Literal[
    "widen_layers", "widen", "widen_large_outputs", "regrid_first", "fence_activations", "undilate",
    "reach_every_output", "pool_as_conv", "averages_as_layers", "hardsigmoid_as_layer",
    "own_roots",
]  # fmt: skip


class _Tensors(Section):
    bits: tuple[Bits, ...] = Field(min_length=1)
    scheme: Scheme
    power_of_two: StrictBool = False
    rounding: Literal["half_even", "half_up", "half_away", "half_down", "floor"] = "half_even"
    coverage: Coverage = "whole"
    max_position: Annotated[int, Field(ge=0, le=40, strict=True)] | None = None
    float_ops: tuple[Family, ...] = ()

    def format(self, bits: int, per_channel: bool = False) -> Format:
        rules = self.power_of_two, self.rounding, self.coverage, self.max_position
        return Format(bits, self.scheme, per_channel, *rules)


class Activations(_Tensors):
    reduce_range: StrictBool = False
    smoothing: StrictBool = True
    float_inside: tuple[tuple[str, ...], ...] = ()
    schemes: dict[Family, Scheme] = Field(default_factory=dict)
    wide_scheme: Scheme | None = None  # in place of `scheme`, above 8 bits

    def format(self, bits: int, per_channel: bool = False) -> Format:
        found = super().format(bits, per_channel)
        return replace(found, scheme=self.wide_scheme) if self.wide_scheme and bits > 8 else found


class Weights(_Tensors):
    per_channel: StrictBool = True
    per_tensor_ops: tuple[Family, ...] = ()
    # Without VNNI, x86 kernels add two uint8 * int8 products in 16 bits, which can saturate.
    avoid_saturation: StrictBool = True
    safe_pairs: StrictBool = False

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        if self.scheme == "unsigned":
            raise ValueError("weights have both signs, so their scheme cannot be 'unsigned'")
        if self.scheme == "asymmetric" and self.per_channel:
            raise ValueError("'asymmetric' needs per_channel = false: kernels take one zero point")
        return self


class Shifts(Section):
    """The least and the greatest shift between fix positions that each unit can make."""

    cut: tuple[StrictInt, StrictInt]
    bias: tuple[StrictInt, StrictInt]
    read: Annotated[int, Field(ge=0, strict=True)]
    add: tuple[StrictInt, StrictInt]
    mul: tuple[StrictInt, StrictInt]

    @model_validator(mode="after")
    def _hold_zero(self) -> Self:
        for key in ("cut", "bias", "add", "mul"):
            if not getattr(self, key)[0] <= 0 <= getattr(self, key)[1] <= 32:
                raise ValueError(f"{key} must be [least, greatest], hold 0, and end by 32")
        return self


class File(Section):
    form: Form = "onnxruntime"
    opset: Annotated[int, Field(ge=17, le=21, strict=True)] = 21
    static_shapes: StrictBool = False
    passes: tuple[Pass, ...] = ()  # eval() does without these
    side_files: tuple[Literal["encodings", "compile_options", "fix_positions"], ...] = ()
    compile_options: dict[str, StrictInt | Number | StrictStr] = Field(default_factory=dict)
    clip_options: dict[str, StrictInt | Number | StrictStr] = Field(default_factory=dict)


class Target(Section):
    """What one piece of hardware can compute in integers."""

    format_version: Literal[1] = 1
    name: str = Field(min_length=1)
    aliases: tuple[str, ...] = ()
    description: str = ""
    sources: tuple[str, ...] = ()
    integer_ops: tuple[Kernel, ...]
    # For these three, None stands for everything.
    functions: tuple[Activation, ...] | None = None
    moves: tuple[Move, ...] | None = None
    fusions: dict[Family, tuple[Activation, ...]] | None = None
    shared_grids: tuple[Kernel, ...] = ()
    fixed_ranges: dict[Family, tuple[Number, Number]] = Field(default_factory=dict)
    arithmetic: ArithmeticName = "onnxruntime"
    passes: tuple[Pass, ...] = ()
    portable: StrictBool = False
    transformers: Transformers = "float"
    lift_1d: Lift = "never"
    uint8_inputs: StrictBool = False
    wide_outputs: StrictBool = True
    bias_bits: Literal[8, 16, 32] = 32
    bias_overflow: BiasOverflow = "coarsen_input"
    channel_parallel: Annotated[int, Field(ge=1, strict=True)] = 1
    weights: Weights
    activations: Activations
    shifts: Shifts | None = None
    limits: dict[str, Limit] = Field(default_factory=dict)
    file: File = File()

    @model_validator(mode="before")
    @classmethod
    def _with_passes(cls, data: Any) -> Any:
        return catalogue.with_usual_passes(data) if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        weights, activations, chip = self.weights, self.activations, self.abilities.compiled
        fix_positions = (
            weights.power_of_two and activations.power_of_two and not weights.per_channel
        )
        widest = max(*weights.bits, *activations.bits)
        needs_positions = "needs power_of_two weights and activations, and per_channel = false"
        conflicts = {
            f"'shifts' {needs_positions}": self.shifts and not fix_positions,
            f"'bias_bits' of 8 {needs_positions}": self.bias_bits == 8 and not fix_positions,
            f"'file.side_files' with fix_positions {needs_positions}": (
                "fix_positions" in self.file.side_files and not fix_positions
            ),
            "'file.opset' below 21 needs file.form = \"qdq\" and at most 8 bits": (
                self.file.opset < 21 and (widest > 8 or not chip)
            ),
            "'arithmetic' of dpu needs file.form = \"qdq\"": self.arithmetic == "dpu" and not chip,
            f"'file.form' of {self.file.form} needs LiteRT's or XNNPACK's 'arithmetic'": (
                self.abilities.runtime
                and self.arithmetic not in ("litert", "xnnpack", "executorch")
            ),
            "'transformers' of per_token needs file.form = \"onnxruntime\"": (
                self.transformers == "per_token" and not self.abilities.per_token
            ),
            "'wide_outputs' needs file.form = \"onnxruntime\"": self.wide_outputs and chip,
            "'integer_ops' with recurrent or embedding needs file.form = \"onnxruntime\"": (
                chip and {"recurrent", "embedding"} & set(self.integer_ops)
            ),
            "'float_ops' and 'float_inside' need file.form = \"onnxruntime\"": chip
            and (weights.float_ops or activations.float_ops or activations.float_inside),
        }
        for key, (low, high) in self.fixed_ranges.items():
            conflicts[f"'fixed_ranges.{key}' must be [low, high] around 0"] = (
                not low <= 0 <= high or low == high
            )
        if found := next((text for text, present in conflicts.items() if present), None):
            raise ValueError(found)
        return self

    def __hash__(self) -> int:
        return hash((self.name, self.integer_ops))

    @property
    def abilities(self) -> Abilities:
        return ABILITIES[self.file.form]

    @property
    def block_bits(self) -> tuple[int, ...]:
        """The widths that weights in blocks may have."""
        fmt = self.weights.format(8, self.weights.per_channel)
        if not (self.abilities.blocks and fmt.per_channel) or fmt.power_of_two:
            return ()
        if fmt.scheme not in ("symmetric", "narrow") or 8 not in self.weights.bits:
            return ()
        offered = range(2, 9) if self.arithmetic == "onnxruntime" else (4,)
        return tuple(bits for bits in offered if bits in self.weights.bits)

    @classmethod
    def names(cls) -> list[str]:
        """The built-in targets, by all of their names."""
        return sorted(catalogue.built_in())

    @classmethod
    def load(cls, source: "Target | PathLike") -> "Target":
        """A built-in target by name, or by path a TOML file or an AIMET configuration."""
        return source if isinstance(source, Target) else cls.from_data(*catalogue.read(source))

    def changed(self, **keys: Any) -> "Target":
        """A target that extends this one, as a file with these keys would."""
        data = catalogue.merged(self.model_dump(mode="json"), keys)
        return self.from_data(data, f"The target that extends {self.name!r}")

    @classmethod
    def from_data(cls, data: Any, place: str = "The target") -> "Target":
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            inherit = 'Add it, or inherit it: extends = "onnxruntime".'
            raise QuantizationError(f"{place} {explain(error, cls, inherit, 'extends')}") from None
