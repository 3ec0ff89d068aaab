"""The part of a model that has a fixed graph, where the rest depends on values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor, nn

from bittrue.capture.structure import flatten, unflatten
from bittrue.errors import QuantizationError

Arguments = tuple[Sequence[Any], dict[str, Any]]


class Stop(BaseException):
    """Ends a model's `forward` early. The model's own `except Exception` lets it pass."""


@dataclass(frozen=True)
class Cut:
    """A run of calls of submodules, with whatever the model computes between them."""

    calls: tuple[str, ...]  # their paths, in order
    outputs: dict[str, tuple[int, int]]  # a call, and which of its tensors the rest reads
    cause: str  # the first line that depends on values
    # If each call reads only the first one's inputs and earlier results: its arguments, with slots
    # for those. Without this, the part is the model's own `forward` up to the last call.
    wiring: tuple[Any, ...] | None = None
    listed: bool = False  # the model takes a list of images
    everything: bool = False  # the part returns each call's whole result, as training needs

    def __str__(self) -> str:
        paths = list(dict.fromkeys(self.calls))
        shown = ", ".join(map(repr, paths if len(paths) < 5 else [*paths[:2], "...", paths[-1]]))
        start = f"the input of {self.calls[0]!r}" if self.wiring else "the model's inputs"
        return (
            f"{shown} are quantized, from {start} to {', '.join(self.outputs)}. The rest runs in "
            f"float and is in no file, since {self.cause} depends on a tensor's values."
        ).replace(" are ", " is " if len(paths) == 1 else " are ", 1)

    def run(self, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`model` is a scratch copy."""
        results = (
            self._chain(model, list(args)) if self.wiring else self._start(model, args, kwargs)
        )
        if self.everything:
            return results
        return {name: flatten(results[c])[0][i] for name, (c, i) in self.outputs.items()}

    def _chain(self, model: nn.Module, tensors: list[Tensor]) -> list[Any]:
        results = []
        for path, template in zip(self.calls, self.wiring or (), strict=True):
            args, kwargs = unflatten(template, tensors)
            results.append(model.get_submodule(path)(*args, **kwargs))
            tensors += flatten(results[-1])[0]
        return results

    def _start(self, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        results: list[Any] = []

        def keep(path: str, _: Arguments, result: Any) -> None:
            self.expect(len(results), path)
            tensors, _names, template = flatten(result)  # later lines may write into them
            results.append(unflatten(template, [tensor.clone() for tensor in tensors]))

        ending = _ending(model, self.calls[-1], lambda: len(results) == len(self.calls))
        with watched(model, set(self.calls), after=keep), ending, suppress(Stop):
            model(*args, **kwargs)
        if len(results) < len(self.calls):
            self.expect(len(results), None)
        return results

    def expect(self, index: int, path: str | None) -> None:
        if path != self.calls[index]:
            raise self.differs(f"calls {repr(path) if path else 'nothing'} in place of", index)

    def differs(self, how: str, index: int) -> QuantizationError:
        return QuantizationError(
            f"On this input the model {how} {self.calls[index]!r}, unlike on the example, so its "
            "quantized part does not apply. Put that part into one submodule, and quantize that."
        )


@contextmanager
def _ending(model: nn.Module, path: str, done: Callable[[], bool]) -> Iterator[None]:
    """Raise `Stop` once a module's call returns and the work is done.

    PyTorch's tracer wraps each call, and loses its place if an exception passes through. So each
    `forward` on the way out catches it, and it is raised again outside that wrapper.
    """
    wrapped, own = nn.Module.__call__, set(model.modules())

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = wrapped(module, *args, **kwargs)
        if module in own and done():
            raise Stop
        return result

    with ExitStack() as stack:
        for depth in range(path.count(".") + 1):
            outer = model.get_submodule(".".join(path.split(".")[:depth]))
            stack.enter_context(
                mock.patch.object(outer, "forward", partial(_caught, outer.forward))
            )
        stack.enter_context(mock.patch.object(nn.Module, "__call__", call))
        yield


def _caught(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with suppress(Stop):
        return forward(*args, **kwargs)


@contextmanager
def watched(
    model: nn.Module,
    paths: set[str],
    before: Callable[[str, Arguments], None] = lambda path, arguments: None,
    after: Callable[[str, Arguments, Any], None] = lambda path, arguments, result: None,
) -> Iterator[None]:
    """Report the calls of these modules, but not those that they make of each other."""
    depth = 0

    def enter(path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal depth
        if (depth := depth + 1) == 1:
            before(path, (args, kwargs))

    def leave(path: str, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        nonlocal depth
        if (depth := depth - 1) == 0:
            after(path, (args, kwargs), result)

    with ExitStack() as stack:
        for path in paths:
            module = model.get_submodule(path)
            options: Any = {"with_kwargs": True}
            stack.enter_context(
                module.register_forward_pre_hook(partial(enter, path), prepend=True, **options)
            )
            stack.enter_context(module.register_forward_hook(partial(leave, path), **options))
        yield
