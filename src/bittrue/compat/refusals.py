"""An option that cannot be honoured is an error."""

from collections.abc import Mapping
from typing import Any

import bittrue as bt
from bittrue.errors import suggest


def refuse(caller: str, option: str, value: Any, remedy: str) -> bt.QuantizationError:
    return bt.QuantizationError(f"{caller} cannot honour {option}={value!r:.100}. {remedy}.")


def only_defaults(
    caller: str, given: Mapping[str, Any], known: Mapping[str, tuple[tuple[Any, ...], str]]
) -> None:
    """`known` gives, for each option, the values that are honoured and what to do otherwise."""
    for option, value in given.items():
        if option not in known:
            raise bt.QuantizationError(
                f"{caller} has no option {option!r}. {suggest(option, known)}"
            )
        honoured, remedy = known[option]
        if value not in honoured:
            raise refuse(caller, option, value, remedy)
