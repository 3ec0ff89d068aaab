"""Capturing a Hugging Face model that has an encoder and a decoder, whole and in its two parts."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.capture.calls import BATCH, Call, DynamicAxes
from bittrue.capture.checking import Capture, agrees, capture, isolated
from bittrue.capture.language import (
    DECODED,
    ENCODED,
    PAST,
    cache_name,
    cache_of,
    can_generate,
    tensors_in,
    without_size_guards,
)
from bittrue.capture.structure import flatten
from bittrue.errors import QuantizationError, first_line

TOKENS, MASK, TOKEN_MASK = "decoder_input_ids", "attention_mask", "decoder_attention_mask"
HIDDEN = "encoder_hidden_states"


def is_seq2seq(model: Any) -> bool:
    return can_generate(model) and bool(getattr(model.config, "is_encoder_decoder", False))


def is_whole(model: Any, example: Call) -> bool:
    """Whether the call runs both parts, from the encoder's usual input to logits."""
    return is_seq2seq(model) and {model.main_input_name, TOKENS} <= set(example.names)


def is_masked(x: Tensor, mask: Tensor | None) -> bool:
    """Whether the encoder's input has a length that padding fills up. Whisper's is fixed."""
    return x.dim() == 2 or (mask is not None and mask.shape == x.shape[:2])


def with_free_lengths(model: Any, example: Call, axes: DynamicAxes) -> DynamicAxes:
    given = dict(zip(example.names, example.tensors, strict=True))
    names = dict.fromkeys((TOKENS, TOKEN_MASK, "labels"), DECODED)
    if is_masked(given[model.main_input_name], given.get(MASK)):
        names |= dict.fromkeys((model.main_input_name, MASK), ENCODED)
    pairs = zip(example.names, axes, strict=True)
    return [own | {1: names[name]} if name in names else own for name, own in pairs]


def without(example: Call, names: Sequence[str]) -> Call:
    """The call that leaves these arguments out."""
    arguments = dict(zip(example.names, example.tensors, strict=True))
    kept = {k: arguments.get(k, v) for k, v in example.template.items() if k not in names}
    return Call(*flatten(kept), example.positional)


@dataclass(frozen=True)
class _Encoding(Call):
    def run(self, model: Any) -> Tensor:
        return model.get_encoder()(**self.arguments()[1], return_dict=True)[0]


@dataclass(frozen=True)
class _Decoding(Call):
    """To the logits, the longer cache, and the keys and values of the encoder's states."""

    def run(self, model: nn.Module) -> list[Tensor]:
        named, library = self.arguments()[1], importlib.import_module("transformers")
        cache = library.EncoderDecoderCache(cache_of(named.pop("past")), cache_of([]))
        states = library.modeling_outputs.BaseModelOutput(named.pop(HIDDEN))
        options = {cache_name(model): cache, "use_cache": True, "return_dict": True}
        logits = model(**named, encoder_outputs=states, **options).logits
        own, cross = map(tensors_in, (cache.self_attention_cache, cache.cross_attention_cache))
        return [logits, *own, *cross]


def _encoding(model: Any, example: Call, axes: DynamicAxes) -> tuple[Call, DynamicAxes]:
    """A client pads its batches, so there is a mask even if the example had none."""
    at = example.names.index(name := model.main_input_name)
    x, named = example.tensors[at], {name: example.tensors[at]}
    if is_masked(x, dict(zip(example.names, example.tensors, strict=True)).get(MASK)):
        named[MASK] = torch.ones(x.shape[:2], dtype=torch.long, device=x.device)
    own = [axes[at], {axis: label for axis, label in axes[at].items() if axis < 2}]
    call = _Encoding(*flatten(named), [])
    return call.resized(own[: len(named)], {BATCH: 2}), own[: len(named)]


def capture_parts(model: nn.Module, example: Call, axes: DynamicAxes) -> list[Capture]:
    """The encoder, and the decoder for any number of new tokens after any of earlier ones."""
    place, device = type(model).__name__, example.tensors[0].device
    encoding, own_axes = _encoding(model, example, axes)
    tokens = torch.arange(10, device=device).view(2, 5) % 2
    masks = dict(zip(encoding.names[1:], encoding.tensors[1:], strict=True))

    def call(rows: int, earlier: int, new: int, past: Sequence[Tensor]) -> Call:
        named = {TOKENS: tokens[:, :new], HIDDEN: states, **masks}
        given: dict[str, Any] = {name: x[:rows].contiguous() for name, x in named.items()}
        given["past"] = [x[:rows, :, :earlier].contiguous() for x in past]
        return _Decoding(*flatten(given), [])

    with isolated(device):
        try:
            states = encoding.run(model)
            _, *kept = call(2, 0, 5, []).run(model)
        except Exception as error:
            raise QuantizationError(
                f"{place} does not take a cache of keys and values ({first_line(error)})"
            ) from error
        past, cross = kept[: len(kept) // 2], kept[len(kept) // 2 :]
        lengths = [{x.shape[::2] for x in part} for part in (past, cross)]
        if len(kept) % 4 or lengths != [{(2, 5)}, {(2, states.shape[1])}]:
            raise QuantizationError(f"{place} keeps a state other than keys and values")
        encoder = capture(model, encoding, own_axes, thorough=False)
        varies = isinstance(encoder.graph[encoder.graph.outputs[0]].sizes[1], str)
        step_axes = [{0: BATCH, 1: DECODED}, {0: BATCH} | ({1: ENCODED} if varies else {})]
        step_axes += [*own_axes[1:], *({0: BATCH, 2: PAST} for _ in past)]
        decoder = capture(model, call(2, 5, 3, past), step_axes, thorough=False)
        # The tracer takes every size to be 2 or more.
        trials = call(1, 0, 4, past), call(2, 4, 1, past), call(1, 1, 1, past)
        if decoder.axes != step_axes or not all(agrees(model, decoder.graph, x) for x in trials):
            raise QuantizationError(f"{place} takes other paths for its first and later tokens")
    return [replace(each, graph=without_size_guards(each.graph)) for each in (encoder, decoder)]
