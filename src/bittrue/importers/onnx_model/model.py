"""The module that runs a file's nodes in order."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from bittrue.capture.imported import Imported, Input, require_fixed
from bittrue.errors import QuantizationError, first_line
from bittrue.importers.onnx_model.known import Known
from bittrue.importers.onnx_model.nodes import as_tensor
from bittrue.importers.onnx_model.operators.table import Place, Unsupported


@dataclass(frozen=True)
class Step:
    """A node. Its values are known by numbers."""

    path: str  # of its module
    kind: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    branches: tuple["Body", ...] = ()  # of an If
    last_reads: tuple[int, ...] = ()


@dataclass(frozen=True)
class Body:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def __deepcopy__(self, memo: Any) -> "Body":
        return self


class OnnxModel(Imported):
    like: Tensor  # follows the module's device and type

    def __init__(self, inputs: list[Input], output_names: list[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.inputs, self.output_names, self.stored = inputs, output_names, dtype
        self.body, self.axes = Body((), ()), {}
        self.scales_batch = False  # the file's batch is one sample, and the module's is free
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    def computed(self, *inputs: Tensor) -> Any:
        given = list(inputs)
        if self.fixed_batch is not None and given[0].shape[:1] != (self.fixed_batch,):
            raise QuantizationError(
                f"The ONNX file's nodes fix its batch size at {self.fixed_batch}, and the input "
                f"has the shape {tuple(given[0].shape)}. Give batches of that size, or export the "
                "model again with a dynamic batch."
            )
        batch = given[0].shape[0] if self.scales_batch else None
        place = Place(self.like.device, self.stored, self.like.dtype, batch)
        for index, (x, about) in enumerate(zip(given, self.inputs, strict=True)):
            if x.is_floating_point() and about.dtype.is_floating_point:
                given[index] = x if x.dtype == (own := place.dtype(about.dtype)) else x.to(own)
        values: dict[int, Any] = dict(enumerate(given))
        for index, about in (pair for pair in enumerate(self.inputs) if pair[1].name in self.fixed):
            if not torch.compiler.is_exporting():
                require_fixed(self.fixed, {about.name: given[index]})
            flag = Known.of(self.fixed[about.name], about.dtype)
            shape: Any = about.shape or ()
            values[index] = Known(flag.array.reshape(shape), about.dtype)
        results = [as_tensor(y, place) for y in self._run(self.body, values, place)]
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, body: Body, values: dict[int, Any], place: Place) -> list[Any]:
        for step in body.steps:
            inputs = [None if key is None else values[key] for key in step.inputs]
            try:
                results = attrgetter(step.path)(self)(*inputs, place=place)
                if step.branches:
                    truth = bool(getattr(results, "array", results))
                    results = self._run(step.branches[0 if truth else 1], dict(values), place)
            except Unsupported as error:
                raise unsupported("The ONNX model", [(step.path, step.kind, error)]) from None
            except (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError) as error:
                raise QuantizationError(
                    f"The ONNX node {step.path!r} ({step.kind}) fails: {first_line(error)}. Check "
                    "the inputs' shapes and types against the file's."
                ) from error
            results = results if isinstance(results, list) else [results]
            values.update(zip(step.outputs, results, strict=False))
            for key in step.last_reads:
                del values[key]
        return [values[key] for key in body.outputs]


def unsupported(place: str, problems: list[tuple[str, str, Exception]]) -> QuantizationError:
    """The first node with each problem."""
    first = {(kind, str(error)): name for name, kind, error in reversed(problems)}
    listed = "; ".join(
        f"{name!r} ({kind}) has {what}" for (kind, what), name in reversed(first.items())
    )
    return QuantizationError(
        f"{place} has nodes that bittrue cannot compute: {listed}. Cut them off with "
        "onnx.utils.extract_model, and run them in your application."
    )
