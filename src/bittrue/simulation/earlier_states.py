"""State dicts from a release whose built-in target planned the same model otherwise."""

import warnings
from collections.abc import Mapping
from functools import reduce
from typing import Any

from bittrue.capture.naming import module_aliases
from bittrue.errors import QuantizationWarning
from bittrue.planning import make_plan
from bittrue.simulation.core import Simulation
from bittrue.simulation.state.identity import check_state, facts_in, identity_module
from bittrue.simulation.state.quantizers import Quantizers
from bittrue.targets import catalogue


def follow_earlier_release(
    simulation: Simulation, state: Mapping[str, Any], complete: bool
) -> None:
    """Take the earlier plan, if that is the one that `state` was made for."""
    target, options, graph = simulation.target, simulation.setup.options, simulation.graph

    def made_for(facts: Mapping[str, str]) -> tuple[str | None, ...]:
        return facts.get("target"), facts.get("plan"), facts.get("transformers")

    def identity(*parts: Any) -> dict[str, Any]:
        return identity_module(*parts).state_dict(prefix="built_for.")

    wanted, targets = made_for(facts_in(state)), [target]
    if made_for(facts_in(identity(target, options, simulation.plan))) == wanted or not wanted[1]:
        return
    if graph.spelling and not wanted[2]:
        targets, graph = [target.with_float_transformers()], graph.captured
    if changes := catalogue.earlier_keys(target.name):
        targets.append(reduce(lambda known, keys: known.changed(**keys), changes, targets[0]))
    for target in targets:
        plan = make_plan(graph, target, options, module_aliases(simulation.model))
        if made_for(facts_in(own := identity(target, options, plan))) == wanted:
            break
    else:
        return
    own |= simulation.model.state_dict(prefix="model.")
    own |= Quantizers(plan, graph).state_dict(prefix="quantizers.")
    check_state(own, state, "This state_dict", complete)
    if target is not targets[0]:
        warnings.warn(
            f"This state_dict follows an earlier description of {simulation.target.name!r}, and "
            "the model now does too. To follow the chip as it is described today, quantize the "
            "float model again.",
            QuantizationWarning,
            stacklevel=3,
        )
    simulation.switch(graph, target, plan)
