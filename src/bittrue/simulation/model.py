"""`QuantizedModel`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from bittrue.capture import exclusion
from bittrue.capture.calls import Call
from bittrue.capture.checking import Capture
from bittrue.capture.execution import Constants
from bittrue.capture.graph import Graph
from bittrue.capture.naming import module_aliases
from bittrue.capture.packing import packed
from bittrue.capture.structure import unflatten
from bittrue.errors import QuantizationError, check_choice
from bittrue.planning import Options, Plan, Step
from bittrue.simulation import deferral
from bittrue.simulation.deployment import Deployment, deploy, fingerprint
from bittrue.simulation.editing import Encodings
from bittrue.simulation.edits import Edits
from bittrue.simulation.guard import suit_ranges_to_batch_statistics, train_step
from bittrue.simulation.identity import check_state, formats_of, identity_module
from bittrue.simulation.integer_run import IntegerProgram
from bittrue.simulation.layers import Layer
from bittrue.simulation.quantizers import Quantizers, RangeMode
from bittrue.simulation.training_program import TrainingProgram
from bittrue.simulation.training_run import TrainingRun, TrainingSettings, UnroundedRun
from bittrue.simulation.variants import Variants
from bittrue.targets import Target


@dataclass(frozen=True)
class Improvement:
    """One step that `quantize` tried, and the SQNR in dB on held-back data before and after it."""

    name: str
    kept: bool
    before: float
    after: float


class QuantizedModel(nn.Module):
    """Called like the original model. `train()` fakes quantization differentiably, and `eval()`
    gives the values that the exported file computes.

    `model` is the copy of the original that owns the float parameters.
    """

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
        # Only shapes and types are kept: the example may be private data.
        self._example = example.with_tensors([t.detach().to("meta") for t in example.tensors])
        self._variants, self._edits = Variants(capture), Edits(model)
        self._settings, self._reports = TrainingSettings(), deferral.Reports()
        self._intercept: Callable[[Graph, list[Tensor]], list[Any]] | None = None
        self._adopt(options, plan)
        self.to(example.tensors[0].device)

    def _adopt(self, options: Options, plan: Plan) -> None:
        self._options, self._plan = options, plan
        self.quantizers = Quantizers(plan, self._graph)
        self.built_for = identity_module(self.target, options, plan)
        self.improvements: tuple[Improvement, ...] = ()
        self._cache: dict[Any, Any] = {}

    def _reformat(self, target: Target, plan: Plan) -> None:
        """Take a plan that differs only in being portable, and so suits the same state."""
        if (target, plan) != (self.target, self._plan):
            self.target, self._plan, self._cache = target, plan, {}
            self.built_for = identity_module(target, self._options, plan).to(self._device)

    @property
    def plan(self) -> Plan:
        """One row per tensor: its format and the rule that chose it."""
        return self._plan

    @property
    def calibrated(self) -> bool:
        """Whether every activation has a range."""
        return self.quantizers.flags().calibrated

    @property
    def encodings(self) -> Encodings:
        """Reads, sets and freezes single tensors' grids."""
        return Encodings(self)

    def _aliases(self) -> dict[str, list[str]]:
        return module_aliases(self.model)

    @property
    def _graph(self) -> Graph:
        return self._variants.main.graph

    @property
    def _device(self) -> torch.device:
        return self.quantizers.ranges.device

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Attributes such as `config` are passed on. Methods are not: they would run in float.
            model = self.__dict__.get("_modules", {}).get("model")
            if model is None or name.startswith("_") or not hasattr(model, name):
                raise
            value = getattr(model, name)
            if callable(value) and not isinstance(value, nn.Module):
                raise AttributeError(
                    f"{name!r} is a method of the original model, and only forward() is "
                    f"quantized. qmodel.model.{name} runs it in float."
                ) from None
            return value

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": {}, "_intercept": None}

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with exclusion.running():
            return super().__call__(*args, **kwargs)

    # The graph is interpreted and its kernels are compiled already; a tracer gains nothing here.
    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with exclusion.running():
            self._follow_edits()
            return packed(self._run(Call.of(self.model, args, kwargs)))

    def _follow_edits(self) -> None:
        main = self._variants.main
        if self._edits.accepted(self.model, self._example, main, self._device):
            self._variants, self._cache = Variants(main), {}

    def _run(self, call: Call) -> Any:
        if not call.tensors:
            raise QuantizationError("The model was called without a tensor. Pass its inputs.")
        dtypes = [t.dtype for t in call.tensors if t.is_floating_point()]
        if self._intercept is not None:
            call = call.to(self._device)
            graph = self._variants.for_eval(self.model, call)
            return unflatten(graph.result, self._intercept(graph, call.tensors))
        self._require_calibration("Running the model")
        self._reports.settle(wait=not self.training)
        if self.training:
            graph = self._variants.for_training(self.model, call)
            if id(graph) not in self._cache:
                self._cache[id(graph)] = TrainingProgram(self.plan, self._graph, graph)
            parts = self._cache[id(graph)], self.model, self.quantizers, self._settings
            if parts[0].written and self.quantizers.starts_training():
                suit_ranges_to_batch_statistics(UnroundedRun(*parts, call.tensors))
            run = TrainingRun(*parts, call.tensors)
            reports = self._reports if deferral.defers(run.device) else None
            return unflatten(graph.result, train_step(run, call.tensors, reports))
        call = call.to(call.tensors[0].device)
        program = self._program(call)
        outputs = [
            y.contiguous() if isinstance(y, Tensor) else y for y in program.run(call.tensors)
        ]
        if (
            dtypes
            and dtypes[0] != torch.float32
            and not torch.is_autocast_enabled(self._device.type)
        ):
            outputs = [
                y.to(dtypes[0]) if torch.is_tensor(y) and y.is_floating_point() else y
                for y in outputs
            ]
        return unflatten(program.graph.result, outputs)

    def _require_calibration(self, action: str) -> None:
        if not self.calibrated:
            known = self.quantizers.ranges.any(1).tolist()
            lacking = [key for key, has in zip(self.plan.grids, known, strict=True) if not has]
            cause = (
                f"{lacking[0]!r} has none"
                if any(known) and lacking
                else "the model is not calibrated"
            )
            raise QuantizationError(
                f"{action} needs activation ranges, and {cause}. "
                "Call bittrue.calibrate(qmodel, data) first."
            )

    def _layer(self, step: Step) -> Layer:
        constants = Constants(self._graph, self.model, self._device)
        return Layer(step, self.plan, self._graph, self.quantizers, constants)

    def _layers(self) -> list[Layer]:
        constants = Constants(self._graph, self.model, self._device)
        shared = self.plan, self._graph, self.quantizers, constants, self.quantizers.flags()
        return [Layer(step, *shared) for step in self.plan.layers.values()]

    def _deployment(self) -> Deployment:
        state = self._device, fingerprint([*self.parameters(), *self.buffers()])
        if self._cache.get("state") != state:
            with torch.autocast(self._device.type, enabled=False):
                deployment = deploy(self.plan, self._graph, self.model, self.quantizers)
            self._cache |= {"state": state, "deployment": deployment, "programs": {}}
        return self._cache["deployment"]

    def _program(self, call: Call) -> IntegerProgram:
        graph, deployment = self._variants.for_eval(self.model, call), self._deployment()
        programs = self._cache.setdefault("programs", {})
        if id(graph) not in programs:
            programs[id(graph)] = IntegerProgram(
                deployment, self._graph, graph, self.model, self._device
            )
        return programs[id(graph)]

    @contextmanager
    def _intercepted(self, run: Callable[[Graph, list[Tensor]], list[Any]]) -> Iterator[None]:
        """Send every call to `run` with the eval graph, whatever mode the caller sets."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        self._intercept = run
        try:
            with torch.no_grad():
                yield
        finally:
            self._intercept = None
            self.train(modes[self])
            for module, mode in modes.items():
                module.training = mode

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not mode:
            self._reports.settle(wait=True)
        for module in self.model.modules() if self._settings.freeze_batch_norm else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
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
        self._settings = replace(
            self._settings, **{k: bool(v) for k, v in given.items() if v is not None}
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
        check_state(self.state_dict(), state_dict, "This state_dict", complete=strict)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        mine = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if prefix:  # a parent module, such as DDP, is loading
            check_state(self.state_dict(), mine, "This state_dict", complete=False)
        self._reformat(*formats_of(mine, self.target, self.plan))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def unwrap(qmodel: Any, function: str) -> QuantizedModel:
    """The quantized model itself, or the one inside DDP, `torch.compile` or a compat layer."""
    inner = qmodel
    while isinstance(inner, nn.Module) and not isinstance(inner, QuantizedModel):
        wrapped = inner._modules.get("module", inner._modules.get("_orig_mod"))
        inner = vars(inner).get("qmodel", wrapped)
    if not isinstance(inner, QuantizedModel):
        raise QuantizationError(
            f"{function} takes a QuantizedModel, and got {type(qmodel).__name__}. "
            "Pass the result of bittrue.prepare or bittrue.quantize."
        )
    inner._follow_edits()
    return inner
