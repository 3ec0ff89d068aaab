"""One call of the user's model, in a form that does not depend on how it was spelt."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from bittrue.capture.cuts import Cut
from bittrue.capture.hooks import tapped
from bittrue.capture.packing import packed, padded
from bittrue.capture.streaming import NEXT, carrying, input_name
from bittrue.capture.structure import flatten, unflatten
from bittrue.errors import QuantizationError
from bittrue.ir.values import as_pairs

# For each tensor of a call, its dynamic axes and their names.
DynamicAxes = list[dict[int, str]]
BATCH = "batch"


def is_several(value: Any) -> bool:
    return isinstance(value, tuple | list) and not isinstance(value, PackedSequence)


@dataclass(frozen=True)
class Call:
    tensors: list[Tensor]
    names: list[str]
    template: dict[str, Any]  # by parameter name, with a slot for each tensor
    positional: list[str]  # the parameters that are not passed by keyword; `*name` is spread
    cut: Cut | None = None  # if it is a call of only that part of the model
    state: tuple[str, ...] = ()  # the buffers that the last tensors stand for
    taps: tuple[str, ...] = ()  # modules whose calls are returned too
    fixed: dict[str, list[int]] = field(default_factory=dict)  # inputs that choose a file's branch

    @classmethod
    def of(cls, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        signature = inspect.signature(model.forward)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise QuantizationError(
                f"These inputs do not fit {type(model).__name__}.forward"
                f"({', '.join(signature.parameters)}): {error}. Pass a tensor, a tuple of "
                "positional inputs, or a dict of keyword inputs."
            ) from None
        named: dict[str, Any] = {}
        positional: list[str] = []
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind == parameter.VAR_KEYWORD:
                named.update(sorted(value.items()))
            elif parameter.kind == parameter.VAR_POSITIONAL:
                positional = [*named, f"*{name}"]
                named[name] = value
            else:
                named[name] = value
                # Forward hooks expect the leading inputs by position.
                leading = list(signature.parameters)[: len(named)] == list(named)
                required = parameter.default is parameter.empty
                keyword = parameter.kind == parameter.KEYWORD_ONLY
                if parameter.kind == parameter.POSITIONAL_ONLY or (
                    leading and required and not keyword
                ):
                    positional.append(name)
        return cls(*flatten(padded(named)), positional)

    @classmethod
    def from_example(cls, model: nn.Module, example: Any) -> "Call":
        if isinstance(example, Mapping):
            call = cls.of(model, (), example)
        else:
            call = cls.of(model, example if is_several(example) else (example,), {})
        if not call.tensors:
            raise QuantizationError(
                f"The example input ({type(example).__name__}) holds no tensor. Pass what you "
                "would pass to the model: a tensor, a tuple or a dict."
            )
        return call

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        kwargs = dict(packed(unflatten(self.template, self.tensors)))
        args: list[Any] = []
        for name in self.positional:
            args += kwargs.pop(name[1:]) if name.startswith("*") else [kwargs.pop(name)]
        return args, kwargs

    def run(self, model: nn.Module) -> Any:
        args, kwargs = self.arguments()
        state = self.tensors[len(self.tensors) - len(self.state) :]
        with tapped(model, self.taps) as events, carrying(model, self.state, state) as after:
            result = self.cut.run(model, args, kwargs) if self.cut else model(*args, **kwargs)
        result = {"": padded(result), NEXT: after} if self.state else padded(result)
        return (result, events) if self.taps else result

    def with_state(self, paths: tuple[str, ...], values: Sequence[Tensor]) -> "Call":
        own = len(self.tensors) - len(self.state)
        names = [*self.names[:own], *map(input_name, paths)]
        return replace(self, tensors=[*self.tensors[:own], *values], names=names, state=paths)

    def fresh(self) -> "Call":
        """With copies of its tensors, which the model may write into."""
        return self.with_tensors([tensor.detach().clone() for tensor in self.tensors])

    def varied(self) -> "Call":
        """With other values, which are likely to be valid too."""

        def other(x: Tensor) -> Tensor:
            x = x.detach().flatten().roll(1).view(x.shape)
            return x * 0.75 + 0.125 if x.is_floating_point() else x

        return self.with_tensors(list(map(other, self.tensors))).with_fixed_values()

    def arrays(self) -> list[np.ndarray]:
        """A complex tensor is given as pairs of real numbers, as a file takes it."""
        return [as_pairs(tensor.detach().cpu()).contiguous().numpy() for tensor in self.tensors]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        return replace(self, tensors=list(tensors))

    def to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "Call":
        """`dtype` applies to the floating-point tensors."""
        return self.with_tensors(
            [t.to(device, dtype if t.is_floating_point() else t.dtype) for t in self.tensors]
        )

    def resized(self, axes: DynamicAxes, sizes: Mapping[str, int]) -> "Call":
        """Fresh copies of the tensors, cut or repeated so that the named axes have `sizes`."""
        tensors = []
        for tensor, dynamic in zip(self.tensors, axes, strict=True):
            for axis, name in dynamic.items():
                if name in sizes:
                    index = torch.arange(sizes[name], device=tensor.device) % tensor.shape[axis]
                    tensor = tensor.index_select(axis, index)
            tensors.append(tensor.detach().clone(memory_format=torch.contiguous_format))
        return self.with_tensors(tensors)

    def filled(self, device: torch.device) -> "Call":
        """Inputs of the same shapes and types, for work that does not depend on their values."""
        pairs = zip(self.names, self.tensors, strict=True)
        made_up = [stand_in(name, x.shape, x.dtype).to(device) for name, x in pairs]
        return self.with_tensors(made_up).with_fixed_values()

    def with_fixed_values(self) -> "Call":
        pairs = zip(self.names, self.tensors, strict=True)
        return self.with_tensors(
            [x.new_tensor(self.fixed[n]).view(x.shape) if n in self.fixed else x for n, x in pairs]
        )

    def sizes(self, axes: DynamicAxes) -> dict[str, int]:
        pairs = zip(self.tensors, axes, strict=True)
        return {name: t.shape[axis] for t, dynamic in pairs for axis, name in dynamic.items()}


def stand_in(name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return torch.full(shape, "mask" in name or "len" in name, dtype=dtype)


def dynamic_axes(call: Call, dynamic_shapes: Any = None) -> DynamicAxes:
    """The batch axes, and those that a `torch.export` specification marks."""
    batch = next((len(t) for t in call.tensors if t.dim()), None)
    axes: DynamicAxes = [{0: BATCH} if t.dim() and len(t) == batch else {} for t in call.tensors]
    if dynamic_shapes is None:
        return axes
    try:
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):
            for index, tensor in enumerate(call.tensors):
                _mark(call, index, dynamic_shapes[tensor], axes)
        else:
            _walk(call, call.template, _by_name(call, dynamic_shapes), axes)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise QuantizationError(
            f"dynamic_shapes does not match the inputs {', '.join(call.template)} ({error!r}). "
            f"Write it as for torch.export, such as {{{call.names[0]!r}: {{1: Dim('length')}}}}."
        ) from None
    return axes


def _by_name(call: Call, spec: Any) -> Mapping[str, Any]:
    if isinstance(spec, Mapping):
        return spec
    names = list(call.template)
    spread = next((name[1:] for name in call.positional if name.startswith("*")), None)
    if spread is not None and not (
        len(spec) == len(names) and _is_nested(spec[names.index(spread)])
    ):
        start = names.index(spread)
        stop = start + len(call.template[spread])
        spec = [*spec[:start], spec[start:stop], *spec[stop:]]
    return dict(zip(names, spec, strict=True))


def _is_nested(spec: Any) -> bool:
    return isinstance(spec, list | tuple) and any(isinstance(s, dict | list | tuple) for s in spec)


def _walk(call: Call, template: Any, spec: Any, axes: DynamicAxes) -> None:
    if spec is None:
        return
    if not isinstance(template, Mapping | list | tuple):
        _mark(call, template.index, spec, axes)
        return
    for key, item in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
        _walk(call, template[key], item, axes)


def _mark(call: Call, index: int, spec: Any, axes: DynamicAxes) -> None:
    tensor = call.tensors[index]
    for given, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec or ()):
        axis = range(tensor.dim())[given]
        if dim is torch.export.Dim.STATIC or isinstance(dim, int):
            axes[index].pop(axis, None)
        elif dim is not None and axis not in axes[index]:
            # Unnamed axes of one size are taken to vary together when the capture is tried out.
            axes[index][axis] = getattr(dim, "__name__", f"axis{axis}_{tensor.shape[axis]}")
