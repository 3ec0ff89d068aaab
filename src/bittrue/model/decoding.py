"""A language model's step from a cache of keys and values, which `generate` and its file share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bittrue.capture import language
from bittrue.capture.language import LENGTH, PAST, STEP_INPUTS, TOTAL
from bittrue.errors import QuantizationError
from bittrue.execution import Interpreter
from bittrue.ir.program import Program
from bittrue.lowering.passes import for_file
from bittrue.model.simulation import Simulation

PASS = "cache_codes"


class NoCache(QuantizationError):
    """Its text is the cause and the way out, for a caller to put after what it cannot do."""


def require_token_scales(simulation: Simulation) -> None:
    if simulation.plan.grids and not simulation.plan.can_decode:
        raise NoCache(
            f"a cache needs activations that are scaled for each token, and on the target "
            f"{simulation.target.name!r} this model has fixed ranges. Do without a cache, or "
            'quantize it for "onnxruntime" with no transformers option.'
        )


class Decoder:
    """It keeps to the parameters that the model had when it was first run."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, model = simulation, simulation.model
        if not language.is_language_model(model, simulation.example):
            raise NoCache(
                f"{type(model).__name__} is not a Hugging Face causal language model that is given "
                "input_ids. Do without a cache."
            )
        require_token_scales(simulation)
        if not language.has_free_length(simulation.example, simulation.axes):
            raise NoCache("the length of input_ids is fixed. Prepare it without dynamic_shapes.")
        try:
            self._capture = simulation.setup.variants.for_decoding(model, simulation.device)
        except QuantizationError as error:
            raise NoCache(f"{str(error).rstrip('.')}. Do without a cache.") from error
        self.graph = self._capture.graph

    @cached_property
    def _on_codes(self) -> Interpreter:
        return self._simulation.interpreter(self.graph, PASS)

    @cached_property
    def _on_floats(self) -> Interpreter:
        return self._simulation.interpreter(self.graph)

    def program(self) -> Program:
        """What a file computes."""
        graph, simulation = self.graph, self._simulation
        program = simulation.program(
            graph, (*for_file(graph, simulation.target, False, True), PASS)
        )
        tokens, mask, positions, *past = program.inputs
        axes = {x.sizes[0]: "batch_size" for x in program.inputs}
        axes |= {y.sizes[2]: TOTAL for y in program.outputs.values()} | {mask.sizes[1]: TOTAL}
        axes |= {x.sizes[1]: LENGTH for x in (tokens, positions)} | {x.sizes[2]: PAST for x in past}
        return replace(program, axes=axes)

    def empty_cache(self, rows: int, as_codes: bool = True) -> list[Tensor]:
        on_codes = as_codes and self._simulation.setup.intercept is None
        inputs: Any = (
            self._on_codes.program.inputs
            if on_codes
            else map(self.graph.__getitem__, self.graph.inputs)
        )
        return [
            torch.zeros(
                rows, x.sizes[1], 0, x.sizes[3], dtype=x.dtype, device=self._simulation.device
            )
            for x in list(inputs)[len(STEP_INPUTS) :]
        ]

    def holds_for(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Whether the captured path is the one that the model takes for inputs of these sizes."""
        return self._capture.fits(shapes)

    def step(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """From `STEP_INPUTS` and the cache, to the logits and the longer cache."""
        tokens, mask, positions, *past = tensors
        total = tokens.shape[1] + past[0].shape[2]
        if mask.shape != (len(tokens), total) or positions.shape != tokens.shape:
            raise QuantizationError(
                f"With {tokens.shape[1]} new tokens and {past[0].shape[2]} in the cache, "
                f"attention_mask must have the shape {(len(tokens), total)} and position_ids "
                f"{tuple(tokens.shape)}; they have {tuple(mask.shape)} and "
                f"{tuple(positions.shape)}. Use the default, dynamic cache, and a mask that covers "
                "its tokens too."
            )
        if len(tensors) != len(self.graph.inputs) or not self.holds_for([x.shape for x in tensors]):
            raise QuantizationError(
                f"A cache of {len(past) // 2} layers with keys of shape {tuple(past[0].shape)} "
                f"and {tokens.shape[1]} new tokens do not fit the model. Pass a cache that it "
                "returned, and keep within its longest text."
            )
        given = [x.long() for x in (tokens, mask, positions)]
        given += [x.float() if x.is_floating_point() else x for x in past]
        if intercept := self._simulation.setup.intercept:
            return intercept(self.graph, given)
        floats = all(x.is_floating_point() for x in past)
        return (self._on_floats if floats else self._on_codes).run(given)
