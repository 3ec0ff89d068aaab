"""Finding the buffers of a streaming model: those that one call writes and the next one reads."""

from contextlib import suppress

from torch import Tensor, nn

from bittrue import torch_private
from bittrue.capture.calls import Call
from bittrue.capture.checking import isolated
from bittrue.capture.structure import flatten
from bittrue.capture.tracing import eval_copy
from bittrue.errors import QuantizationError

_CALLS = 4  # a state may take a few to reach the output, as in a delay line


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    return {path: buffer.clone() for path, buffer in model.named_buffers()}


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a != a)).all())


def with_state(model: nn.Module, call: Call) -> Call:
    """The call itself, if the model keeps no state in eval mode."""
    if next(model.buffers(), None) is None:
        return call
    found: dict[str, tuple[Tensor, Tensor]] = {}
    with isolated(call.tensors[0].device), suppress(Exception):  # the capture reports a failure
        found = _changing(eval_copy(model, watchers=True), call)
    own = dict(model.named_buffers())
    for path, (before, after) in found.items():
        if path not in own or not own[path].shape == before.shape == after.shape:
            start = tuple(own[path].shape) if path in own else None
            raise QuantizationError(
                f"The buffer {path!r} carries state from one call to the next, and goes from "
                f"{start} to the shape {tuple(after.shape)}. A file's state has one shape. Start "
                "it as zeros of its full size, for the example's batch."
            )
    values = [own[path].detach().clone() for path in found]
    return call.with_state(tuple(found), values).to(call.tensors[0].device) if found else call


def _changing(scratch: nn.Module, call: Call) -> dict[str, tuple[Tensor, Tensor]]:
    """Their values after a first call and after a second. A cache has the same after both."""
    start = _buffers(scratch)
    marks = [(buffer, torch_private.version_of(buffer)) for buffer in scratch.buffers()]
    call.fresh().run(scratch)
    first = _buffers(scratch)
    untouched = first.keys() == start.keys() and all(
        new is old and torch_private.version_of(new) == version and _same(first[p], start[p])
        for (p, new), (old, version) in zip(scratch.named_buffers(), marks, strict=True)
    )
    if untouched:
        return {}
    call.varied().run(scratch)
    second = _buffers(scratch)
    found = {p: (first[p], second[p]) for p in first if not _same(first[p], second[p])}
    results = [flatten(call.fresh().run(scratch))[0] for _ in range(_CALLS if found else 0)]
    read = any(not all(map(_same, results[0], later)) for later in results[1:])
    return found if read else {}
