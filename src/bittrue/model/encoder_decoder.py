"""An encoder and a decoder's step, as the programs that `generate` and their files share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from bittrue.capture.checking import Capture
from bittrue.capture.language import DECODED, ENCODED, PAST
from bittrue.errors import QuantizationError
from bittrue.execution import Interpreter
from bittrue.ir.program import Program
from bittrue.lowering.passes import caching, for_file
from bittrue.model.decoding import PASS, NoCache, require_token_scales
from bittrue.model.simulation import Simulation


class Parts(Protocol):
    """A cache is each layer's keys and values, and then those of the encoder's states."""

    def encode(self, x: Tensor, mask: Tensor | None) -> Tensor: ...

    def step(
        self, tokens: Tensor, states: Tensor, mask: Tensor | None, cache: Sequence[Tensor]
    ) -> list[Tensor]:
        """The logits and the longer cache. At the first step the cache has no tensors."""


class EncoderDecoder:
    """It keeps to the parameters that the model had when it was first run."""

    def __init__(self, simulation: Simulation) -> None:
        require_token_scales(simulation)
        self._simulation = simulation
        example, variants = simulation.example.filled(simulation.device), simulation.setup.variants
        try:
            self._encoder, self._decoder = variants.for_parts(simulation.model, example)
        except QuantizationError as error:
            raise NoCache(f"{str(error).rstrip('.')}. Do without a cache.") from error
        self.takes_mask = len(self._encoder.graph.inputs) > 1
        self.kept = (len(self._decoder.graph.outputs) - 1) // 2  # tensors in each half of a cache

    def programs(self) -> tuple[Program, Program]:
        """What the two files compute. The decoder's is that of a first step."""
        simulation, programs = self._simulation, []
        for graph in self._encoder.graph, self._decoder.graph:
            passes = (
                *for_file(graph, simulation.target, simulation.plan.hardware.by_bytes, True),
                PASS,
            )
            programs.append(simulation.program(graph, passes))
        encoder, decoder = programs
        tokens, states, *others = decoder.inputs
        own = list(decoder.outputs.values())[1 : 1 + self.kept]
        axes = {y.sizes[2]: f"{PAST} + {DECODED}" for y in own}
        axes |= {x.sizes[2]: PAST for x in others[self.takes_mask :]}
        axes |= {x.sizes[1]: "sequence_length" for x in others[: self.takes_mask]}
        axes |= {tokens.sizes[1]: DECODED, states.sizes[1]: ENCODED}
        axes |= {x.sizes[0]: "batch_size" for x in decoder.inputs}
        names = "batch_size", "sequence_length"
        given = {n: label for x in encoder.inputs for n, label in zip(x.sizes, names, strict=False)}
        return replace(encoder, axes=given), replace(decoder, axes=axes)

    @cached_property
    def _interpreters(self) -> tuple[Interpreter, Interpreter, Interpreter]:
        """Of the encoder, the first step and the later ones."""
        simulation = self._simulation
        first = simulation.interpreter(self._decoder.graph, PASS)
        later = caching.given(first.program, list(first.program.outputs)[1 + self.kept :])
        return simulation.interpreter(self._encoder.graph), first, Interpreter(later)

    def _masks(self, like: Tensor, mask: Tensor | None) -> list[Tensor]:
        whole = torch.ones(like.shape[:2], device=like.device) if mask is None else mask
        return [whole.long()] * self.takes_mask

    def encode(self, x: Tensor, mask: Tensor | None) -> Tensor:
        inputs = [x.float() if x.is_floating_point() else x.long(), *self._masks(x, mask)]
        _require_fit(self._encoder, inputs)
        return self._interpreters[0].run(inputs)[0]

    def step(
        self, tokens: Tensor, states: Tensor, mask: Tensor | None, cache: Sequence[Tensor]
    ) -> list[Tensor]:
        _, first, later = self._interpreters
        past = (
            cache[: self.kept]
            or [
                tokens.new_zeros(len(tokens), x.sizes[1], 0, x.sizes[3], dtype=x.dtype)  # type: ignore[arg-type]
                for x in first.program.inputs[-self.kept :]
            ]
        )
        inputs = [tokens.long(), states.float(), *self._masks(states, mask), *past]
        _require_fit(self._decoder, inputs)
        return later.run([*inputs, *cache[self.kept :]]) if cache else first.run(inputs)


def _require_fit(part: Capture, inputs: Sequence[Tensor]) -> None:
    shapes = [tuple(x.shape) for x in inputs]
    ranks = [part.graph[name].rank for name in part.graph.inputs]
    if list(map(len, shapes)) != ranks or not part.fits(shapes):
        given = ", ".join(f"{n}: {s}" for n, s in zip(part.graph.inputs[:3], shapes, strict=False))
        raise QuantizationError(
            f"Inputs of these shapes do not fit the model ({given}). Give them as for the float "
            "model, and keep within its longest text."
        )
