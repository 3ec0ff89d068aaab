"""What Arm's Vela compiler makes of a file for an Ethos-U."""

import csv
import importlib
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bittrue.backends.protocol import required
from bittrue.errors import QuantizationError
from bittrue.targets import Target

_FALLBACK = re.compile(r"operator: (?P<kind>\w+), ofm: '(?P<tensor>.*)'\s+Reason: (?P<reason>.*)")


@dataclass(frozen=True)
class Compilation:
    """Vela's estimates. It counts its own operators, of which a layer may have several."""

    accelerator: str
    npu_operators: int
    cpu_operators: int
    fallbacks: dict[str, str]  # why each of these layers runs on the CPU
    sram_bytes: int
    flash_bytes: int  # or DRAM, where the chip reads its weights from there
    cycles: int
    file_bytes: int  # of the file that it writes

    def rows(self) -> list[tuple[str, str]]:
        total = self.npu_operators + self.cpu_operators
        return [
            ("Vela", f"{self.npu_operators} of {total} operators on the {self.accelerator}"),
            *((f"on the CPU: {layer}", why) for layer, why in self.fallbacks.items()),
            ("cycles", f"{self.cycles:,}, as Vela estimates them"),
        ]


def compiled(path: Path, target: Target) -> Compilation | None:
    """None unless the target is an Ethos-U. Its `compile_options` are Vela's."""
    if target.file.form != "ethos-u":
        return None
    required("ethosu", "The compiler Vela", "ethos-u")
    options = [f"--{key}={value}" for key, value in target.file.compile_options.items()]
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-m", "ethosu.vela", *options, f"--output-dir={folder}"
        done = subprocess.run([*command, path.absolute()], capture_output=True, text=True)
        counts = dict(re.findall(r"([CN]PU) operators = (\d+)", done.stdout))
        if done.returncode or len(counts) < 2:
            said = (done.stdout + done.stderr).strip().rpartition("\n")[2]
            raise QuantizationError(
                f"Vela cannot compile the model for {target.name!r} ({said:.300}). Check the "
                "target's compile_options, or replace the layer that it names."
            )
        (summary,) = csv.DictReader(next(Path(folder).glob("*.csv")).read_text().splitlines())
        size = next(Path(folder).glob("*.tflite")).stat().st_size
    used = {
        key: round(1024 * float(x)) for key, x in summary.items() if key.endswith("_memory_used")
    }
    flatbuffer = importlib.import_module("bittrue.backends.litert.flatbuffer")
    layers = flatbuffer.layers_in(flatbuffer.unpacked(path))
    return Compilation(
        summary["accelerator_configuration"],
        int(counts["NPU"]),
        int(counts["CPU"]),
        {
            layers.get(m["tensor"], m["tensor"]): f"{m['kind']}: {m['reason']}"
            for m in _FALLBACK.finditer(done.stdout)
        },
        sram := used["sram_memory_used"],
        sum(used.values()) - sram,
        round(float(summary["cycles_total"])),
        size,
    )
