"""What bittrue knows of Hugging Face's causal language models: their length and their cache."""

import importlib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.capture.calls import BATCH, Call, DynamicAxes
from bittrue.capture.checking import Capture, agrees, capture, isolated
from bittrue.capture.structure import flatten
from bittrue.errors import QuantizationError, first_line
from bittrue.graph.nodes import Graph

LENGTH, PAST, TOTAL = "sequence_length", "past_sequence_length", "total_sequence_length"
ENCODED, DECODED = "encoder_sequence_length", "decoder_sequence_length"
STEP_INPUTS = "input_ids", "attention_mask", "position_ids"
CACHE_NAMES = "cache", "past_key_values"  # the second is that of earlier releases
_DECODED_IDS = "decoder_input_ids"
_ATTENTIONS = "attention", "full_attention", "sliding_attention", "chunked_attention"
_SHORT = 11  # tokens, which show as much of a graph as any more would


def can_generate(model: Any) -> bool:
    return callable(getattr(model, "can_generate", None)) and bool(model.can_generate())


def is_causal(model: Any) -> bool:
    return can_generate(model) and not getattr(model.config, "is_encoder_decoder", False)


def is_language_model(model: Any, example: Call) -> bool:
    """Whether it predicts the next token, and is given token numbers."""
    return is_causal(model) and "input_ids" in example.names and _tokens(example).dim() == 2


def _tokens(example: Call) -> Tensor:
    return example.tensors[example.names.index("input_ids")]


def has_free_length(example: Call, axes: DynamicAxes) -> bool:
    return 1 in axes[example.names.index("input_ids")]


def with_free_length(example: Call, axes: DynamicAxes) -> DynamicAxes:
    """For the token numbers, and for each input that has a value for each of them."""
    if any(x.dim() > 2 for x in example.tensors):  # a cache, or a mask of the user's own
        return axes
    shape = _tokens(example).shape
    pairs = zip(example.tensors, axes, strict=True)
    return [dynamic | {1: LENGTH} if x.shape[1:] == shape[1:] else dynamic for x, dynamic in pairs]


def without_free_length(axes: DynamicAxes) -> DynamicAxes:
    lengths = LENGTH, ENCODED, DECODED
    return [{axis: name for axis, name in own.items() if name not in lengths} for own in axes]


def shortened(example: Call, axes: DynamicAxes) -> Call:
    """A long example's logits take gigabytes, and capture compares them several times."""
    at = example.names.index(_DECODED_IDS if _DECODED_IDS in example.names else "input_ids")
    is_long = (name := axes[at].get(1)) and example.tensors[at].shape[1] > _SHORT
    return example.resized(axes, {name: _SHORT}) if name and is_long else example


def cache_of(tensors: Sequence[Tensor]) -> Any:
    """From each layer's keys and values. A sliding window is left to the mask."""
    utilities = importlib.import_module("transformers.cache_utils")
    cache = utilities.DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        cache.layers.append(layer := utilities.DynamicLayer())
        layer.update(keys[:, :, :0], values[:, :, :0])
        layer.keys, layer.values = keys, values
    return cache


def tensors_in(cache: Any) -> list[Tensor]:
    """Each layer's keys and values, or none if the cache is empty."""
    filled = (layer for layer in cache.layers if getattr(layer, "keys", None) is not None)
    return [x for layer in filled for x in (layer.keys, layer.values) if x.dim() > 1]


def cache_name(model: nn.Module) -> str:
    known = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in known), CACHE_NAMES[-1])


def step_call(model: nn.Module, tensors: Sequence[Tensor]) -> Call:
    """From `STEP_INPUTS`, and then each layer's earlier keys and values."""
    named: dict[str, Any] = dict(zip(STEP_INPUTS, tensors, strict=False))
    named[cache_name(model)] = cache_of(tensors[len(STEP_INPUTS) :])
    named |= {"use_cache": True, "return_dict": True}
    return Call(*flatten(named), [])


def step_inputs(tokens: Tensor, past: Sequence[Tensor]) -> list[Tensor]:
    """Those of a step in which no token is padding."""
    (rows, count), start = tokens.shape, past[0].shape[2] if past else 0
    positions = torch.arange(start, start + count, device=tokens.device).repeat(rows, 1)
    return [tokens, tokens.new_ones(rows, start + count), positions, *past]


def capture_step(model: nn.Module, device: torch.device) -> Capture:
    """The graph of some new tokens after some earlier ones, for any number of either."""
    place = type(model).__name__
    tokens = torch.arange(10, device=device).view(2, 5) % 2
    kinds = getattr(getattr(model, "config", None), "layer_types", None) or ()
    if others := sorted({kind for kind in kinds if kind not in _ATTENTIONS}):
        raise QuantizationError(
            f"{place} has {' and '.join(others)} layers, whose state is not keys and values"
        )
    with isolated(device):
        try:
            leaves = flatten(step_call(model, step_inputs(tokens, [])).run(model))[0]
        except Exception as error:
            raise QuantizationError(
                f"{place} does not take a cache of keys and values ({first_line(error)})"
            ) from error
        if len(past := leaves[1:]) % 2 or not past or any(x.shape[::2] != (2, 5) for x in past):
            raise QuantizationError(f"{place} keeps a state other than keys and values")

        def call(rows: int, earlier: int, new: int) -> Call:
            kept = [x[:rows, :, :earlier].contiguous() for x in past]
            return step_call(model, step_inputs(tokens[:rows, :new].contiguous(), kept))

        axes = [{0: BATCH, 1: name} for name in (LENGTH, TOTAL, LENGTH)]
        axes += [{0: BATCH, 2: PAST} for _ in past]
        found = capture(model, call(2, 5, 3), axes, thorough=False)
        # The tracer takes every size to be 2 or more.
        trials = call(1, 0, 4), call(2, 4, 1), call(1, 1, 1)
        if found.axes != axes or not all(agrees(model, found.graph, each) for each in trials):
            raise QuantizationError(f"{place} takes other paths for a prompt and for later tokens")
    return replace(found, graph=without_size_guards(found.graph))


def without_size_guards(graph: Graph) -> Graph:
    """That a size is not some one number only ever decides whether a slice is contiguous."""
    return replace(graph, guards=[x for x in graph.guards if getattr(x, "rel_op", "") != "!="])
