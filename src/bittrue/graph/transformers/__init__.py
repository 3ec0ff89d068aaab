"""Rewrites of a transformer, after which each tensor that takes a grid is a node."""

from dataclasses import replace
from functools import partial

from bittrue.graph.editor import edited
from bittrue.graph.nodes import Graph
from bittrue.graph.transformers import attention, constants, frames, functions, kept, masks, norms


def taken_apart(graph: Graph, is_language: bool, knows_pieces: bool) -> Graph:
    """A graph with no attention and no layer norm is returned as it is."""
    new = edited(edited(graph, norms.recognize), attention.products_as_matmul)
    is_one = any(norms.is_norm(node) or attention.is_attention(node, new) for node in new)
    if not (is_one or (knows_pieces and norms.has_norm_from_sums(new))):
        return graph
    for edit in functions.recognize, attention.take_apart, attention.scale_queries:
        new = edited(new, edit)
    return replace(new, is_transformer=True, is_language=is_language)


def with_whole_activations(graph: Graph) -> Graph:
    new = graph if graph.is_transformer else edited(graph, functions.recognize)
    return new if new.operations != graph.operations else graph


def with_kept_keys(graph: Graph, but_long: bool) -> Graph:
    """`but_long` leaves a long encoder its fixed ranges, which integer kernels take."""
    if not graph.is_transformer:
        return graph
    return edited(graph, partial(kept.as_kept, products=kept.attention_products(graph, but_long)))


def with_frames(graph: Graph) -> Graph:
    return frames.over_frames(graph) if graph.is_transformer else graph


def in_integers(
    graph: Graph,
    parameters: frozenset[str],
    whole_norms: tuple[str, ...],
    wide_softmax: bool,
    any_graph: bool,
) -> Graph:
    """Masks become true or false, norms but `whole_norms` products, and constants nodes."""
    if not (graph.is_transformer or any_graph):
        return graph
    graph = edited(graph, masks.Separator(graph, parameters, wide_softmax))
    graph = edited(graph, functions.as_sums_and_products)
    graph = edited(edited(graph, partial(norms.take_apart, whole=whole_norms)), constants.hold)
    graph = graph if graph.is_transformer else constants.with_wide_decoding(graph)
    return replace(graph, in_integers=True)
