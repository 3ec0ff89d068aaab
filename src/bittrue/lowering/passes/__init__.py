"""Rewrites that make a program legal for a device. A target file names those that it needs."""

from collections.abc import Callable

from bittrue.graph.nodes import Graph
from bittrue.ir.program import Program
from bittrue.lowering.passes import (
    as_layers,
    biases,
    bytewise,
    caching,
    folding,
    kernels,
    lookups,
    merging,
    regridding,
    smoothing,
    widening,
)
from bittrue.targets import Target

PASSES: dict[str, Callable[[Program], Program]] = {
    "widen_layers": widening.widen_layers,
    "widen": widening.widen,
    "widen_large_outputs": widening.widen_large_outputs,
    "regrid_first": regridding.regrid_first,
    "fence_activations": regridding.fence_activations,
    "undilate": kernels.undilate,
    "reach_every_output": kernels.reach_every_output,
    "pool_as_conv": kernels.pool_as_conv,
    "averages_as_layers": as_layers.averages_as_layers,
    "own_roots": kernels.own_roots,
    "hardsigmoid_as_layer": as_layers.hardsigmoid_as_layer,
}
# No target names these. They go with a transformer, or with weights in blocks.
IMPLIED_PASSES: dict[str, Callable[[Program], Program]] = {
    "biases_apart": biases.biases_apart,
    "bytewise": bytewise.bytewise,
    "cache_codes": caching.cache_codes,
    "fold_constants": folding.fold_constants,
    "fold_smoothing": smoothing.fold_smoothing,
    "whole_floats": bytewise.whole_floats,
    "wide_means": bytewise.wide_means,
    "wide_tables": bytewise.wide_tables,
    "merge_layers": merging.merge_layers,
    "lookups_as_moves": lookups.lookups_as_moves,
}
_WIDE = "wide_means", "wide_tables", "whole_floats", "bytewise", "whole_floats"
ADD_STAGES = {"biases_apart"}  # as the numbers call for, so a step is not always one stage


def for_eval(graph: Graph, target: Target, by_bytes: bool) -> tuple[str, ...]:
    own = *["biases_apart"] * bool(target.abilities.compiled and target.block_bits), *target.passes
    wide = _WIDE if by_bytes else ()
    if graph.in_integers:
        return "lookups_as_moves", *own, "widen"
    if not graph.is_transformer:
        return *wide, *own
    return "fold_smoothing", *(wide or ["bytewise"]), *own


def for_file(graph: Graph, target: Target, by_bytes: bool, merges: bool) -> tuple[str, ...]:
    """Unless `merges`, each layer keeps its own weight and scales."""
    passes = *for_eval(graph, target, by_bytes), *target.file.passes
    if graph.in_integers:
        return *passes, *["fold_constants"] * target.file.static_shapes
    if not graph.is_transformer:
        return passes
    return *passes, *["merge_layers"] * (merges and target.arithmetic == "onnxruntime")
