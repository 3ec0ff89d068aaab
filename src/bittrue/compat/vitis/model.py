"""The model that a Vitis AI script is handed, and the folder that keeps it."""

import math
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

import bittrue as bt
from bittrue.capture.calls import Call
from bittrue.compat.facade import Facade
from bittrue.files import all_or_nothing, write_json
from bittrue.ir import ops
from bittrue.numerics.levels import position_of

CHECKPOINT, _FINETUNED = "bittrue.safetensors", "fast_finetuned"


class QuantModel(Facade):
    last_call: tuple[Any, Any] | None = None  # what `deploy_check` writes the values for

    def _spread(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """AMD's model also takes its inputs as one list."""
        if len(args) == 1 and type(args[0]) in (list, tuple):
            first = next(iter(self.qmodel.simulation.example.arguments()[0]), None)
            return tuple(args[0]) if torch.is_tensor(first) else args
        return args

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*(args := self._spread(args)), **kwargs)
        self.last_call = None if self.training else (args, kwargs)
        return result

    def _latest(self, caller: str) -> Call:
        if self.last_call is None:
            raise bt.QuantizationError(
                f"{caller} needs an input, and the model has been given none. Run one batch "
                "through it first."
            )
        return Call.of(self.qmodel.model, *self.last_call).to(self.qmodel.simulation.device)


def store(qmodel: bt.QuantizedModel, folder: Path, finetuned: bool = False) -> None:
    """Write the checkpoint, and quant_info.json for people to read."""
    info: dict[str, Any] = {"param": {}, "output": {}, "input": {}}
    for row in qmodel.plan:
        if row.format and row.kind != "bias" and (found := qmodel.encodings.get(row.name)):
            steps = [-round(math.log2(s)) if row.format.power_of_two else s for s in found.scale]
            side = "input" if row.name in qmodel.simulation.graph.inputs else "output"
            section = info["param" if row.kind == "weight" else side]
            section[row.name] = [[found.bits, step] for step in steps]
    for op in qmodel.program:
        if isinstance(op, ops.Weighted) and op.bias is not None:
            pairs = [[32, unit] for unit in op.unit.tolist()]
            if op.bias_shift is not None:
                pairs = [[8, position_of(pairs[0][1]) - op.bias_shift]]
            info["param"][f"{op.call.name}.bias"] = pairs
    info |= {"target": qmodel.target.name, _FINETUNED: finetuned}
    with all_or_nothing():
        bt.save(qmodel, folder / CHECKPOINT, metadata={_FINETUNED: str(finetuned)})
        write_json(folder / "quant_info.json", info)


def restore(folder: Path, module: nn.Module, remedy: str) -> tuple[bt.QuantizedModel, bool]:
    """Also whether it was fine-tuned. `remedy` says what writes such a folder."""
    if not (path := folder / CHECKPOINT).is_file():
        raise bt.QuantizationError(f"{str(folder)!r} holds no calibration of bittrue's. {remedy}.")
    qmodel = bt.load(path, module)
    with safetensors.safe_open(path, "pt") as file:
        return qmodel, file.metadata().get(_FINETUNED) == "True"
