"""Hugging Face's `generate` on a model whose `forward` is replaced."""

from collections.abc import Callable, Collection
from typing import Any

from bittrue.errors import QuantizationError

_HARMLESS = "use_cache", "return_dict", "cache_position", "logits_to_keep"


def stand_in(model: Any, forward: Callable[..., Any], **methods: Any) -> Any:
    """An object with the model's class and attributes, that calls `forward` in place of its own."""
    own = {"__call__": lambda _, **inputs: forward(**inputs), "__module__": type(model).__module__}
    twin: Any = object.__new__(type(type(model).__name__, (type(model),), own | methods))
    vars(twin).update(vars(model))
    return twin


def check_inputs(inputs: dict[str, Any], known: Collection[str]) -> None:
    given = (name for name, value in inputs.items() if value is not None and value is not False)
    if others := [name for name in given if name not in (*known, *_HARMLESS)]:
        raise QuantizationError(
            f"Decoding takes token numbers, a mask and positions, and gives logits; it is also "
            f"given {others[0]}. Leave that out, or call the model on the whole text."
        )


def check_cache(cache: Any) -> None:
    if getattr(cache, "is_compileable", False) or "Quantized" in type(cache).__name__:
        raise QuantizationError(
            f"The model is given a {type(cache).__name__}, and keeps integers of its own in a "
            "dynamic cache. Leave out cache_implementation, or pass a DynamicCache."
        )
