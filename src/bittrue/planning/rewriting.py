"""Which rewrites a captured graph takes before it is planned."""

from collections.abc import Iterator
from functools import partial

from torch import nn

from bittrue.graph import gates, transformers
from bittrue.graph.nodes import Rewrite
from bittrue.planning.options import Options
from bittrue.planning.planar import lifted
from bittrue.targets import Target


def rewrites_for(
    target: Target, options: Options, model: nn.Module, is_language: bool
) -> Iterator[Rewrite]:
    abilities = target.abilities
    if target.transformers != "float" and abilities.transformers:
        by_pieces = options.knows_pieces and not abilities.compiled
        yield partial(transformers.taken_apart, is_language=is_language, knows_pieces=by_pieces)
    if options.knows_pieces and (not abilities.compiled or "gelu" in target.integer_ops):
        yield transformers.with_whole_activations
    if target.transformers == "per_token":
        yield partial(transformers.with_kept_keys, but_long=options.seq2seq)
    if options.per_token:
        yield transformers.with_frames
    if abilities.compiled:
        yield partial(
            transformers.in_integers,
            parameters=frozenset(dict(model.named_parameters(remove_duplicate=False))),
            whole_norms=abilities.whole_norms,
            wide_softmax=abilities.wide_softmax,
            any_graph=options.all_integer,
        )
    yield partial(lifted, how=target.lift_1d)
    if names := frozenset((*options.split_gates, *options.wide_gates)):
        fuses_clip = target.fusions is None or "clip" in target.fusions.get("depthwise_conv", ())
        yield partial(gates.split, names=names, fuses_clip=fuses_clip)
