"""Keeping NaN and infinity out of everything that outlives a training step."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bittrue.capture.execution import FloatRun, state_of
from bittrue.capture.graph import Graph, Node
from bittrue.errors import QuantizationWarning
from bittrue.simulation.deployment import check_parameters
from bittrue.simulation.training_run import TrainingRun


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class _Search(FloatRun):
    """Remembers, for each value that is not finite, the node where that began."""

    def __init__(self, graph: Graph, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        super().__init__(graph, model, inputs)
        self.origins: dict[str, tuple[str, str]] = {}

    def result(self, node: Node, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and not value.isfinite().all():
            what = "NaN" if value.isnan().any() else "infinity"
            earlier = [self.origins[name] for name in node.inputs if name in self.origins]
            # Minus infinity is how masks are written, so a NaN's own history comes first.
            self.origins[node.name] = min(
                earlier, key=lambda o: o[1] != "NaN", default=(node.name, what)
            )
        return value


def explain_nonfinite(
    graph: Graph, model: nn.Module, inputs: Sequence[Tensor], noticed: str
) -> str:
    """Finish the sentence "This batch ...", given the node at which the trouble was noticed."""
    search = _Search(graph, model, [tensor.detach() for tensor in inputs])
    with torch.no_grad():
        search.run()
    name, what = search.origins.get(noticed, (noticed, "NaN or infinity"))
    if name not in graph.inputs:
        return f"makes {name!r} produce {what} (its input is finite)"
    readers = [node.name for node in graph.users[name]]
    layer = next((n.name for n in graph if n.name in search.origins and "weight" in n.args), None)
    first = layer or next(iter(readers), None)
    return f"has {what} in the input {name!r}" + (
        f", which reaches {first!r} first" if first else ""
    )


class _Void(torch.autograd.Function):
    """NaN going forward, and a gradient of zero for everything going back."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, *sources: Tensor) -> Tensor:
        ctx.sources = [(s.shape, s.dtype, s.device) for s in sources]
        return torch.full_like(like, torch.nan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.zeros(shape, dtype=t, device=d) for shape, t, d in ctx.sources)


def _drop_nan_gradient(grad: Tensor | None) -> Tensor | None:
    # Infinity passes, because GradScaler must see it to lower its scale.
    if grad is None or not grad.isnan().any():
        return grad
    warnings.warn(
        "The loss has a NaN gradient although the model's output is finite, so this batch's "
        "gradient is dropped. Check the targets and the loss function.",
        QuantizationWarning,
        stacklevel=2,
    )
    return torch.zeros_like(grad)


def train_step(run: TrainingRun, inputs: Sequence[Tensor]) -> list[Any]:
    """Run one training batch. If it turns out not to be finite, undo it."""
    graph, model, quantizers, guarded = run.graph, run.model, run.quantizers, run.settings.guard
    paths = {
        graph[n].args["path"]
        for node in graph
        if node.impure
        for n in node.inputs
        if graph[n].op == "state"
    }
    buffers = [
        t.data
        for path in paths
        if guarded and not isinstance(t := state_of(model, path), nn.Parameter)
    ]
    saved = [buffer.clone() for buffer in buffers]
    outputs = run.run()
    floats = {
        i: y for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.is_floating_point()
    }
    noticed = _first_nonfinite(run, floats) if guarded else None
    reach = run.grid_reach().nan_to_num(0.0, 0.0, 0.0) * (noticed is None)
    if is_distributed():
        dist.all_reduce(reach, dist.ReduceOp.MAX)
    quantizers.follow(reach, run.program.slack.to(reach.device))
    if noticed is None:
        for y in floats.values():
            if guarded and y.grad_fn is not None:
                y.register_hook(_drop_nan_gradient)
        return outputs

    def restore() -> None:
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.copy_(value)

    restore()
    check_parameters(model, graph)
    try:
        cause = explain_nonfinite(graph, model, inputs, noticed)
    finally:
        restore()
    warnings.warn(
        f"A training batch {cause}. Its output is NaN and its gradients are zero; ranges and "
        "batch-norm statistics are as before. If this recurs, check the data and that layer.",
        QuantizationWarning,
        stacklevel=2,
    )
    sources = [
        t for t in (*model.parameters(), *quantizers.parameters(), *inputs) if t.requires_grad
    ]
    return [_Void.apply(y.detach(), *sources) if i in floats else y for i, y in enumerate(outputs)]


def _first_nonfinite(run: TrainingRun, outputs: dict[int, Tensor]) -> str | None:
    sites = list(run.program.sites)
    checks = [(sites[index], reach) for index, reach in run.reach]
    checks += [(run.graph.outputs[0], reach) for reach in run.weight_reach]
    for index, y in outputs.items():  # a model may return minus infinity on purpose
        checks.append(
            (run.graph.outputs[index], torch.where(y.isnan().any(), torch.nan, 0.0).expand(2))
        )
    if not checks:
        return None
    finite = torch.stack([values for _, values in checks]).isfinite().all(1).tolist()
    return None if all(finite) else checks[finite.index(False)][0]
