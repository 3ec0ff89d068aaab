"""A target's limits: conditions on facts about one operation, such as its kernel size."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    StrictBool,
    StrictFloat,
    StrictStr,
    Tag,
    model_validator,
)

from bittrue.schema import Section

Kernel = Literal[
    "conv", "conv_transpose", "linear", "matmul", "add", "mul", "concat", "average_pool",
    "max_pool", "sigmoid", "leaky_relu", "prelu", "softmax", "resize", "embedding", "recurrent",
]  # fmt: skip
Move = Literal[
    "reshape", "transpose", "slice", "pad", "nearest", "pixel_shuffle", "extreme", "gather"
]
Activation = Literal[
    "relu", "relu6", "clip", "leaky_relu", "prelu", "sigmoid", "tanh", "hardsigmoid", "hardswish",
    "gelu", "mish", "elu", "selu", "celu", "softplus", "abs",
]  # fmt: skip
Family = Literal[Kernel, Move, Activation, "depthwise_conv", "input"]
Fact = Literal[
    "rank", "kernel", "stride", "dilation", "padding", "trailing_padding", "excess_padding",
    "output_padding", "square", "equal_strides", "groups", "taps", "input_blocks", "output_blocks",
    "dilated_blocks", "weight_depth", "global", "area", "even_windows", "axis", "step", "mode",
    "factor", "equal_factors", "align_corners", "slope", "equal_padding", "axes",
]  # fmt: skip


class Span(Section):
    min: StrictFloat | None = None
    max: StrictFloat | None = None

    @model_validator(mode="after")
    def _holds_something(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        return self


def _shape_of(value: Any) -> str:
    if isinstance(value, dict | Span):
        return "<span>"
    return "<flag>" if isinstance(value, bool) else "<list>"


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int | float | str) else value


Condition = Annotated[
    Annotated[StrictBool, Tag("<flag>")]
    | Annotated[Span, Tag("<span>")]
    | Annotated[tuple[StrictFloat | StrictStr, ...], BeforeValidator(_as_list), Tag("<list>")],
    Discriminator(_shape_of),
]


def _meets(value: Any, condition: Condition) -> bool:
    if isinstance(value, list):
        return all(_meets(item, condition) for item in value)
    if isinstance(condition, Span):
        return not isinstance(value, str) and (
            (condition.min is None or value >= condition.min)
            and (condition.max is None or value <= condition.max)
        )
    return value == condition if isinstance(condition, bool) else value in condition


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, dict.fromkeys(value)))
    return str(value).lower() if isinstance(value, bool | str) else f"{value:.7g}"


def _wanted(condition: Condition) -> str:
    if isinstance(condition, Span):
        ends = ("at least", condition.min), ("at most", condition.max)
        return " and ".join(f"{words} {_shown(end)}" for words, end in ends if end is not None)
    return _shown(condition) if isinstance(condition, bool) else " or ".join(map(_shown, condition))


class Limit(Section):
    """A fact with a value for each axis meets a condition if every value does."""

    ops: tuple[Family, ...] = Field(min_length=1)
    when: dict[Fact, Condition] = Field(default_factory=dict)
    require: dict[Fact, Condition]
    fix: str = ""

    def violation(self, facts: Mapping[str, Any]) -> str | None:
        if not all(key in facts and _meets(facts[key], c) for key, c in self.when.items()):
            return None
        for key, condition in self.require.items():
            if key in facts and not _meets(facts[key], condition):
                case = " and ".join(f"{k} {_shown(facts[k])}" for k in self.when)
                found = f"{key} {_wanted(condition)}, and it has {_shown(facts[key])}"
                return f"with {case}, {found}" if case else found
        return None
