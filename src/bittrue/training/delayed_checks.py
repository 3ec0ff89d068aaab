"""What the guard needs on a GPU, where asking whether a batch was finite would stall the host."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bittrue import torch_private
from bittrue.graph.float_run import FloatRun
from bittrue.graph.nodes import Node

# Gradients are released in parts of this size, so that DDP can send one while the next is computed.
_PART_BYTES = 25 * 2**20
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def defers(device: torch.device) -> bool:
    return device.type == "cuda"


class Reports:
    """Checks whose results are on their way to the host."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Any, Tensor, Callable[[int], None]]] = deque()

    def __reduce__(self) -> Any:
        return Reports, ()

    def expect(self, passed: Tensor, report: Callable[[int], None]) -> None:
        """`report` is given the index of the first check that failed, if any did."""
        event, on_host = None, passed
        if passed.is_cuda:
            on_host = torch.empty_like(passed, device="cpu", pin_memory=True)
            on_host.copy_(passed, non_blocking=True)
            event = torch.cuda.current_stream(passed.device).record_event()
        self._pending.append((event, on_host, report))

    def settle(self, wait: bool) -> None:
        while self._pending and (
            wait or self._pending[0][0] is None or self._pending[0][0].query()
        ):
            event, passed, report = self._pending.popleft()
            if event is not None and wait:
                event.synchronize()
            if not passed.all():
                report(passed.tolist().index(False))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, verdict: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.verdict = verdict
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (sound,), present = ctx.verdict, [grad for grad in grads if grad is not None]
        if any(grad.is_sparse for grad in present):
            kept = [(g * sound).nan_to_num() if g.is_sparse else g.where(sound, 0) for g in present]
        elif torch.is_grad_enabled() or len({grad.dtype for grad in present}) != 1:
            kept = [grad.where(sound, 0) for grad in present]
        else:
            # Zero times NaN is NaN, but zero times its bits is zero.
            bits = _INTEGERS[present[0].element_size()]
            products = torch_private.multiply_each(
                [grad.view(bits) for grad in present], sound.to(bits)
            )
            kept = [product.view(present[0].dtype) for product in products]
        results = iter(kept)
        return None, *(None if grad is None else next(results) for grad in grads)


class GradientGate:
    """Zeroes the gradients of a run's parameters and inputs if the batch proves not finite."""

    def __init__(self, run: FloatRun) -> None:
        self._values, self._verdict = run.values, list[Tensor]()
        reads = (name for node in run.graph for name in node.inputs)
        leaves = [name for name in dict.fromkeys(reads) if run.graph[name].op in ("state", "input")]
        self._waiting = dict.fromkeys(leaves)  # in the order of their first use

    def __call__(self, node: Node) -> None:
        """Call it before each node is computed."""
        while any(name in self._waiting for name in node.inputs):
            part, size = [], 0
            for name in [name for name in self._waiting if name in self._values]:
                value = self._values[name]
                del self._waiting[name]
                if value.requires_grad:
                    part.append(name)
                    if (size := size + value.nbytes) > _PART_BYTES:
                        break
            if part:
                gated = _Gate.apply(self._verdict, *(self._values[name] for name in part))
                self._values.update(zip(part, gated, strict=True))

    def decide(self, sound: Tensor) -> None:
        self._verdict.append(sound)
