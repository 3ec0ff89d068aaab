"""Which 8-bit weights do without the code -128.

Arm64 kernels add two products in 16 bits, and only two weights of -128 can overflow that. A
portable plan therefore makes symmetric 8-bit weights narrow, unless a weight was given an
encoding that has that code.
"""

from collections.abc import Collection
from dataclasses import replace

from bittrue.numerics.formats import Format
from bittrue.planning.plan import Plan
from bittrue.targets import Target


def may_be_narrowed(fmt: Format, target: Target) -> bool:
    plain = not (fmt.power_of_two or fmt.block)
    return fmt.bits == 8 and target.weights.scheme == "symmetric" and plain


def full_range(plan: Plan, target: Target) -> list[str]:
    """The weights that could be narrow, and are not."""
    formats = ((key, weight.format) for key, weight in plan.weights.items())
    return [k for k, fmt in formats if may_be_narrowed(fmt, target) and fmt.scheme != "narrow"]


def narrowed(plan: Plan, target: Target, but: Collection[str] = ()) -> Plan:
    """The plan as the target has it: portable or not. The weights in `but` keep -128."""
    portable = target.portable and plan.hardware.differs_by_cpu
    weights = dict(plan.weights)
    for key, weight in plan.weights.items():
        if may_be_narrowed(weight.format, target):
            narrow = portable and key not in but
            fmt = replace(weight.format, scheme="narrow" if narrow else "symmetric")
            weights[key] = replace(weight, format=fmt)
    return replace(plan, weights=weights, hardware=replace(plan.hardware, portable=portable))
