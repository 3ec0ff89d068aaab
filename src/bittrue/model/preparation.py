"""`prepare`: from a float model to a quantized one that awaits calibration."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch
from torch import nn

from bittrue import exclusion, torch_private
from bittrue.capture import language, seq2seq
from bittrue.capture.calls import Call, DynamicAxes, dynamic_axes
from bittrue.capture.checking import Capture, capture
from bittrue.capture.cutting import cuts_of, weights_outside
from bittrue.capture.hook_sorting import sort_hooks
from bittrue.capture.imported import Imported
from bittrue.capture.naming import module_aliases
from bittrue.capture.recurrent_modules import is_recurrent, set_unrolling
from bittrue.capture.sequence_axes import sequence_axes
from bittrue.capture.state_finding import with_state
from bittrue.capture.tracing import copy_module
from bittrue.errors import (
    ApproximationWarning,
    QuantizationError,
    QuantizationWarning,
    advice,
    and_more,
    check_choice,
)
from bittrue.files import PathLike
from bittrue.model.decoder_inputs import with_decoder_inputs
from bittrue.model.optimizers import check_optimizer, move_optimizer
from bittrue.model.quantized_model import QuantizedModel
from bittrue.planning import Options, Plan, make_plan
from bittrue.planning.per_token import float_layers
from bittrue.planning.plan import approximated
from bittrue.planning.refusals import float_steps, refusals
from bittrue.planning.rewriting import rewrites_for
from bittrue.planning.sparing import SPARED_BITS
from bittrue.targets import Target
from bittrue.targets.target import Transformers

_REFUSES = ContextVar("refuses", default=True)


def prepare(
    model: nn.Module,
    example_inputs: Any,
    *,
    target: Target | PathLike = "onnxruntime",
    weight_bits: int = 8,
    activation_bits: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    optimizer: torch.optim.Optimizer | None = None,
    wide_outputs: bool = False,
    transformers: Transformers | None = None,
    block_size: int | None = None,
    narrow_all: bool = False,
) -> QuantizedModel:
    """Capture a copy of `model` and plan its quantization. The result keeps the model's mode.

    It has no ranges yet, so call `calibrate` next. For a microcontroller or an Ethos-U, one error
    lists the layers that cannot run there.

    - `example_inputs` is a tensor, a tuple of positional inputs or a dict of keyword inputs.
    - `target` is the name of a built-in target, the path of a target file, or a `Target`.
    - `activation_bits` is 8 by default, or 16 for a language model on a device of integers.
    - `overrides` maps globs over module names to `"float"` or to options for those layers.
    - `dynamic_shapes`, written as for `torch.export`, names the axes that may vary. Axis 0 always
      may.
    - `optimizer`, built on `model`, is moved to the result with its state, and trains the ranges
      too.
    - `wide_outputs` lets the last layers return their accumulators, on `onnxruntime`.
    - `transformers="float"` leaves attention and layer norms to the runtime's float kernels.
      `"per_token"` scales each token as it runs, and is a causal language model's default on a CPU.
      `"integer"` gives every tensor a fixed range. By default, other transformers on a CPU scale
      each token for their linear layers, and keep fixed ranges in their attention.
    - `block_size` gives the weights a scale for each so many inputs.
    - Below 8 bits, the model's inputs and outputs, small first and last layers, and tensors that no
      product reads keep 8 bits. `narrow_all` lowers them too, and so does an override.
    """
    require_float_model(model)
    hardware = _with_transformers(Target.load(target), transformers)
    given: Any = {} if overrides is None else overrides
    bits = 8 if activation_bits is None else activation_bits
    options = Options(weight_bits, bits, given, bool(wide_outputs), block_size)
    options.check(hardware)
    own = {glob: v if v == "float" else dict(v) for glob, v in options.overrides.items()}
    options = replace(options, overrides=own, keeps_activation_bits=activation_bits is not None)
    options = replace(options, spares=min(weight_bits, bits) < SPARED_BITS and not narrow_all)
    options = replace(options, loops=hardware.abilities.loops, knows_pieces=True)
    if optimizer is not None:
        check_optimizer(optimizer, model)
    if seq2seq.is_seq2seq(model):
        example_inputs = with_decoder_inputs(model, example_inputs, "The example")
    given_example = Call.from_example(model, example_inputs)
    options = replace(options, seq2seq=seq2seq.is_whole(model, given_example))
    if isinstance(model, Imported):
        given_example = _as_the_file_needs(model, given_example, hardware)
    example = given_example.to(device_of(model, given_example))
    is_language = options.seq2seq or language.is_language_model(model, example)
    if is_language and hardware.transformers == "integer":
        if hardware.abilities.per_token and transformers is None:
            hardware = hardware.model_copy(update={"transformers": "per_token"})
            options = replace(options, per_token=options.seq2seq)
        elif hardware.abilities.compiled and activation_bits is None:
            options = replace(options, activation_bits=max(hardware.activations.bits))
    if transformers is None and hardware.transformers == "integer":
        options = replace(options, per_token=hardware.abilities.per_token)
    example = with_state(model, example)
    given_example = given_example.with_state(
        example.state, example.tensors[len(given_example.tensors) :]
    )
    with exclusion.tracing():  # it sets the warning filters, which are the whole process's
        example, owner, captured = _whole_or_cut(
            model, example, dynamic_shapes, hardware, options, given_example
        )
    options = replace(options, per_token=options.per_token and captured.graph.is_transformer)
    plan = make_plan(captured.graph, hardware, options, module_aliases(owner))
    if hardware.abilities.integers_only:
        rewrites = transformers != "float"
        captured, options, plan = _in_integers(owner, captured, hardware, options, plan, rewrites)
    qmodel = QuantizedModel(owner, example, captured, hardware, options, plan)
    if optimizer is not None:
        move_optimizer(optimizer, model, qmodel)
    if notes := [
        f"{name} with {note}" for name, note in approximated(plan, captured.graph).items()
    ]:
        more = f"; and {len(notes) - 3} more" * (len(notes) > 3)
        warnings.warn(
            f"The target {hardware.name!r} approximates {'; '.join(notes[:3])}{more}. eval(), "
            "train() and the exported file do the same, and "
            f"{advice('qmodel.plan', 'bittrue inspect')} lists each.",
            ApproximationWarning,
            stacklevel=2,
        )
    if layers := float_layers(plan, captured.graph):
        warnings.warn(
            f"The weights of {and_more(layers)} stay float, since bittrue has no kernel for "
            f"{captured.graph[layers[0]].op}. Tokens may then depend on the batch, and a file may "
            "be impossible. Use a model whose layers are all linear ones, with no experts.",
            QuantizationWarning,
            stacklevel=2,
        )
    return qmodel


def _as_the_file_needs(model: Imported, example: Call, target: Target) -> Call:
    if model.passed and target.abilities.suffix != ".onnx":
        raise QuantizationError(
            f"The target {target.name!r} has no kernel for {model.passed}. Quantize for a target "
            "that takes an ONNX file, or cut those off with onnx.utils.extract_model."
        )
    given = dict(zip(example.names, example.tensors, strict=True))
    fixed = {name: given[name].flatten().long().tolist() for name in model.flags}
    notes = [f"Only the branch for {name}={x} is quantized and kept." for name, x in fixed.items()]
    if model.passed:
        notes.append(f"These pass through in float, and hand on no gradient: {model.passed}.")
    for note in notes:
        warnings.warn(note, QuantizationWarning, stacklevel=3)
    return replace(example, fixed=fixed)


@contextmanager
def only_planning() -> Iterator[None]:
    """In here `prepare` gives a plan even if the target cannot run it."""
    token = _REFUSES.set(False)
    try:
        yield
    finally:
        _REFUSES.reset(token)


def _in_integers(
    model: nn.Module,
    captured: Capture,
    target: Target,
    options: Options,
    plan: Plan,
    rewrites: bool,
) -> tuple[Capture, Options, Plan]:
    """For a device that has nothing else. A model that needs no rewriting gets none."""
    graph = captured.graph
    wide = (step for step in plan.steps if step.grid and plan.grids[step.grid].format.bits > 8)
    # Taken whole, each would be a table of 128 kB.
    gates = tuple(step.name for step in wide if step.covers and graph[step.name].op == "hardswish")
    has_floats = rewrites and bool(refusals(plan, graph, target) and float_steps(plan, graph))
    if gates or has_floats:
        options = replace(options, wide_gates=gates, all_integer=has_floats)
        captured = captured.rewritten(rewrites_for(target, options, model, graph.is_language))
        plan = make_plan(graph := captured.graph, target, options, module_aliases(model))
    if _REFUSES.get() and (found := refusals(plan, graph, target)):
        layers: dict[str, dict[str, str]] = defaultdict(dict)
        for name, why in found.items():  # an unrolled loop has one layer many times
            layers[why].setdefault(f"{graph[name].module} {graph[name].source}", graph[name].place)
        listed = "; ".join(f"{', '.join(each.values())}: {why}" for why, each in layers.items())
        raise QuantizationError(
            f"The target {target.name!r} computes integers only, and cannot run {listed}. Replace "
            "those layers, or take them out of the model and run them in your application."
        )
    return captured, options, plan


def _whole_or_cut(
    model: nn.Module, example: Call, shapes: Any, target: Target, options: Options, as_given: Call
) -> tuple[Call, nn.Module, Capture]:
    """The call that is captured: the model's own or, if that fails, one of its first part."""

    def attempt(call: Call, axes: DynamicAxes) -> tuple[Call, nn.Module, Capture]:
        return call, *capture_copy(
            model, call, axes, target, options, True, find_time=shapes is None
        )

    try:
        return attempt(example, dynamic_axes(as_given, shapes))
    except QuantizationError as error:
        refusal = error
    if example.state or not (parts := cuts_of(model, example)):
        raise refusal
    for part in parts[:-1]:  # it has to do as well as the last would
        with suppress(QuantizationError, QuantizationWarning), warnings.catch_warnings():
            warnings.simplefilter("error", QuantizationWarning)
            found = attempt(part, dynamic_axes(as_given, shapes))
            break
    else:
        last = parts[-1]
        found = attempt(
            last, dynamic_axes(last if last.cut and last.cut.wiring else as_given, shapes)
        )
    cut = found[0].cut
    assert cut
    outside = weights_outside(model, cut.calls)
    stay = f" The weights {and_more(outside)} stay float." if outside else ""
    warnings.warn(f"The model is cut: {cut}{stay}", QuantizationWarning, stacklevel=3)
    return found


def _with_transformers(target: Target, form: Transformers | None) -> Target:
    if form is None or form == target.transformers:
        return target
    check_choice("transformers", form, get_args(Transformers))
    lacks = target.transformers == "float" or (
        form == "per_token" and not target.abilities.per_token
    )
    if form != "float" and lacks:
        others = ', "qualcomm-htp", "litert" or "ethos-u85"' * (form == "integer")
        raise QuantizationError(
            f'prepare sets transformers="{form}", which the target {target.name!r} cannot do. '
            f'Leave it out, or choose "onnxruntime"{others}.'
        )
    return target.model_copy(update={"transformers": form})


def require_float_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise QuantizationError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    for path, module in model.named_modules():
        place = repr(path) if path else "The model"
        if isinstance(module, QuantizedModel):
            raise QuantizationError(f"{place} is quantized already. Pass the original float model.")
        if isinstance(module, torch.jit.ScriptModule):
            raise QuantizationError(f"{place} is TorchScript. Pass the Python module it came from.")
        if isinstance(module, wrappers) or torch_private.COMPILED in dict(module.named_children()):
            inner = "module" if isinstance(module, wrappers) else torch_private.COMPILED
            raise QuantizationError(
                f"{place} is wrapped in {type(module).__name__}. Pass its .{inner}, and wrap the "
                "quantized model instead."
            )


def device_of(model: nn.Module, call: Call) -> torch.device:
    return next(iter([*model.parameters(), *model.buffers(), *call.tensors])).device


def capture_copy(
    model: nn.Module,
    example: Call,
    axes: DynamicAxes,
    target: Target,
    options: Options,
    thorough: bool,
    find_time: bool = False,
) -> tuple[nn.Module, Capture]:
    """A float32 copy of the model, in the model's mode, and its graph in eval mode."""
    with torch.inference_mode(False):
        owner = copy_module(model, watchers=True).float()
    modes = {module: module.training for module in owner.modules()}
    owner.eval()
    if isinstance(owner, Imported):
        owner.fixed = example.fixed
    set_unrolling(owner, target.abilities.unrolls)
    sort_hooks(owner, example)
    if find_time and is_recurrent(owner) and not target.abilities.unrolls:
        axes = sequence_axes(owner, example, axes)
    if is_language := options.seq2seq or language.is_language_model(owner, example):
        short = target.transformers != "float" and target.abilities.transformers
        free = (
            partial(seq2seq.with_free_lengths, owner)
            if options.seq2seq
            else language.with_free_length
        )
        wanted = free(example, axes) if find_time else axes
        captured = _capture_freely(
            partial(_capture_text, owner, example, short), wanted, axes, thorough
        )
    elif isinstance(owner, Imported) and find_time and not target.file.static_shapes:
        declared = [owner.axes.get(name, {}) for name in example.names]
        captured = _capture_freely(partial(capture, owner, example), declared, axes, thorough)
    else:
        captured = capture(owner, example, axes, thorough)
    owner.train(modes[owner])
    for module, mode in modes.items():
        module.training = mode
    return owner, captured.rewritten(rewrites_for(target, options, owner, is_language))


def _capture_text(
    model: nn.Module, example: Call, short: bool, axes: DynamicAxes, thorough: bool
) -> Capture:
    return capture(model, language.shortened(example, axes) if short else example, axes, thorough)


def _capture_freely(
    captured: Callable[[DynamicAxes, bool], Capture],
    wanted: DynamicAxes,
    usual: DynamicAxes,
    thorough: bool,
) -> Capture:
    """With axes that the caller did not ask for, if the model lets them vary."""
    try:
        return captured(wanted, thorough)
    except QuantizationError as error:
        if wanted == usual:
            raise
        cause = str(error)
    found = captured(usual, thorough)
    warnings.warn(
        "Only the batch can vary, so an exported file takes the example's other sizes. With "
        f"more dynamic axes the capture failed: {cause}",
        QuantizationWarning,
        stacklevel=5,
    )
    return found
