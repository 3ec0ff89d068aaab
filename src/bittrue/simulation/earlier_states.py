"""State dicts from a release whose built-in target planned the same model otherwise."""

import warnings
from collections.abc import Mapping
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
        return facts.get("target"), facts.get("plan")

    def identity(*parts: Any) -> dict[str, Any]:
        return identity_module(*parts).state_dict(prefix="built_for.")

    changes, wanted = catalogue.earlier_keys(target.name), made_for(facts_in(state))
    if not changes or made_for(facts_in(identity(target, options, simulation.plan))) == wanted:
        return
    for keys in changes:
        target = target.changed(**keys)
    plan = make_plan(graph, target, options, module_aliases(simulation.model))
    if made_for(facts_in(own := identity(target, options, plan))) != wanted:
        return
    own |= simulation.model.state_dict(prefix="model.")
    own |= Quantizers(plan, graph).state_dict(prefix="quantizers.")
    check_state(own, state, "This state_dict", complete)
    warnings.warn(
        f"This state_dict follows an earlier description of {simulation.target.name!r}, and the "
        "model now does too. Build any optimizer after loading it. To follow the chip as it is "
        "described today, quantize the float model again.",
        QuantizationWarning,
        stacklevel=3,
    )
    simulation.adopt(options, plan, target=target)
