"""`max_flash` and `max_ram`: narrowing a model until its file fits, where that loses least."""

import warnings
from dataclasses import replace
from typing import Any

from bittrue.calibration.observation import Statistics
from bittrue.errors import QuantizationError, QuantizationWarning, advice, and_more
from bittrue.exporting.footprint import Footprint, footprint_of
from bittrue.exporting.formats import device_ends, export
from bittrue.exporting.vela import compiled
from bittrue.files import temporary_folder
from bittrue.methods.escalation import override
from bittrue.methods.samples import Sample, updated
from bittrue.methods.width_ladder import Ladder
from bittrue.model.quantized_model import Improvement, QuantizedModel
from bittrue.planning import Kind
from bittrue.targets import Target

_NOTES = 384  # bytes that are left for the metadata that the command adds


def check_memory(max_flash: Any, max_ram: Any, target: Target) -> None:
    for name, limit in ("max_flash", max_flash), ("max_ram", max_ram):
        is_number = isinstance(limit, int | float) and not isinstance(limit, bool)
        if limit is not None and not (is_number and 1 <= limit < 2**63):
            raise QuantizationError(f"{name}={limit!r} is not usable. Give a number of bytes.")
    if max_ram is not None and not target.abilities.integers_only:
        raise QuantizationError(
            f"{_option('max_ram')} is a microcontroller's arena, and the target {target.name!r} "
            'has none. Leave it out, or choose "litert-micro" or an Ethos-U.'
        )


def _option(name: str) -> str:
    return advice(name, f"--{name.replace('_', '-')}")


class MemoryBudget:
    """It measures the file itself, so that whatever that carries beside the weights counts."""

    def __init__(self, qmodel: QuantizedModel, flash: float | None, ram: float | None) -> None:
        self._qmodel, self._flash, self._ram = qmodel, flash, ram
        self.narrowed: list[str] = []  # what had to be done, in words
        self._spare = 0  # bytes of flash that the improvements have turned out to add

    def _measured(self) -> Footprint:
        """The flash is that of the larger file, with integer inputs and outputs or without."""
        qmodel, target = self._qmodel, self._qmodel.target
        with (
            temporary_folder() as folder,
            warnings.catch_warnings(action="ignore", category=QuantizationWarning),
        ):
            path, sizes = folder / f"model{target.abilities.suffix}", [0]
            for ends in [{}, *filter(None, [device_ends(qmodel)])]:
                export(qmodel, path, check=False, **ends)
                sizes.append(sum(file.stat().st_size for file in folder.glob(f"{path.name}*")))
            vela = compiled(path, target)
            found = footprint_of(path, target, vela) or Footprint(0, 0, ())
        return replace(found, flash=(found.flash if vela else max(sizes)) + _NOTES)

    def fits(self) -> bool:
        found = self._measured()
        return found.flash <= (self._flash or found.flash) and found.ram <= (self._ram or found.ram)

    def tighten(self) -> None:
        """After the methods have taken a model that did fit past the limit."""
        found = self._measured()
        self._spare += 2 * max(round(found.flash - (self._flash or found.flash)), 0)

    def narrow(
        self, samples: list[Sample], rounded: bool, progress: bool | None
    ) -> Statistics | None:
        """Returns the new plan's statistics, if there is one. `rounded`: a method will follow."""
        self.narrowed, statistics = [], None
        while self._ram and (found := self._measured()).ram > self._ram:
            changes = self._narrower_activations(found, self._ram)
            statistics = override(self._qmodel, changes.items(), samples)
        if self._flash and (found := self._measured()).flash > self._flash - self._spare:
            statistics = self._narrow_weights(found, samples, rounded, progress)
        return statistics

    def _too_large(self, found: Footprint) -> set[str]:
        """The layers that need more RAM than there is."""
        most, excess = max(size for _, size in found.layers), found.ram - (self._ram or found.ram)
        return {name for name, size in found.layers if size > most - excess}

    def _narrower_activations(self, found: Footprint, limit: float) -> dict[str, dict[str, int]]:
        """8 bits for what the layers read and write that need too much."""
        plan, most = self._qmodel.plan, max(size for _, size in found.layers)
        large = self._too_large(found)
        steps = [step for step in plan.steps if step.name in large]
        keys = {plan.producers[name].grid for step in steps for name in step.operands}
        keys = {key for key in keys | {s.grid for s in steps} if key}
        done = self._qmodel.simulation.setup.options.raised
        changes = {
            step.output: {"activation_bits": 8}
            for step in plan.steps
            if step.grid in keys and step.kind is not Kind.MOVE
            if plan.grids[step.grid or ""].format.bits > 8 and step.output not in done
        }
        if not changes:
            raise QuantizationError(
                f"No model fits into {_option('max_ram')} of {limit:,.0f} bytes. The least is "
                f"{found.ram:,}, and {found.peak!r} sets it, with {most:,} bytes of tensors and "
                "scratch memory. Allow that much, or make the input or that layer smaller."
            )
        self.narrowed.append(f"8-bit activations for {and_more(list(changes))}")
        return changes

    def _narrow_weights(
        self, found: Footprint, samples: list[Sample], rounded: bool, progress: bool | None
    ) -> Statistics:
        """The ladder counts weights alone, so it is corrected by each file that it leads to."""
        qmodel, limit = self._qmodel, (self._flash or 0) - self._spare
        choices = [bits for bits in qmodel.target.weights.bits if bits <= 8]
        ladder = Ladder(qmodel, updated(qmodel, samples), choices, True, rounded, progress)
        widths, kept = ladder.present, qmodel.simulation.overridden("weight_bits")
        while True:
            ladder.only_narrow(but=kept)
            if widths == ladder.rungs(0)[0] and found.flash > limit:
                raise self._no_room(found.flash + self._spare, *ladder.heaviest(widths))
            widths = ladder.rungs(ladder.cost(widths) - 8 * (found.flash - limit))[-1]
            changes = {name: {"weight_bits": n} for name, n in ladder.by_layer(widths).items()}
            statistics, found = override(qmodel, changes.items(), samples), self._measured()
            # The reference kernels unpack a narrow weight into the arena.
            narrow = ladder.by_layer({k: n for k, n in widths.items() if n < ladder.present[k]})
            if self._ram and found.ram > self._ram and (more := self._too_large(found) & {*narrow}):
                kept |= more
            elif found.flash <= limit:
                self.narrowed.append(f"narrower weights for {and_more(list(narrow))}")
                return statistics

    def _no_room(self, least: int, layer: str, size: int) -> QuantizationError:
        beside = f" and {_option('max_ram')} of {self._ram:,.0f}" if self._ram else ""
        return QuantizationError(
            f"No model fits into {_option('max_flash')} of {self._flash:,.0f} bytes{beside}. The "
            f"least is {least:,}, and {layer!r} has the most weights, with {size:,} bytes. Allow "
            "that much, or make that layer smaller."
        )

    def told(self, before: float, after: float) -> list[Improvement]:
        detail = ", ".join(self.narrowed)
        return [Improvement("fit_memory", True, before, after, detail)] if detail else []
