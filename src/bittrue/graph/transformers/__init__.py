"""One spelling for the parts of a transformer, in which each tensor that takes a grid is a node."""

from dataclasses import replace
from functools import partial

from bittrue.graph.nodes import Graph, Spelling
from bittrue.graph.transformers import attention, constants, functions, kept, masks, norms
from bittrue.graph.transformers.editor import edited


def respelled(graph: Graph, spelling: Spelling | None) -> Graph:
    """The same function. A graph with no attention and no layer norm is returned as it is."""
    if spelling is None:
        return graph
    new = edited(replace(graph, spelling=spelling), norms.recognize)
    new = edited(new, attention.products_as_matmul)
    if not any(norms.is_norm(node) or attention.is_attention(node, new) for node in new):
        return graph
    new = edited(new, functions.recognize)
    new = edited(new, attention.take_apart)
    new = edited(new, attention.scale_queries)
    if spelling.per_token:
        new = edited(new, partial(kept.as_kept, products=kept.attention_products(new)))
    if spelling.integers_only:
        new = edited(new, masks.Separator(new, spelling.parameters, spelling.wide_softmax))
        new = edited(new, functions.as_sums_and_products)
        new = edited(new, lambda e, node: norms.take_apart(e, node, spelling.whole_norms))
        new = edited(new, constants.hold)
    return replace(new, original=graph)
