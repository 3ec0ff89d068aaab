"""ExecuTorch's .pte, lowered to its XNNPACK backend from a module of Q and DQ operations."""

import json
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, singledispatchmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bittrue import exclusion, torch_private
from bittrue.backends.protocol import (
    Mode,
    Request,
    RuntimeFailure,
    Written,
    check_shapes,
    require_file,
    required,
)
from bittrue.errors import QuantizationError, first_line
from bittrue.files.ownership import TARGET_KEY
from bittrue.ir import ops
from bittrue.ir.geometry import Convolution, pad_amounts, padded, swapped_channels
from bittrue.ir.program import Program
from bittrue.ir.types import Grid
from bittrue.ir.values import Value, map_refs
from bittrue.targets.arithmetic.litert import shares_grid, stored_offset
from bittrue.terminal import captured

_ABOUT = "bittrue_about"  # a method that returns the metadata, as JSON
_QUANTIZED = torch.ops.quantized_decomposed


def _part(name: str) -> Any:
    return required(f"executorch.{name}", "A .pte file", "executorch")


@contextmanager
def _quietly() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _parameters(grid: Grid) -> tuple[Any, ...]:
    return grid.scale, stored_offset(grid), -128, 127, torch.int8


def _real(codes: Tensor, grid: Grid) -> Tensor:
    """Each reader gets a node of its own, or else the backend's change of layout fails."""
    return _QUANTIZED.dequantize_per_tensor(codes, *_parameters(grid))


def _codes(x: Tensor, grid: Grid) -> Tensor:
    return _QUANTIZED.quantize_per_tensor(x, *_parameters(grid))


class _Module(nn.Module):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.zero = nn.Buffer(torch.zeros(1, dtype=torch.int8))
        self.layers = {
            op: index for index, op in enumerate(program) if isinstance(op, ops.Weighted)
        }
        for op, index in self.layers.items():
            for key, tensor in _tensors(op).items():
                self.register_buffer(f"{key}{index}", tensor.cpu().contiguous())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = dict(zip(self.program.inputs, inputs, strict=True))
        for op in self.program:
            y = self.result(op, values)
            if (grid := op.output.type) and y.is_floating_point():
                y = _codes(_clamped(y, op), grid)
            values[op.output] = y
        return tuple(values[value] for value in self.program.outputs.values())

    @singledispatchmethod
    def result(self, op: ops.Op, values: dict[Value, Any]) -> Any:
        """Real values, which are then rounded; or codes."""

        def read(x: Value) -> Any:
            if x.is_constant:
                return x.data.cpu() if isinstance(x.data, Tensor) else x.data
            return _real(values[x], x.type) if x.type else values[x]

        args = map_refs(op.call.args, read)
        if "softmax" in op.call.op:  # of an image, the backend would take it along another axis
            x = args["self"].transpose(args["dim"], -1)
            y = op.call.apply(args | {"self": x.reshape(-1, x.shape[-1]), "dim": -1})
            return y.reshape(x.shape).transpose(args["dim"], -1)
        if "pad" in args and min(args["pad"]) < 0:  # its kernel cannot cut
            cuts = zip(pad_amounts(op.call), args["self"].shape, strict=True)
            args["self"] = args["self"][
                tuple(slice(max(-a, 0), n + min(b, 0)) for (a, b), n in cuts)
            ]
            args["pad"] = [max(amount, 0) for amount in args["pad"]]
        return op.call.apply(args, torch.device("cpu"))

    @result.register
    def _(self, op: ops.Quantize, values: dict[Value, Any]) -> Any:
        x = values[op.inputs[0]]
        return (x - op.factors[1].cpu()) * op.factors[0].cpu() if op.factors else x

    @result.register(ops.Dequantize)
    @result.register(ops.Clamp)
    def _(self, op: ops.Op, values: dict[Value, Any]) -> Any:
        return _real(values[op.inputs[0]], op.inputs[0].grid)

    @result.register
    def _(self, op: ops.Concat, values: dict[Value, Any]) -> Any:
        grid, parts = op.output.grid, []
        for x in op.inputs:
            codes = values[x]
            if not shares_grid(x.grid, grid):
                real = _real(codes, x.grid)
                codes = _codes(
                    real
                    + _QUANTIZED.dequantize_per_tensor(
                        self.zero, x.grid.scale, 0, -128, 127, torch.int8
                    ),
                    grid,
                )
            parts.append(_real(codes, grid))
        return torch.cat(parts, op.axis)

    @result.register
    def _(self, op: ops.Mean, values: dict[Value, Any]) -> Any:
        (x,), rest = op.inputs, [a for a in range(op.inputs[0].rank) if a not in op.axes]
        codes = values[x]
        if (x.rank, op.axes) != (4, [2, 3]):  # the only mean that the backend takes
            codes = _codes(_real(codes, x.grid).permute(*rest, *op.axes), x.grid)
            codes = _viewed(codes, x.grid, (1, -1, 1, math.prod(x.example[a] for a in op.axes)))
        y = _codes(_real(codes, x.grid).mean([-1, -2], keepdim=True), op.output.grid)
        return _limited(_viewed(y, op.output.grid, op.output.example), op)

    @result.register
    def _(self, op: ops.Weighted, values: dict[Value, Any]) -> Any:
        weight, scale, zeros, bias = (
            getattr(self, f"{key}{self.layers[op]}") for key in ("weight", "scale", "zeros", "bias")
        )
        (source,), grid, axis = op.inputs, op.output.grid, int(isinstance(op, ops.ConvTranspose))
        weight = _QUANTIZED.dequantize_per_channel(
            weight, scale, zeros, axis, -127, 127, torch.int8
        )
        if isinstance(op, ops.Linear):
            return F.linear(_real(values[source], source.grid), weight, bias)
        shape = source.example
        image = shape if len(shape) == 4 else (*shape[:2], 1, math.prod(shape[2:]))
        codes, found = _viewed(values[source], source.grid, image), _planar(op)
        if found.before != found.after:
            more = padded(_real(codes, source.grid), found.before, found.after)
            codes, found.before[:] = _codes(more, source.grid), (0, 0)
        x, options = _real(codes, source.grid), (bias, found.strides, found.before)
        if axis:
            y = F.conv_transpose2d(
                x, weight, *options, found.output_padding, found.groups, found.dilations
            )
        else:
            y = F.conv2d(x, weight, *options, found.dilations, found.groups)
        return _viewed(_codes(_clamped(y, op), grid), grid, op.output.example)


def _viewed(codes: Tensor, grid: Grid, shape: Sequence[int]) -> Tensor:
    return codes if codes.shape == shape else _codes(_real(codes, grid).reshape(shape), grid)


def _clamped(y: Tensor, op: ops.Op) -> Tensor:
    grid = op.output.grid
    reach = op.inputs[0].grid if isinstance(op, ops.Move) else grid.unclamped()
    whole = (grid.low, grid.high) == (reach.low, reach.high)
    return y if whole else F.hardtanh(y, grid.low * grid.scale, grid.high * grid.scale)


def _limited(codes: Tensor, op: ops.Op) -> Tensor:
    real = _real(codes, op.output.grid)
    return codes if (clamped := _clamped(real, op)) is real else _codes(clamped, op.output.grid)


def _planar(op: ops.Weighted) -> Convolution:
    """The layer's geometry over two axes."""
    if not isinstance(op, ops.Conv | ops.ConvTranspose):
        return Convolution([1, 1], [1, 1], [0, 0], [0, 0], len(op.weight.codes), [0, 0])
    g, lacking = op.geometry, 2 - len(op.geometry.strides)
    ones, zeros = [1] * lacking, [0] * lacking
    parts = ones + g.strides, ones + g.dilations, zeros + g.before, zeros + g.after
    return Convolution(*parts, g.groups, zeros + g.output_padding)


def _tensors(op: ops.Weighted) -> dict[str, Tensor]:
    codes, count = op.weight.codes, len(op.weight.codes)
    while codes.dim() < 4 and not isinstance(op, ops.Linear):
        codes = codes.unsqueeze(2)
    scale = op.weight.scale.expand(count)
    codes = swapped_channels(codes, 1) if isinstance(op, ops.ConvTranspose) else codes
    zeros, bias = torch.zeros(len(scale), dtype=torch.int64), op.real_bias.expand(count)
    return {"weight": codes, "scale": scale, "zeros": zeros, "bias": bias}


def write(program: Program, path: Path, request: Request) -> Written:
    if scan := next((op for op in program if op.aten and "recur" in op.call.op), None):
        raise QuantizationError(
            f"A .pte file cannot hold the packed sequence at {scan.call.place}, so {request.place} "
            "is not written. Give the layer a plain tensor."
        )
    inputs = tuple(torch.zeros(value.example, dtype=value.dtype) for value in program.inputs)
    about = {
        "metadata": {**request.metadata, TARGET_KEY: request.target.name},
        "inputs": {value.name: list(value.example) for value in program.inputs},
        "outputs": list(program.outputs),
    }
    with exclusion.tracing(), torch_private.precision_untouched(), _quietly():
        exir, backend = _part("exir"), _part("backends.xnnpack.partition.xnnpack_partitioner")
        try:
            lowered = exir.to_edge_transform_and_lower(
                torch.export.export(_Module(program), inputs),
                partitioner=[backend.XnnpackPartitioner()],
                constant_methods={_ABOUT: json.dumps(about)},
            )
            _load_kernels()
            path.write_bytes(lowered.to_executorch().buffer)
        except OSError:
            raise
        except Exception as error:  # its passes raise anything
            raise QuantizationError(
                f"ExecuTorch cannot lower this model ({first_line(error)}), so {request.place} is "
                "not written. Replace the layers that bittrue.inspect lists."
            ) from error
    return Written()


@cache
def _load_kernels() -> Any:
    """The runtime, with the Q and DQ kernels that serve outside the backend."""
    with _quietly(), captured(2):
        runtime = _part("runtime").Runtime.get()
        _part("kernels.quantized")
    return runtime


class Session:
    runtime, emulated = "executorch", False
    not_run: str | None = None

    def __init__(
        self, path: Path, mode: Mode = "executorch", expose: Sequence[str] = (), blame: bool = False
    ) -> None:
        require_file(path)
        if expose:
            raise RuntimeFailure.of(repr(str(path)), "does not show its inner tensors", "")
        self.path, self.mode, runtime = path, mode, _load_kernels()
        try:
            with captured(2):
                self._program = runtime.load_program(path.read_bytes())
                about = json.loads(self._program.load_method(_ABOUT).execute([])[0])
                self._method = self._program.load_method("forward")
        except (RuntimeError, ValueError, AttributeError) as error:
            start = f"ExecuTorch cannot load {str(path)!r}"
            raise RuntimeFailure.of(start, f"({first_line(error)})", "Export it again.") from error
        self.metadata, self.outputs = about["metadata"], about["outputs"]
        self.inputs, self.shapes = list(about["inputs"]), list(about["inputs"].values())

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        check_shapes(self, inputs)
        try:
            results = self._method.execute([torch.from_numpy(x).contiguous() for x in inputs])
        except RuntimeError as error:
            start = f"ExecuTorch cannot run {str(self.path)!r}"
            raise RuntimeFailure.of(start, f"({first_line(error)})", "Export it again.") from error
        return [np.array(y.numpy(), order="C") for y in results]


run = Session


def metadata(path: Path) -> dict[str, str]:
    return dict(Session(path).metadata)


def float_ops(
    run: Session, program: Program, inputs: Sequence[np.ndarray]
) -> list[tuple[str, str]]:
    """The backend's graph cannot be read back, so these are the program's."""
    kinds = ops.FloatOp | ops.Table
    last = ((stage.name, stage.ops[-1]) for stage in program.stages)
    return [(op.call.op, name) for name, op in last if isinstance(op, kinds) and op.output.is_float]
