"""Reading a user's text, TOML and JSON files, and saying which key is wrong."""

import json
import re
import tomllib
import warnings
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StrictBool,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from bittrue.errors import QuantizationError, QuantizationWarning, suggest

MAX_CONFIGURATION_BYTES = 1_000_000
MAX_KEY_PARTS = 32
BACKSLASHES = (
    "Between double quotes a backslash starts an escape, so write a Windows path with forward "
    "slashes, or between single quotes."
)
_PART = 2**20
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_KEY_PARTS}}}")
# What pydantic's messages are in the terms of a file.
_WANTED = {
    "tuple_type": "Give a list, in square brackets.",
    "list_type": "Give a list, in square brackets.",
    "model_type": "Give a table of keys.",
    "dict_type": "Give a table of keys.",
    "int_type": "Give a whole number, without quotes.",
    "float_type": "Give a number, without quotes.",
    "bool_type": "Give true or false, without quotes.",
    "string_type": "Give text, in quotes.",
    "too_short": "The list is too short.",
    "too_long": "The list is too long.",
}


def read_text(path: Path, place: str, limit: int = MAX_CONFIGURATION_BYTES) -> str:
    from bs4 import UnicodeDammit  # which takes a while to import

    try:
        raw = b""
        if (size := path.stat().st_size) <= limit:  # a pipe gives none
            with path.open("rb") as file:  # in parts: read(n) reserves n bytes at once
                raw = b"".join(islice(iter(partial(file.read, _PART), b""), limit // _PART + 1))
        if max(size, len(raw)) > limit:
            raise ValueError(f"it is over {limit // 10**6} MB")
        decoded = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"])
        if "\0" in (text := decoded.unicode_markup or ""):
            raise ValueError("it is not text")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise QuantizationError(
            f"{place} cannot be read: {cause}. Give a text file in UTF-8."
        ) from None
    if not (encoding := decoded.original_encoding or "utf-8").startswith("utf"):
        warnings.warn(
            f"{place} is not UTF-8, and is read as {encoding}. If letters beyond ASCII are "
            "misread, save it as UTF-8.",
            QuantizationWarning,
            stacklevel=2,
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_toml(path: Path, place: str) -> dict[str, Any]:
    text = read_text(path, place)
    if deep := _DEEP_KEY.search(text):  # the parser's time grows with the square of the depth
        line = text.count("\n", 0, deep.start()) + 1
        raise QuantizationError(
            f"{place}, line {line}, has a key of over {MAX_KEY_PARTS} dotted parts. Shorten it."
        )
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise QuantizationError(f"{place} is nested too deeply. Flatten it.") from None
    except ValueError as error:
        escaped = re.match("Invalid hex|Unescaped|Escaped character", str(error))
        remedy = BACKSLASHES if escaped else "It must be TOML."
        raise QuantizationError(f"{place} cannot be read: {error}. {remedy}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"the key {key!r:.100} has two different values")
        table[key] = value
    return table


def read_json(path: Path, place: str, limit: int = MAX_CONFIGURATION_BYTES) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path, place, limit), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise QuantizationError(f"{place} cannot be read: {error}. It must be JSON.") from None
    if not isinstance(data, dict):
        raise QuantizationError(f"{place} holds no JSON object. Check that it is the right file.")
    return data


def _flag(value: Any) -> Any:
    return (
        {"true": True, "false": False}.get(value.lower(), value)
        if isinstance(value, str)
        else value
    )


# AIMET writes flags as the strings "True" and "False", and in places as JSON's own.
Flag = Annotated[StrictBool, BeforeValidator(_flag)]
Schema = TypeVar("Schema", bound=BaseModel)


def validated(root: type[Schema], data: Any, place: str, missing: str = "Add it.") -> Schema:
    try:
        return root.model_validate(data)
    except ValidationError as error:
        raise QuantizationError(f"{place} {explain(error, root, missing)}") from None


class Section(BaseModel):
    """One table of a file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @field_validator("*", mode="before")
    @classmethod
    def _one_for_a_list(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        listed = any(get_args(each)[1:] == (...,) for each in (kind, *get_args(kind)))
        alone = get_origin(kind) is not dict and type(value) in (int, str)
        return [value] if listed and alone else value


def _sections(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [found for part in get_args(annotation) for found in _sections(part)]


def _keys_at(root: type[BaseModel], path: list[str]) -> list[str]:
    for key in path:  # the names that a user gives to tables are no fields, and are passed over
        if key in root.model_fields:
            root = next(iter(_sections(root.model_fields[key].annotation)), root)
    return list(root.model_fields)


def explain(error: ValidationError, root: type[BaseModel], missing: str, *others: str) -> str:
    """Finish a sentence about a file. `others` are top-level keys that `root` does not hold."""
    # A misspelt key also leaves the right one missing; the misspelling is the cause.
    problem = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
    path = [str(part) for part in problem["loc"]]
    keys = [p for p in problem["loc"] if isinstance(p, str) and not p.startswith(("<", "["))]
    key, given = f"{'.'.join(keys)!r:.200}", problem["input"]
    if problem["type"] == "extra_forbidden":
        valid = [*_keys_at(root, keys[:-1]), *others * (len(keys) == 1)]
        return f"has an unknown key {key}. {suggest(keys[-1], valid)}"
    if problem["type"] == "missing" and isinstance(problem["loc"][-1], str):
        return f"lacks the key {key}. {missing}"
    advice = _WANTED.get(problem["type"], f"{problem['msg'].removeprefix('Value error, ')}.")
    if problem["type"] == "literal_error" and (words := re.findall("'(.*?)'", problem["msg"])):
        advice = suggest(given, words)
    if path[-1:] == ["[key]"]:
        return f"has an unknown key {key}. {advice}"
    if not keys:
        return f"cannot be used: {advice}"
    shown = "" if isinstance(given, dict) else f" ({given!r:.60})"
    return f"has a wrong value at {key}{shown}. {advice}"
