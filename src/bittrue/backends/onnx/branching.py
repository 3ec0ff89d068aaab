"""A decoder's file that works out part of its cache at the first step, and is given it later."""

from collections.abc import Mapping

import onnx_ir as ir

BRANCH = "use_cache_branch"


def given_later(graph: ir.Graph, names: Mapping[str, str], length: str) -> None:
    """`names` maps outputs to new inputs, which take their place if the input `BRANCH` is true.

    The nodes that only those outputs need then do not run. A client gives the new inputs empty at
    the first step, so their axis of tokens, which is called `length`, has any size.
    """
    outputs = [y for y in graph.outputs if y.name in names]
    owners = {
        attribute.value: node
        for node in ir.traversal.RecursiveGraphIterator(graph)
        for attribute in node.attributes.values()
        if attribute.type is ir.AttributeType.GRAPH
    }
    inside = {y.producer() for y in outputs}
    for node in reversed(graph):
        readers = [_outermost(x, owners) for y in node.outputs for x in y.consumers()]
        is_returned = any(y.is_graph_output() for y in node.outputs)
        if readers and inside.issuperset(readers) and not is_returned:
            inside.add(node)
    given = [_like(y, names[f"{y.name}"], length) for y in outputs]
    copies = [ir.node("Identity", [x], outputs=[_like(x, f"{x.name}/kept")]) for x in given]
    results = [_like(y, f"{y.name}") for y in outputs]
    for y, result in zip(outputs, results, strict=True):
        y.name = f"{y.name}/first"
        graph.outputs[graph.outputs.index(y)] = result
        for reader, slot in list(y.uses()):
            if _outermost(reader, owners) not in inside:
                reader.replace_input_with(slot, result)
    graph.remove(nodes := [node for node in graph if node in inside])
    branches = {
        "then_branch": ir.Graph([], [n.outputs[0] for n in copies], nodes=copies, name="later"),
        "else_branch": ir.Graph([], outputs, nodes=nodes, name="first"),
    }
    flag = ir.Value(name=BRANCH, type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([1]))
    graph.append(ir.node("If", [flag], branches, outputs=results, name="cross_attention"))
    # Optimum pairs the inputs with a cache by their order: each layer's own, then the encoder's.
    own = list(graph.inputs)[-len(given) :]
    pairs = (own[at : at + 2] + given[at : at + 2] for at in range(0, len(given), 2))
    every = [*list(graph.inputs)[: -len(given)], *(x for pair in pairs for x in pair), flag]
    graph.inputs.clear()
    graph.inputs.extend(every)
    graph.sort()


def _outermost(node: ir.Node, owners: Mapping[object, ir.Node]) -> ir.Node:
    while node.graph in owners:
        node = owners[node.graph]
    return node


def _like(x: ir.Value, name: str, length: str | None = None) -> ir.Value:
    assert x.shape is not None
    batch, heads, _, width = x.shape
    return ir.Value(name=name, type=x.type, shape=ir.Shape([batch, heads, length, width]))
