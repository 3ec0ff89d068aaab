"""Which weights take blocks, and which keep 8 bits when the others have fewer."""

from dataclasses import replace

from bittrue.errors import QuantizationError
from bittrue.graph.nodes import Graph, Node
from bittrue.numerics.formats import Format
from bittrue.operators import operator_for
from bittrue.planning import regions
from bittrue.targets import Target


def _with_tables(graph: Graph) -> set[str]:
    """The embeddings, and the layers that share their tables."""
    tables = {node.args["weight"] for node in graph if node.op == "embedding"}
    layers = (node for node in graph if node.op in ("embedding", "linear"))
    return {node.name for node in layers if node.args["weight"] in tables}


def vocabulary(graph: Graph) -> set[str]:
    """A language model's embeddings and its head, whose errors no later layer averages out."""
    if not graph.is_language:
        return set()
    hidden = regions.before_layers(graph)
    return _with_tables(graph) | {
        n.name for n in graph if n.op == "linear" and n.name not in hidden
    }


def _family(node: Node, graph: Graph) -> str:
    return operator_for(node).family(node, graph)


def by_default(graph: Graph, target: Target) -> set[str]:
    able = {node.name for node in graph if _family(node, graph) in target.abilities.blocks}
    return able - _with_tables(graph) - vocabulary(graph)


def in_blocks(fmt: Format, size: int | None, node: Node, graph: Graph, target: Target) -> Format:
    """The format of this layer's weight with that block size, if the layer can have one."""
    if size is None or _family(node, graph) not in target.abilities.blocks:
        return fmt
    asked, inputs = f"{node.name!r} has block_size={size}", graph[node.args["weight"]].example[1]
    without = f"overrides={{{node.name!r}: {{'block_size': None}}}}"
    if fmt.bits not in target.block_bits:
        raise QuantizationError(
            f"{asked} and {fmt.bits}-bit weights, and on the target {target.name!r} blocks take "
            f"{', '.join(map(str, target.block_bits))} bits. Set weight_bits to that, or pass "
            f"{without}."
        )
    if not fmt.per_channel:
        raise QuantizationError(
            f"{asked} and one scale for the tensor, but blocks lie under a scale for each channel. "
            f"Leave out per_channel, or pass {without}."
        )
    if target.abilities.compiled and inputs % size:
        raise QuantizationError(
            f"{asked}, which does not divide its {inputs} inputs, as the target {target.name!r} "
            f"needs. Choose a size that does, or pass {without}."
        )
    return replace(fmt, scheme="symmetric", block=size)
