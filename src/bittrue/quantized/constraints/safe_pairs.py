"""Weight scales at which no pair of products saturates an x86 kernel. See `numerics.pairs`."""

from torch import Tensor

from bittrue.numerics import pairs
from bittrue.numerics.levels import Levels
from bittrue.planning import Plan
from bittrue.quantized.constraints.base import Constraint
from bittrue.quantized.weights import Weights


class SafePairs(Constraint):
    @staticmethod
    def applies(plan: Plan) -> bool:
        return any(weight.paired for weight in plan.weights.values())

    def finest(self, grids: Levels, weights: Weights) -> Tensor:
        held = weights.quantizers.paired.to(self.channels.device)[self.channels.clip].round()
        return pairs.finest_scale(weights.largest_pairs) * held
