"""`Inspector`."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

import bittrue as bt
from bittrue.compat.refusals import refuse
from bittrue.compat.unknown_names import Foreign
from bittrue.files import staged


def dpu_target(caller: str, option: str, name: Any) -> bt.Target:
    if isinstance(name, int) or str(name).lower().startswith("0x"):
        raise refuse(caller, option, name, "Give the DPU's name, such as DPUCZDX8G_ISA1_B4096")
    return bt.Target.load(name)


class Inspector(Foreign):
    def __init__(self, name_or_fingerprint: Any) -> None:
        self._target = dpu_target("Inspector", "name_or_fingerprint", name_or_fingerprint)

    def inspect(
        self,
        module: nn.Module,
        input_args: Any,
        device: Any = None,
        output_dir: Any = "quantize_result",
        verbose_level: int = 1,
        image_format: str | None = None,
    ) -> Any:
        """Write inspect_TARGET.txt, print it unless `verbose_level` is 0, and return the result."""
        if image_format is not None:
            raise refuse("inspect", "image_format", image_format, "Only the text is written")
        module = module if device is None else copy.deepcopy(module).to(device)
        result = bt.inspect(module, input_args, target=self._target)
        with staged(Path(output_dir) / f"inspect_{Path(self._target.name).name}.txt") as scratch:
            scratch.write_text(f"{result}\n", "utf-8")
        if verbose_level:
            print(result)
        return result
