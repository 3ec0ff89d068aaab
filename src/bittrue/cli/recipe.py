"""The options of a command: a TOML recipe, with the flags laid over it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from bittrue.errors import QuantizationError
from bittrue.schema import explain, read_toml
from bittrue.targets import Target

_TARGET_FILES = ".toml", ".json"
_LARGEST_IN_UNITS = 2.0  # no mean or deviation of pixels from 0 to 1 comes near this
_Side = Annotated[int, Field(ge=1, le=8192)]


def _sides(size: Any) -> Any:
    """A height and a width, from one number or two."""
    if isinstance(size, str):
        parts = re.split(r"\s*[xX\u00d7,*]\s*|\s+", size.strip())
        if not all(part.isdecimal() for part in parts) or len(parts) > 2:
            raise ValueError("write a side, such as 224, or HEIGHTxWIDTH, such as 240x320")
        size = list(map(int, parts))
    sides = size if isinstance(size, list) else [size]
    return sides * 2 if len(sides) == 1 else sides


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    target: str = "onnxruntime"
    runtime: (
        Literal[
            "onnxruntime", "qnn-htp", "litert", "litert-reference", "tflite-micro", "executorch"
        ]
        | None
    ) = None
    effort: Literal["fast", "default", "best"] = "default"
    method: Literal["auto", "minmax", "percentile", "mse"] = "auto"
    weight_bits: int = 8
    activation_bits: int | None = None
    block_size: int | None = None
    max_flash: Annotated[int, Field(ge=1)] | None = None
    max_ram: Annotated[int, Field(ge=1)] | None = None
    narrow_all: bool = False
    wide_outputs: bool = False
    transformers: Literal["integer", "per_token", "float"] | None = None
    overrides: dict[str, Any] = {}
    size: (
        Annotated[list[_Side], Field(min_length=2, max_length=2), BeforeValidator(_sides)] | None
    ) = None
    mean: list[float] | None = None
    std: list[Annotated[float, Field(gt=0)]] | None = None
    letterbox: Literal["centre", "corner"] | bool | None = None
    bgr: bool = False
    camera: bool = False
    samples: Annotated[int, Field(ge=1)] = 256
    batch_size: Annotated[int, Field(ge=1)] = 16

    def prepare_options(self) -> dict[str, Any]:
        keys = {"target", "activation_bits", "wide_outputs", "overrides"}
        keys |= {"weight_bits"} & self.model_fields_set  # one that is given is kept
        return self.model_dump(include=keys | {"transformers", "block_size", "narrow_all"})


def load_recipe(path: Path | None, flags: dict[str, Any]) -> Recipe:
    """`flags` that are None were not given."""
    data: dict[str, Any] = {}
    if path is not None:
        place = f"The recipe {str(path)!r}"
        if not (data := read_toml(path, place)):
            raise QuantizationError(f"{place} sets nothing. Fill it in, or leave out --recipe.")
        if isinstance(name := data.get("target"), str) and name.lower().endswith(_TARGET_FILES):
            data["target"] = str(path.parent / name)
        if isinstance(data.get("overrides"), dict):
            data["overrides"] = _by_layer(data["overrides"])
        data |= {key: [data[key]] for key in ("mean", "std") if type(data.get(key)) in (int, float)}
        _validated(data, place)
    given = {key: value for key, value in flags.items() if value is not None}
    given |= {key: _numbers(key, given[key]) for key in ("mean", "std") if key in given}
    recipe = _validated(data | given, "The command line")
    _check_units(recipe.mean or [], recipe.std or [])
    Target.load(recipe.target)  # before a model is downloaded
    return recipe


def _check_units(mean: list[float], std: list[float]) -> None:
    given = {"mean": mean, "std": std}
    large = [key for key in given if any(abs(n) > _LARGEST_IN_UNITS for n in given[key])]
    if not large:
        return
    # A mean alone, or beside a deviation of 1, leaves the pixels in their 0 to 255.
    if large == ["mean"] and set(std) <= {1.0}:
        given["std"], large = std or [1.0], ["mean", "std"]
    flags = (f"--{key} {','.join(f'{n / 255:.6g}' for n in given[key])}" for key in large)
    raise QuantizationError(
        f"The {large[0]} {given[large[0]]} is in units of 0 to 255, and here pixels count from "
        f"0 to 1. Divide by 255: {' '.join(flags)}."
    )


def _validated(data: dict[str, Any], place: str) -> Recipe:
    try:
        return Recipe.model_validate(data)
    except ValidationError as error:
        raise QuantizationError(f"{place} {explain(error, Recipe, '')}") from None


def _numbers(key: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise QuantizationError(
            f"--{key} {text!r} is not usable. Give numbers with commas between."
        ) from None


def _by_layer(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads an unquoted `layer1.0.conv1` as nested tables. Join the name up again."""
    from bittrue.planning.options import OPTION_TYPES  # which imports PyTorch

    found: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            found |= _by_layer(value, f"{prefix}{key}.")
        elif not prefix or (isinstance(value, str) and key not in OPTION_TYPES):
            found[prefix + key] = value
        else:
            found.setdefault(prefix[:-1], {})[key] = value
    return found
