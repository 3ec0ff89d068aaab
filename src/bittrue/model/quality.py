"""How near a quantized model is to its float original. docs/accuracy.md gives the measures."""

import math
from dataclasses import dataclass

from bittrue.terminal import table

MOST_KL = 0.3  # nats a token, which adds about a third to the perplexity
CLASSES, MOST_CLASS_KL, _LEAST_CLASS_DB = "classes", 0.2, 8.0


@dataclass(frozen=True)
class OutputQuality:
    """One output. `sqnr` is in dB, by the measure of its `kind`, and good from `least` on."""

    name: str
    kind: str
    sqnr: float
    least: float
    agreement: float | None = None  # the share of float's choices that it makes too
    kl: float | None = None  # of its probabilities from float's, in nats a choice

    @property
    def margin(self) -> float:
        """How many dB more noise it could take. It is negative if it falls short of `least`."""
        if self.kl is None or self.kind == CLASSES:
            return self.sqnr - self.least
        return min(self.sqnr - self.least, 10 * math.log10(MOST_KL / (self.kl + 1e-9)))

    @property
    def good(self) -> bool:
        """Most of a classifier's scores decide nothing, so its probabilities can speak for it."""
        is_near = self.kind == CLASSES and self.kl is not None and self.kl <= MOST_CLASS_KL
        return self.margin >= 0 or (is_near and self.sqnr >= _LEAST_CLASS_DB)

    def __str__(self) -> str:
        text = f"SQNR {self.sqnr:.1f} dB, where {self.least:g} is good"
        if self.kl is not None:
            most = MOST_CLASS_KL if self.kind == CLASSES else MOST_KL
            text += f"; KL divergence {self.kl:.2g}, where {most:g} is good"
        if self.agreement is not None:
            text += f"; float's choice on {self.agreement:.1%}"
        return text


@dataclass(frozen=True, repr=False)
class Quality:
    """What `qmodel.quality` holds. Print it for a line on each output.

    - `good` is true if every output is near enough to the float model's.
    - `outputs` has for each its `name`, `kind`, `sqnr`, `agreement`, `kl` and `good`.
    - `samples` is the number of samples that were judged.
    """

    outputs: tuple[OutputQuality, ...]
    samples: int

    @property
    def good(self) -> bool:
        return all(output.good for output in self.outputs)

    @property
    def margin(self) -> float:
        return min((output.margin for output in self.outputs), default=math.inf)

    @property
    def problem(self) -> str:
        worst = min(self.outputs, key=lambda output: (output.good, output.margin))
        return f"its output {worst.name!r} has {worst}"

    def rows(self) -> list[tuple[str, str]]:
        lines = [(f"  {x.name}", f"{'POOR ' * (not x.good)}{x.kind}: {x}") for x in self.outputs]
        worst = sorted(range(len(lines)), key=lambda index: self.outputs[index].margin)[:8]
        more = f"; the worst 8 of {len(lines)} outputs follow" * (len(lines) > 8)
        verdict = f"{'good' if self.good else 'POOR'} on {self.samples:,} samples{more}"
        return [("quality", verdict), *(lines[index] for index in sorted(worst))]

    def __repr__(self) -> str:
        return table(self.rows())
