"""The texts in a file: its lines, or the fields of JSON records or of a table that hold prose."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.cli.tables import heading, readings
from bittrue.errors import QuantizationError
from bittrue.schema import read_text

MAX_BYTES = 100_000_000
_PAIRS = [
    ("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("text", "textpair"),
    ("question1", "question2"), ("premise", "hypothesis"),
    *((first, second) for first in ("query", "question")
      for second in ("passage", "context", "document", "sentence", "text")),
]  # fmt: skip
_SINGLES = (
    "text",
    "sentence",
    "content",
    "article",
    "document",
    "review",
    "prompt",
    "input",
    "source",
)
_NAMES = {*_SINGLES, *(name for pair in _PAIRS for name in pair)}
_TITLES = 5  # rows that may stand above a header


@dataclass(frozen=True)
class Texts:
    samples: list[tuple[str, ...]]  # each a text, or a pair
    labels: list[str] | None = None


def read_texts(path: Path, place: str) -> Texts:
    text = read_text(path, place, MAX_BYTES)
    lines = [line for line in text.split("\n") if line.strip()]
    records = _records(text, lines, path.suffix.lower(), place)
    found = _of_fields(records, place) if records else Texts([(line,) for line in lines])
    if not found.samples:
        raise QuantizationError(f"{place} holds no text. Put one sample on each line.")
    return Texts([tuple(" ".join(x.split()) for x in each) for each in found.samples], found.labels)


def _records(text: str, lines: list[str], suffix: str, place: str) -> list[dict[str, Any]]:
    """None for a file of plain lines."""
    if suffix in (".csv", ".tsv"):
        return _rows(text)
    if suffix == ".json" and text.lstrip().startswith("["):
        values = _parsed(text, place)
    elif suffix in (".json", ".jsonl", ".ndjson") or (lines and lines[0].lstrip().startswith('{"')):
        values = [_parsed(line, f"{place}, record {n},") for n, line in enumerate(lines, 1)]
    else:
        return []
    listed = (dict(enumerate(x)) if isinstance(x, list) else x for x in values)
    named = (x if isinstance(x, dict) else {"text": x} for x in listed)
    return [{heading(str(key)): value for key, value in x.items()} for x in named]


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise QuantizationError(
            f"{place} is not JSON ({error}). Give a list of records, or one on each line."
        ) from None


def _rows(text: str) -> list[dict[str, Any]]:
    """With no header that is known, every row has to be as wide, or else it is no table."""
    tables = [[row for row in rows if any(map(str.strip, row))] for rows in readings(text, ",;\t|")]
    for rows in tables:
        for at, row in enumerate(rows[:_TITLES]):
            names, below = list(map(heading, row)), rows[at + 1 :]
            if _NAMES.intersection(names) and all(len(each) <= len(row) for each in below):
                return [dict(zip(names, each, strict=False)) for each in below]
    even = [rows for rows in tables if rows[2:] and {len(row) for row in rows} == {len(rows[0])}]
    rows = max(even, key=lambda rows: len(rows[0]), default=[[]])
    return [{f"column {n}": x for n, x in enumerate(row, 1)} for row in rows if rows[0][1:]]


def _of_fields(records: list[dict[str, Any]], place: str) -> Texts:
    filled = [{k: v for k, v in x.items() if isinstance(v, str) and v.strip()} for x in records]
    present = Counter(key for record in filled for key in record)
    spaced = Counter(key for x in filled for key, value in x.items() if " " in value.strip())
    known = [*_PAIRS, *((name,) for name in _SINGLES)]
    prose = tuple(key for key in present if 2 * spaced[key] > present[key])
    fields = next((x for x in known if present.keys() >= set(x)), prose or tuple(present))
    if len(fields) not in (1, 2) or (len(fields) == 2 and not (prose or fields in known)):
        listed = ", ".join(map(repr, list(fields or records[0])[:8]))
        raise QuantizationError(
            f"{place} has {'several fields that could hold' if fields else 'no field with'} the "
            f"text: it has {listed}. Call the right one 'text', and a pair's other 'text_pair'."
        )
    if lacking := [n for n, x in enumerate(filled, 1) if not x.keys() >= set(fields)]:
        raise QuantizationError(
            f"{place} has no text as {' and '.join(map(repr, fields))} in record {lacking[0]}. "
            "Fill it in, or remove that record."
        )
    has_labels = all(x.get("label") not in (None, "") for x in records)
    labels = [str(x["label"]).strip() for x in records] if has_labels else None
    return Texts([tuple(x[key] for key in fields) for x in filled], labels)
