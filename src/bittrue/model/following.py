"""Taking the plan of a `state_dict`, which calibration or `quantize` may have revised."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bittrue.capture.checking import Capture
from bittrue.capture.naming import module_aliases
from bittrue.errors import QuantizationWarning
from bittrue.model.identity import RECORD, Identity, check_state, facts_in, facts_of
from bittrue.model.migrations.state_dicts import earlier_forms, earlier_targets, options_in
from bittrue.model.record import Record, mark_of
from bittrue.model.simulation import Simulation
from bittrue.planning import Options, Plan, make_plan
from bittrue.planning.stored import restored
from bittrue.quantized.quantizers import Quantizers
from bittrue.targets import Target


def follow(simulation: Simulation, state: Mapping[str, Any], complete: bool) -> None:
    """A state that was made with other options is left for `check_state` to refuse."""
    facts, record = facts_in(state), Record.unpacked(state.get(RECORD))
    own, target = simulation.setup.options, simulation.target

    def fits(target: Target, options: Options, plan: Plan) -> bool:
        ours = facts_of(target, options, plan)
        return all(ours.get(k) == facts.get(k) for k in ("target", "plan", "transformers", "float"))

    def take(main: Capture, target: Target, options: Options, plan: Plan) -> None:
        expected = Identity(main.graph, target, options, plan).state_dict(prefix="built_for.")
        expected |= simulation.model.state_dict(prefix="model.")
        expected |= Quantizers(plan, main.graph).state_dict(prefix="quantizers.")
        check_state(expected, state, "This state_dict", complete)
        simulation.switch(main, target, options, plan)

    options = options_in(facts, own)
    if record and record.options.asked == own.asked:
        options = replace(record.options, keeps_activation_bits=own.keeps_activation_bits)
        plan = restored(record.plan)
        if (options, plan.steps) != (own, simulation.plan.steps):
            main = simulation.rewritten(target, options)
            if record.mark == mark_of(target, main.graph):
                return take(main, target, options, plan)
    if "plan" not in facts or fits(target, own, simulation.plan):
        return None
    for main, today, each in earlier_forms(simulation, facts.get("transformers", "float"), options):
        for then in earlier_targets(today):
            plan = make_plan(main.graph, then, each, module_aliases(simulation.model))
            if fits(then, each, plan):
                take(main, then, each, plan)
                return (
                    _warn(today) if then is not today or today.lift_1d != target.lift_1d else None
                )
    return None


def _warn(target: Target) -> None:
    warnings.warn(
        f"This state_dict follows an earlier description of {target.name!r}, and the model now "
        "does too. To follow the chip as it is described today, quantize the float model again.",
        QuantizationWarning,
        stacklevel=4,
    )
