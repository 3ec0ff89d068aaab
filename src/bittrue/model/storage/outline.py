"""What a model computes, apart from its state: by this, `load` knows the model that was saved."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import ConfigDict
from torch import Tensor, nn

from bittrue import torch_private
from bittrue.graph.float_run import Constants
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.values import Ref, as_pairs, map_refs

# These change nothing that eval mode computes.
_IDLE = {"momentum", "cudnn_enable", "cudnn_enabled", "device", "layout", "memory_format",
         "pin_memory", "non_blocking"}  # fmt: skip
_FREQUENCIES = 0.0, 1.0, math.sqrt(2), math.sqrt(5)
_TOLERANCE = 1e-4  # of a constant's norm: machines differ in the last bits of sines and powers


@dataclass(frozen=True)
class Sketch:
    """A few sums of a constant tensor, which nearly any change moves."""

    __pydantic_config__ = ConfigDict(allow_inf_nan=False)

    shape: list[int]
    norm: float
    sums: list[float]

    @classmethod
    def of(cls, value: Tensor) -> "Sketch":
        # A mask's huge numbers would hide the rest.
        x = as_pairs(value.cpu()).flatten().double().nan_to_num(0.5).asinh()
        places = torch.arange(len(x), dtype=torch.float64)
        sums = [float(x @ (places * frequency).cos_()) for frequency in _FREQUENCIES]
        return cls(list(value.shape), float(x.norm()), sums)

    def matches(self, other: "Sketch") -> bool:
        pairs = zip((self.norm, *self.sums), (other.norm, *other.sums), strict=False)
        most = _TOLERANCE * self.norm
        return self.shape == other.shape and all(abs(a - b) <= most for a, b in pairs)


@dataclass(frozen=True)
class Described:
    """One operation. Its arguments are text, in which `constant` stands for the next sketch."""

    arguments: dict[str, str]
    constants: list[Sketch] = field(default_factory=list)


@dataclass(frozen=True)
class Outline:
    nodes: dict[str, Described]
    outputs: list[str]


def outline(graph: Graph, model: nn.Module, device: torch.device) -> Outline:
    graph, stored = graph.captured, dict[str, Any]()
    for path, module in model.named_modules(remove_duplicate=False):  # state_dict() would shard
        torch_private.save_own_state(module, stored, f"{path}." if path else "")
    values, learned = Constants(graph, model, device), set[str]()
    for node in graph:
        is_stored = node.op == "state" and node.args["path"] in stored
        learned.update([node.name] * (is_stored or not learned.isdisjoint(node.inputs)))
    # What is computed from parameters is described too, such as a weight's mask or its norm.
    places = {name: i for i, name in enumerate(n for n in graph.nodes if n in learned)}
    nodes = {}

    def name_of(node: Node) -> str:
        if node.op == "state":
            return node.args["path"]
        return node.name if node.name not in graph.constants else f"{node.op} of {root(node)}"

    def root(node: Node) -> str:
        while node.op != "state":
            node = graph[max(learned.intersection(node.inputs), key=places.__getitem__)]
        return node.args["path"]

    def described(node: Node) -> Described:
        sketches = []

        def source(ref: Ref) -> Any:
            if ref.name in learned or ref.name not in graph.constants:
                return name_of(graph[ref])
            if not isinstance(value := values(ref), Tensor):
                return value if isinstance(value, int | float) else "constant"
            sketches.append(Sketch.of(value))
            return "constant"

        given = {key: value for key, value in node.args.items() if key not in _IDLE}
        return Described({k: repr(map_refs(v, source)) for k, v in given.items()}, sketches)

    for node in graph:
        if node.op not in ("input", "state") and (
            node.name in learned or node.name not in graph.constants
        ):
            name = name_of(node)
            while name in nodes:
                name += "'"
            nodes[name] = described(node)
    return Outline(nodes, [name if name not in graph.constants else "" for name in graph.outputs])


def differences(saved: Outline, given: Outline, graph: Graph) -> Iterator[str]:
    """Each finishes the sentence "The checkpoint ...". `graph` is that of the `given` model."""
    for name, theirs in saved.nodes.items():
        if (ours := given.nodes.get(name)) is None:
            yield f"computes {name!r}, and this model does not"
            continue
        # Another release of PyTorch may give an operation more arguments.
        for key in (key for key in theirs.arguments if key in ours.arguments):
            if (was := theirs.arguments[key]) != (now := ours.arguments[key]):
                yield f"has {key}={was:.200} at {name!r}, and this model has {now:.200}"
        # A cache of positions, of which a slice is read, grows with the model's longest input.
        is_cache = name in graph.captured.nodes and graph.captured[name].op in ("slice", "narrow")
        for a, b in zip(theirs.constants, ours.constants, strict=False):
            if not (a.matches(b) or (is_cache and a.shape != b.shape)):
                yield f"has another constant tensor at {name!r} than this model"
    for name in (name for name in given.nodes if name not in saved.nodes):
        yield f"does not compute {name!r}, and this model does"
    if saved.outputs != given.outputs:
        yield f"returns {saved.outputs!r:.200}, and this model returns {given.outputs!r:.200}"
