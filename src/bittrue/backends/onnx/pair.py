"""An encoder's and a decoder's files, run as a client runs them."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bittrue.backends.onnx.branching import BRANCH
from bittrue.backends.onnx.session import Session
from bittrue.backends.protocol import DECODER, ENCODER, PAIR_KEY, Mode, RuntimeFailure

_DECODED = 3
_TOKENS, _MASK = "decoder_input_ids", "attention_mask"


class Pair:
    """It runs like one file of the whole model, which returns the logits alone."""

    emulated, runtime = False, "onnxruntime"
    not_run: str | None = None

    def __init__(
        self, path: Path, mode: Mode = "kernels", expose: Sequence[str] = (), blame: bool = False
    ) -> None:
        self.path, self.mode = path, mode
        self.encoder = Session(path.with_name(ENCODER), mode, expose, blame)
        self.decoder = Session(path.with_name(DECODER), mode, expose, blame)
        self.metadata = self.decoder.metadata
        self.one_by_one = 0 if expose else _DECODED  # tokens at the end of each text
        try:
            self.inputs = [str(name) for name in json.loads(self.metadata[PAIR_KEY])]
        except (KeyError, ValueError, TypeError, RecursionError):
            reason, remedy = "is no decoder that bittrue wrote", "Export the model again."
            raise RuntimeFailure.of(repr(str(self.decoder.path)), reason, remedy) from None
        own = dict(zip(self.encoder.inputs, self.encoder.shapes, strict=True))
        self.shapes = [own.get(name, ["batch_size", "length"]) for name in self.inputs]
        self._past = [name for name in self.decoder.inputs if name.startswith("past")]
        self._past.sort(key=lambda name: ".encoder." in name)
        inner = self.decoder.outputs[1 + len(self._past) :]
        self.outputs = [self.decoder.outputs[0], *self.encoder.outputs[1:], *inner]

    def encoder_inputs(self, x: np.ndarray, mask: np.ndarray | None) -> list[np.ndarray]:
        mask = np.ones(x.shape[:2]) if mask is None else mask
        x = x.astype(np.float32 if x.dtype.kind == "f" else np.int64)
        return [x, mask.astype(np.int64)][: len(self.encoder.inputs)]

    def decoder_inputs(
        self, tokens: np.ndarray, states: np.ndarray, mask: np.ndarray | None, cache: Sequence
    ) -> list[np.ndarray]:
        """A cache has each layer's keys and values, and then those of the encoder's states."""
        named = dict(zip(self._past, cache, strict=False))
        named |= {"input_ids": tokens.astype(np.int64), "encoder_hidden_states": states}
        named["encoder_attention_mask"] = self.encoder_inputs(states, mask)[-1]
        named[BRANCH] = np.array([bool(cache)])
        return [
            named[name] if name in named else np.zeros((len(tokens), shape[1], 0, shape[3]), kind)
            for name, shape, kind in zip(
                self.decoder.inputs, self.decoder.shapes, self.decoder.types, strict=True
            )
        ]

    def parts_of(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The encoder's input, its mask or None, and the decoder's tokens."""
        given = dict(zip(self.inputs, inputs, strict=True))
        return given[self.encoder.inputs[0]], given.get(_MASK), given[_TOKENS]  # type: ignore[return-value]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The last tokens are decoded one by one, so that the caches are tried too."""
        x, mask, tokens = self.parts_of(inputs)
        states, *shown = self.encoder.run(self.encoder_inputs(x, mask))
        first = max(tokens.shape[1] - self.one_by_one, 1)
        logits, cache = [], list[np.ndarray]()
        for new in np.split(tokens, range(first, tokens.shape[1]), 1):
            y, *rest = self.decoder.run(self.decoder_inputs(new, states, mask, cache))
            cache, inner = rest[: len(self._past)], rest[len(self._past) :]
            logits.append(y)
        return [np.concatenate(logits, 1), *shown, *inner]
