"""The quantizer and the wrapper that AIMET 1.x lets a script use without a simulated model.

They round float tensors as AIMET does, and so stand for no device.
"""

from typing import Any

import torch
from torch import Tensor, nn

import bittrue as bt
from bittrue.compat.aimet.definitions import (
    QcQuantizeOpMode,
    QuantScheme,
    TfEncoding,
    check_rounding,
)
from bittrue.compat.refusals import refuse
from bittrue.compat.unknown_names import Foreign, lacking
from bittrue.numerics.formats import Format
from bittrue.numerics.histogram import Histogram
from bittrue.numerics.ranges import choose_range

__getattr__ = lacking(__name__)


class _Gated(torch.autograd.Function):
    """The gradient passes inside the range that the quantizer has when it arrives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rounded: Tensor, quantizer: Any) -> Tensor:
        ctx.quantizer, ctx.x = quantizer, x.detach()
        return rounded

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        encoding = ctx.quantizer.encoding
        return grad * ((encoding.min <= ctx.x) & (ctx.x <= encoding.max)), None, None


class PostTrainingTensorQuantizer(Foreign):
    def __init__(
        self,
        bitwidth: int,
        round_mode: Any,
        quant_scheme: QuantScheme | str,
        use_symmetric_encodings: bool,
        enabled_by_default: bool,
    ) -> None:
        name = type(self).__name__
        if bitwidth not in range(2, 33):
            raise refuse(name, "bitwidth", bitwidth, "Give 2 to 32")
        self.bitwidth, self.round_mode = bitwidth, check_rounding(name, round_mode)
        self.quant_scheme = QuantScheme.of(quant_scheme)
        self.use_symmetric_encodings, self.enabled = use_symmetric_encodings, enabled_by_default
        self.encoding: TfEncoding | None = None
        self.is_encoding_frozen = False
        self._seen: Histogram | None = None

    def update_encoding_stats(self, tensor: Tensor) -> None:
        if self.enabled and not self.is_encoding_frozen and tensor.numel():
            if not tensor.isfinite().all():
                raise bt.QuantizationError("The tensor holds NaN or infinity. Remove those values.")
            new = Histogram.of(tensor.detach().float())
            self._seen = new if self._seen is None else self._seen + new

    def reset_encoding_stats(self) -> None:
        if not self.is_encoding_frozen:
            self.encoding = self._seen = None

    def freeze_encoding(self) -> None:
        self._grid()
        self.is_encoding_frozen = True

    def compute_encoding(self) -> None:
        """Without statistics, the encoding stays as it is."""
        if self._seen is None or self.is_encoding_frozen:
            return
        fmt = Format(self.bitwidth, "symmetric" if self.use_symmetric_encodings else "asymmetric")
        low, high = choose_range(self._seen, fmt, self.quant_scheme.method, 100.0)
        if self.use_symmetric_encodings:
            half = 2 ** (self.bitwidth - 1)
            high = max(-low, high)
            low = -high * half / (half - 1)
        grid = bt.Encoding.from_range([low], [high], self.bitwidth, self.use_symmetric_encodings)
        self.encoding = TfEncoding(grid.min[0], grid.max[0], grid.scale[0], grid.offset, grid.bits)

    def _grid(self) -> bt.Encoding:
        if (given := self.encoding) is None:
            raise bt.QuantizationError(
                "The quantizer has no encoding. Set one, or show it data and call compute_encoding."
            )
        return bt.Encoding.from_range([given.min], [given.max], given.bw, True)

    def _codes(self, tensor: Tensor, round_mode: Any, grid: bt.Encoding) -> Tensor:
        steps = (tensor.detach().double() / grid.scale[0] - grid.offset).clamp(0, grid.steps)
        random = check_rounding(type(self).__name__, round_mode) == "stochastic"
        return (steps + (torch.rand_like(steps) if random else 0.5)).floor()

    def quantize(self, tensor: Tensor, round_mode: Any = "nearest") -> Tensor:
        """The codes: from 0 up, or about 0 if they are symmetric."""
        grid = self._grid()
        first = grid.offset if self.use_symmetric_encodings else 0
        return (self._codes(tensor, round_mode, grid) + first).to(tensor.dtype)

    def quantize_dequantize(self, tensor: Tensor, round_mode: Any = "nearest") -> Tensor:
        if not self.enabled or not tensor.is_floating_point():
            return tensor
        grid = self._grid()
        real = (self._codes(tensor, round_mode, grid) + grid.offset) * grid.scale[0]
        return _Gated.apply(tensor, real.to(tensor.dtype), self)


class QcPostTrainingWrapper(Foreign, nn.Module):
    """It starts in ANALYSIS mode, which rounds the parameters and observes the activations."""

    def __init__(
        self,
        module_to_wrap: nn.Module,
        weight_bw: int,
        activation_bw: int,
        round_mode: Any,
        quant_scheme: QuantScheme | str,
        is_output_quantized: bool = True,
        is_symmetric: bool = False,
        num_inputs: int = 1,
        num_outputs: int = 1,
    ) -> None:
        super().__init__()

        def made(bits: int, enabled: bool) -> PostTrainingTensorQuantizer:
            return PostTrainingTensorQuantizer(
                bits, round_mode, quant_scheme, is_symmetric, enabled
            )

        self._module_to_wrap, self._mode = module_to_wrap, QcQuantizeOpMode.ANALYSIS
        self.input_quantizers = [made(activation_bw, False) for _ in range(num_inputs)]
        self.output_quantizers = [
            made(activation_bw, is_output_quantized) for _ in range(num_outputs)
        ]
        self.param_quantizers = {
            name: made(weight_bw, True) for name, _ in module_to_wrap.named_parameters()
        }

    input_quantizer = property(lambda self: self.input_quantizers[0])
    output_quantizer = property(lambda self: self.output_quantizers[0])

    def set_mode(self, mode: QcQuantizeOpMode) -> None:
        self._mode = QcQuantizeOpMode.of(type(self).__name__, mode)

    def set_output_bw(self, output_bw: int) -> None:
        self.output_quantizers[0].bitwidth = output_bw

    def compute_encoding(self) -> None:
        for quantizer in (*self.input_quantizers, *self.output_quantizers):
            quantizer.compute_encoding()

    def reset_encodings(self) -> None:
        parameters = self.param_quantizers.values()
        for quantizer in (*self.input_quantizers, *self.output_quantizers, *parameters):
            quantizer.reset_encoding_stats()

    def _rounded(self, quantizer: PostTrainingTensorQuantizer, x: Tensor) -> Tensor:
        return quantizer.quantize_dequantize(
            x, quantizer.round_mode if self.training else "nearest"
        )

    def _passed(self, side: str, values: Any) -> list[Any]:
        values, quantizers = list(values), getattr(self, f"{side}_quantizers")
        for index, x in enumerate(values):
            if not (isinstance(x, Tensor) and x.is_floating_point()):
                continue
            if index >= len(quantizers):
                remedy = f"The module has {len(values)} {side}s"
                raise refuse(type(self).__name__, f"num_{side}s", len(quantizers), remedy)
            if self._mode is QcQuantizeOpMode.ANALYSIS:
                quantizers[index].update_encoding_stats(x)
            else:
                values[index] = self._rounded(quantizers[index], x)
        return values

    def forward(self, *inputs: Any) -> Any:
        if self._mode is QcQuantizeOpMode.PASSTHROUGH:
            return self._module_to_wrap(*inputs)
        rounded = {}
        for name, parameter in self._module_to_wrap.named_parameters():
            quantizer = self.param_quantizers[name]
            if self.training or quantizer.encoding is None:
                quantizer.reset_encoding_stats()
                quantizer.update_encoding_stats(parameter)
                quantizer.compute_encoding()
            rounded[name] = self._rounded(quantizer, parameter)
        arguments = tuple(self._passed("input", inputs))
        result = torch.func.functional_call(self._module_to_wrap, rounded, arguments)
        several = isinstance(result, tuple | list)
        outputs = self._passed("output", result if several else [result])
        return tuple(outputs) if several else outputs[0]
