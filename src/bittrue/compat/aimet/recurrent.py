"""`QcQuantizeRecurrent`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import bittrue as bt
from bittrue.compat.aimet.definitions import (
    QcQuantizeOpMode,
    QuantScheme,
    configure,
    require_integers,
)
from bittrue.compat.aimet.quantizers import recurrent_quantizers
from bittrue.compat.recording import Recording
from bittrue.compat.refusals import refuse
from bittrue.compat.unknown_names import Foreign

_NAME = "QcQuantizeRecurrent"


class _Padded(nn.Module):
    """One form for every way of calling the layer: batch first, with lengths and states."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(self, x: Tensor, lengths: Tensor, *states: Tensor) -> tuple[Tensor, Any]:
        hx = tuple(state.transpose(0, 1).contiguous() for state in states)
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        y, last = self.rnn(packed, hx if len(hx) == 2 else hx[0])
        return pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])[0], last


class QcQuantizeRecurrent(Foreign, nn.Module):
    """Owns copies of the layer's parameters, under their own names.

    It starts in ANALYSIS mode, where it computes in float and keeps its inputs for
    `compute_encoding`.
    """

    input_quantizers: Mapping[str, Any]
    output_quantizers: Mapping[str, Any]
    param_quantizers: Mapping[str, Any]
    grouped_quantizers: Mapping[str, Any]

    def __init__(
        self,
        module_to_quantize: nn.RNNBase,
        weight_bw: int,
        activation_bw: int,
        round_mode: str,
        quant_scheme: QuantScheme | str,
        is_symmetric: bool = False,
        num_inputs: int = 1,
        num_outputs: int = 1,
        data_type: Any = int,
    ) -> None:
        super().__init__()
        if not isinstance(module_to_quantize, nn.RNNBase):
            raise refuse(
                _NAME, "module_to_quantize", module_to_quantize, "Give an RNN, LSTM or GRU"
            )
        for option, count in (("num_inputs", num_inputs), ("num_outputs", num_outputs)):
            if count != 1:
                raise refuse(_NAME, option, count, "The layer's type gives its inputs and outputs")
        require_integers(_NAME, "data_type", data_type)
        self._scheme, self._mode = QuantScheme.of(quant_scheme), QcQuantizeOpMode.ANALYSIS
        self._recording = Recording()
        self.module_to_quantize = rnn = module_to_quantize
        scheme = {"scheme": "symmetric" if is_symmetric else "asymmetric"}
        target = bt.Target.load("aimet").changed(
            weights=scheme | {"per_channel": False}, activations=scheme
        )
        x = rnn.get_parameter("weight_ih_l0").new_zeros(2, 3, rnn.input_size)
        in_float = weight_bw == activation_bw == 32
        self.simulation = bt.prepare(
            _Padded(rnn).train(rnn.training),
            (x, torch.tensor([3, 2]), *self._states(x, None)),
            target=target,
            weight_bits=8 if in_float else weight_bw,
            activation_bits=8 if in_float else activation_bw,
            narrow_all=True,
        )
        configure(_NAME, self.simulation, self._scheme, round_mode)
        self._copy.dropout = 0.0  # as in AIMET
        for name, parameter in self._copy.named_parameters():
            self.register_parameter(name, parameter)
        vars(self).update(recurrent_quantizers(self.simulation, self._scheme, "rnn", self._copy))
        for quantizer in (*self.grouped_quantizers.values(), *self.input_quantizers.values()):
            quantizer.enabled &= not in_float
        self.train(rnn.training)

    @property
    def _copy(self) -> Any:
        return self.simulation.model.get_submodule("rnn")

    def _states(self, x: Tensor, hx: Any) -> list[Tensor]:
        """The initial states, batch first."""
        if hx is not None:
            states = hx if isinstance(hx, tuple | list) else [hx]
            return [(s if s.dim() == 3 else s[:, None]).transpose(0, 1) for s in states]
        rnn = self.module_to_quantize
        widths = [rnn.proj_size or rnn.hidden_size, rnn.hidden_size][: 1 + (rnn.mode == "LSTM")]
        return [x.new_zeros(len(x), rnn.num_layers * (1 + rnn.bidirectional), n) for n in widths]

    def forward(self, inputs: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        batch_axis = 0 if self.module_to_quantize.batch_first else 1
        if isinstance(inputs, PackedSequence):
            x, lengths = pad_packed_sequence(inputs, batch_first=True)
        else:
            x = inputs[None] if inputs.dim() == 2 else inputs.transpose(0, batch_axis)
            lengths = torch.full((len(x),), x.shape[1])
        arguments = x, lengths.to(x.device), *self._states(x, hx)
        if self._mode is QcQuantizeOpMode.ANALYSIS:
            self._recording.add(arguments, {})
        rounds = any(self.grouped_quantizers.values()) or any(self.input_quantizers.values())
        if self._mode in (QcQuantizeOpMode.ANALYSIS, QcQuantizeOpMode.PASSTHROUGH) or not rounds:
            return self._copy(inputs, hx)
        y, last = self.simulation(*arguments)
        if isinstance(inputs, PackedSequence):
            order = slice(None) if inputs.sorted_indices is None else inputs.sorted_indices.cpu()
            data = pack_padded_sequence(y[order], lengths[order], batch_first=True).data
            return PackedSequence(data, *inputs[1:]), last
        if inputs.dim() == 2:
            return y[0], last[:, 0] if torch.is_tensor(last) else tuple(s[:, 0] for s in last)
        return y.transpose(0, batch_axis), last

    def set_mode(self, mode: QcQuantizeOpMode) -> None:
        self._mode = QcQuantizeOpMode.of(_NAME, mode)

    def compute_encoding(self) -> None:
        """Set the ranges from the calls in ANALYSIS mode since `reset_encodings`."""
        if not self._recording.calls:
            raise bt.QuantizationError(
                "compute_encoding has seen no data. Call the layer in ANALYSIS mode first."
            )
        options = {"method": self._scheme.method, "percentile": 100.0, "distributed": False}
        bt.calibrate(self.simulation, self._recording, **options)  # type: ignore[arg-type]

    def compute_weight_encodings(self) -> dict[str, Any]:
        """Weights' ranges always follow their values; this returns them."""
        return {name: q.encoding for name, q in self.param_quantizers.items() if q.enabled}

    def reset_encodings(self) -> None:
        self._recording = Recording()

    @torch.no_grad()
    def update_params(self) -> None:
        """Copy the trained parameters back into `module_to_quantize`."""
        for name, parameter in self.module_to_quantize.named_parameters():
            parameter.copy_(self.get_parameter(name))
