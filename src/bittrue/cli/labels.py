"""Each sample's label, from its folder or from a CSV file."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath

from bittrue.cli.classes import whole_number
from bittrue.cli.tables import heading, readings
from bittrue.errors import QuantizationError, and_more
from bittrue.schema import read_text

MAX_BYTES = 100_000_000
# Headers, in small letters and with nothing between their words.
_FILE = {"file", "filename", "fname", "path", "filepath", "imagepath", "imagefile", "imgpath"}
_SAMPLE = {"image", "img", "imagename", "imgname", "text", "sentence"}
_LABEL = {"label", "labels"}
_CLASS = {"class", "classname", "classid", "classindex", "category", "target", "y"}
_PROSE = {"transcript", "transcription", "sentence", "text"}
_PROSE_GAPS = ("\t", -1), (None, 1)  # where quotation marks are part of the text
_COUNTER = {"id", "index", "idx", "row", "no", "unnamed0", "imageid"}
_SPLIT = {"split", "set", "subset"}
_KNOWN = _FILE | _SAMPLE | _LABEL | _CLASS | _COUNTER


def folder_labels(names: Sequence[str]) -> list[str] | None:
    """The class folder of each relative path: the first level at which the paths differ."""
    parents = [PurePosixPath(name).parent.parts for name in names]
    for depth in range(min(map(len, parents))):
        if len({parts[depth] for parts in parents}) > 1:
            return [parts[depth] for parts in parents]
    return None


def csv_labels(
    path: Path,
    names: Sequence[str],
    files: bool = True,
    root: Path | None = None,
    is_prose: bool = False,
) -> list[str]:
    """The label of each of `names`: paths within the folder `root`, or else the texts themselves.

    If `is_prose`, a label may have spaces in it, even where a space parts it from its sample.
    """
    place, finder = f"--labels {str(path)!r}", _Finder(list(dict.fromkeys(names)), files, root)
    first, *rivals = _sample_columns(read_text(path, place, MAX_BYTES), finder, place, is_prose)
    by_name = first.labels(finder, place)
    for rival in (rival for rival in rivals if rival.labels(finder, place) != by_name):
        raise QuantizationError(
            f"{place} has two columns that could name the samples, {first.index + 1} and "
            f"{rival.index + 1}. Put the header '{'file' if files else 'text'}' on one."
        )
    return [by_name[name] for name in names]


def _key(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\\", "/").casefold().split())


@dataclass(frozen=True)
class _Match:
    sample: int
    whole: bool  # whether the file's name has its ending
    folders: int  # how many of the cell's folders, from the innermost, the file is in
    elsewhere: bool  # whether the next one is another folder than the file's


class _Finder:
    """Finds the sample that a cell refers to, by any unambiguous end of its path."""

    def __init__(self, names: Sequence[str], files: bool, root: Path | None) -> None:
        self.names, self._files = names, files
        self.root = _key(os.path.abspath(root)).split("/") if root else []  # noqa: PTH100
        owners = defaultdict(set)
        for index, name in enumerate(names):
            for spelling in (name, str(PurePosixPath(name).with_suffix(""))) if files else (name,):
                for tail in self._tails(spelling):
                    owners[tail].add(index)
        self._owners = {tail: min(found) for tail, found in owners.items() if len(found) == 1}
        self._owners |= {_key(name): index for index, name in enumerate(names)}
        self._depth = max(name.count("/") for name in names) + 1

    def _tails(self, text: str, most: int = 0) -> list[str]:
        parts = _key(text).split("/")[-most:] if self._files else [_key(text)]
        return ["/".join(parts[start:]) for start in range(len(parts))]

    def __call__(self, cell: str) -> _Match | None:
        tail = next((t for t in self._tails(cell, self._depth) if t in self._owners), None)
        if tail is None or not self._files:
            return None if tail is None else _Match(self._owners[tail], True, 0, False)
        *own, name = self.root + _key(self.names[self._owners[tail]]).split("/")
        *given, last = (part for part in _key(cell).split("/") if part not in ("", "."))
        shared = len(list(takewhile(bool, map(str.__eq__, own[::-1], given[::-1]))))
        return _Match(self._owners[tail], last == name, shared, shared < len(given))


@dataclass(frozen=True)
class _Column:
    """A column that names samples, in one way of splitting the lines."""

    rows: list[list[str]]
    index: int
    matches: dict[int, _Match]  # by row
    header: list[str]

    def _headed(self, words: set[str], columns: Sequence[int]) -> list[int]:
        return [c for c in columns if c < len(self.header) and self.header[c] in words]

    @property
    def claim(self) -> tuple[int, int, int]:
        """The header decides; without one, names with their endings do, and then the count."""
        ranks = ((2, _FILE), (1, _SAMPLE), (-1, _LABEL | _CLASS))
        rank = next((n for n, words in ranks if self._headed(words, [self.index])), 0)
        whole = {match.sample for match in self.matches.values() if match.whole}
        return rank, len(whole), len({match.sample for match in self.matches.values()})

    def labels(self, finder: _Finder, place: str) -> dict[str, str]:
        everything = range(len(self.header))
        if (headed := self._headed(_FILE, everything)) and self.index not in headed:
            raise QuantizationError(
                f"{place} has none of the samples, such as {finder.names[0]!r}, in its column "
                f"{self.header[headed[0]]!r}. Give the labels of this data."
            )
        column, labels = self._label_column(place), dict[str, str]()
        for line in self._rows_of_this_data(finder):
            name, label = finder.names[self.matches[line].sample], self._cell(line, column)
            if not label or labels.setdefault(name, label) != label:
                fault = f"a second label, {label!r}" if label else "no label"
                raise QuantizationError(
                    f"{place}, row {line + 1}, gives {name!r} {fault}. Give it one."
                )
        if missing := [name for name in finder.names if name not in labels]:
            raise QuantizationError(
                f"{place} has no row for {and_more(missing)}. Label every sample."
            )
        return labels

    def _cell(self, line: int, column: int) -> str:
        return self.rows[line][column].strip() if len(self.rows[line]) > column else ""

    def _rows_of_this_data(self, finder: _Finder) -> list[int]:
        """One file may label several splits, whose samples have the same names."""
        lines = list(self.matches)
        for column in self._headed(_SPLIT, range(len(self.header))):
            lines = [n for n in lines if _key(self._cell(n, column)) in finder.root[-2:]] or lines
        depths = [name.count("/") for name in finder.names]
        beyond = {n: self.matches[n].folders - depths[self.matches[n].sample] for n in lines}
        if max(beyond.values()) > 0:  # some row names the data's own folder
            lines = [n for n in lines if beyond[n] > 0 or not self.matches[n].elsewhere]
        nearest: dict[int, int] = defaultdict(int)
        for match in map(self.matches.__getitem__, lines):
            nearest[match.sample] = max(nearest[match.sample], match.folders)
        return [
            n
            for n in lines
            if not (match := self.matches[n]).elsewhere or match.folders == nearest[match.sample]
        ]

    def _label_column(self, place: str) -> int:
        width = max(len(self.rows[line]) for line in self.matches)
        cells = {c: [self._cell(line, c) for line in self.matches] for c in range(width)}
        filled = [c for c in cells if c != self.index and any(cells[c])]
        idle = self._headed(_COUNTER | _SPLIT | _FILE, filled)
        if self._headed({""}, filled[:1]) == [0] and None not in map(whole_number, cells[0]):
            idle.append(0)  # pandas' index
        found = self._headed(_LABEL, filled) or self._headed(_CLASS, filled)
        found = found or self._headed(_PROSE, filled)
        pairs = set(zip(*(cells[c] for c in found), strict=True))
        if all(len(set(cells[c])) == len(pairs) for c in found):  # such as a number and its name
            found = found[:1]
        found = found or [c for c in filled if c not in idle] or filled
        if len(found) != 1:
            raise QuantizationError(
                f"{place} has {len(found)} columns that could hold the labels. Put the header "
                "'label' on exactly one."
            )
        return found[0]


def _sample_columns(text: str, finder: _Finder, place: str, is_prose: bool) -> list[_Column]:
    """The columns with the best claim to name the samples."""
    best: list[_Column] = []
    lines = [[x.split(gap, most) for x in text.split("\n")] for gap, most in _PROSE_GAPS * is_prose]
    for rows in (*readings(text, ",;|" if is_prose else ",;\t| "), *lines):
        found: dict[int, dict[int, _Match]] = defaultdict(dict)
        for line, row in enumerate(rows):
            for index, cell in enumerate(row if len(row) > 1 else ()):
                if match := finder(cell):
                    found[index][line] = match
        if not found:
            continue
        header = _header(rows, min(min(lines) for lines in found.values()))
        columns = [_Column(rows, index, found[index], header) for index in sorted(found)]
        claim = max(column.claim for column in columns)
        if not best or claim[1:] > best[0].claim[1:]:
            best = [column for column in columns if column.claim == claim]
    if not best:
        raise QuantizationError(
            f"{place} has no row with one of the samples, such as {finder.names[0]!r}, beside a "
            "label. Give one column of those and one of labels."
        )
    return best


def _header(rows: list[list[str]], first: int) -> list[str]:
    """`first` is the first row that names a sample. A title may stand above the header."""
    above = [list(map(heading, row)) for row in rows[:first] if len(row) > 1]
    known = [row for row in above if _KNOWN.intersection(row)]
    as_wide = [row for row in above if len(row) == len(rows[first]) and any(row)]
    return next(iter(known[::-1] + as_wide), [])
