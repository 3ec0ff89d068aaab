"""The quantizer of a recurrent layer's biases."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

import bittrue as bt
from bittrue.compat.aimet.definitions import QuantScheme
from bittrue.compat.aimet.tensor_quantizer import PostTrainingTensorQuantizer


class BiasQuantizer(PostTrainingTensorQuantizer):
    """While it is enabled, each bias is moved onto its grid before it gets its 32 bits.

    That takes the place of any bias correction. The range follows the biases until one is set.
    """

    def __init__(
        self, qmodel: bt.QuantizedModel, layers: Sequence[str], scheme: QuantScheme
    ) -> None:
        bits, symmetric = qmodel.simulation.setup.options.weight_bits, qmodel.target.weights.scheme
        super().__init__(bits, "nearest", scheme, symmetric != "asymmetric", False)
        self._qmodel, self._layers, self._given = qmodel, layers, False
        qmodel.register_forward_pre_hook(self.refresh)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BiasQuantizer":
        # Capture copies the float model alone, which must not take the quantized one with it.
        twin = memo[id(self)] = copy.copy(self)
        vars(twin)["_qmodel"] = memo.get(id(self._qmodel), self._qmodel)
        return twin

    def __bool__(self) -> bool:
        return self.enabled

    def __setattr__(self, name: str, value: Any) -> None:
        was_on = vars(self).get("enabled")
        super().__setattr__(name, value)
        if "_given" not in vars(self):
            return
        if name == "encoding":
            self._given = value is not None
        if name in ("enabled", "encoding", "bitwidth") and (was_on or self.enabled):
            self._write()

    def refresh(self, *call: Any) -> None:
        if self.enabled:
            self._write()

    @torch.no_grad()
    def _write(self) -> None:
        simulation = self._qmodel.simulation
        steps = [simulation.plan.layers.get(name) for name in self._layers]
        layers = [simulation.layer(step) for step in steps if step]  # the others are float
        biases = [layer.affine[1].float() for layer in layers]
        if self.enabled and biases and not (self._given or self.is_encoding_frozen):
            free = PostTrainingTensorQuantizer(
                self.bitwidth, "nearest", "tf", self.use_symmetric_encodings, True
            )
            free.update_encoding_stats(torch.cat(biases))
            free.compute_encoding()
            vars(self)["encoding"] = free.encoding
        for layer, bias in zip(layers, biases, strict=True):
            offset = layer.quantizers.bias_offset[layer.quantizers.bias_spans[layer.step.name]]
            if not torch.equal(offset, new := (self.quantize_dequantize(bias) - bias).to(offset)):
                offset.copy_(new)
