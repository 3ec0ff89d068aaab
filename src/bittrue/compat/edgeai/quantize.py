"""The calls of TI's edgeai `xnn.quantize`."""

import os
from pathlib import Path
from typing import Any, Self

from torch import nn

import bittrue as bt
from bittrue.compat.facade import Facade
from bittrue.compat.first_batch import FirstBatch
from bittrue.compat.recording import Recording
from bittrue.compat.refusals import only_defaults, refuse
from bittrue.compat.unknown_names import Foreign, lacking

__getattr__ = lacking(__name__)
# What the target becomes, by `constrain_bias`. By default the input's grid gives way.
_BIASES: dict[Any, dict[str, Any]] = {
    None: {},
    0: {"bias_bits": 32},
    1: {"bias_overflow": "saturate"},
    2: {"bias_overflow": "coarsen_weight"},
}
_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "constrain_weights": ((None,), "Each weight's range is the one of least error"),
    "range_shrink_weights": ((None, 0), "Each weight's range is the one of least error"),
    "quantize_in": ((True,), "TIDL takes integers only"),
    "quantize_out": ((True,), "TIDL gives integers only"),
    "lr_calib": ((0.05,), "Biases are corrected in one step, which has no rate"),
}


class _QuantModule(Foreign, nn.Module):
    def __init__(
        self,
        module: nn.Module,
        dummy_input: Any,
        *,
        bitwidth_weights: int = 8,
        bitwidth_activations: int = 8,
        per_channel_q: bool | str = False,
        histogram_range: bool = True,
        bias_calibration: bool = False,
        range_shrink_activations: float | None = None,
        power2_weight_range: bool | None = None,
        power2_activation_range: bool | None = None,
        constrain_bias: int | None = None,
        total_epochs: int = 0,
        target: Any = "tidl-tda4vm",
        **options: Any,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        only_defaults(name, options, _OPTIONS)
        if per_channel_q not in (False, True, "all"):
            raise refuse(name, "per_channel_q", per_channel_q, 'Give False, True or "all"')
        if constrain_bias not in list(_BIASES):
            remedy = "Give 0 for no limit, 1 to saturate, or 2 to coarsen the weights"
            raise refuse(name, "constrain_bias", constrain_bias, remedy)
        shrink = range_shrink_activations
        if shrink and not (histogram_range and 0 < shrink < 50):
            remedy = "It needs histogram_range, and a percentage below 50"
            raise refuse(name, "range_shrink_activations", shrink, remedy)
        self._calibration: dict[str, Any] = {"method": "auto" if histogram_range else "minmax"}
        if shrink is not None and histogram_range:
            self._calibration = {"method": "percentile", "percentile": 100 - shrink}
        weights: dict[str, Any] = {}
        activations: dict[str, Any] = {}
        for keys, option, bits, power_of_two in (
            (weights, "bitwidth_weights", bitwidth_weights, power2_weight_range),
            (activations, "bitwidth_activations", bitwidth_activations, power2_activation_range),
        ):
            if bits not in range(2, 17):
                raise refuse(name, option, bits, "Give 2 to 16")
            keys |= {} if bits == 8 else {"bits": [bits]}
            keys |= {} if power_of_two is None else {"power_of_two": bool(power_of_two)}
        if per_channel_q:
            others = ["conv_transpose", "linear", *["conv"] * (per_channel_q != "all")]
            weights |= {"per_channel": True, "per_tensor_ops": others}
        chip = bt.Target.load(target)
        chip = chip.changed(**_BIASES[constrain_bias]) if chip.bias_bits == 16 else chip
        file: dict[str, Any] = (
            {"opset": 21} if max(bitwidth_weights, bitwidth_activations) > 8 else {}
        )
        changed = chip.changed(weights=weights, activations=activations, file=file)
        if (changed.weights, changed.activations) != (chip.weights, chip.activations):
            # The Clip form and the compile options describe the chip's own formats only.
            own: dict[str, Any] = {"clip_options": {}, "side_files": []}
            chip = changed.changed(name=f"{chip.name}-custom", file=own)
        widths: Any = {"weight_bits": bitwidth_weights, "activation_bits": bitwidth_activations}
        self.module = Facade(
            bt.prepare(module, dummy_input, target=chip, narrow_all=True, **widths)
        )
        self.training, self.total_epochs = module.training, total_epochs
        self._correct_bias = bias_calibration

    def _calibrate(self, data: Recording) -> None:
        bt.calibrate(self.module.qmodel, data, **self._calibration)
        if self._correct_bias:
            bt.correct_bias(self.module.qmodel, data)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def export(self, path: str | os.PathLike[str], **options: Any) -> Path:
        """Write a file with integer weights. `options` are those of `bittrue.export`."""
        return bt.export(self.module.qmodel, path, **options)


class QuantTrainModule(_QuantModule):
    """The first training batch sets the ranges, which then follow the batches.

    Each call of `train()` starts an epoch. Counting from 0, batch norm is frozen from epoch
    `total_epochs // 2 - 1` on, and the ranges from `total_epochs // 2 + 1`. Without
    `total_epochs` nothing is frozen.
    """

    def __init__(self, module: nn.Module, dummy_input: Any, **options: Any) -> None:
        if not (isinstance(epochs := options.get("total_epochs") or 0, int) and epochs >= 0):
            remedy = "Give the number of epochs, which sets the freezing schedule"
            raise refuse("QuantTrainModule", "total_epochs", epochs, remedy)
        super().__init__(module, dummy_input, **options)
        self.epoch = -1
        self._first_batch = FirstBatch()
        self.module.qmodel.configure_training(ranges="tracked")

    def train(self, mode: bool = True) -> Self:
        self.epoch += bool(mode)
        if mode and self.total_epochs:
            self.module.qmodel.configure_training(
                freeze_batch_norm=self.epoch >= self.total_epochs // 2 - 1,
                ranges="frozen" if self.epoch >= self.total_epochs // 2 + 1 else "tracked",
            )
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._first_batch.see(self.module, self._calibrate, args, kwargs)
        return super().forward(*args, **kwargs)


class QuantCalibrateModule(_QuantModule):
    """In train mode it computes in float and keeps its inputs; `eval()` calibrates on them."""

    def __init__(self, module: nn.Module, dummy_input: Any, **options: Any) -> None:
        super().__init__(module, dummy_input, **{"bias_calibration": True} | options)
        self.train()

    def train(self, mode: bool = True) -> Self:
        recording = self.module.recording
        if not mode and recording and recording.calls:
            self._calibrate(recording)
        self.module.recording = (recording or Recording()) if mode else None
        return super().train(mode)

    def export(self, path: str | os.PathLike[str], **options: Any) -> Path:
        self.eval()
        return super().export(path, **options)
