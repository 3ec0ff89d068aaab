"""Keeping NaN and infinity out of everything that outlives a training step."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bittrue import torch_private
from bittrue.errors import QuantizationWarning
from bittrue.graph.float_run import FloatRun, state_of
from bittrue.graph.nodes import Graph, Node
from bittrue.quantized.parameters import check_parameters
from bittrue.training.delayed_checks import GradientGate, Reports
from bittrue.training.program import TrainingProgram
from bittrue.training.run import TrainingRun

_FAR = 16  # times too narrow or too wide


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def explain_nonfinite(
    graph: Graph, model: nn.Module, inputs: Sequence[Tensor], noticed: str
) -> str:
    """Finish the sentence "This batch ...", given the node at which the trouble was noticed."""
    origins: dict[str, tuple[str, str]] = {}  # for each value that is not finite: where that began

    def trace(node: Node, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and not value.isfinite().all():
            own = node.name, "NaN" if value.isnan().any() else "infinity"
            earlier = [origins[name] for name in node.inputs if name in origins]
            # Minus infinity is how masks are written, so a NaN's own history comes first.
            origins[node.name] = min(earlier, key=lambda origin: origin[1] != "NaN", default=own)
        return value

    with torch.no_grad():
        FloatRun(graph, model, [tensor.detach() for tensor in inputs], tap=trace).run()
    name, what = origins.get(noticed, (noticed, "NaN or infinity"))
    if name not in graph.inputs:
        return f"makes {name!r} produce {what} (its input is finite)"
    readers = [node.name for node in graph.users[name]]
    layer = next((n.name for n in graph if n.name in origins and "weight" in n.args), None)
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


def _warn_of_gradient() -> None:
    warnings.warn(
        "The loss has a NaN gradient although the model's output is finite, so this batch's "
        "gradient is dropped. Check the targets and the loss function.",
        QuantizationWarning,
        stacklevel=2,
    )


def _drop_nan_gradient(
    reports: Reports | None, batch: Tensor, grad: Tensor | None
) -> Tensor | None:
    # Infinity passes, because GradScaler must see it to lower its scale.
    if grad is None:
        return None
    sound = ~grad.isnan().any()
    if reports is not None:
        # A batch that was not finite is reported already.
        reports.expect((sound | ~batch)[None], lambda _: _warn_of_gradient())
        return grad.where(sound, 0)
    if not sound:
        _warn_of_gradient()
    return grad if sound else torch.zeros_like(grad)


class _Statistics:
    """The buffers that a training graph writes, and their values from before."""

    def __init__(self, model: nn.Module, paths: Sequence[str]) -> None:
        self._groups: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in (state_of(model, path) for path in paths):
            if not isinstance(tensor, nn.Parameter):
                self._groups[tensor.device, tensor.dtype].append(tensor.data)
        self._saved = [torch_private.flattened(group).clone() for group in self._groups.values()]

    def restore(self, unless: Tensor | None = None) -> None:
        for group, old in zip(self._groups.values(), self._saved, strict=True):
            chosen = old if unless is None else torch_private.flattened(group).where(unless, old)
            torch_private.copy_each(group, torch_private.unflattened(chosen, group))


def _report(
    program: TrainingProgram, model: nn.Module, inputs: Sequence[Tensor], noticed: str
) -> None:
    check_parameters(model, program.graph)
    statistics = _Statistics(model, program.written)
    try:
        cause = explain_nonfinite(program.graph, model, inputs, noticed)
    finally:
        statistics.restore()
    warnings.warn(
        f"A training batch {cause}. Its output is NaN and its gradients are zero; ranges and "
        "batch-norm statistics are as before. If this recurs, check the data and that layer.",
        QuantizationWarning,
        stacklevel=2,
    )


def _shared_reach(run: TrainingRun, sound: Tensor | bool) -> Tensor:
    reach = run.grid_reach().nan_to_num(0.0, 0.0, 0.0) * sound
    if is_distributed():
        dist.all_reduce(reach, dist.ReduceOp.MAX)
    return reach


def _follow(run: TrainingRun, sound: Tensor | bool) -> None:
    run.quantizers.follow(_shared_reach(run, sound), run.slack)


@torch.no_grad()
def suit_ranges_to_batch_statistics(run: TrainingRun) -> None:
    """Mend ranges that were calibrated on running statistics far from the batches' own.

    Left so, as at a random start, each layer clips nearly everything, batch norm amplifies the
    rest, and gradients vanish or explode.
    """
    statistics, run.rounds = _Statistics(run.model, run.program.written), False
    try:
        with torch.random.fork_rng([run.device] if run.device.type == "cuda" else []):
            run.run()
    finally:
        statistics.restore()
    reach = _shared_reach(run, _checks(run, {})[1].all())
    needed, covered = reach.amax(1), run.quantizers.current_ranges().abs().amax(1)
    if ((needed > _FAR * covered) | ((needed > 0) & (covered > _FAR * needed))).any():
        run.quantizers.follow(reach, run.slack)


def train_step(
    run: TrainingRun, inputs: Sequence[Tensor], reports: Reports | None, follows: bool = True
) -> list[Any]:
    """Run one training batch. If it turns out not to be finite, undo it.

    With `reports` the device decides that by itself, and the warning comes once it has. Unless it
    `follows`, the ranges take no note of how far the batch reaches.
    """
    program, model = run.program, run.model
    if not run.settings.guard:
        outputs = run.run()
        _follow(run, True)
        return outputs
    statistics, gate = _Statistics(model, program.written), None
    if reports is not None and torch.is_grad_enabled():
        gate = run.before_node = GradientGate(run)
    outputs = run.run()
    run.before_node = None
    floats = {i: y for i, y in enumerate(outputs) if torch.is_tensor(y) and y.is_floating_point()}
    names, finite = _checks(run, floats)
    sound = finite.all()
    if follows:
        _follow(run, sound)
    if reports is not None:
        statistics.restore(unless=sound)
        if gate:
            gate.decide(sound)
        kept = [x.detach() for x in inputs]
        reports.expect(finite, lambda first: _report(program, model, kept, names[first]))
        floats = {i: y.where(sound, torch.nan) for i, y in floats.items()}
    elif not sound:
        statistics.restore()
        _report(program, model, inputs, names[finite.tolist().index(False)])
        everything = *model.parameters(), *run.quantizers.parameters(), *inputs
        sources = [tensor for tensor in everything if tensor.requires_grad]
        return [
            _Void.apply(y.detach(), *sources) if i in floats else y for i, y in enumerate(outputs)
        ]
    for y in floats.values():
        if y.grad_fn is not None:
            y.register_hook(partial(_drop_nan_gradient, reports, sound))
    return [floats.get(index, y) for index, y in enumerate(outputs)]


def _checks(run: TrainingRun, outputs: dict[int, Tensor]) -> tuple[list[str], Tensor]:
    """Places in the order of execution, and whether each was finite."""
    sites = list(run.program.sites)
    checks = [(sites[index], reach) for index, reach in run.reach]
    checks += [(run.graph.outputs[0], reach) for reach in run.weight_reach]
    finite = [torch.stack([reach for _, reach in checks]).isfinite().all(1)] if checks else []
    # A model may return minus infinity on purpose.
    finite += [~y.isnan().any()[None] for y in outputs.values()]
    names = [name for name, _ in checks] + [run.graph.outputs[index] for index in outputs]
    return names, torch.cat(finite) if finite else torch.ones(
        0, dtype=torch.bool, device=run.device
    )
