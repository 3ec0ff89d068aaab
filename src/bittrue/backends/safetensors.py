"""The deployed integers and scales as safetensors, for those who write their own kernels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
from torch import Tensor

from bittrue.backends.protocol import Request, Written
from bittrue.errors import QuantizationError
from bittrue.files.ownership import TARGET_KEY
from bittrue.ir import ops
from bittrue.ir.program import Program, Stage


def _int32(value: Any) -> Tensor:
    return torch.as_tensor(value).int()


def _entries(stage: Stage, request: Request) -> Iterator[tuple[str, Tensor]]:
    op, out = stage.ops[-1], stage.output.type
    if weight := getattr(op, "weight", None) or getattr(op, "gains", None):
        kind = weight.type
        # Asymmetric codes are unsigned; half of their range is taken off to fit a signed type.
        zero_point = kind.zero_point - 2 ** (kind.bits - 1) * (not kind.signed)
        yield (
            "weight",
            (weight.codes.int() + zero_point).to(torch.int8 if kind.bits <= 8 else torch.int16),
        )
        yield from {"weight_scale": kind.scale, "weight_zero_point": _int32(zero_point)}.items()
        if weight.blocks:  # the codes above are multiples of these
            yield from {
                "block_scale": weight.blocks.scale,
                "block_size": _int32(weight.blocks.block[1]),
            }.items()
    for key in ("bias", "bias_shift"):
        if (value := getattr(op, key, None)) is not None:
            yield key, _int32(value)
    if rotation := getattr(op, "rotation", None):
        yield "rotation", _int32(rotation)
    if isinstance(op, ops.TokenLinear):
        yield "input_bits", _int32(op.bits)
        yield from [("float_bias", op.offset)] if op.offset is not None else ()
    if isinstance(op, ops.Quantize | ops.TokenLinear) and op.factors:
        yield from zip(("gain", "shift"), op.factors, strict=True)
    if isinstance(op, ops.Lookup) and op.factors:
        yield "gain", op.factors[0]
    grids = {f"input{i or ''}": x.grid for i, x in enumerate(stage.operands)}
    for role, grid in (grids | ({"output": out} if out else {})).items():
        yield f"{role}_scale", torch.tensor(grid.scale)
        yield f"{role}_zero_point", _int32(grid.stored_zero)
    if out is None:
        return
    ends = {
        "output_limits": [out.low, out.high],
        "output_min": op.limits[0],
        "output_max": op.limits[1],
    }
    yield from (
        (key, _int32(x).flatten() + out.stored_zero) for key, x in ends.items() if x is not None
    )
    if stage.name in request.codes:
        yield "output", request.codes[stage.name]


def write(program: Program, path: Path, request: Request) -> Written:
    tensors = {
        f"{stage.name}.{key}": value.to("cpu", copy=True).contiguous()
        for stage in program.stages
        if not isinstance(op := stage.ops[-1], ops.FloatOp) or op.partly
        for key, value in _entries(stage, request)
    }
    path.write_bytes(safetensors.torch.save(tensors, {TARGET_KEY: request.target.name}))
    return Written()


def run(path: Path, *_: Any, **__: Any) -> NoReturn:
    raise QuantizationError(
        f"{str(path)!r} holds tensors and no graph, so no runtime can run it. Export to .onnx, and "
        "verify that file."
    )


float_ops = metadata = run
