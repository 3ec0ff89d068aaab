"""`QuantizedModel`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from bittrue import exclusion, torch_private
from bittrue.capture.calls import Call
from bittrue.capture.checking import Capture
from bittrue.capture.language import can_generate
from bittrue.capture.naming import module_aliases
from bittrue.capture.packing import packed
from bittrue.capture.streaming import NEXT, set_buffer
from bittrue.capture.structure import unflatten
from bittrue.errors import QuantizationError, check_choice
from bittrue.graph.float_run import state_of
from bittrue.graph.nodes import Graph
from bittrue.ir.program import Program
from bittrue.model import generation, hooks, own_methods, recentring
from bittrue.model.around import run_around
from bittrue.model.curve import Curve
from bittrue.model.edits import Edits
from bittrue.model.encodings.editing import Encodings
from bittrue.model.following import follow
from bittrue.model.identity import check_state, formats_of
from bittrue.model.quality import Quality
from bittrue.model.simulation import Setup, Simulation
from bittrue.model.variants import Variants, float_type
from bittrue.planning import Options, Plan, make_plan
from bittrue.quantized.quantizers import Quantizers, RangeMode
from bittrue.targets import Target
from bittrue.training import delayed_checks
from bittrue.training.guard import suit_ranges_to_batch_statistics, train_step
from bittrue.training.run import TrainingRun


@dataclass(frozen=True)
class Improvement:
    """A method that `quantize` tried, with its `name` and whether it was `kept`.

    `before` and `after` are the SQNR in dB on held-back data. `detail` says what it changes in the
    file, if that has a cost.
    """

    name: str
    kept: bool
    before: float
    after: float
    detail: str = ""


class QuantizedModel(nn.Module):
    """A module that is called like the original model. `prepare`, `quantize` and `load` make one.

    In `eval()` it gives the values that the exported file computes, with no gradients. In `train()`
    it fakes quantization differentiably. Several threads may call it in `eval()`.

    - `model` is the copy of the original that owns the float parameters.
    - `target` is its `Target`, and `improvements` lists what `quantize` tried.
    - `quality` is the `Quality` that `quantize` measured on held-back data. It is None before that,
      and once training, calibration or a loaded state has changed the model.
    - `curve` is the `Curve` of the last run of `finetune`, or None.
    - `generate(...)` is a Hugging Face language model's own, on the deployed values in either mode.

    Attributes such as `config` are passed on from the original, and so are methods that call
    `forward`. Its other methods are not, because they would run in float.

    You may change the values of parameters and buffers at any time. After changing weights by hand,
    call `calibrate` again; it warns and drops any rounding that suited the old weights. Replacing a
    layer of `model`, or changing an option such as `eps`, is an error at the next call: prepare the
    changed model afresh.
    """

    quantizers: Quantizers
    improvements: tuple[Improvement, ...]
    quality: Quality | None
    curve: Curve | None

    def __init__(
        self,
        model: nn.Module,
        example: Call,
        capture: Capture,
        target: Target,
        options: Options,
        plan: Plan,
    ) -> None:
        super().__init__()
        self.model, self.target, self.training = model, target, model.training
        outline = example.with_tensors([t.detach().to("meta") for t in example.tensors])
        first = {path: model.get_buffer(path).to("cpu", copy=True) for path in example.state}
        self._setup = Setup(outline, Variants(capture), Edits(model), options, plan, first)
        self.simulation.adopt(options, plan, example.tensors[0].device)
        self.to(example.tensors[0].device)

    @property
    def plan(self) -> Plan:
        """One row for each tensor, which is also found by its name, as in `plan["fc.weight"]`.

        A row has a `name`, a `kind`, a `format` (None for float), the `group` that it shares a
        scale with, and the `rule` that chose all this.
        """
        return self.simulation.plan_with_signs()

    @property
    def program(self) -> Program:
        """What the device computes. Print it for one line an operation."""
        simulation = self.simulation
        simulation.follow_edits()
        simulation.require_calibration("The program")
        return simulation.interpreter(simulation.graph).program

    @property
    def simulation(self) -> Simulation:
        """For bittrue's own packages. It is no part of the public API."""
        return Simulation(self, self._setup)

    @property
    def cut(self) -> str | None:
        """Which part is quantized, if the model ends in code that depends on values."""
        return str(cut) if (cut := self._setup.example.cut) else None

    @property
    def calibrated(self) -> bool:
        """Whether every activation has a range."""
        return self.quantizers.flags().calibrated

    @property
    def encodings(self) -> Encodings:
        """Reads, sets and freezes the encodings of single tensors. See `Encodings`."""
        return Encodings(self.simulation)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Attributes such as `config` are passed on. A method is if it can run quantized.
            model = self.__dict__.get("_modules", {}).get("model")
            if model is None or name.startswith("_") or not hasattr(model, name):
                raise
            if name == "generate" and can_generate(model):
                return partial(generation.generate, self.simulation)
            value = getattr(model, name)
            if callable(value) and not isinstance(value, nn.Module):
                if own_methods.calls_forward(model, name):
                    return partial(own_methods.run_method, model, name, self)
                raise AttributeError(
                    f"{name!r} is a method of the original model that does not call forward(), "
                    f"and only forward() is quantized. qmodel.model.{name} runs it in float."
                ) from None
            return value

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with exclusion.running():
            return super().__call__(*args, **kwargs)

    # The graph is interpreted and its kernels are compiled already; a tracer gains nothing here.
    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with exclusion.running():
            if not self.training and generation.has_cache(
                simulation := self.simulation, args, kwargs
            ):
                return generation.continued(simulation, args, kwargs)
            model, setup = self.model, self._setup
            if setup.example.cut:
                training = self.training and setup.intercept is None
                return run_around(model, setup.example, args, kwargs, self._run, training)
            call = Call.of(model, args, kwargs)
            if own_methods.dispatches(model, call, setup.example):
                return own_methods.run_method(model, "forward", self.forward, *args, **kwargs)
            return packed(self._run(call))

    def _run(self, call: Call) -> Any:
        simulation = self.simulation
        simulation.follow_edits()
        if not call.tensors:
            raise QuantizationError("The model was called without a tensor. Pass its inputs.")
        call = simulation.in_state(call)
        result = self._result(call)
        if not call.state:
            return result
        for path, value in zip(call.state, result[NEXT].values(), strict=True):
            set_buffer(self.model, path, value.detach().to(state_of(self.model, path), copy=True))
        return result[""]

    def _result(self, call: Call) -> Any:
        simulation, setup = self.simulation, self._setup
        if setup.intercept is not None:
            home = call.tensors[0].device
            graph = simulation.graph_for(call := call.to(simulation.device))
            results = setup.intercept(graph, call.tensors)
            return unflatten(
                graph.result, [y.to(home) if torch.is_tensor(y) else y for y in results]
            )
        simulation.require_calibration("Running the model")
        setup.reports.settle(wait=not self.training)
        given = next((t.dtype for t in call.tensors if t.is_floating_point()), None)
        own = float_type(self.model) if self.training else torch.float32
        autocast = torch.is_autocast_enabled(simulation.device.type)
        call = call if autocast and self.training else call.to(call.tensors[0].device, own)
        tapped = replace(call, taps=hooks.taps_of(self.model, call))
        if self.training:
            graph, outputs = self._train(tapped)
        elif tapped.taps:
            outputs, events = hooks.deployed_events(simulation, call, tapped)
        else:
            outputs = simulation.run(call)
        if not self.training:
            graph = simulation.graph_for(call)
            outputs = [y.contiguous() if isinstance(y, Tensor) else y for y in outputs]
        if given not in (None, own) and not autocast:
            outputs = [
                y.to(given) if torch.is_tensor(y) and y.is_floating_point() else y for y in outputs
            ]
        result = unflatten(graph.result, outputs)
        if tapped.taps:
            result, events = result if self.training else (result, events)
            hooks.fire(self.model, events)
            setup.edits.ignore_changes(self.model)
        return result

    def _train(self, call: Call) -> tuple[Graph, list[Any]]:
        setup, self.quality = self._setup, None
        graph = setup.variants.for_training(self.model, call)
        hooks.refuse_backward_hooks(self.model)
        parts = self.simulation.training_program(graph), self.model, self.quantizers, setup.settings
        if parts[0].written:
            recentring.before_step(self.simulation, call, parts[0].written)
        if parts[0].written and self.quantizers.starts_training():
            with torch.no_grad():  # a checkpoint's second run would not save these tensors again
                suit_ranges_to_batch_statistics(TrainingRun(*parts, call.tensors))
        run = TrainingRun(*parts, call.tensors)
        reports = setup.reports if delayed_checks.defers(run.device) else None
        return graph, train_step(run, call.tensors, reports)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not mode:
            self._setup.reports.settle(wait=True)
        for module in self.model.modules() if self._setup.settings.freeze_batch_norm else ():
            if isinstance(module, torch_private.BatchNorm):
                module.eval()
        return self

    def configure_training(
        self,
        *,
        ranges: RangeMode | None = None,
        freeze_batch_norm: bool | None = None,
        stochastic_rounding: bool | None = None,
        guard: bool | None = None,
    ) -> Self:
        """Change how `train()` mode behaves, at any point in training. None keeps a setting."""
        if ranges is not None:
            check_choice("ranges", ranges, get_args(RangeMode))
            self.quantizers.set_mode(ranges)
        given = {
            "freeze_batch_norm": freeze_batch_norm,
            "stochastic_rounding": stochastic_rounding,
            "guard": guard,
        }
        self._setup.settings = replace(
            self._setup.settings, **{k: bool(v) for k, v in given.items() if v is not None}
        )
        return self if freeze_batch_norm is None else self.train(self.training)

    def float_state_dict(self) -> dict[str, Any]:
        """A copy of the trained float weights, which the original class loads."""
        state = self.model.state_dict()
        for key, value in state.items():
            state[key] = value.clone() if isinstance(value, Tensor) else value
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        follow(self.simulation, state_dict, complete=strict)
        check_state(self.state_dict(), state_dict, "This state_dict", complete=strict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        mine = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if prefix:  # a parent module, such as DDP, is loading
            follow(self.simulation, mine, complete=False)
            check_state(self.state_dict(), mine, "This state_dict", complete=False)
        self.simulation.reformat(*formats_of(mine, self.target, self.plan))
        self.quality = None if mine else self.quality
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def twin_of(
    qmodel: QuantizedModel, capture: Capture, target: Target, options: Options
) -> QuantizedModel:
    """An uncalibrated model with the same float module, for any capture of it."""
    simulation = qmodel.simulation
    blank = [torch.empty_like(t, device=simulation.device) for t in simulation.example.tensors]
    plan = make_plan(capture.graph, target, options, module_aliases(qmodel.model))
    example = simulation.example.with_tensors(blank)
    return QuantizedModel(qmodel.model, example, capture, target, options, plan)


def unwrap(qmodel: Any, function: str) -> QuantizedModel:
    """The quantized model itself, or the one inside DDP, `torch.compile` or a compat layer."""
    inner = qmodel
    while isinstance(inner, nn.Module) and not isinstance(inner, QuantizedModel):
        children = dict(inner.named_children())
        wrapped = children.get("module", children.get(torch_private.COMPILED))
        inner = vars(inner).get("qmodel", wrapped)
    if not isinstance(inner, QuantizedModel):
        raise QuantizationError(
            f"{function} takes a QuantizedModel, and got {type(qmodel).__name__}. "
            "Pass the result of bittrue.prepare or bittrue.quantize."
        )
    inner.simulation.follow_edits()
    return inner
