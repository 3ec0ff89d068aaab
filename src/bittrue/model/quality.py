"""How near a quantized model is to its float original. docs/accuracy.md gives the measures."""

from dataclasses import dataclass

from bittrue.terminal import table

_MOST_KL = 0.3  # nats a token, which adds about a third to the perplexity
CLASSES, _MOST_CLASS_KL, _LEAST_CLASS_DB = "classes", 0.2, 10.0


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
    def _most_kl(self) -> float:
        return _MOST_CLASS_KL if self.kind == CLASSES else _MOST_KL

    @property
    def good(self) -> bool:
        if self.kl is None:
            return self.sqnr >= self.least
        if self.kind == CLASSES:  # most of whose scores decide nothing
            return self.sqnr >= (_LEAST_CLASS_DB if self.kl <= self._most_kl else self.least)
        return self.sqnr >= self.least and self.kl <= self._most_kl

    def __str__(self) -> str:
        text = f"SQNR {self.sqnr:.1f} dB, where {self.least:g} is good"
        if self.kl is not None:
            text += f"; KL divergence {self.kl:.2g}, where {self._most_kl:g} is good"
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
    def _worst_first(self) -> list[OutputQuality]:
        return sorted(self.outputs, key=lambda output: (output.good, output.sqnr - output.least))

    @property
    def problem(self) -> str:
        worst = self._worst_first[0]
        return f"its output {worst.name!r} has {worst}"

    def rows(self) -> list[tuple[str, str]]:
        lines = [
            (f"  {x.name}", f"{'POOR ' * (not x.good)}{x.kind}: {x}") for x in self._worst_first
        ]
        more = f"; the worst 8 of {len(lines)} outputs follow" * (len(lines) > 8)
        verdict = f"{'good' if self.good else 'POOR'} on {self.samples:,} samples{more}"
        return [("quality", verdict), *lines[:8]]

    def __repr__(self) -> str:
        return table(self.rows())
