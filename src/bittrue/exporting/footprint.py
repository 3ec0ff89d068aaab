"""The flash and the RAM that a file needs on its device."""

import importlib
from dataclasses import dataclass
from pathlib import Path

from bittrue.exporting.vela import Compilation
from bittrue.targets import Target


@dataclass(frozen=True)
class Footprint:
    """In bytes. For an Ethos-U they are those of the file that Vela makes."""

    flash: int
    ram: int  # the arena, with the kernels' scratch memory and the interpreter's own
    # Each layer in the order of execution, with the most that tensors and scratch memory then take.
    layers: tuple[tuple[str, int], ...]

    @property
    def peak(self) -> str:
        """The layer that needs most."""
        return max(self.layers, key=lambda layer: layer[1])[0]

    def rows(self) -> list[tuple[str, str]]:
        return [
            ("flash", f"{self.flash:,} bytes"),
            ("RAM", f"{self.ram:,} bytes of arena; {self.peak} needs most"),
        ]


def footprint_of(path: Path, target: Target, vela: Compilation | None) -> Footprint | None:
    """None unless the target is a microcontroller or an Ethos-U."""
    if not target.abilities.integers_only:
        return None
    arena = importlib.import_module("bittrue.backends.litert.arena")
    layers = tuple(arena.in_use_by_layer(path))
    if vela:
        return Footprint(vela.file_bytes, vela.sram_bytes, layers)
    return Footprint(path.stat().st_size, arena.arena_size(path), layers)
