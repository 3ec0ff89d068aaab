"""Each rule by which a device restricts scales or biases. `base` says how to write one."""

from bittrue.quantized.constraints.base import Constraint
from bittrue.quantized.constraints.headroom import Headroom
from bittrue.quantized.constraints.narrow_biases import NarrowBiases
from bittrue.quantized.constraints.ratios import Ratios
from bittrue.quantized.constraints.safe_pairs import SafePairs
from bittrue.quantized.constraints.shifts import Shifts
from bittrue.quantized.constraints.short_biases import ShortBiases
from bittrue.quantized.constraints.short_multipliers import ShortMultipliers
from bittrue.quantized.constraints.ties import CpuTies, TableTies
from bittrue.quantized.constraints.usable_scales import UsableScales

# In the order in which they move the activations' scales. Stored models' numbers depend on it.
CONSTRAINTS: tuple[type[Constraint], ...] = (
    UsableScales,
    TableTies,
    SafePairs,
    Headroom,
    Ratios,
    CpuTies,
    Shifts,
    ShortBiases,
    NarrowBiases,
    ShortMultipliers,
)

__all__ = ["CONSTRAINTS", "Constraint"]
