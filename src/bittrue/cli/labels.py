"""Class labels from folders or a CSV file, matched to the model's classes."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bittrue.errors import QuantizationError, suggest
from bittrue.schema import read_text

MAX_BYTES = 100_000_000
_HEADERS = {"label", "labels", "class", "class name", "class id", "category", "target", "y"}


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("_", " ").casefold().split())


def _whole_number(text: str) -> int | None:
    """Also as spreadsheets and NumPy write them: 3.0, 3,0 and 3.000e+00."""
    if not re.fullmatch(r"\+?\d{1,9}([.,]\d*)?([eE]\+?0?\d)?", text.strip()):
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() else None


@dataclass(frozen=True)
class Classes:
    """`names` holds every spelling of each class, if the model has any."""

    count: int
    names: Sequence[Sequence[str]] = ()

    def indices(self, labels: Sequence[str], place: str, folders: bool = False) -> list[int]:
        distinct, known = sorted(set(labels)), defaultdict(set)
        for index, spellings in enumerate(self.names):
            for spelling in spellings:
                known[_plain(spelling)].add(index)
        if all(len(known.get(_plain(label), ())) == 1 for label in distinct):
            return [min(known[_plain(label)]) for label in labels]
        table = {label: n for label in distinct if (n := _whole_number(label)) is not None}
        if len(table) == len(distinct):
            if max(table.values()) >= self.count:
                raise QuantizationError(
                    f"{place} has the class {max(table.values())}, and the model's run from 0 to "
                    f"{self.count - 1}. Number them from 0, in the model's order."
                )
            if folders and not self.names and list(table.values()) != sorted(table.values()):
                raise QuantizationError(
                    f"{place} are numbers that sort otherwise as text, so the model may know them "
                    "in either order. Give --labels, a CSV of files and class indices."
                )
        elif folders and not self.names and len(distinct) == self.count:
            table = {label: index for index, label in enumerate(distinct)}  # as ImageFolder does
        else:
            unknown = [label for label in distinct if len(known.get(_plain(label), ())) != 1]
            wrong = min(unknown, key=lambda label: label in table)  # a stray word among numbers
            hint = (
                suggest(_plain(wrong), known) if known else f"It has {self.count} unnamed classes."
            )
            raise QuantizationError(
                f"{place}: {wrong!r} is not one of the model's classes. {hint} A CSV given as "
                "--labels can hold class indices."
            )
        return [table[label] for label in labels]


def folder_labels(names: Sequence[str]) -> list[str] | None:
    """The class folder of each relative path: the first level at which the paths differ."""
    parents = [PurePosixPath(name).parent.parts for name in names]
    for depth in range(min(map(len, parents))):
        if len({parts[depth] for parts in parents}) > 1:
            return [parts[depth] for parts in parents]
    return None


def _spellings(names: Sequence[str], files: bool) -> dict[str, int]:
    """Every unambiguous way in which a cell may refer to a sample."""
    owners = defaultdict(set)
    for index, name in enumerate(names):
        path = PurePosixPath(name)
        for spelling in (name, path.name, path.stem) if files else (name,):
            owners[_key(spelling)].add(index)
    return {key: min(found) for key, found in owners.items() if len(found) == 1}


def _key(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\\", "/").casefold().split())


def csv_labels(path: Path, names: Sequence[str], files: bool = True) -> list[str]:
    """The label of each of `names`: relative paths, or else the texts themselves."""
    place, distinct = f"--labels {str(path)!r}", list(dict.fromkeys(names))
    text, spellings = read_text(path, place, MAX_BYTES), _spellings(distinct, files)

    def sample(cell: str) -> int | None:
        parts = _key(cell).split("/") if files else [_key(cell)]
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((spellings[tail] for tail in tails if tail in spellings), None)

    best: tuple[int, int, list[list[str]]] = 0, 0, []
    for delimiter in ",;\t| ":
        try:
            rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        found = {(c, sample(cell)) for row in rows if len(row) > 1 for c, cell in enumerate(row)}
        for column, count in Counter(c for c, index in found if index is not None).items():
            best = max(best, (count, -column, rows), key=lambda entry: entry[:2])
    if not best[0]:
        raise QuantizationError(
            f"{place} has no row with one of the samples, such as {distinct[0]!r}, beside a label. "
            "Give one column of those and one of labels."
        )
    key_column, rows = -best[1], best[2]
    named = [
        (line, row, sample(row[key_column]))
        for line, row in enumerate(rows, 1)
        if len(row) > key_column
    ]
    body = [(line, row, index) for line, row, index in named if index is not None]
    column = _label_column(rows[: body[0][0] - 1], [row for _, row, _ in body], key_column, place)
    labels: dict[int, str] = {}
    for line, row, index in body:
        label = row[column].strip() if len(row) > column else ""
        if not label or labels.setdefault(index, label) != label:
            fault = f"a second label, {label!r}" if label else "no label"
            raise QuantizationError(
                f"{place}, row {line}, gives {distinct[index]!r} {fault}. Give it one."
            )
    if missing := [name for index, name in enumerate(distinct) if index not in labels]:
        raise QuantizationError(
            f"{place} has no row for {missing[0]!r}"
            f"{f' and {len(missing) - 1} more' * (len(missing) > 1)}. Label every sample."
        )
    by_name = {name: labels[index] for index, name in enumerate(distinct)}
    return [by_name[name] for name in names]


def _label_column(above: list[list[str]], body: list[list[str]], key: int, place: str) -> int:
    filled = {c for row in body for c, cell in enumerate(row) if cell.strip() and c != key}
    headed = {c for row in above for c, cell in enumerate(row) if _plain(cell) in _HEADERS} & filled
    if len(headed or filled) != 1:
        raise QuantizationError(
            f"{place} has {len(headed or filled)} columns that could hold the labels. Put the "
            "header 'label' on exactly one."
        )
    return min(headed or filled)
