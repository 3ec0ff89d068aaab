"""A model's other methods, such as `loss`, with their calls of `forward` quantized."""

import ast
import inspect
import textwrap
import types
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bittrue.capture.calls import Call
from bittrue.capture.structure import Slot
from bittrue.errors import QuantizationError

_PRODUCTS = (
    "conv", "linear", "embedding", "matmul", "__matmul__", "addmm", "mm", "einsum", "lstm", "gru",
    "rnn", "multi_head_attention",
)  # fmt: skip


@cache
def _called(function: Any) -> frozenset[str]:
    """The methods that it calls on its own object, as far as its source shows."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return frozenset()
    own, found = next(iter(inspect.signature(function).parameters), ""), set()
    for target in (node.func for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if isinstance(target, ast.Name) and target.id == own:
            found.add("forward")
        elif isinstance(target, ast.Attribute) and ast.unparse(target.value) in (own, "super()"):
            inherited = target.attr == function.__name__ and ast.unparse(target.value) != own
            found.update([target.attr.replace("__call__", "forward")] * (not inherited))
    return frozenset(found)


def calls_forward(model: nn.Module, method: str) -> bool:
    """Directly, or through the model's other methods."""
    names = [method]
    for name in names:  # grows as it goes
        versions = (vars(kind).get(name) for kind in type(model).__mro__ if kind is not nn.Module)
        called = {c for f in versions if isinstance(f, types.FunctionType) for c in _called(f)}
        if "forward" in called:
            return True
        names += called.difference(names)
    return False


def dispatches(model: nn.Module, call: Call, example: Call) -> bool:
    """Whether `forward` takes a batch in place of the example's tensor, and calls itself with
    what that holds. Some detectors compute their loss so."""
    first, like = (next(iter(each.template.values()), None) for each in (call, example))
    return isinstance(first, Mapping) and isinstance(like, Slot) and calls_forward(model, "forward")


class _NoFloatLayers(TorchFunctionMode):
    def __init__(self, model: nn.Module, method: str) -> None:
        super().__init__()
        self._method, self._weights = method, {id(p): n for n, p in model.named_parameters()}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "").startswith(_PRODUCTS):
            given = (x for a in (*args, *(kwargs or {}).values()) for x in _listed(a))
            if found := [self._weights[id(x)] for x in given if id(x) in self._weights]:
                raise QuantizationError(
                    f"{self._method}() uses {found[0]!r} outside forward(), where it would be "
                    f"float. Call the quantized model itself and compute the rest from its result, "
                    f"or run it all in float with qmodel.model.{self._method}."
                )
        return function(*args, **kwargs or {})


def _listed(value: Any) -> Any:
    return [
        x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, Tensor)
    ]


def run_method(
    model: nn.Module, name: str, quantized: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The method runs on a twin that shares all of the model's attributes."""
    guard = _NoFloatLayers(model, name)

    def forward(_: Any, *own: Any, **named: Any) -> Any:
        guard.__exit__(None, None, None)
        try:
            return quantized(*own, **named)
        finally:
            guard.__enter__()

    kind = type(model)
    twin: Any = object.__new__(
        type(kind.__name__, (kind,), {"forward": forward, "__call__": forward})
    )
    object.__setattr__(twin, "__dict__", vars(model))
    with guard:
        return getattr(kind, name)(twin, *args, **kwargs)
