"""`reestimate_batch_norm`: running statistics that describe the final quantized network."""

from typing import Any

import torch

from bittrue import torch_private
from bittrue.errors import QuantizationError
from bittrue.model import batches
from bittrue.model.quantized_model import QuantizedModel, unwrap
from bittrue.model.variants import Variants
from bittrue.quantized.graph import QuantGraph
from bittrue.training.guard import is_distributed
from bittrue.training.program import TrainingProgram
from bittrue.training.run import TrainingRun, TrainingSettings


@torch.no_grad()
def reestimate_batch_norm(qmodel: QuantizedModel, data: Any) -> None:
    """Replace each running mean and variance by its average over the batches of `data`.

    Dropout is off, and no weight or range changes. Under `torch.distributed` every rank must call
    this, and all get the same result.
    """
    qmodel = unwrap(qmodel, "reestimate_batch_norm")
    qmodel.simulation.require_calibration("Re-estimating batch norm")
    norms = [
        m
        for m in qmodel.model.modules()
        if isinstance(m, torch_private.BatchNorm) and m.track_running_stats
    ]
    if not norms:
        return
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
                raise QuantizationError(
                    f"Batch {index} gives NaN or infinite statistics. Nothing was changed. Remove "
                    "it."
                )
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
    count = torch.tensor(float(rows), device=qmodel.simulation.device)
    for total in (*sums, count) if is_distributed() else ():
        torch.distributed.all_reduce(total)
    if not count:
        raise batches.no_data("batch-norm")
    for buffer, total in zip(buffers, sums, strict=True):
        if buffer.is_floating_point():
            buffer.copy_(total / count)
