"""One spelling for operations that PyTorch can spell in several ways."""

from dataclasses import replace
from typing import Any

import torch

from bittrue import torch_private
from bittrue.errors import QuantizationError
from bittrue.graph.nodes import Node
from bittrue.ir.groups import RESHAPES
from bittrue.ir.recurrence import PARTS, RECUR
from bittrue.ir.values import END, Ref

_COPIES = {
    "clone",
    "contiguous",
    "alias",
    "lift_fresh_copy",
    "lift_fresh",
    "resolve_conj",
    "resolve_neg",
}
_CASTS = {"to", "_to_copy", "type_as"}
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split", "unsafe_chunk"}
_RENAMED = {
    "concat": "cat",
    "concatenate": "cat",
    "multiply": "mul",
    "divide": "div",
    "clip": "clamp",
}
CUMULATIVE = -7919.0  # stands for a momentum of one over the number of batches so far


class Builder:
    """Collects nodes under provisional names."""

    def __init__(self, training: bool) -> None:
        self.training = training
        self.nodes: dict[str, Node] = {}
        self._constant: set[str] = set()

    def __getitem__(self, ref: Ref) -> Node:
        return self.nodes[ref.name]

    def add(self, node: Node) -> Ref:
        name = f"%{len(self.nodes)}"
        self.nodes[name] = replace(node, name=name)
        if node.op != "input" and not node.impure and self._constant.issuperset(node.inputs):
            self._constant.add(name)
        return Ref(name)

    def derive(self, like: Node, op: str, /, **args: Any) -> Ref:
        """Add `op` (`name` or `name.overload`) with the place, shape and type of `like`."""
        name, _, overload = op.partition(".")
        return self.add(
            replace(like, op=name, overload=overload or "default", args=args, impure=False)
        )

    def detach(self, ref: Ref) -> Ref:
        return self.derive(self[ref], "detach", self=ref) if self.training else ref

    def is_constant(self, ref: Ref) -> bool:
        return ref.name in self._constant

    def sizes(self, ref: Ref) -> list[Any]:
        """A node's shape as arguments, which do not read its values unless an axis is dynamic."""
        scalar = Node("", "sym_size", {}, "int")
        return [
            size
            if isinstance(size, int)
            else self.add(
                replace(scalar, args={"self": ref, "dim": axis}, example=self[ref].example[axis])
            )
            for axis, size in enumerate(self[ref].sizes)
        ]


def simplify(b: Builder, node: Node, parts: list[dict[str, Any]]) -> Ref | list[Ref]:
    """Add `node` or its equivalent. `parts` describes its results, if it has several."""
    op, args = node.op, node.args
    source = b[node.first] if args and isinstance(node.first, Ref) else None
    if op in _RENAMED:
        return simplify(b, replace(node, op=_RENAMED[op]), parts)
    if source is None:
        return (
            _stack(b, node) if op == "stack" else _concat(b, node) if op == "cat" else b.add(node)
        )
    x = node.first
    # A buffer may be written again before the backward pass reads its copy.
    if _changes_nothing(node, source) and not (
        b.training and (op, source.op) == ("clone", "state")
    ):
        return x
    if op == "batch_norm" and args["momentum"] == CUMULATIVE:
        return b.add(replace(node, args=args | {"momentum": _one_over_count(b, node)}))
    if len(parts) == 2 and (values := _extremes_alone(b, replace(node, **parts[0]))):
        indices = {"0": b.add(node), "1": 1}
        item = replace(node, op="operator.getitem", overload="python", args=indices, **parts[1])
        return [values, b.add(item)]
    if op == RECUR:
        return _with_probes(b, node, parts)
    if op == "detach":
        return b.detach(x)
    if op in _CASTS:
        return b.derive(node, "to.dtype", self=x, dtype=node.dtype)
    if op in ("view", "_unsafe_view") and node.overload == "default":
        return b.derive(node, "reshape", self=x, shape=args["size"])
    if op in ("view_as", "reshape_as"):
        return b.derive(node, "reshape", self=x, shape=b.sizes(args["other"]))
    if op == "expand_as":
        return b.derive(node, "expand", self=x, size=b.sizes(args["other"]))
    if op == "narrow" and isinstance(args["start"], int) and isinstance(args["length"], int):
        end = args["start"] + args["length"] or END
        return b.derive(
            node, "slice.Tensor", self=x, dim=args["dim"], start=args["start"], end=end, step=1
        )
    if op == "silu":
        gate = b.derive(node, "sigmoid", self=x)
        return b.derive(node, "mul.Tensor", self=x, other=gate)
    if op in ("matmul", "mm", "addmm") and (linear := _as_linear(b, node)):
        return linear
    if op in _SPLITS | {"unbind"} and isinstance(source.sizes[args["dim"]], int):
        return _split(b, node, parts)
    return b.add(node)


def _changes_nothing(node: Node, source: Node) -> bool:
    op, args = node.op, node.args
    same = (node.shape, node.dtype) == (source.shape, source.dtype)
    if op == "slice":
        return args["start"] in (0, None) and args["end"] in (END, None) and args["step"] == 1
    if op in _DROPOUTS:
        return not args["train"] or args["p"] == 0
    if op in ("pad", "constant_pad_nd"):
        return all(amount == 0 for amount in args["pad"])
    return op in _COPIES or (same and (op in _CASTS or op.startswith("adaptive_avg_pool")))


def _with_probes(b: Builder, node: Node, parts: list[dict[str, Any]]) -> list[Ref]:
    """A recurrence, its results, and a linear node for each product inside it."""
    args, suffix = node.args, node.args["suffix"]
    b.nodes[node.first.name] = replace(b[node.first], label=f"ih{suffix}")
    whole, results = b.add(replace(node, label=f"steps{suffix}")), []
    products = ("hh", args["weight"], args["bias"]), None, ("hr", args["projection"], None)
    for index, (about, name, product) in enumerate(zip(parts, PARTS, products, strict=True)):
        item = replace(node, op="operator.getitem", overload="python", label=name + suffix, **about)
        results.append(b.add(replace(item, args={"0": whole, "1": index})))
        if product and product[1]:
            rows = b[product[1]].example[0]
            shape, example = (*item.sizes[:2], rows), (*item.example[:2], rows)
            like = replace(item, shape=shape, example=example, label=product[0] + suffix)
            b.derive(like, "linear", input=results[-1], weight=product[1], bias=product[2])
    return results


def _one_over_count(b: Builder, norm: Node) -> Ref:
    path = b[norm.args["running_mean"]].args["path"].replace("running_mean", "num_batches_tracked")
    counter = next(n for n in b.nodes.values() if n.op == "state" and n.args["path"] == path)
    count = b.add(Node("", "builtins.float", {"0": Ref(counter.name)}, "python"))
    return b.add(Node("", "operator.truediv", {"0": 1.0, "1": count}, "python"))


def _extremes_alone(b: Builder, node: Node) -> Ref | None:
    """The values of a maximum that also returns indices, which codes cannot be passed through."""
    args, x = node.args, node.first
    if node.op in ("max", "min") and node.overload == "dim":
        return b.derive(node, f"a{node.op}", self=x, dim=[args["dim"]], keepdim=args["keepdim"])
    if not node.op.startswith("adaptive_max_pool"):
        return None
    dims = int(node.op[-2])
    pairs: list[Any] = list(zip(b[x].sizes[-dims:], node.sizes[-dims:], strict=True))
    if all(result == 1 for _, result in pairs):
        return b.derive(node, "amax", self=x, dim=list(range(-dims, 0)), keepdim=True)
    if any(
        isinstance(size, str) or isinstance(result, str) or size % result for size, result in pairs
    ):
        return None
    kernel = [size // result for size, result in pairs]
    options = {"padding": [0] * dims, "dilation": [1] * dims, "ceil_mode": False}
    return b.derive(node, f"max_pool{dims}d", self=x, kernel_size=kernel, stride=kernel, **options)


def _as_linear(b: Builder, node: Node) -> Ref | None:
    args = node.args
    if node.op == "addmm":
        bias, x, weight = args["self"], args["mat1"], args["mat2"]
        if args["alpha"] != 1 or args["beta"] != 1 or b[bias].sizes != node.sizes[-1:]:
            return None
    else:
        bias, (x, weight) = None, args.values()
    matrix = b[weight]
    if matrix.rank != 2 or not b.is_constant(weight):
        return None
    flipped = replace(node, shape=matrix.sizes[::-1], example=matrix.example[::-1])
    return b.derive(node, "linear", input=x, weight=b.derive(flipped, "t", self=weight), bias=bias)


def _split(b: Builder, node: Node, parts: list[dict[str, Any]]) -> list[Ref]:
    x, dim, start, pieces = node.first, node.args["dim"], 0, []
    for index, part in enumerate(parts):
        piece = replace(node, **part)
        if node.op == "unbind":
            pieces.append(b.derive(piece, "select.int", self=x, dim=dim, index=index))
        else:
            end = start + piece.example[dim]
            pieces.append(
                b.derive(piece, "slice.Tensor", self=x, dim=dim, start=start, end=end, step=1)
            )
            start = end
    return pieces


def _concat(b: Builder, node: Node) -> Ref:
    tensors = [ref for ref in node.first if b[ref].shape != (0,)] or node.first
    if len(tensors) == 1 and b[tensors[0]].dtype == node.dtype:
        return tensors[0]
    return b.derive(node, "cat", tensors=tensors, dim=node.args["dim"])


def _stack(b: Builder, node: Node) -> Ref:
    dim = node.args["dim"] % node.rank
    shape, example = ((*s[:dim], 1, *s[dim + 1 :]) for s in (node.sizes, node.example))
    layers = [
        b.derive(
            replace(node, shape=shape, example=example, dtype=b[ref].dtype),
            "unsqueeze",
            self=ref,
            dim=dim,
        )
        for ref in node.first
    ]
    return b.derive(node, "cat", tensors=layers, dim=dim)


def functional_form(b: Builder, node: Node) -> Ref:
    """The value that an in-place operation leaves in its first argument."""
    target, args = node.first, node.args
    if node.op in ("copy_", "fill_", "zero_"):
        value = args.get("src", args.get("value", 0))
        if not isinstance(value, Ref) or b[value].shape is None:
            return b.derive(
                node,
                "full",
                size=b.sizes(target),
                fill_value=value,
                dtype=node.dtype,
                device=torch.device("cpu"),
            )
        if b[value].dtype != node.dtype:
            cast = replace(node, shape=b[value].shape, example=b[value].example)
            value = b.derive(cast, "to.dtype", self=value, dtype=node.dtype)
        if b[value].shape == node.shape:
            return value
        return b.derive(node, "expand", self=value, size=b.sizes(target))
    name = f"__{node.op[3:]}" if node.op.startswith("__i") else node.op[:-1]
    twin = getattr(getattr(torch.ops.aten, name, None), node.overload, None)
    names = [a.name for a in torch_private.schema_of(twin).arguments] if twin else []
    if names and names[1:] == list(args)[1:]:
        result = simplify(
            b, replace(node, op=name, args=dict(zip(names, args.values(), strict=True))), []
        )
        assert isinstance(result, Ref)
        return result
    copy = b.derive(node, "clone", self=target)
    return b.add(replace(node, args=args | {next(iter(args)): copy}))


def write_back(b: Builder, view: Node, base: Ref, new: Ref, cause: Node) -> Ref:
    """The value of `base` once its `view` holds `new`."""
    like = replace(b[base], module=cause.module, source=cause.source)
    rest = {key: value for key, value in view.args.items() if key != "self"}
    if view.op in ("slice", "select"):
        return b.derive(like, f"{view.op}_scatter", self=base, src=new, **rest)
    if view.op in RESHAPES or view.op == "reshape_as":
        return b.derive(like, "reshape", self=new, shape=b.sizes(base))
    if view.op in ("transpose", "t", "detach"):
        return b.derive(like, f"{view.op}.{view.overload}", self=new, **rest)
    if view.op == "permute":
        order = [axis % view.rank for axis in view.args["dims"]]
        return b.derive(like, "permute", self=new, dims=[order.index(i) for i in range(view.rank)])
    raise QuantizationError(
        f"{cause.source or 'The model'} writes in place ({cause.op}) through {view.op}, which "
        "cannot be followed. Call .clone() before the write, or use the out-of-place form."
    )
