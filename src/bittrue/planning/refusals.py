"""The layers that a device of integers alone cannot run."""

from bittrue.graph.nodes import Graph
from bittrue.ir.composites import SOFTMAX
from bittrue.operators import Role
from bittrue.planning.plan import Kind, Plan, Step
from bittrue.planning.reasons import Reason
from bittrue.targets import Target

_ONLY_NARROW = {"prelu", "upsample_linear1d", "upsample_bilinear2d"}
_SOFTMAXES = {"softmax", "_softmax", SOFTMAX}  # tflite-micro's tables differ from CPU to CPU


def float_steps(plan: Plan, graph: Graph) -> list[Step]:
    """Those that compute in float. One that only moves floats follows from another."""
    found = []
    for step in plan.steps:
        if step.kind is Kind.FLOAT and step.name not in graph.precomputed:
            role = step.operator(graph).role
            follows = role is Role.MOVE and step.reason is Reason.FLOAT_INPUT
            found += [step] * (
                (graph[step.name].is_float or role is Role.RECURRENT) and not follows
            )
    return found


def refusals(plan: Plan, graph: Graph, target: Target) -> dict[str, str]:
    """Why each of these layers cannot run. One that the user has kept in float is left out."""
    steps = float_steps(plan, graph)
    is_asked = any(step.reason is Reason.OVERRIDE for step in steps)
    following = Reason.FLOAT_INPUT, Reason.FLOAT_STRETCH, Reason.BESIDE_SENSITIVE
    causes = [step for step in steps if step.reason not in (*following, Reason.OVERRIDE)]
    found = {step.name: step.rule for step in causes or ([] if is_asked else steps)}
    lacking = _ONLY_NARROW | (_SOFTMAXES if target.file.form == "tflite-micro" else set())
    for step in (step for step in plan.steps if step.kind is Kind.INTEGER and step.grid):
        if graph[step.name].op in lacking:
            ends = (step, *(plan.producers[name] for name in step.operands))
            if wide := [s.output for s in ends if plan.grids[s.grid or ""].format.bits > 8]:
                names = " and ".join(map(repr, wide))
                found[step.name] = (
                    f"it has no kernel for 16 bits, so give {names} activation_bits=8"
                )
    return found
