"""`reestimate_batch_norm`: running statistics that describe the final quantized network."""

from typing import Any

import torch
from torch import Tensor

from bittrue import torch_private
from bittrue.errors import QuantizationError
from bittrue.model import batches, recentring
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.model.recentring import Source
from bittrue.model.simulation import Simulation
from bittrue.model.variants import Variants
from bittrue.quantized.graph import QuantGraph
from bittrue.training.guard import is_distributed
from bittrue.training.program import TrainingProgram
from bittrue.training.run import TrainingRun, TrainingSettings

# The first norm's statistics hardly lag, so a distance beyond this is that of other data.
_OTHER_DATA = 0.06


@torch.no_grad()
def reestimate_batch_norm(qmodel: QuantizedModel, data: Any) -> None:
    """Replace each running mean and variance by its average over the batches of `data`.

    That cures statistics which lag behind training. Where the difference has another cause, such as
    data that is not augmented as in training, or rounding that was fitted to the old statistics,
    gamma and beta take it up, so that the model computes what it did.

    Dropout is off, and no other weight or range changes. Under `torch.distributed` every rank must
    call this, and all get the same result.
    """
    qmodel = unwrap(qmodel, "reestimate_batch_norm")
    qmodel.simulation.require_calibration("Re-estimating batch norm")
    norms = {
        name: m
        for name, m in qmodel.model.named_modules()
        if isinstance(m, torch_private.BatchNorm) and m.track_running_stats
    }
    if not norms:
        return
    if batches.iterate(data, "batch-norm") is data:  # it may be read twice
        data = list(data)
    own = [t for norm in norms.values() for t in (*norm.buffers(), *norm.parameters())]
    saved = [tensor.clone() for tensor in own]
    try:
        if _recentre(qmodel.simulation, list(norms), data) is not Source.QUANTIZED:
            _reestimate(qmodel, list(norms.values()), data)
    except BaseException:
        for tensor, old in zip(own, saved, strict=True):
            tensor.copy_(old)
        raise


def _not_finite(index: int) -> QuantizationError:
    return QuantizationError(
        f"Batch {index} gives NaN or infinite statistics. Nothing was changed. Remove it."
    )


def _averages(sums: list[Tensor], rows: int) -> list[Tensor]:
    count = torch.tensor(float(rows), device=sums[0].device)
    for total in (*sums, count) if is_distributed() else ():
        torch.distributed.all_reduce(total)
    if not count:
        raise batches.no_data("batch-norm")
    return [total / count for total in sums]


def _recentre(simulation: Simulation, names: list[str], data: Any) -> Source:
    norms = recentring.movable(simulation, {f"{name}.running_mean" for name in names})
    if (source := recentring.source_for(simulation, norms)) is Source.NONE:
        return source
    total, rows = norms[0].mean.new_zeros(2, sum(len(norm.mean) for norm in norms)), 0
    for index, call in enumerate(simulation.calls(batches.iterate(data, "batch-norm"), "Batch")):
        total += recentring.measured(simulation, call, norms, source) * len(call.tensors[0])
        rows += len(call.tensors[0])
        if not total.isfinite().all():
            raise _not_finite(index)
    pairs = recentring.paired(norms, seen := _averages([total], rows)[0])
    may_lag = simulation.quantizers.recentring_state[0] != Source.UNDECIDED
    is_same_data = norms[0].distance(pairs[0][1]).max() < _OTHER_DATA
    if (may_lag and is_same_data) or not recentring.are_near(norms, seen):
        return Source.NONE
    for norm, own in pairs:
        norm.move(own, 1.0)
    return source


def _reestimate(qmodel: QuantizedModel, norms: list[Any], data: Any) -> None:
    buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
    saved, modes = (
        [buffer.clone() for buffer in buffers],
        {m: m.training for m in qmodel.model.modules()},
    )
    sums, rows = [torch.zeros_like(buffer, dtype=torch.float32) for buffer in buffers], 0
    momenta = [norm.momentum for norm in norms]
    variants, programs = Variants(qmodel.simulation.setup.variants.main), {}
    try:
        for module in modes:
            module.training = module in norms
        for norm in norms:
            norm.momentum = 1.0  # so that each batch leaves its own statistics
        calls = qmodel.simulation.calls(batches.iterate(data, "batch-norm"), "Batch")
        for index, call in enumerate(calls):
            graph = variants.for_training(qmodel.model, call)
            if id(graph) not in programs:  # these graphs are not kept, and so nor are they
                bound = QuantGraph(qmodel.plan, qmodel.simulation.graph, graph)
                programs[id(graph)] = TrainingProgram(bound, qmodel.quantizers)
            TrainingRun(
                programs[id(graph)],
                qmodel.model,
                qmodel.quantizers,
                TrainingSettings(),
                call.tensors,
            ).run()
            if not all(buffer.isfinite().all() for buffer in buffers):
                raise _not_finite(index)
            rows += len(call.tensors[0])
            for total, buffer, old in zip(sums, buffers, saved, strict=True):
                total += buffer * len(call.tensors[0])
                buffer.copy_(old)
    finally:
        for buffer, old in zip(buffers, saved, strict=True):
            buffer.copy_(old)
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
        for module, mode in modes.items():
            module.training = mode
    for buffer, average in zip(buffers, _averages(sums, rows), strict=True):
        if buffer.is_floating_point():
            buffer.copy_(average)
