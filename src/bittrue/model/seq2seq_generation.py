"""Hugging Face's own `generate`, around a deployed encoder and decoder."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue import exclusion
from bittrue.capture.calls import Call
from bittrue.capture.language import cache_name, cache_of, tensors_in
from bittrue.capture.seq2seq import MASK, TOKEN_MASK, TOKENS
from bittrue.capture.structure import unflatten
from bittrue.errors import QuantizationError
from bittrue.model.decoding import NoCache
from bittrue.model.encoder_decoder import EncoderDecoder, Parts
from bittrue.model.simulation import Simulation
from bittrue.model.stand_ins import check_cache, check_inputs, stand_in


def generate(simulation: Simulation, /, *args: Any, **kwargs: Any) -> Any:
    try:
        parts: Parts = (
            _Whole(simulation) if simulation.setup.intercept else EncoderDecoder(simulation)
        )
    except NoCache:
        parts = _Whole(simulation)
    if isinstance(parts, _Whole):
        kwargs["use_cache"] = False
    return generating(simulation.model, parts).generate(*args, **kwargs)


def generating(model: Any, parts: Parts) -> Any:
    """The model, but that its `generate` computes with these."""
    results, main = importlib.import_module("transformers.modeling_outputs"), model.main_input_name
    kept_as = cache_name(model)

    def encode(**inputs: Any) -> Any:
        check_inputs(inputs, (main, MASK))
        with exclusion.running():
            return results.BaseModelOutput(parts.encode(inputs[main], inputs.get(MASK)))

    def forward(**inputs: Any) -> Any:
        known = main, MASK, TOKENS, TOKEN_MASK, "encoder_outputs", kept_as
        check_inputs(inputs, known)
        if (real := inputs.get(TOKEN_MASK)) is not None and not real.all():
            raise QuantizationError(
                f"{TOKEN_MASK} hides some of the decoder's tokens, and the decoder takes no mask. "
                "Give prompts of one length, or one at a time."
            )
        mask, cache = inputs.get(MASK), inputs.get(kept_as)
        check_cache(cache)
        encoded = inputs.get("encoder_outputs") or encode(**{main: inputs[main], MASK: mask})
        halves = [] if cache is None else [cache.self_attention_cache, cache.cross_attention_cache]
        with exclusion.running():
            kept = [x for half in halves for x in tensors_in(half)]
            logits, *kept = parts.step(inputs[TOKENS], encoded[0], mask, kept)
        for half, part in zip(
            halves, (kept[: len(kept) // 2], kept[len(kept) // 2 :]), strict=False
        ):
            half.layers[:] = cache_of(part).layers  # in place, as the model does it
        return results.Seq2SeqLMOutput(logits=logits, **{kept_as: cache})

    encoder = stand_in(model.get_encoder(), encode)
    return stand_in(model, forward, get_encoder=lambda *_, **__: encoder)


class _Whole:
    """With no cache, each step is a call of the whole model. Its "states" are the input itself."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def encode(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return x

    def step(
        self, tokens: Tensor, states: Tensor, mask: Tensor | None, cache: Sequence[Tensor]
    ) -> list[Tensor]:
        simulation, model, example = (
            self._simulation,
            self._simulation.model,
            self._simulation.example,
        )
        count, at = tokens.shape[1], example.names.index(TOKENS)
        # A decoder of one length is given tokens after the text, which no earlier one attends to.
        room = 0 if 1 in simulation.axes[at] else example.tensors[at].shape[1] - count
        if room < 0:
            raise QuantizationError(
                f"The text has reached {count} tokens, and the quantized model takes "
                f"{count + room}. Generate fewer, or prepare it with longer {TOKENS}."
            )
        tokens = torch.nn.functional.pad(tokens, (0, room))
        named: dict[str, Any] = {k: v for k, v in example.template.items() if isinstance(v, bool)}
        named |= {f"{model.main_input_name}": states, TOKENS: tokens}
        if MASK in example.names or (mask is not None and not mask.all()):
            named[MASK] = tokens.new_ones(states.shape[:2]) if mask is None else mask
        if TOKEN_MASK in example.names:
            named[TOKEN_MASK] = torch.ones_like(tokens)
        call = Call.of(model, (), named).to(simulation.device)
        graph, intercept = simulation.graph_for(call), simulation.setup.intercept
        outputs = intercept(graph, call.tensors) if intercept else simulation.run(call)
        return [unflatten(graph.result, outputs)[0][:, :count]]
