"""The plans that a `state_dict` can mean if it carries none, as until checkpoint version 8."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

from bittrue.capture.calls import dynamic_axes
from bittrue.capture.checking import Capture, capture
from bittrue.capture.language import without_free_length
from bittrue.capture.seq2seq import MASK, TOKENS, without
from bittrue.capture.tracing import eval_copy
from bittrue.errors import QuantizationError
from bittrue.model.identity import left_float_in
from bittrue.model.migrations.transposes import with_transposes_unseen
from bittrue.model.simulation import Simulation
from bittrue.planning import Options
from bittrue.planning.rewriting import rewrites_for
from bittrue.targets import Target, catalogue


def options_in(facts: Mapping[str, str], own: Options) -> Options:
    return replace(own.asked, left_float=left_float_in(facts))


def earlier_targets(today: Target) -> list[Target]:
    changes = catalogue.earlier_keys(today.name)
    earlier = reduce(lambda known, keys: known.changed(**keys), changes, today)
    return [today, earlier] if changes else [today]


def _capture_without(simulation: Simulation, names: list[str]) -> Capture | None:
    example = without(simulation.example.filled(simulation.device), names)
    with suppress(QuantizationError):
        return capture(eval_copy(simulation.model), example, dynamic_axes(example), thorough=False)
    return None


def earlier_forms(
    simulation: Simulation, form: str, options: Options
) -> Iterator[tuple[Capture, Target, Options]]:
    """The model with this value of `transformers`, as today's release and earlier ones have it."""
    main, target = simulation.setup.variants.main, simulation.target
    is_seq2seq = simulation.setup.options.seq2seq
    captures: list[Callable[[], Capture | None]] = [lambda: main]
    is_language = main.graph.is_language and not is_seq2seq
    if main.graph.is_transformer and form in ("float", "integer"):
        target = target.model_copy(update={"transformers": form})
    # A language model once had the example's length, and 8 bits on every target.
    if (axes := without_free_length(main.axes)) != main.axes:
        example = simulation.example.filled(simulation.device)
        captures.append(lambda: capture(eval_copy(simulation.model), example, axes, thorough=False))
    # A decoder that makes its tokens from the encoder's was once given none, and maybe no mask.
    for names in ([TOKENS], [TOKENS, MASK]) * is_seq2seq:
        captures.append(partial(_capture_without, simulation, names))
    for make in captures:
        if (made := make()) is None:
            continue
        found = made.rewritten(rewrites_for(target, options, simulation.model, is_language))
        yield from ((each, target, options) for each in (found, *with_transposes_unseen(found)))
        if target.lift_1d != "never" or target.uint8_inputs:  # such layers once stayed float
            plain = target.model_copy(update={"lift_1d": "never", "uint8_inputs": False})
            yield (
                found.rewritten(rewrites_for(plain, options, simulation.model, is_language)),
                plain,
                options,
            )
        if options.activation_bits == 16 and is_language and target.abilities.compiled:
            yield found, target, replace(options, activation_bits=8)
