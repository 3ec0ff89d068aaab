"""Showing each batch to the hooks that watch a model's layers."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bittrue import torch_private
from bittrue.capture.calls import Call
from bittrue.capture.hooks import Event, Part, changes, is_users, watched_paths, watches
from bittrue.capture.structure import unflatten
from bittrue.errors import QuantizationError
from bittrue.execution import Values
from bittrue.graph.float_run import FloatRun
from bittrue.graph.nodes import Node
from bittrue.ir.program import Stage
from bittrue.planning import Kind


def taps_of(model: nn.Module, call: Call) -> tuple[str, ...]:
    """The watched modules that the graph stands for. A cut model runs the others itself."""
    paths, cut = watched_paths(model), call.cut
    inside = tuple(f"{path}." for path in cut.calls) if cut else ("",)
    return tuple(path for path in paths if f"{path}.".startswith(inside))


def fire(model: nn.Module, events: Sequence[Event]) -> None:
    for path, args, kwargs, *result in events:
        module, side = model.get_submodule(path), len(result)
        for key, hook in list(torch_private.forward_hooks(module)[side].items()):
            named = [kwargs] * (key in torch_private.hooks_with_keywords(module)[side])
            if watches(hook) and changes(hook, module, args, *named, *result)[0]:
                raise QuantizationError(
                    f"A forward hook of {path or 'the model'!r} changes a tensor, which it did not "
                    "when the model was prepared, so no file would do the same. Remove the hook, "
                    "or prepare the model afresh: bittrue.prepare(qmodel.model, example)."
                )


def refuse_backward_hooks(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if any(any(map(is_users, t.values())) for t in torch_private.backward_hooks(module)):
            raise QuantizationError(
                f"The backward hook of {path or 'the model'!r} would not be called, since the "
                "layers run as one graph. Remove it; in a forward hook, call register_hook on the "
                "output instead."
            )


def unwatched(module: nn.Module) -> nn.Module:
    """A view of the module without the hooks that watch it or its children."""
    if not watched_paths(module):
        return module
    view, children = copy.copy(module), torch_private.children_of(module)
    torch_private.set_children(
        view, {n: c if c is None else unwatched(c) for n, c in children.items()}
    )
    for name, table in zip(
        torch_private.FORWARD_HOOKS, torch_private.forward_hooks(module), strict=True
    ):
        vars(view)[name] = {
            k: h for k, h in table.items() if isinstance(h, Part) or not is_users(h)
        }
    return view


def deployed_events(simulation: Any, call: Call, tapped: Call) -> tuple[list[Any], list[Event]]:
    """The outputs of `eval()`, and what the watched modules take and give in it."""
    plan, graph = simulation.plan, simulation.graph_for(call)
    steps = {s.name: s for s in plan.steps if s.kind is not Kind.QUANTIZE}
    deployed: dict[str, Tensor] = {}

    def from_device(node: Node, value: Any) -> Any:
        """The device's value of each tensor that has one. The others are computed from those."""
        found = deployed.get(node.name)
        return found if found is not None and found.shape == value.shape else value

    replay = FloatRun(simulation.graph_for(tapped), simulation.model, call.tensors, tap=from_device)

    def tap(stage: Stage, values: Values) -> None:
        if (
            (step := steps.get(stage.name))
            and step.kind is not Kind.FLOAT
            and stage.output.is_float
        ):
            real = values.real(stage.output).to(replay.device)
            key = step.grid and plan.scaling_of(step.output)
            if key and (factors := simulation.quantizers.factors(key)):
                gain, shift = (plan.scalings[key].shaped(f, real.dim()) for f in factors)
                real = real / gain + shift
            deployed[step.output] = real.clone()

    outputs = simulation.interpreter(graph).run(call.tensors, tap)
    with torch.no_grad():
        return outputs, unflatten(replay.graph.result, replay.run())[1]
