"""Which weights gain most from more bits, for the room that those take."""

import math
from collections import defaultdict
from collections.abc import Sequence, Set

from bittrue.errors import QuantizationError
from bittrue.methods.samples import Sample
from bittrue.methods.sensitivity import ChannelStatistics
from bittrue.methods.weight_harm import left_by_rounding, weight_harm
from bittrue.model.quantized_model import QuantizedModel
from bittrue.quantized.layers import Layer

# The width of each stored weight. Layers that share one share their width.
Widths = dict[str, int]


class Ladder:
    def __init__(
        self,
        qmodel: QuantizedModel,
        samples: list[Sample],
        choices: Sequence[int],
        stored: bool,
        rounded: bool,
        progress: bool | None,
    ) -> None:
        """If `stored`, a weight costs the bits that it takes in the file, and else its width."""
        self._stored, self._unpacked = stored, qmodel.target.abilities.unpacked
        self._layers: dict[str, list[Layer]] = defaultdict(list)
        for layer in qmodel.simulation.layers():
            if ref := layer.operator.weight(layer.node):
                self._layers[ref.name].append(layer)
        if not self._layers:
            raise QuantizationError(
                "No layer of this model has integer weights. Check qmodel.plan."
            )
        self.count = sum(group[0].raw.numel() for group in self._layers.values())
        self.present = {key: group[0].format.bits for key, group in self._layers.items()}
        measured = ChannelStatistics(qmodel, samples, progress)

        def harm(layer: Layer, bits: int) -> float:
            left = left_by_rounding(layer, sum(x.rows for x in samples)) if rounded else 1.0
            return weight_harm(layer, bits, measured) * left

        # Embeddings and the products inside a recurrence are not measured, and keep their width.
        self._harm = {
            key: {bits: sum(harm(layer, bits) for layer in group) for bits in choices}
            if all(layer.step.has_bias and not layer.step.within for layer in group)
            else {self.present[key]: 0.0}
            for key, group in self._layers.items()
        }

    def only_narrow(self, but: Set[str]) -> None:
        """From now on no weight grows past its present width, and those of these layers stay."""
        for key, bits in self.present.items():
            is_kept = any(x.step.name in but or x.format.block for x in self._layers[key])
            lower = {b: h for b, h in self._harm[key].items() if b <= bits and not is_kept}
            self._harm[key] = {bits: 0.0} | lower

    def _bits(self, key: str, width: int) -> int:
        """A file holds a weight in 4, 8 or 16 bits."""
        layer = self._layers[key][0]
        if self._stored:
            is_unpacked = layer.operator.family(layer.node, layer.graph) in self._unpacked
            width = max(8 if is_unpacked else 4, 2 ** math.ceil(math.log2(width)))
        return layer.raw.numel() * width

    def cost(self, widths: Widths) -> float:
        """In bits."""
        return sum(self._bits(*pair) for pair in widths.items())

    def heaviest(self, widths: Widths) -> tuple[str, int]:
        """A layer, and the bytes of its weight."""
        key = max(widths, key=lambda key: self._bits(key, widths[key]))
        return self._layers[key][0].step.name, self._bits(key, widths[key]) // 8

    def by_layer(self, widths: Widths) -> dict[str, int]:
        return {x.step.name: bits for key, bits in widths.items() for x in self._layers[key]}

    def rungs(self, budget: float = math.inf) -> list[Widths]:
        """From the smallest model up, each time widening the layer that gains most for its size."""
        sizes = {key: {b: self._bits(key, b) for b in each} for key, each in self._harm.items()}
        widths = {key: min(each, key=lambda b: (each[b], -b)) for key, each in sizes.items()}
        rungs = [widths]
        while True:
            room = budget - self.cost(widths)
            moves = [
                ((harm[widths[key]] - harm[bits]) / extra, -bits, key)
                for key, harm in self._harm.items()
                for bits in harm
                if 0 < (extra := sizes[key][bits] - sizes[key][widths[key]]) <= room
            ]
            if not moves:
                return rungs
            _, negative, key = max(moves)
            rungs.append(widths := widths | {key: -negative})
