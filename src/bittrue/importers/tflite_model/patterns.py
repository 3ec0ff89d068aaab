"""Putting together again the layers that TensorFlow's converter takes apart."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.importers.tflite_model.reading import Graph, Node, Variable

_RESHAPES = "RESHAPE", "SQUEEZE", "EXPAND_DIMS"
_WINDOW = {"padding": 1, "strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}
_PIECES: dict[str, Callable[..., Any]] = {
    "ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide, "NEG": np.negative,
    "SQUARE": np.square, "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2, "SQRT": np.sqrt,
    "RSQRT": lambda x: x**-0.5, "MEAN": lambda x, _: x.mean(-1, keepdims=True),
}  # fmt: skip
_MOST_PIECES = 16  # of one layer norm


def simplified(graph: Graph) -> Graph:
    return _Patterns(graph).simplified()


class _Patterns:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._variables = graph, graph.variables
        self._readers: dict[int | None, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for index in dict.fromkeys(node.inputs):
                self._readers[index].append(node)
        self._fills = {n.outputs[0]: n.inputs[-1] for n in graph.nodes if n.kind == "FILL"}
        self._positions = {node.name: at for at, node in enumerate(graph.nodes)}

    def simplified(self) -> Graph:
        finders = {"SPACE_TO_BATCH_ND": self._dilated, "MEAN": self._norm, "TILE": self._repeated}
        changes: dict[str, Node | None] = {}
        for node in self._graph.nodes:
            if node.kind in finders and node.name not in changes:
                pieces, whole = finders[node.kind](node)
                changes |= {piece.name: whole if piece is pieces[-1] else None for piece in pieces}
        nodes = (changes.get(node.name, node) for node in self._graph.nodes)
        return replace(self._graph, nodes=list(filter(None, nodes)))

    def _next(self, node: Node) -> Node | None:
        """The only reader of its result."""
        readers = self._readers[result := node.outputs[0]]
        is_only = len(readers) == 1 and result not in self._graph.outputs
        return readers[0] if is_only and readers[0].inputs[0] == result else None

    def _repeated(self, tile: Node) -> tuple[list[Node], Node | None]:
        after = self._next(tile)
        return [tile], replace(tile, options={"is_reshaped": after and after.kind == "RESHAPE"})

    def _dilated(self, first: Node) -> tuple[list[Node], Node | None]:
        chain = [first]
        while len(chain) < 5 and chain[-1].kind != "BATCH_TO_SPACE_ND":
            if not (node := self._next(chain[-1])):
                return [], None
            chain.append(node)
        conv, last = chain[len(chain) // 2], chain[-1]
        blocks = [self._data(node.inputs[1]) for node in (first, last) if len(node.inputs) == 3]
        if not (
            last.kind == "BATCH_TO_SPACE_ND"
            and conv.kind in ("CONV_2D", "DEPTHWISE_CONV_2D")
            and all(node.kind in _RESHAPES for node in chain[1:-1] if node is not conv)
            and _WINDOW.items() <= conv.options.items()
            and len(blocks) == 2
            and np.array_equal(blocks[0], blocks[1])
            and len(chain) == 7 - 2 * blocks[0].size  # a signal is made an image, and back
        ):
            return [], None
        inputs = *first.inputs, last.inputs[2], *conv.inputs[1:]
        return chain, Node(conv.name, f"DILATED_{conv.kind}", inputs, last.outputs, conv.options)

    def _data(self, index: int | None) -> np.ndarray:
        """A constant's values, with one for all if they are equal. Else it is empty."""
        data = None if index is None else self._variables[self._fills.get(index) or index].data
        if data is None or data.dtype.kind != "f" or np.ptp(data):
            return np.empty(0) if data is None else data
        return data.ravel()[:1]

    def _axis(self, mean: Node) -> int | None:
        """The one that it averages over, if its result then broadcasts as a layer norm needs."""
        shape, axes = self._variables[mean.inputs[0] or 0].shape, self._data(mean.inputs[-1])
        if mean.options.get("keepDims") and axes.ravel().tolist() in ([-1], [len(shape) - 1]):
            return len(shape) - 1
        # Keras 2 makes each token a channel, and takes a batch norm.
        is_turned = axes.tolist() == [0, 1, 2] and len(shape) == 4 and shape[0] == shape[2] == 1
        return 1 if is_turned else None

    def _norm(self, mean: Node) -> tuple[list[Node], Node | None]:
        """Each release of Keras has other pieces, so they are told by what they compute."""
        source, axis = mean.inputs[0] or 0, self._axis(mean)
        if (
            axis is None
            or not 1 < (width := (shape := self._variables[source].shape)[axis]) < 2**16
        ):
            return [], None
        x = np.random.default_rng(0).normal(1, size=(6, width))
        x *= 10.0 ** np.arange(1, -5, -1)[:, None]  # from far above any epsilon's root to below it
        values, pieces, start = {source: x}, list[Node](), self._positions[mean.name]
        count, terms = 0, None
        for node in self._graph.nodes[start : start + 2 * _MOST_PIECES]:
            if (
                y := self._piece(node, values, mean, width if axis == len(shape) - 1 else 1)
            ) is None:
                continue
            values[node.outputs[0]] = y
            pieces.append(node)
            constants = (self._data(index) for piece in pieces for index in piece.inputs)
            numbers = [float(c.item()) for c in constants if c.size == 1 and 0 < c.item() < 1]
            if self._are_closed(pieces) and (found := _norm_of(x, y, numbers)):
                count, terms = len(pieces), found
        if terms is None:
            return [], None
        inputs, options = (
            (source, len(self._variables), len(self._variables) + 1),
            {"epsilon": terms[2], "axis": axis},
        )
        self._variables += [Variable("", t.shape, t.dtype, data=t) for t in terms[:2]]
        name = f"layer_norm_{mean.name.rpartition('_')[2]}"
        return pieces[:count], Node(name, "LAYER_NORM", inputs, pieces[count - 1].outputs, options)

    def _are_closed(self, pieces: list[Node]) -> bool:
        """Whether only the last one's result is read elsewhere."""
        inner = {index for piece in pieces[:-1] for index in piece.outputs}
        readers = (node for index in inner for node in self._readers[index])
        return inner.isdisjoint(self._graph.outputs) and all(node in pieces for node in readers)

    def _piece(
        self, node: Node, values: dict[int, np.ndarray], mean: Node, width: int
    ) -> np.ndarray | None:
        """Its result, if it reads only `values`, and constants of one number or of `width`."""
        fused = node.options.get("fusedActivationFunction", 0)
        if node.kind not in _PIECES or fused > 1 or values.keys().isdisjoint(node.inputs):
            return None
        constants = {i: self._data(i) for i in node.inputs if i not in values}
        given = [constants[i].ravel() if i in constants else values[i or 0] for i in node.inputs]
        if node.kind == "MEAN":
            axes = self._data(mean.inputs[-1]).ravel()
            fits = node.options == mean.options and np.array_equal(given[-1], axes)
        else:
            fits = all(x.size == 1 or x.size == x.shape[-1] == width for x in constants.values())
        with np.errstate(all="ignore"):
            return np.maximum(_PIECES[node.kind](*given), 0 if fused else -np.inf) if fits else None


def _norm_of(
    x: np.ndarray, y: np.ndarray, epsilons: list[float]
) -> tuple[np.ndarray, np.ndarray, float] | None:
    """The weight, the bias and the epsilon of the layer norm that gives `y`, if one does."""
    for epsilon in epsilons if y.shape == x.shape and np.isfinite(y).all() else ():
        unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + epsilon)
        weight = ((unit - unit.mean(0)) * (y - y.mean(0))).mean(0) / unit.var(0)
        bias = (y - weight * unit).mean(0)
        if np.abs(weight * unit + bias - y).max() < 1e-6 * np.abs(weight).max():
            return weight.astype(np.float32), bias.astype(np.float32), epsilon
    return None
