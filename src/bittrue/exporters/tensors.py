"""The deployed integers and scales as safetensors, for those who write their own kernels."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from bittrue.files import staged
from bittrue.planning import Step
from bittrue.simulation import batches
from bittrue.simulation.integer_run import Values
from bittrue.simulation.model import QuantizedModel


def layer_outputs(qmodel: QuantizedModel, inputs: Any) -> dict[str, Tensor]:
    """The stored integers that each step gives for one batch."""
    call = batches.call_for(qmodel._example, inputs, "inputs").to(qmodel._device)
    program, outputs = qmodel._program(call), {}

    def tap(step: Step, values: Values) -> Tensor:
        codes, grid = values.codes[step.output], program.deployment.encodings[step.name].out
        stored = (codes + grid.stored_zero).cpu().contiguous().numpy().astype(grid.dtype)
        outputs[f"{step.name}.output"] = torch.from_numpy(stored)
        return codes

    program.run(call.tensors, tap)
    return outputs


def write_tensors(qmodel: QuantizedModel, path: Path, inputs: Any) -> None:
    deployment = qmodel._deployment()
    tensors = {} if inputs is None else layer_outputs(qmodel, inputs)
    for name, encodings in deployment.encodings.items():
        if weight := encodings.weight:
            dtype = torch.int8 if weight.format.bits <= 8 else torch.int16
            # Asymmetric codes are unsigned; half of their range is taken off to fit a signed type.
            middle = 2 ** (weight.format.bits - 1) * (weight.format.scheme == "asymmetric")
            tensors[f"{name}.weight"] = (weight.codes + weight.zero_point - middle).to(dtype)
            tensors[f"{name}.weight_scale"] = weight.scale
            tensors[f"{name}.weight_zero_point"] = torch.tensor(
                weight.zero_point - middle, dtype=torch.int32
            )
        if encodings.bias is not None:
            tensors[f"{name}.bias"] = encodings.bias
            if encodings.bias_shift is not None:
                tensors[f"{name}.bias_shift"] = torch.tensor(encodings.bias_shift).int()
        grids = {"output": encodings.output} | {
            f"input{i or ''}": g for i, g in enumerate(encodings.inputs)
        }
        for role, grid in grids.items():
            if grid is not None:
                tensors[f"{name}.{role}_scale"] = torch.tensor(grid.scale)
                tensors[f"{name}.{role}_zero_point"] = torch.tensor(
                    grid.stored_zero, dtype=torch.int32
                )
        if out := encodings.output:
            tensors[f"{name}.output_limits"] = (
                torch.tensor([out.low, out.high], dtype=torch.int32) + out.stored_zero
            )
            for end, limit in zip(
                ("min", "max"), deployment.channel_limits.get(name, ()), strict=False
            ):
                if limit is not None:
                    tensors[f"{name}.output_{end}"] = limit.flatten().int() + out.stored_zero
    for name, (gain, shift) in deployment.smoothing.items():
        tensors |= {f"{name}.gain": gain, f"{name}.shift": shift}
    copies = {key: value.to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    with staged(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(copies, {"bittrue.target": qmodel.target.name}))
