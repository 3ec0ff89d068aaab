"""`QatProcessor`."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import bittrue as bt
from bittrue.compat.first_batch import FirstBatch
from bittrue.compat.refusals import refuse
from bittrue.compat.vitis.exports import Exports
from bittrue.compat.vitis.inspector import dpu_target
from bittrue.compat.vitis.model import QuantModel, restore, store
from bittrue.files import as_path
from bittrue.model.quantized_model import unwrap

_NAME = "QatProcessor"


class Trainable(QuantModel):
    def __init__(self, qmodel: bt.QuantizedModel) -> None:
        super().__init__(qmodel)
        self._first_batch = FirstBatch()
        gains = qmodel.quantizers.range_gain
        gains.data = gains.data.flatten()  # AMD's scripts take each such parameter as a vector

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        calibrate = partial(bt.calibrate, self.qmodel)
        self._first_batch.see(self, calibrate, self._spread(args), kwargs)
        return super().forward(*args, **kwargs)

    def quantizer_parameters(self) -> list[nn.Parameter]:
        """The logarithms of how far training has stretched each range."""
        found = [gain for gain in self.qmodel.quantizers.parameters() if len(gain)]
        for gain in found:
            # AMD's scripts add their norm to the loss, and at exactly zero it has no gradient.
            gain.data[:1].masked_fill_(gain.data[:1] == 0, 1e-9)
        return found

    def non_quantizer_parameters(self) -> list[nn.Parameter]:
        return list(self.qmodel.model.parameters())

    def freeze_quant(self) -> None:
        self.qmodel.configure_training(ranges="frozen")

    def freeze_bn_stats(self) -> None:
        self.qmodel.configure_training(freeze_batch_norm=True)

    fuse_conv_bn = freeze_bn_stats  # batch norm is always folded, so only its statistics remain


class QatProcessor(Exports):
    """Without a `calib_dir`, the first training batch sets the ranges. They are then learned."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        bitwidth: int = 8,
        mix_bit: bool = False,
        device: Any = None,
        *,
        target: Any = "vitis-dpu",
    ) -> None:
        if bitwidth != 8:
            raise refuse(_NAME, "bitwidth", bitwidth, "The DPU has 8 bits")
        if mix_bit:
            raise refuse(_NAME, "mix_bit", mix_bit, "The DPU has 8 bits")
        self._module = model if device is None else copy.deepcopy(model).to(device)
        self._example, self._target = inputs, dpu_target(_NAME, "target", target)
        self._folder = Path("quantize_result")
        self._trainable: Trainable | None = None
        self._deployable: QuantModel | None = None

    def trainable_model(self, calib_dir: Any = "", allow_reused_module: bool = False) -> Trainable:
        """Each call of a module gets ranges of its own, so a module may always be reused."""
        if calib_dir:
            remedy = 'Give the output_dir of a torch_quantizer("calib", ...), or leave it out'
            qmodel, _ = restore(as_path(calib_dir), self._module, remedy)
        else:
            qmodel = bt.prepare(self._module, self._example, target=self._target)
        self._trainable = Trainable(qmodel.train(self._module.training))
        return self._trainable

    def quant_model(self) -> Trainable:
        return self.trainable_model() if self._trainable is None else self._trainable

    def to_deployable(self, trained_model: nn.Module, output_dir: Any) -> QuantModel:
        """Store the trained model, and return a copy of it that gives the device's values."""
        store(unwrap(trained_model, "to_deployable"), as_path(output_dir))
        return self.deployable_model(output_dir)

    convert_to_deployable = to_deployable

    def deployable_model(self, src_dir: Any, used_for_xmodel: bool = False) -> QuantModel:
        self._folder = as_path(src_dir)
        qmodel, _ = restore(self._folder, self._module, "Call to_deployable with it first")
        self._deployable = QuantModel((qmodel.cpu() if used_for_xmodel else qmodel).eval())
        Exports.latest = self
        return self._deployable

    def _deployed(self, caller: str) -> QuantModel:
        if self._deployable is None:
            raise bt.QuantizationError(
                f"{caller} has no model to write. Call to_deployable or deployable_model first."
            )
        return self._deployable
