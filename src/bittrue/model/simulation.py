"""What the rest of bittrue may ask of a quantized model."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from bittrue import torch_private
from bittrue.capture.calls import Call
from bittrue.capture.checking import Capture
from bittrue.capture.imported import require_fixed
from bittrue.capture.naming import module_aliases
from bittrue.capture.seq2seq import TOKENS, without
from bittrue.capture.streaming import set_buffer
from bittrue.errors import QuantizationError
from bittrue.execution import Interpreter
from bittrue.graph.float_run import Constants, FloatRun, state_of
from bittrue.graph.nodes import Graph
from bittrue.ir.program import Program
from bittrue.lowering import Deployment, Lowering
from bittrue.lowering.integers import deploy
from bittrue.lowering.passes import for_eval
from bittrue.model import batches
from bittrue.model.around import entry_of
from bittrue.model.decoder_inputs import with_decoder_inputs
from bittrue.model.edits import Edits
from bittrue.model.identity import Identity
from bittrue.model.sharding import require_whole
from bittrue.model.variants import Variants
from bittrue.numerics.precision import FULL_PRECISION
from bittrue.planning import Options, Plan, Step, make_plan
from bittrue.planning.options import resolve
from bittrue.planning.rewriting import rewrites_for
from bittrue.planning.widening import widenable, widened
from bittrue.quantized.graph import QuantGraph
from bittrue.quantized.layers import Layer, float64_device
from bittrue.quantized.parameters import fingerprint
from bittrue.quantized.quantizers import Quantizers
from bittrue.targets import Target
from bittrue.training.delayed_checks import Reports
from bittrue.training.program import TrainingProgram
from bittrue.training.run import TrainingSettings

GraphFunction = Callable[[Graph, list[Tensor]], list[Any]]


@dataclass
class Setup:
    """All that a quantized model holds beside its tensors."""

    example: Call  # only shapes and types, since it may be private data
    variants: Variants
    edits: Edits
    options: Options
    plan: Plan
    first_state: dict[str, Tensor] = field(default_factory=dict)  # a stream's, as it was prepared
    settings: TrainingSettings = field(default_factory=TrainingSettings)
    reports: Reports = field(default_factory=Reports)
    intercept: GraphFunction | None = None
    cache: dict[Any, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cache": {}, "intercept": None}


class Simulation:
    """A view of a `QuantizedModel` as it is at the moment. It holds no state of its own."""

    def __init__(self, owner: Any, setup: Setup) -> None:
        self._owner, self.setup = owner, setup
        self.model: nn.Module = owner.model
        self.example, main = setup.example, setup.variants.main
        self.graph, self.axes = main.graph, main.axes

    @property
    def plan(self) -> Plan:
        return self.setup.plan

    @property
    def target(self) -> Target:
        return self._owner.target

    @property
    def quantizers(self) -> Quantizers:
        return self._owner.quantizers

    @property
    def device(self) -> torch.device:
        return self.quantizers.ranges.device

    @property
    def passes(self) -> tuple[str, ...]:
        return for_eval(self.graph, self.target, self.plan.hardware.by_bytes)

    def plan_with_signs(self) -> Plan:
        """The plan, whose rows also say which unsigned grids calibration has turned signed."""
        plan, quantizers = self.plan, self.quantizers
        rows = [i for f, r in quantizers.grid_formats.items() if f.scheme == "unsigned" for i in r]
        if not rows or quantizers.ranges.is_meta:
            return plan
        keys, negative = list(plan.grids), (quantizers.ranges[:, 0] < 0).tolist()
        signed = frozenset(keys[row] for row in rows if negative[row])
        known = self.setup.cache.get("signs")
        if known is None or known[0] is not plan or known[1].signed != signed:
            self.setup.cache["signs"] = known = plan, plan.with_signed(signed)
        return known[1]

    def free_to_widen(self, plan: Plan, options: Options) -> dict[str, list[Step]]:
        return widenable(plan, self.graph, self.target, options, module_aliases(self.model))

    def overridden(self, key: str | None = None) -> set[str]:
        """The nodes that the user's own overrides name, or give this option."""
        options = self.setup.options
        _, matches = resolve(self.graph, self.target, options, module_aliases(self.model))
        globs = (glob for glob, value in options.overrides.items() if key is None or key in value)
        return {name for glob in globs for name in matches[glob]}

    def rewritten(self, target: Target, options: Options) -> Capture:
        """The example's capture, as that target and those options need it."""
        rewrites = rewrites_for(target, options, self.model, self.graph.is_language)
        return self.setup.variants.main.rewritten(rewrites)

    def planned(self, options: Options, graph: Graph | None = None) -> Plan:
        return make_plan(graph or self.graph, self.target, options, module_aliases(self.model))

    def adopt(
        self,
        options: Options,
        plan: Plan,
        device: torch.device | None = None,
        target: Target | None = None,
    ) -> None:
        """Take another plan, with quantizers that await calibration."""
        self._owner.target = target or self.target
        self.setup.options, self.setup.plan, self.setup.cache = options, plan, {}
        device, training = device or self.device, self._owner.training
        with torch.inference_mode(False):  # or else nothing could change them afterwards
            self._owner.quantizers = Quantizers(plan, self.graph).to(device).train(training)
        self._owner.built_for = Identity(self.graph, self.target, options, plan).to(device)
        self._owner.improvements, self._owner.quality, self._owner.curve = (), None, None

    def take_graph(self, main: Capture) -> None:
        """Another form of the model. A plan for it has to follow."""
        if main is not self.setup.variants.main:
            self.graph, self.axes, self.setup.variants = main.graph, main.axes, Variants(main)
        if self.setup.options.seq2seq and TOKENS not in main.graph.inputs:  # a stored state's
            unused = [name for name in self.example.names if name not in main.graph.inputs]
            self.example = self.setup.example = without(self.example, unused)

    def switch(self, main: Capture, target: Target, options: Options, plan: Plan) -> None:
        """Start afresh with the plan of another target, for another capture of the model."""
        learned = dict(self.quantizers.named_parameters())
        self.take_graph(main)
        self.adopt(options, plan, target=target)
        for name, parameter in learned.items():  # an optimizer may hold them
            parameter.data, parameter.grad = getattr(self.quantizers, name).data, None
            setattr(self.quantizers, name, parameter)

    def reformat(self, target: Target, plan: Plan) -> None:
        """Take a plan that differs only in its formats, and so suits the same state."""
        if (target, plan) != (self.target, self.plan):
            self._owner.target, self.setup.plan, self.setup.cache = target, plan, {}
            self.quantizers.take_formats(plan)
            identity = Identity(self.graph, target, self.setup.options, plan)
            self._owner.built_for = identity.to(self.device)

    def widen(self, keys: Iterable[str]) -> None:
        """Give 16 bits to these grids too."""
        self.reformat(self.target, widened(self.plan, self.target, {*keys, *self.plan.widened}))

    def follow_edits(self) -> None:
        require_whole(self._owner)
        main = self.setup.variants.main
        if self.setup.edits.accepted(self.model, self.example, main, self.device):
            self.setup.variants, self.setup.cache = Variants(main), {}

    def require_calibration(self, action: str) -> None:
        if not self.quantizers.flags().calibrated:
            known = self.quantizers.ranges.any(1).tolist()
            lacking = [key for key, has in zip(self.plan.grids, known, strict=True) if not has]
            partly = any(known) and lacking
            cause = f"{lacking[0]!r} has none" if partly else "the model is not calibrated"
            raise QuantizationError(
                f"{action} needs activation ranges, and {cause}. "
                "Call bittrue.calibrate(qmodel, data) first."
            )

    def call_for(self, batch: Any, place: str) -> Call:
        """The graph's inputs for a batch of the user's data."""
        if self.example.cut and self.example.cut.wiring and not isinstance(batch, Call):
            with torch.no_grad():
                return entry_of(self.model, self.example, batch, place)
        if self.setup.options.seq2seq and not isinstance(batch, Call):
            batch = with_decoder_inputs(self.model, batch, place)
        call = batches.call_for(self.example, batch, place)
        return call if call.state else self.in_state(call)

    def in_state(self, call: Call) -> Call:
        """With the buffers of a streaming model, as they are now."""
        require_fixed(self.example.fixed, dict(zip(call.names, call.tensors, strict=True)))
        paths = self.example.state
        return call.with_state(paths, [state_of(self.model, path).clone() for path in paths])

    def calls(self, data: Iterable[Any], label: str) -> Iterator[Call]:
        """Those of the batches. A streaming model's state goes from each one to the next."""
        paths, state = self.example.state, list[Tensor]()
        for index, batch in enumerate(data):
            call = self.call_for(batch, f"{label} {index}").to(self.device)
            yield (call := call.with_state(paths, state) if state else call)
            if paths:
                with torch.no_grad():
                    run = FloatRun(self.graph_for(call), self.model, call.tensors)
                    state = [x.clone() for x in run.run()[-len(paths) :]]

    def keeping(self, outputs: tuple[str, ...]) -> Any:
        """A view of the quantized model whose programs compute only these outputs."""
        view, main = copy.copy(self._owner), self.setup.variants.main
        self.deployment()
        cache = {key: self.setup.cache[key] for key in ("state", "deployment")}
        variants, cache["interpreters"] = Variants(main, outputs), {}
        view._setup = replace(self.setup, variants=variants, cache=cache)
        return view

    def graph_for(self, call: Call) -> Graph:
        """The eval graph for these inputs. It is captured if they take a new path."""
        return self.setup.variants.for_eval(self.model, call)

    def bound(self, graph: Graph) -> QuantGraph:
        """The plan's quantizers in any capture of the model."""
        if (key := ("bound", id(graph))) not in self.setup.cache:
            self.setup.cache[key] = QuantGraph(self.plan, self.graph, graph)
        return self.setup.cache[key]

    def training_program(self, graph: Graph) -> TrainingProgram:
        if (key := ("training", id(graph), self.device)) not in self.setup.cache:
            self.setup.cache[key] = TrainingProgram(self.bound(graph), self.quantizers)
        return self.setup.cache[key]

    def constants(self) -> Constants:
        return Constants(self.graph, self.model, self.device)

    def layer(self, step: Step) -> Layer:
        return Layer(step, self.plan, self.graph, self.quantizers, self.constants())

    def layers(self) -> list[Layer]:
        shared = self.plan, self.graph, self.quantizers, self.constants(), self.quantizers.flags()
        return [Layer(step, *shared) for step in self.plan.layers.values()]

    def deployment(self) -> Deployment:
        """It is made again whenever a parameter or a buffer has changed."""
        carried = {id(state_of(self.model, path)) for path in self.example.state}
        tensors = {
            id(tensor): tensor
            for _, module in torch_private.every_module(self._owner)
            for tensor in torch_private.tensors_of(module).values()
            if tensor is not None and id(tensor) not in carried
        }
        state = self.device, fingerprint(tensors.values())
        if self.setup.cache.get("state") != state:
            self._forget_deployment()  # two at once would be large
            with torch.autocast(self.device.type, enabled=False), FULL_PRECISION:
                deployment = deploy(self.plan, self.graph, self.model, self._with_float64())
            self.setup.cache |= {"state": state, "deployment": deployment, "interpreters": {}}
        return self.setup.cache["deployment"]

    def _with_float64(self) -> Quantizers:
        """The quantizers, or a copy where the device lacks it: the program then runs on the CPU."""
        device = float64_device(self.device)
        return (
            self.quantizers if device == self.device else copy.deepcopy(self.quantizers).to(device)
        )

    def take_deployment(self) -> Deployment:
        """One that the caller may change."""
        deployment = self.deployment()
        self._forget_deployment()
        return deployment

    def _forget_deployment(self) -> None:
        for key in ("state", "deployment", "interpreters"):
            self.setup.cache.pop(key, None)

    @torch.no_grad()
    def program(self, graph: Graph, passes: tuple[str, ...], probes: bool = False) -> Program:
        program = Lowering(self.deployment(), self.bound(graph), passes).program(
            type(self.model).__name__, probes
        )
        axes = {
            graph[node].sizes[axis]: name
            for node, dynamic in reversed(list(zip(self.graph.inputs, self.axes, strict=True)))
            for axis, name in dynamic.items()
            if node in graph.nodes
            and axis < graph[node].rank
            and isinstance(graph[node].sizes[axis], str)
        }
        program = replace(program, axes=axes)
        return program.pruned() if self.setup.variants.outputs else program

    def interpreter(self, graph: Graph, *passes: str) -> Interpreter:
        """What `eval()` runs for this graph, after any further passes."""
        self.deployment()
        if (key := (id(graph), passes)) not in (known := self.setup.cache["interpreters"]):
            # The graph is kept too, so that no other takes its id.
            known[key] = graph, Interpreter(self.program(graph, self.passes + passes))
        return known[key][1]

    def run(self, call: Call) -> list[Any]:
        return self.interpreter(self.graph_for(call)).run(call.tensors)

    @contextmanager
    def intercepted(self, run: GraphFunction) -> Iterator[None]:
        """Send every call to `run` with the eval graph, whatever mode the caller sets."""
        modes = {module: module.training for module in self._owner.modules()}
        self._owner.eval()
        self.setup.intercept = run
        state = {path: state_of(self.model, path) for path in self.example.state}
        try:
            with torch.no_grad():
                yield
        finally:
            self.setup.intercept = None
            for path, value in state.items():
                set_buffer(self.model, path, value)
            self._owner.train(modes[self._owner])
            for module, mode in modes.items():
                module.training = mode
