"""The schema of a target file, and reading one. docs/targets.md describes each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, model_validator

from bittrue.errors import QuantizationError, suggest
from bittrue.files import PathLike, as_path
from bittrue.numerics.formats import Format, Scheme
from bittrue.schema import explain, read_toml

_BUILT_IN = Path(__file__).parent / "data"

Kernel = Literal[
    "conv", "conv_transpose", "linear", "matmul", "add", "mul", "concat",
    "average_pool", "max_pool", "sigmoid", "leaky_relu", "embedding", "recurrent",
]  # fmt: skip
Bits = Annotated[int, Field(ge=2, le=16, strict=True)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Tensors(_Section):
    bits: tuple[Bits, ...] = Field(min_length=1)
    scheme: Scheme
    power_of_two: StrictBool = False
    rounding: Literal["half_even", "half_up", "half_away", "half_down", "floor"] = "half_even"

    def format(self, bits: int, per_channel: bool = False) -> Format:
        return Format(bits, self.scheme, per_channel, self.power_of_two, self.rounding)


class Activations(_Tensors):
    pass


class Weights(_Tensors):
    per_channel: StrictBool = True
    # Without VNNI, x86 kernels add two uint8 * int8 products in 16 bits, which can saturate.
    avoid_saturation: StrictBool = True

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        if self.scheme == "unsigned":
            raise ValueError("weights have both signs, so their scheme cannot be 'unsigned'")
        if self.scheme == "asymmetric" and self.per_channel:
            raise ValueError("'asymmetric' needs per_channel = false: kernels take one zero point")
        return self


class Target(_Section):
    """What one piece of hardware can compute in integers."""

    format_version: Literal[1] = 1
    name: str = Field(min_length=1)
    description: str = ""
    sources: tuple[str, ...] = ()
    integer_ops: tuple[Kernel, ...]
    weights: Weights
    activations: Activations

    @classmethod
    def names(cls) -> list[str]:
        """The built-in targets."""
        return sorted(file.stem for file in _BUILT_IN.glob("*.toml"))

    @classmethod
    def load(cls, source: "Target | PathLike") -> "Target":
        """A built-in target by name, or a TOML file by path."""
        if isinstance(source, Target):
            return source
        path = _locate(source, Path())
        return cls.from_data(_read(path, ()), f"The target file {str(path)!r}")

    @classmethod
    def from_data(cls, data: Any, place: str = "The target") -> "Target":
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            inherit = 'Add it, or inherit it: extends = "onnxruntime".'
            raise QuantizationError(f"{place} {explain(error, _keys_at, inherit)}") from None


def _keys_at(path: list[str]) -> list[str]:
    sections: dict[str, type[BaseModel]] = {"weights": Weights, "activations": Activations}
    return list(sections[path[0]].model_fields) if path else [*Target.model_fields, "extends"]


def _locate(source: PathLike, folder: Path) -> Path:
    if isinstance(source, str) and source in Target.names():
        return _BUILT_IN / f"{source}.toml"
    path = folder / as_path(source)
    if not path.is_file():
        raise QuantizationError(
            f"{str(source)!r} is neither a built-in target nor a file. "
            f"{suggest(source, Target.names())}"
        )
    return path


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    place = f"The target file {str(path)!r}"
    if path.resolve() in children:
        raise QuantizationError(f"{place} extends itself. Break the circle of 'extends' keys.")
    data = read_toml(path, place)
    data.setdefault("name", path.stem)
    if (parent := data.pop("extends", None)) is None:
        return data
    if not isinstance(parent, str):
        raise QuantizationError(f"{place} has a wrong value at 'extends'. Give one name or path.")
    merged = _read(_locate(parent, path.parent), (*children, path.resolve()))
    for key, value in data.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both_tables else value
    return merged
