"""Matching labels, as people write them, to the model's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from bittrue.errors import QuantizationError, suggest


def plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("_", " ").casefold().split())


def whole_number(text: str) -> int | None:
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
                known[plain(spelling)].add(index)
        if all(len(known.get(plain(label), ())) == 1 for label in distinct):
            return [min(known[plain(label)]) for label in labels]
        table = {label: n for label in distinct if (n := whole_number(label)) is not None}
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
            unknown = [label for label in distinct if len(known.get(plain(label), ())) != 1]
            wrong = min(unknown, key=lambda label: label in table)  # a stray word among numbers
            hint = (
                suggest(plain(wrong), known) if known else f"It has {self.count} unnamed classes."
            )
            raise QuantizationError(
                f"{place}: {wrong!r} is not one of the model's classes. {hint} A CSV given as "
                "--labels can hold class indices."
            )
        return [table[label] for label in labels]
