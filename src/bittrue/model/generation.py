"""`qmodel.generate`: Hugging Face's own loop, around the deployed model."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bittrue import exclusion
from bittrue.capture import language
from bittrue.capture.calls import Call
from bittrue.capture.structure import unflatten
from bittrue.errors import QuantizationError
from bittrue.execution import Interpreter
from bittrue.model import seq2seq_generation
from bittrue.model.decoding import Decoder, NoCache
from bittrue.model.simulation import Simulation
from bittrue.model.stand_ins import check_cache, check_inputs, stand_in

_KNOWN = *language.STEP_INPUTS, *language.CACHE_NAMES


def generate(simulation: Simulation, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own `generate`, on the values that `eval()` gives, whatever the mode."""
    model: Any = simulation.model
    _settle(simulation, "Generating")
    if simulation.setup.options.seq2seq:
        return seq2seq_generation.generate(simulation, *args, **kwargs)
    if model.config.is_encoder_decoder:
        raise QuantizationError(
            f"generate needs {type(model).__name__} from its {model.main_input_name} to its "
            "logits, and it was prepared with other inputs, or by an earlier release. Quantize the "
            f"float model again, on data that has {model.main_input_name}."
        )
    if not language.is_language_model(model, simulation.example):
        raise QuantizationError(
            f"generate runs causal language models on token numbers, and {type(model).__name__} "
            "was prepared with no input_ids. Call the quantized model in a loop of your own."
        )
    try:
        decoder: Decoder | None = Decoder(simulation)
    except NoCache:  # the same numbers come from reading the whole text for each token
        decoder, kwargs = None, kwargs | {"use_cache": False}
        if given := [name for name in language.CACHE_NAMES if kwargs.get(name) is not None]:
            raise QuantizationError(
                f"generate is given {given[0]}, and this model runs without one. Leave it out."
            ) from None

    known: dict[int, Interpreter] = {}  # the parameters are checked once, and not for each token

    def forward(**inputs: Any) -> Any:
        with exclusion.running():
            check_inputs(inputs, _KNOWN)
            return _step(decoder, inputs, True) if decoder else _whole(simulation, inputs, known)

    return stand_in(model, forward).generate(*args, **kwargs)


def _settle(simulation: Simulation, action: str) -> None:
    simulation.follow_edits()
    if simulation.setup.intercept is None:
        simulation.require_calibration(action)


def has_cache(simulation: Simulation, args: Any, kwargs: dict[str, Any]) -> bool:
    given = (*args, *(kwargs.get(name) for name in language.CACHE_NAMES))
    if not (simulation.plan.can_decode and any(hasattr(x, "get_seq_length") for x in given)):
        return False
    example = simulation.example
    is_causal = language.is_language_model(simulation.model, example)
    return is_causal and language.has_free_length(example, simulation.axes)


def continued(simulation: Simulation, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call of the model in eval mode that is given a cache."""
    _settle(simulation, "Running the model")
    names = inspect.signature(simulation.model.forward).parameters
    check_inputs(inputs := dict(zip(names, args, strict=False)) | kwargs, _KNOWN)
    try:
        return _step(Decoder(simulation), inputs, False)
    except NoCache as error:
        raise QuantizationError(f"The model is given a cache, but {error}") from None


def _step(decoder: Decoder, inputs: dict[str, Any], as_codes: bool) -> Any:
    cache = next((x for name in language.CACHE_NAMES if (x := inputs.get(name)) is not None), None)
    check_cache(cache)
    tokens, past = inputs["input_ids"], [] if cache is None else language.tensors_in(cache)
    tensors = language.step_inputs(tokens, past or decoder.empty_cache(len(tokens), as_codes))
    for index, name in enumerate(language.STEP_INPUTS):
        tensors[index] = tensors[index] if inputs.get(name) is None else inputs[name]
    tensors[2] = tensors[2].expand(len(tokens), -1) if tensors[2].shape[:-1] == (1,) else tensors[2]
    logits, *present = decoder.step(tensors)
    template, kept = decoder.graph.result, {}
    if cache is not None:  # which is updated in place, as the model's own is
        cache.layers[:] = language.cache_of(present).layers
        kept = {name: cache for name, value in template.items() if hasattr(value, "layers")}
    return type(template)(logits=_kept(logits, inputs), **kept)


def _kept(logits: Tensor, inputs: dict[str, Any]) -> Tensor:
    keep = inputs.get("logits_to_keep", 0)
    return logits[:, -keep:] if isinstance(keep, int) else logits[:, keep]


def _whole(simulation: Simulation, inputs: dict[str, Any], known: dict[int, Interpreter]) -> Any:
    """A call that is as like the example as it can be, so that it takes the quantized path."""
    example, tokens = simulation.example, inputs["input_ids"]
    count, padding = tokens.shape[1], _padding(simulation, tokens.shape[1])
    named: dict[str, Any] = {
        k: v for k, v in example.template.items() if isinstance(v, bool) and k != "return_dict"
    }
    usual = language.step_inputs(F.pad(tokens, (0, padding)), [])
    for name, default in zip(language.STEP_INPUTS, usual, strict=True):
        value = default.clone()
        value[:, :count] = default[:, :count] if inputs.get(name) is None else inputs[name]
        if name in example.template or not torch.equal(value, default):
            named[name] = value
    call = Call.of(simulation.model, (), named).to(simulation.device)
    graph, intercept = simulation.graph_for(call), simulation.setup.intercept
    if not intercept and id(graph) not in known:
        known[id(graph)] = simulation.interpreter(graph)
    outputs = intercept(graph, call.tensors) if intercept else known[id(graph)].run(call.tensors)
    result = unflatten(graph.result, outputs)
    return type(result)(logits=_kept(result.logits[:, :count], inputs))


def _padding(simulation: Simulation, count: int) -> int:
    """A file of one shape is given tokens after the text, which no earlier one attends to."""
    example = simulation.example
    room = example.tensors[example.names.index("input_ids")].shape[1] - count
    if language.has_free_length(example, simulation.axes):
        return max(room, 0) * simulation.target.file.static_shapes
    if room < 0:
        raise QuantizationError(
            f"The text has reached {count} tokens, and the quantized model takes {count + room}: "
            "its code, its dynamic_shapes or its checkpoint fix that length. Generate fewer, or "
            "prepare it with a longer example."
        )
    return room
