"""State dicts whose plan is another: by their calibration, or by the release that made them."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from bittrue.capture.checking import Capture, capture
from bittrue.capture.language import without_free_length
from bittrue.capture.naming import module_aliases
from bittrue.capture.tracing import eval_copy
from bittrue.errors import QuantizationWarning
from bittrue.graph.transformers import respelled
from bittrue.model.identity import check_state, facts_in, identity_module, left_float_in
from bittrue.model.migrations.transposes import with_transposes_unseen
from bittrue.model.simulation import Simulation
from bittrue.planning import Options, make_plan
from bittrue.quantized.quantizers import Quantizers
from bittrue.targets import Target, catalogue


def earlier_forms(
    simulation: Simulation, form: str, left_float: tuple[str, ...] = ()
) -> Iterator[tuple[Capture, Target, Options]]:
    """The model with this value of `transformers`, as today's release and earlier ones have it."""
    main, target = simulation.setup.variants.main, simulation.target
    options = replace(simulation.setup.options, left_float=left_float)
    spelling, captures = main.graph.spelling, [lambda: main]
    if spelling and form == "float":
        spelling, target = None, target.with_float_transformers()
    elif spelling and spelling.per_token and form == "integer":
        spelling = replace(spelling, per_token=False)
        target = target.model_copy(update={"transformers": form})
    # A language model once had the example's length, and 8 bits on every target.
    if (axes := without_free_length(main.axes)) != main.axes:
        example = simulation.example.filled(simulation.device)
        captures.append(lambda: capture(eval_copy(simulation.model), example, axes, thorough=False))
    for found in (make() for make in captures):
        if found.graph.spelling != spelling:
            found = replace(found, graph=respelled(found.graph.captured, spelling))
        yield from ((each, target, options) for each in (found, *with_transposes_unseen(found)))
        if target.lift_1d != "never" or target.uint8_inputs:  # such layers once stayed float
            plain = target.model_copy(update={"lift_1d": "never", "uint8_inputs": False})
            yield replace(found, graph=respelled(found.graph.captured, spelling)), plain, options
        if options.activation_bits == 16 and main.graph.is_language and target.abilities.compiled:
            yield found, target, replace(options, activation_bits=8)


def follow_earlier_release(
    simulation: Simulation, state: Mapping[str, Any], complete: bool
) -> None:
    """Take the earlier plan, if that is the one that `state` was made for."""

    def made_for(facts: Mapping[str, str]) -> tuple[str | None, ...]:
        return facts.get("target"), facts.get("plan"), facts.get("transformers"), facts.get("float")

    def identity(*parts: Any) -> dict[str, Any]:
        return identity_module(*parts).state_dict(prefix="built_for.")

    wanted, now = made_for(facts_in(state)), (simulation.target, simulation.setup.options)
    if made_for(facts_in(identity(*now, simulation.plan))) == wanted or not wanted[1]:
        return
    changes = catalogue.earlier_keys(simulation.target.name)
    found = left_float_in(facts_in(state))
    for main, today, options in earlier_forms(simulation, wanted[2] or "float", found):
        earlier = (
            [reduce(lambda known, keys: known.changed(**keys), changes, today)] if changes else []
        )
        for target in (today, *earlier):
            plan = make_plan(main.graph, target, options, module_aliases(simulation.model))
            if made_for(facts_in(own := identity(target, options, plan))) != wanted:
                continue
            own |= simulation.model.state_dict(prefix="model.")
            own |= Quantizers(plan, main.graph).state_dict(prefix="quantizers.")
            check_state(own, state, "This state_dict", complete)
            if target is not today or today.lift_1d != simulation.target.lift_1d:
                warnings.warn(
                    f"This state_dict follows an earlier description of {today.name!r}, and the "
                    "model now does too. To follow the chip as it is described today, quantize "
                    "the float model again.",
                    QuantizationWarning,
                    stacklevel=3,
                )
            simulation.switch(main, target, options, plan)
            return
