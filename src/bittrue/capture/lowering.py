"""From an exported program to nodes that are free of aliasing and in-place writes.

`run_decompositions` would do the same, but it takes batch norm and dropout apart, drops `no_grad`
and ties reshapes to the example's strides.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind

from bittrue import torch_private
from bittrue.capture.sources import source_of_trace
from bittrue.errors import QuantizationError
from bittrue.graph.nodes import Node
from bittrue.graph.rewrites import Builder, functional_form, simplify, write_back
from bittrue.ir.values import PYTHON_MODULES, Ref, map_refs

_CHECKS = ("_assert", "sym_constrain_range", "_functional_assert")


@dataclass(eq=False)
class _Value:
    """A tensor of the traced program: what it holds now, and whose memory it shares."""

    ref: Ref
    base: "_Value | None" = None
    view: Node | None = None  # how it derives from `base`; None if it is the same tensor
    version: int = 0

    @property
    def root(self) -> "_Value":
        return self if self.base is None else self.base.root


def _describe(value: Any) -> dict[str, Any]:
    def hint(size: Any) -> Any:
        if not hasattr(size, "node"):
            return size
        return 2 if size.node.hint is None else size.node.hint  # a size that depends on values

    if not isinstance(value, Tensor):
        return {"example": None if isinstance(value, list | tuple) else hint(value)}
    symbolic = [getattr(getattr(size, "node", None), "expr", size) for size in value.shape]
    shape = tuple(int(s) if isinstance(s, int) or s.is_number else str(s) for s in symbolic)
    return {"shape": shape, "dtype": value.dtype, "example": tuple(map(hint, value.shape))}


def _shares_memory(a: Any, b: Any) -> bool:
    tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return tensors and torch_private.storage_of(a) == torch_private.storage_of(b)


class Lowering:
    def __init__(self, training: bool) -> None:
        self.builder = Builder(training)

    def lower(
        self, program: Any, traced: nn.Module, stale: set[str]
    ) -> tuple[list[Ref], list[Any]]:
        """Add the program's nodes; `stale` are buffers that the owner lacks in this form."""
        inputs, values = [], []
        state: dict[int, _Value] = {}
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        for placeholder, spec in zip(
            placeholders, program.graph_signature.input_specs, strict=True
        ):
            about = _describe(placeholder.meta.get("val"))
            if spec.kind == InputKind.USER_INPUT:
                inputs.append(self.builder.add(Node("", "input", {}, **about)))
                values.append(_Value(inputs[-1]))
                continue
            path = spec.target.removeprefix("model.")
            if spec.kind == InputKind.CONSTANT_TENSOR or path in stale:
                held = program.constants.get(spec.target, program.state_dict.get(spec.target))
                node = Node("", "literal", {"value": held.detach().clone()}, **about)
                values.append(_Value(self.builder.add(node)))
                continue
            key = id(operator.attrgetter(path)(traced))  # tied weights become one node
            if key not in state:
                state[key] = _Value(self.builder.add(Node("", "state", {"path": path}, **about)))
            values.append(state[key])
        return inputs, [self._read(value) for value in self._inline(program.graph_module, values)]

    def _inline(self, module: fx.GraphModule, arguments: list[Any]) -> list[Any]:
        values: dict[fx.Node, Any] = {}
        remaining = iter(arguments)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "output":
                results: Any = fx.node.map_arg(node.args[0], values.__getitem__)
                return list(results) if isinstance(results, list | tuple) else [results]
            else:
                values[node] = self._call(
                    node, *fx.node.map_arg((node.args, node.kwargs), values.get)
                )
        return []

    def _call(self, traced: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = traced.target
        paths = [path for path, _ in traced.meta.get("nn_module_stack", {}).values()]
        inside = [path for path in paths if path.startswith("model.")]
        node = Node(
            "",
            target.__name__,
            {},
            module=inside[-1].removeprefix("model.") if inside else "",
            source=source_of_trace(traced.meta.get("stack_trace")),
            **_describe(traced.meta.get("val")),
        )
        if node.op == "wrap_with_set_grad_enabled":
            results = self._inline(args[1], list(args[2:]))
            return results if args[0] else [self._detach(value) for value in results]
        if node.op == "wrap_with_autocast":
            return self._inline(args[4], list(args[5:]))
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if not isinstance(target, torch_private.OpOverload):
            homes = [k for k, home in PYTHON_MODULES.items() if getattr(home, node.op, 0) is target]
            if not homes:
                raise QuantizationError(
                    f"{node.source or 'The model'} uses {node.op}, which has no fixed graph. "
                    "Quantize the modules before and after it separately, and call it between them."
                )
            named = {str(i): self._read(arg) for i, arg in enumerate(args)}
            node = replace(node, op=f"{homes[0]}.{node.op}", overload="python", args=named)
            return _Value(self.builder.add(node))
        return self._call_aten(traced, node, args, kwargs)

    def _call_aten(self, traced: fx.Node, node: Node, args: Any, kwargs: Any) -> Any:
        target: Any = traced.target
        schema = torch_private.schema_of(target)
        op = schema.name.removeprefix("aten::")
        if op.startswith(_CHECKS):
            return None
        given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | dict(kwargs)
        named = {a.name: self._read(given.get(a.name, a.default_value)) for a in schema.arguments}
        if "memory_format" in named:  # it changes no value, and cannot be pickled
            named["memory_format"] = None
        random = torch.Tag.nondeterministic_seeded in target.tags
        random = random and named.get("dropout_p") != 0 and named.get("train") is not False
        updates = named.get("running_mean") and (
            named.get("training") or named.get("use_input_stats")
        )
        impure = bool(random or updates)
        node = replace(
            node, op=op, overload=schema.overload_name or "default", args=named, impure=impure
        )
        alias = schema.arguments[0].alias_info if schema.arguments else None
        if alias is not None and alias.is_write:
            return self._mutate(node, args[0])
        if isinstance(given.get("out"), _Value):
            return self._write_out(node, given["out"])
        result = traced.meta.get("val")
        source = getattr(traced.args[0], "meta", {}).get("val") if traced.args else None
        pieces = simplify(
            self.builder,
            node,
            [_describe(r) for r in result] if isinstance(result, list | tuple) else [],
        )
        if isinstance(pieces, list):
            shared = _shares_memory(result[0], source)  # type: ignore[index]
            return [self._wrap(piece, args[0] if shared else None) for piece in pieces]
        return self._wrap(pieces, args[0] if _shares_memory(result, source) else None)

    def _wrap(self, ref: Ref, base: _Value | None) -> _Value:
        if base is None:
            return _Value(ref)
        view = None if ref == base.ref else self.builder[ref]
        return _Value(ref, base, view, base.root.version)

    def _detach(self, value: Any) -> Any:
        if not isinstance(value, _Value) or not self.builder[self._read(value)].is_float:
            return value
        return _Value(self.builder.detach(self._read(value)))

    def _without_history(self, ref: Ref) -> Ref:
        return self.builder.detach(ref) if self.builder[ref].is_float else ref

    def _read(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._read(item) for item in value]
        if not isinstance(value, _Value):
            return value
        if value.base is not None and value.version != value.root.version:
            base = self._read(value.base)
            if value.view is not None:
                old = value.view.first
                args = map_refs(value.view.args, lambda ref: base if ref == old else ref)
                base = self.builder.add(replace(value.view, args=args))
            value.ref, value.version = base, value.root.version
        return value.ref

    def _write_out(self, node: Node, target: _Value) -> _Value:
        """`f(..., out=target)` is `target.copy_(f(...))`."""
        args = {key: value for key, value in node.args.items() if key != "out"}
        packet = getattr(torch.ops.aten, node.op)
        for overload in packet.overloads():
            schema = torch_private.schema_of(getattr(packet, overload))
            if [a.name for a in schema.arguments] == list(args):
                value = self.builder.add(replace(node, overload=overload, args=args))
                copy = {"self": node.args["out"], "src": value}
                return self._mutate(
                    replace(node, op="copy_", overload="default", args=copy), target
                )
        raise QuantizationError(
            f"{node.source or 'The model'} calls {node.op} with out=. Use its result instead."
        )

    def _mutate(self, node: Node, target: _Value) -> _Value:
        if node.op in ("detach_", "requires_grad_"):
            return target
        if node.op in ("unsqueeze_", "squeeze_", "transpose_", "t_"):
            target.ref = self.builder.add(replace(node, op=node.op[:-1]))
            target.base = target.view = None
            return target
        root = self.builder[target.root.ref]
        if root.op != "state":
            self._write(target, functional_form(self.builder, node), node)
        elif self.builder.training:
            first, *rest = node.args.items()  # no history may stay behind in a buffer
            args = dict([first]) | map_refs(dict(rest), self._without_history)
            self.builder.add(replace(node, args=args, impure=True))
        else:
            raise QuantizationError(
                f"{node.source or 'The model'} changes {root.args['path']!r} in eval mode, and an "
                "exported file cannot keep state. Pass that tensor in and return its new value."
            )
        return target

    def _write(self, target: _Value, new: Ref, cause: Node) -> None:
        if target.base is None:
            target.version += 1
        else:
            whole = new
            if target.view is not None:
                whole = write_back(self.builder, target.view, self._read(target.base), new, cause)
            self._write(target.base, whole, cause)
            target.version = target.root.version
        target.ref = new
