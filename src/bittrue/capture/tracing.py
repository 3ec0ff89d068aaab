"""Tracing one call of a module with `torch.export`."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from bittrue import torch_private
from bittrue.capture.calls import Call, DynamicAxes
from bittrue.capture.hooks import copy_with_hooks
from bittrue.capture.imported import Imported
from bittrue.capture.lowering import Lowering
from bittrue.capture.naming import name_nodes, unique
from bittrue.capture.passed import stand_ins_for, standing_in, without_stand_ins
from bittrue.capture.recurrent_modules import recurrences_as_nodes
from bittrue.capture.sources import source_of_error
from bittrue.capture.structure import flatten
from bittrue.errors import QuantizationError, first_line
from bittrue.exclusion import quiet
from bittrue.graph.nodes import Graph, Node, probes_in
from bittrue.graph.rewrites import CUMULATIVE
from bittrue.ir.values import Ref


def copy_module(
    model: nn.Module, share_parameters: bool = False, watchers: bool = False
) -> nn.Module:
    """Without `watchers`, the copy lacks the hooks that are no part of the model."""
    memo: dict[int, Any] = {id(p): p for p in model.parameters()} if share_parameters else {}
    for module in model.modules():
        # Hooks, as of weight norm and pruning, leave computed tensors, which deepcopy refuses.
        for value in torch_private.tree_leaves([v for v in vars(module).values() if _holds(v)]):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    try:
        return copy_with_hooks(model, memo, watchers)
    except Exception as error:
        raise QuantizationError(
            f"{type(model).__name__} cannot be copied ({first_line(error)}). bittrue works on a "
            "copy, so remove the attribute that deepcopy refuses."
        ) from error


def _holds(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple | dict) and bool(value))


def eval_copy(model: nn.Module, watchers: bool = False) -> nn.Module:
    """A float32 copy in eval mode, to be traced. It shares the parameters where it can."""
    wide = all(p.dtype == torch.float32 for p in model.parameters())
    scratch = copy_module(model, wide, watchers)
    scratch = scratch if wide else scratch.float()
    for module in scratch.modules():
        module.training = False
    return scratch


def _symbolic_len(model: nn.Module) -> Any:
    """Python makes `len(x)` an int, which would fix the batch.

    PyTorch has no hook for this. It replaces `min` and `max` while it traces, and so does this.
    Only the files of the model's classes see the change: a free size adds nodes, which would
    rename the layers that stored states and overrides refer to.
    """
    plain, scopes = len, set()
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        if kind.__module__.partition(".")[0] not in ("torch", "builtins"):
            home = getattr(sys.modules.get(kind.__module__), "__dict__", None)
            scopes.add(id(getattr(vars(kind).get("forward"), "__globals__", home)))

    def length(x: Any, /) -> Any:
        free = issubclass(type(x), Tensor) and id(sys._getframe(1).f_globals) in scopes
        return x.shape[0] if free and x.dim() else plain(x)

    return mock.patch("builtins.len", length)


@contextlib.contextmanager
def _fixed_momenta(model: nn.Module) -> Iterator[None]:
    """`momentum=None` reads a counter into Python. The lowering puts that back for this mark."""
    norms = [
        module
        for module in model.modules()
        if isinstance(module, torch_private.BatchNorm)
        and module.momentum is None
        and module.training
        and module.track_running_stats
    ]
    try:
        for norm in norms:
            norm.momentum = CUMULATIVE
        yield
    finally:
        for norm in norms:
            norm.momentum = None


class _Flat(nn.Module):
    """Tensors in and out, so that the exporter never meets the user's containers."""

    def __init__(self, model: nn.Module, call: Call, seen: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.count = model, len(call.tensors)
        self.call = lambda tensors: call.with_tensors(tensors)
        self.note = seen.update

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        own, stand_ins = tensors[: self.count], tensors[self.count :]
        with (
            recurrences_as_nodes(self.model),
            _symbolic_len(self.model),
            standing_in(self.model, stand_ins),
        ):
            result = self.call(own).run(self.model)
        leaves, names, template = flatten(result, (Tensor, torch.SymInt))
        self.note(names=names, template=template)
        return leaves


def trace(traced: nn.Module, owner: nn.Module, call: Call, axes: DynamicAxes) -> Graph:
    """Capture `traced`, a scratch copy of `owner` that has already run this call once."""
    seen: dict[str, Any] = {}
    stand_ins = stand_ins_for(traced, call.tensors[0].device)
    free = *axes, *(range(x.dim()) for x in stand_ins)
    shapes = [dict.fromkeys(dynamic, torch.export.Dim.AUTO) for dynamic in free]
    try:
        with (
            quiet(),
            torch_private.precision_untouched(),
            _fixed_momenta(traced),
            torch.enable_grad(),
        ):
            program = _exported(_Flat(traced, call, seen), [*call.tensors, *stand_ins], shapes)
    except Exception as error:
        raise _explain(error, traced) from error
    training = any(module.training for module in traced.modules())
    lowering = Lowering(training)
    inputs, outputs = lowering.lower(program, traced, _caches(traced, owner, training))
    if not outputs or not all(isinstance(output, Ref) for output in outputs):
        raise QuantizationError(
            f"{type(owner).__name__}.forward returns no tensor, or none that can be followed. "
            "Return tensors, alone or in tuples, lists, dicts or dataclasses."
        )
    nodes, count = lowering.builder.nodes, len(call.tensors)
    nodes, inputs = without_stand_ins(nodes, inputs[count:]) if stand_ins else nodes, inputs[:count]
    taken = set(call.names)
    names = [f"output_{n}" if n[:1].isdigit() else n or "output" for n in seen["names"]]
    names = owner.output_names if isinstance(owner, Imported) else names
    graph = Graph(
        _needed(nodes, outputs, training),
        [ref.name for ref in inputs],
        [ref.name for ref in outputs],
        [unique(name, taken) for name in names],
        seen["template"],
        _guards(program),
    )
    return name_nodes(graph, owner, call.names)


def _exported(module: nn.Module, tensors: list[Tensor], shapes: list[Any]) -> Any:
    export = partial(
        torch.export.export, module, (tensors,), dynamic_shapes=(shapes,), strict=False
    )
    try:
        return export()
    except NotImplementedError:
        # It cannot solve for the sizes at which a halved and doubled map meets its skip
        # connection. Only its messages need the solution; the graph keeps the condition as a guard.
        with mock.patch(torch_private.SOLVE_SIZES):
            return export()


def _caches(traced: nn.Module, owner: nn.Module, training: bool) -> set[str]:
    """Buffers that running the model made or replaced."""
    owned = dict(owner.named_buffers(remove_duplicate=False))
    return {
        path
        for path, buffer in traced.named_buffers(remove_duplicate=False)
        if path not in owned
        or owned[path].shape != buffer.shape
        or not (training or torch.allclose(owned[path], buffer, 0, 0, equal_nan=True))
    }


def _needed(nodes: dict[str, Node], outputs: list[Ref], training: bool) -> dict[str, Node]:
    live = {ref.name for ref in outputs}
    for node in reversed(nodes.values()):
        if node.name in live or node.op == "input" or (node.impure and training):
            live.update([node.name, *node.inputs])
    live |= {
        n for n, (within, _) in probes_in(nodes).items() if within in live and nodes[n].rank > 1
    }
    return {name: node for name, node in nodes.items() if name in live}


def _guards(program: Any) -> list[Any]:
    for node in program.graph.nodes:
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, torch.SymInt):
                env: Any = size.node.shape_env
                return list(dict.fromkeys(env.replace(guard.expr) for guard in env.guards))
    return []


def _explain(error: Exception, model: nn.Module) -> QuantizationError:
    place = source_of_error(error) or f"{type(model).__name__}.forward"
    kind = type(error).__name__
    if "DataDependent" in kind or "data-dependent" in str(error):
        cause = "branches on a tensor's values, or turns one into a Python number"
        if any(module.training for module in model.modules()):
            cause += " while training (as LayerDrop does)"
        return QuantizationError(
            f"{place} {cause}, so the model has no fixed graph. Use torch.where there, or "
            "quantize the submodules before and after it separately and keep the branch in Python."
        )
    return QuantizationError(
        f"{place} cannot be captured as a graph ({first_line(error)}). Rewrite that line with "
        "tensor operations, or quantize the submodules around it separately."
    )
