"""A table's cells, for each separator that it may have."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress

from bittrue.cli.classes import plain


def heading(cell: str) -> str:
    """In small letters, and with nothing between its words."""
    return "".join(filter(str.isalnum, plain(cell)))


def readings(text: str, delimiters: str) -> Iterator[list[list[str]]]:
    for delimiter in delimiters:
        # Between tabs, quotation marks are often part of the text.
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE)[: 1 + (delimiter == "\t")]:
            options = {"delimiter": delimiter, "quoting": quoting, "strict": delimiter == "\t"}
            with suppress(csv.Error):
                yield list(csv.reader(io.StringIO(text), skipinitialspace=True, **options))  # type: ignore[arg-type]
