"""The deployed integers and scales as safetensors, for those who write their own kernels."""

from pathlib import Path

import safetensors.torch
import torch

from bittrue.files import staged
from bittrue.simulation.model import QuantizedModel


def write_tensors(qmodel: QuantizedModel, path: Path) -> None:
    deployment = qmodel._deployment()
    tensors = {}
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
        grids = {"output": encodings.output} | {
            f"input{i or ''}": g for i, g in enumerate(encodings.inputs)
        }
        for role, grid in grids.items():
            if grid is not None:
                tensors[f"{name}.{role}_scale"] = torch.tensor(grid.scale)
                tensors[f"{name}.{role}_zero_point"] = torch.tensor(
                    grid.zero_point, dtype=torch.int32
                )
        if out := encodings.output:
            tensors[f"{name}.output_limits"] = (
                torch.tensor([out.low, out.high], dtype=torch.int32) + out.zero_point
            )
            for end, limit in zip(
                ("min", "max"), deployment.channel_limits.get(name, ()), strict=False
            ):
                if limit is not None:
                    tensors[f"{name}.output_{end}"] = limit.flatten().int() + out.zero_point
    for name, (gain, shift) in deployment.smoothing.items():
        tensors |= {f"{name}.gain": gain, f"{name}.shift": shift}
    copies = {key: value.to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    with staged(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(copies, {"bittrue.target": qmodel.target.name}))
