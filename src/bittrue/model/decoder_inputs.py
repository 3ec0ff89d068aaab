"""The tokens that a decoder reads, for data that has only the encoder's inputs."""

import importlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bittrue.capture.calls import is_several
from bittrue.capture.checking import isolated
from bittrue.capture.seq2seq import MASK, TOKENS
from bittrue.capture.tracing import eval_copy
from bittrue.errors import QuantizationError, first_line
from bittrue.model.batches import as_tensors

_MOST_TOKENS = 128
_OWN = TOKENS, "decoder_inputs_embeds", "encoder_outputs"


def with_decoder_inputs(model: Any, batch: Any, place: str) -> Any:
    """They are the batch's labels, or else what the float model says. A whole batch stays."""
    named = _by_name(model, batch := as_tensors(batch))
    x = named.get(model.main_input_name)
    if not isinstance(x, Tensor) or any(named.get(name) is not None for name in _OWN):
        return batch
    if not x.is_floating_point() and named.get(MASK) is None:
        named[MASK] = torch.ones_like(x)
    if isinstance(labels := named.get("labels"), Tensor) and labels.dim() == 2:
        return named | {TOKENS: _shifted(model, labels)}
    try:
        return named | {TOKENS: _said(model, x, named.get(MASK)).to(x.device)}
    except Exception as error:  # the model's own code may raise anything
        raise QuantizationError(
            f"{place} has no {TOKENS}, and the float model fails to generate them "
            f"({first_line(error)}). Check its {model.main_input_name}, or add {TOKENS}."
        ) from error


def _by_name(model: Any, batch: Any) -> dict[str, Any]:
    first, *others = batch if is_several(batch) and batch else [batch]
    if isinstance(first, Mapping):
        return dict(first)
    if others[1:]:  # the arguments of `forward`, in their order
        return {}
    masks = (x for x in others if isinstance(x, Tensor) and x.dim() == 2 and x.eq(x.bool()).all())
    return dict(zip((model.main_input_name, MASK), (first, *masks), strict=False))


def _shifted(model: Any, labels: Tensor) -> Tensor:
    if own := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return own(labels=labels)
    start = labels.new_full((len(labels), 1), model.config.decoder_start_token_id)
    tokens = torch.cat([start, labels[:, :-1]], 1)
    return tokens.where(tokens >= 0, model.config.pad_token_id or 0)


def most_tokens(model: Any) -> int:
    names = "max_target_positions", "max_position_embeddings"
    config = model.config.get_text_config(decoder=True)
    return min(_MOST_TOKENS, *(getattr(config, name, None) or _MOST_TOKENS for name in names))


@contextmanager
def quietly() -> Iterator[None]:
    """Hugging Face advises on the options of `generate`, which are not the user's here."""
    logging = importlib.import_module("transformers").logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)


def _said(model: Any, x: Tensor, mask: Tensor | None) -> Tensor:
    """What the decoder is given at its last step, since `generate` may leave a prompt out."""
    longest: list[Tensor] = []

    def note(tokens: Tensor, scores: Tensor) -> Tensor:
        if len(tokens) == len(x) and all(tokens.shape[1] > seen.shape[1] for seen in longest):
            longest[:] = [tokens]
        return scores

    is_ready = not model.training and model.dtype == torch.float32
    model, device = model if is_ready else eval_copy(model), model.device
    given = {model.main_input_name: x.to(device, torch.float32 if x.is_floating_point() else None)}
    given |= {} if mask is None else {MASK: mask.to(device)}
    options = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "use_cache": True}
    options |= {"max_length": most_tokens(model), "max_new_tokens": None}  # type: ignore[dict-item]
    with isolated(device), quietly():
        watching = importlib.import_module("transformers").LogitsProcessorList([note])
        model.generate(**given, **options, logits_processor=watching)
    return longest[0]
