"""Parsing AIMET's `.encodings` files, versions 0.4.0 to 2.1.0."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat

from bittrue.errors import QuantizationError
from bittrue.model.encodings.encoding import Encoding
from bittrue.schema import Flag, Section, validated


def _number(value: Any) -> Any:
    return None if isinstance(value, bool) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Number = Annotated[FiniteFloat, BeforeValidator(_number)]
Scale = Annotated[Number, Field(gt=0)]
Bits = Annotated[int, BeforeValidator(_number), Field(ge=2, le=32)]
Type = Annotated[Literal["int", "float"], BeforeValidator(_lower)]


class _Channel(Section):
    bitwidth: Bits
    dtype: Type = "int"
    is_symmetric: Flag | None = None
    min: Number | None = None
    max: Number | None = None
    scale: Number | None = None
    offset: Number | None = None


class _Listed(Section):
    name: str
    dtype: Type
    bw: Bits
    enc_type: Literal["PER_TENSOR", "PER_CHANNEL"] = "PER_TENSOR"
    is_sym: Flag | None = None
    scale: Annotated[list[Scale], Field(min_length=1)] | None = None
    offset: Annotated[list[Number], Field(min_length=1)] | None = None


class _Linear(Section):
    name: str
    output_dtype: Annotated[str, Field(pattern=r"^u?int([2-9]|1[0-6]|32)$")]
    y_scale: Annotated[list[Scale], BeforeValidator(_listed), Field(min_length=1)]
    y_zero_point: Annotated[list[Number], BeforeValidator(_listed), Field(min_length=1)] = Field(
        [0]
    )
    axis: int | None = None


class _Header(Section):
    version: Annotated[str, Field(pattern=r"^(0\.[456]|1\.0|2\.[01])(\.\d+)?$")] = "0.4.0"
    activation_encodings: dict[str, Any] | list[Any] | None = None
    param_encodings: dict[str, Any] | list[Any] | None = None
    function_encodings: dict[str, Any] = Field(default_factory=dict)
    encodings: list[Any] | None = None
    quantizer_args: Any = None
    excluded_layers: list[str] = Field(default_factory=list)
    producer: Any = None


@dataclass(frozen=True)
class Entry:
    name: str  # of an ONNX tensor, a parameter, or with `slot` a module
    encoding: Encoding | None  # None: float
    slot: tuple[str, int] | None = None  # "input" or "output", and which


def _require(entry: Section, keys: tuple[str, ...], place: str) -> None:
    for key in keys:
        if getattr(entry, key) is None:
            raise QuantizationError(f"{place} lacks the key {key!r}. Add it.")


def _one(values: set[Any], key: str, place: str) -> Any:
    if len(values) != 1:
        raise QuantizationError(
            f"{place} needs one {key!r} for all of its channels, as integer kernels do. Quantize "
            "per channel symmetrically."
        )
    return values.pop()


def _from_channels(data: Any, place: str) -> Encoding | None:
    channels = [validated(_Channel, item, place) for item in _listed(data)]
    if _one({c.dtype for c in channels}, "dtype", place) == "float":
        return None
    bits = _one({c.bitwidth for c in channels}, "bitwidth", place)
    for channel in channels:
        by_range = channel.min is not None or channel.max is not None
        _require(
            channel, ("is_symmetric", *(("min", "max") if by_range else ("scale", "offset"))), place
        )
    symmetric = _one({c.is_symmetric for c in channels}, "is_symmetric", place)
    parts = [_from_channel(channel, bits, symmetric, place) for channel in channels]
    # A channel of zeros has any offset that its writer happened to give it.
    widest = max(parts, key=lambda part: part.scale)
    if not symmetric:
        _one({part.offset for part in parts}, "offset", place)
    return replace(widest, scale=tuple(part.scale[0] for part in parts))


def _from_channel(c: _Channel, bits: int, symmetric: bool, place: str) -> Encoding:
    if c.min is None or c.max is None:
        return Encoding(bits, symmetric, (c.scale or 0,), -abs(round(c.offset or 0)), 2**bits - 1)
    if c.min > c.max:
        raise QuantizationError(f"{place} has a 'min' above its 'max'. Check the file.")
    # As in AIMET, min and max rule: old files hold offsets of either sign, and stale scales.
    derived = Encoding.from_range([c.min], [c.max], bits, symmetric)
    agrees = c.scale is not None and math.isclose(c.scale, derived.scale[0], rel_tol=1e-4)
    return replace(derived, scale=(c.scale or 0,)) if agrees else derived


def _by_name(section: Mapping[str, Any], place: str) -> Iterator[Entry]:
    for name, data in section.items():
        here = f"{place}, at {name!r:.200},"
        if not (isinstance(data, dict) and data.keys() <= {"input", "output"}):
            if data is not None:  # a parameter whose quantizer is off
                yield Entry(name, _from_channels(data, here))
            continue
        for side, slots in data.items():
            slots = dict(enumerate(slots)) if isinstance(slots, list) else slots
            if not (
                isinstance(slots, dict) and all(re.fullmatch("[0-9]{1,4}", str(i)) for i in slots)
            ):
                raise QuantizationError(
                    f'{here} has a wrong {side!r}. Write it as {{"0": {{...}}}}.'
                )
            for index, entry in slots.items():
                yield Entry(name, _from_channels(entry, here), (side, int(index)))


def _place_of(item: Any, index: int, place: str) -> str:
    name = item.get("name") if isinstance(item, dict) else None
    return f"{place}, at {f'{name!r:.200}' if name else f'entry {index}'},"


def _from_list(section: list[Any], place: str) -> Iterator[Entry]:
    for index, item in enumerate(section):
        here = _place_of(item, index, place)
        if isinstance(item, dict) and item.get("enc_type") in ("PER_BLOCK", "LPBQ", "VECTOR"):
            raise QuantizationError(f"{here} has the 'enc_type' {item['enc_type']}. {_NO_BLOCKS}")
        entry = validated(_Listed, item, here)
        if entry.dtype == "float":
            yield Entry(entry.name, None)
            continue
        _require(entry, ("is_sym", "scale", "offset"), here)
        offset = _one({round(offset) for offset in entry.offset or ()}, "offset", here)
        scale, steps = tuple(entry.scale or ()), 2**entry.bw - 1
        yield Entry(entry.name, Encoding(entry.bw, bool(entry.is_sym), scale, offset, steps))


def _from_linear(section: list[Any], place: str) -> Iterator[Entry]:
    for index, item in enumerate(section):
        here = _place_of(item, index, place)
        if isinstance(item, dict) and "block_size" in item:
            raise QuantizationError(f"{here} has a 'block_size'. {_NO_BLOCKS}")
        if isinstance(item, dict) and isinstance(item.get("y_scale"), dict):
            raise QuantizationError(
                f"{here} has a 'y_scale' that is itself quantized. {_NO_BLOCKS}"
            )
        entry = validated(_Linear, item, here)
        signed, bits = entry.output_dtype[0] == "i", int(entry.output_dtype.lstrip("uint"))
        zero_point = _one(set(map(round, entry.y_zero_point)), "y_zero_point", here)
        offset = -zero_point - signed * 2 ** (bits - 1)
        symmetric = offset == -(2 ** (bits - 1))
        yield Entry(
            entry.name, Encoding(bits, symmetric, tuple(entry.y_scale), offset, 2**bits - 1)
        )


_NO_BLOCKS = "No integer kernel here takes blocks of weights. Quantize per channel."


def parse(data: Mapping[str, Any], place: str) -> list[Entry]:
    # AdaRound's first files hold the parameters alone.
    bare = data and all(isinstance(v, list) and "." in key for key, v in data.items())
    header = validated(_Header, {"param_encodings": data} if bare else data, place)
    if header.version.startswith("2"):
        _require(header, ("encodings",), place)
        entries = list(_from_linear(header.encodings or [], place))
    else:
        entries = list(_by_name(header.function_encodings, place))
        for section in (header.activation_encodings or {}, header.param_encodings or {}):
            entries += (
                _by_name(section, place)
                if isinstance(section, dict)
                else _from_list(section, place)
            )
    if not entries:
        wanted = "'encodings'" if header.version.startswith("2") else "'activation_encodings'"
        raise QuantizationError(
            f"{place} has no entry under {wanted}, where 'version' {header.version} keeps them. "
            "Check that it is the right file."
        )
    seen: dict[Any, Encoding | None] = {}
    for entry in entries:
        if seen.setdefault((entry.name, entry.slot), entry.encoding) != entry.encoding:
            raise QuantizationError(f"{place} gives {entry.name!r} two encodings. Remove one.")
    return entries
