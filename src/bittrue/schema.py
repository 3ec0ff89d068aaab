"""Reading a user's text and TOML files, and saying which key is wrong."""

import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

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


def explain(
    error: ValidationError, valid: Callable[[list[str]], Iterable[str]], missing: str
) -> str:
    """Finish a sentence about a file. `valid` gives the keys of the table at a path."""
    # A misspelt key also leaves the right one missing; the misspelling is the cause.
    problem = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
    keys = [part for part in problem["loc"] if isinstance(part, str)]
    key = ".".join(keys)
    if problem["type"] == "extra_forbidden":
        return f"has an unknown key {key!r}. {suggest(keys[-1], valid(keys[:-1]))}"
    if problem["type"] == "missing":
        return f"lacks the key {key!r}. {missing}"
    shown = "" if isinstance(problem["input"], dict) else f" ({problem['input']!r:.60})"
    return f"has a wrong value at {key!r}{shown}. {problem['msg']}."
