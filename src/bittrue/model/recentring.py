"""Moving a trained batch norm to the statistics of new data, with no change in what it computes.

Batches' own statistics differ from the running ones if the data is augmented otherwise than it was
in float training, and they undo fitted biases and rounding. Either can cost many points at once.
Gamma and beta can take up the difference, and training then starts from the model that `eval()` is.
"""

import enum
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bittrue.capture.calls import Call
from bittrue.errors import QuantizationError
from bittrue.graph.float_run import FloatRun, state_of
from bittrue.graph.nodes import Node
from bittrue.model.simulation import Simulation
from bittrue.model.variants import float_type
from bittrue.numerics.fused_norm import mean_and_variance
from bittrue.training.guard import is_distributed
from bittrue.training.run import TrainingRun, TrainingSettings

_ROWS, _MOST_BATCHES = 512, 32  # that the new statistics are an average of
# Running statistics that are further from a batch's say nothing of it, as at a random start.
_FAR_MEAN, _FAR_SPREAD = 0.5, 0.25  # in standard deviations, and as their logarithm
_PARTS = "running_mean", "running_var", "weight", "bias"


class Source(enum.IntEnum):
    """Whose statistics are taken. These numbers are stored."""

    UNDECIDED = 0
    FLOAT = 1  # so that batch statistics still correct what rounding has shifted
    QUANTIZED = 2  # since those shifts have been corrected, or trained for
    NONE = 3


@dataclass(frozen=True)
class Norm:
    """A batch norm's own tensors. `seen` is (2, channels): its input's mean and variance."""

    source: str  # the node that it reads
    eps: float
    mean: Tensor
    variance: Tensor
    gamma: Tensor
    beta: Tensor

    def distance(self, seen: Tensor) -> Tensor:
        """Of the median channel, for the mean and for the spread."""
        spread = (self.variance + self.eps).sqrt()
        shift, ratio = (seen[0] - self.mean) / spread, (seen[1] + self.eps).sqrt() / spread
        return torch.stack([shift.abs().median(), ratio.log().abs().median()])

    def move(self, seen: Tensor, share: float) -> None:
        old = torch.stack([self.mean, self.variance])
        mean, variance = old.lerp(seen, share)
        gain = self.gamma / (self.variance + self.eps).sqrt()
        self.beta.add_(gain * (mean - self.mean))
        self.gamma.mul_(((variance + self.eps) / (self.variance + self.eps)).sqrt())
        self.mean.copy_(mean)
        self.variance.copy_(variance)


def movable(simulation: Simulation, written: Collection[str]) -> list[Norm]:
    """Those whose running mean is among the paths `written`, in the order of execution."""
    graph, found = simulation.graph, list[tuple[Node, list[str]]]()
    if float_type(simulation.model) != torch.float32:  # gamma would be too coarse
        return []
    for node in (node for node in graph if node.op == "batch_norm"):
        parts = [graph[ref] for key in _PARTS if (ref := node.args[key])]
        paths = [part.args["path"] for part in parts if part.op == "state"]
        if len(paths) == len(_PARTS) and paths[0] in written:
            found.append((node, paths))
    uses = Counter(path for _, paths in found for path in paths)
    # Through `data`, since an earlier call's backward pass may still be to come.
    return [
        Norm(
            node.first.name, node.args["eps"], *(state_of(simulation.model, p).data for p in paths)
        )
        for node, paths in found
        if all(uses[path] == 1 for path in paths)
    ]


@torch.no_grad()
def measured(simulation: Simulation, call: Call, norms: list[Norm], source: Source) -> Tensor:
    """What they see, side by side, while all use their running statistics."""
    model, device = simulation.model, simulation.device
    seen = {norm.source: torch.stack([norm.mean, norm.variance]) for norm in norms}

    def tap(node: Node, x: Any) -> Any:
        if node.name in seen and x.numel() > x.shape[1]:
            seen[node.name] = mean_and_variance(x)
        return x

    call = replace(call, taps=()).with_tensors([x.detach() for x in call.tensors]).to(device)
    with (
        suppress(QuantizationError),  # only training takes these inputs
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        graph = simulation.graph_for(call)
        if source is Source.QUANTIZED:
            parts = simulation.training_program(graph), model, simulation.quantizers
            TrainingRun(*parts, TrainingSettings(), call.tensors, tap).run()
        else:
            FloatRun(graph, model, call.tensors, channels_last=True, tap=tap).run()
    return torch.cat([seen[norm.source] for norm in norms], 1)


def paired(norms: list[Norm], seen: Tensor) -> list[tuple[Norm, Tensor]]:
    return list(zip(norms, seen.split([len(norm.mean) for norm in norms], 1), strict=True))


def source_for(simulation: Simulation, norms: list[Norm]) -> Source:
    own = simulation.quantizers
    if not norms or not all(norm.mean.any() for norm in norms):  # they have seen no data yet
        return Source.NONE
    is_fitted = len(own.weight_offset) or own.bias_offset.any() or own.extent.any()
    return Source.QUANTIZED if is_fitted else Source.FLOAT


def are_near(norms: list[Norm], seen: Tensor) -> bool:
    """Whether their running statistics are of data like this."""
    mean, spread = torch.stack([n.distance(own) for n, own in paired(norms, seen)]).mean(0).tolist()
    return mean < _FAR_MEAN and spread < _FAR_SPREAD


def before_step(simulation: Simulation, call: Call, written: Collection[str]) -> None:
    """For each of the first batches that are normalized by their own statistics."""
    quantizers = simulation.quantizers
    if (state := quantizers.recentring_state)[0] == Source.NONE:
        return
    norms, is_first, batches = movable(simulation, written), state[0] == Source.UNDECIDED, state[1]
    source = source_for(simulation, norms) if is_first else Source(state[0])
    if source is not Source.NONE and norms:
        seen = measured(simulation, call, norms, source)
        if is_distributed():
            dist.all_reduce(seen.div_(dist.get_world_size()))
        if is_first and not seen.isfinite().all():
            return
        source = Source.NONE if is_first and not are_near(norms, seen) else source
        for norm, own in paired(norms, seen) if source is not Source.NONE else ():
            kept = own.where(seen.isfinite().all(), torch.stack([norm.mean, norm.variance]))
            norm.move(kept, 1 / (batches + 1))
    # Every rank must stop at the same batch, whatever its size.
    rows = 0 if is_distributed() or not call.tensors[0].dim() else len(call.tensors[0])
    is_done = batches + 1 >= _MOST_BATCHES or (batches + 1) * rows >= _ROWS
    quantizers.recentring_state = int(Source.NONE if is_done else source), batches + 1
