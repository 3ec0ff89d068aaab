"""Checking a model's own tensors, and noticing when they change."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from bittrue import torch_private
from bittrue.errors import QuantizationError
from bittrue.graph.nodes import Graph
from bittrue.numerics import kernels


def check_parameters(model: nn.Module, graph: Graph) -> None:
    """Refuse NaN in anything that the graph reads, and infinity in weights and statistics."""
    read = {node.args["path"] for node in graph if node.op == "state"}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for path, tensor in (parameters | dict(model.named_buffers(remove_duplicate=False))).items():
        if path not in read or not tensor.is_floating_point() or tensor.detach().sum().isfinite():
            continue
        strict = path in parameters or "running_" in path
        if bad := int((~tensor.isfinite() if strict else tensor.isnan()).sum()):
            raise QuantizationError(
                f"{path!r} holds {bad} NaN or infinite values, so it cannot be quantized. If "
                "training diverged, go back to an earlier checkpoint and lower the learning rate."
            )


@torch.no_grad()
def fingerprint(tensors: Iterable[Tensor]) -> list[object]:
    """Changes whenever a value does. Version counters would miss writes through `.data`."""
    marks: list[object] = []
    small: dict[object, list[Tensor]] = defaultdict(list)
    parts: list[Tensor] = []
    for tensor in tensors:
        if tensor.numel() <= kernels.BLOCK:
            small[tensor.device, tensor.dtype].append(tensor)
        elif kernels.usable(tensor) and kernels.is_dense(tensor):
            parts.append(tensor)
        else:
            parts += tensor.reshape(-1).split(2**22)  # which are converted one at a time
    for part in [*parts, *map(torch_private.flattened, small.values())]:
        if kernels.usable(values := part.float()):
            marks.append((values.stride(), kernels.checksum(kernels.memory(values).view("int32"))))
        else:
            odd = torch.arange(len(part), device=part.device) * 2 + 1
            marks.append(int((values.contiguous().view(torch.int32) * odd).sum()))
    return marks
