"""Reading a user's text, TOML and JSON files, and saying which key is wrong."""

import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, StrictBool, ValidationError

from bittrue.errors import QuantizationError, suggest

MAX_CONFIGURATION_BYTES = 1_000_000


def read_text(path: Path, place: str, limit: int = MAX_CONFIGURATION_BYTES) -> str:
    """UTF-8, or UTF-16 with its mark; failing those, the code page that Windows programs write."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
        if len(raw) > limit:
            raise ValueError(f"it is over {limit // 10**6} MB")
        try:
            text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252")
        if "\0" in text:
            raise ValueError("it is not text")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise QuantizationError(
            f"{place} cannot be read: {cause}. Give a text file in UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_toml(path: Path, place: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, place))
    except (ValueError, RecursionError) as error:
        raise QuantizationError(f"{place} cannot be read: {error}. It must be TOML.") from None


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
    advice = f"{problem['msg'].removeprefix('Value error, ')}."
    if problem["type"] == "literal_error" and (words := re.findall("'(.*?)'", problem["msg"])):
        advice = suggest(given, words)
    if path[-1:] == ["[key]"]:
        return f"has an unknown key {key}. {advice}"
    if not keys:
        return f"cannot be used: {advice}"
    shown = "" if isinstance(given, dict) else f" ({given!r:.60})"
    return f"has a wrong value at {key}{shown}. {advice}"
