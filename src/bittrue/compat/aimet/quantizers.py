"""Stand-ins for AIMET's quantizer objects. They hold nothing, and edit `qmodel.encodings`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import bittrue as bt
from bittrue.compat.aimet.bias_quantizer import BiasQuantizer
from bittrue.compat.aimet.definitions import QuantScheme, TfEncoding
from bittrue.compat.refusals import refuse
from bittrue.compat.unknown_names import Foreign

_SETTABLE = {
    "enabled",
    "bitwidth",
    "encoding",
    "min",
    "max",
    "symmetric",
    "use_symmetric_encodings",
}


class Quantizer(Foreign):
    """It has the members of both of AIMET's APIs, and is false while it is disabled."""

    def __init__(
        self,
        qmodel: bt.QuantizedModel,
        scheme: QuantScheme,
        place: str,
        names: Sequence[str],
        output: bool = False,
    ) -> None:
        """`names` are its tensors. An `output` is disabled if it only keeps its input's grid."""
        self._qmodel, self._place, self._names, self._output = qmodel, place, names, output
        self._scheme = scheme
        self._before: list[tuple[int, bt.Encoding | None]] = []  # what it was until disabled

    def __deepcopy__(self, memo: dict[int, Any]) -> "Quantizer":
        # Capture copies the float model alone, which must not take the quantized one with it.
        qmodel = memo.get(id(self._qmodel), self._qmodel)
        twin = memo[id(self)] = Quantizer(
            qmodel, self._scheme, self._place, self._names, self._output
        )
        twin._before = list(self._before)
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in _SETTABLE:
            raise refuse(self._place, name, value, f"Set one of {', '.join(sorted(_SETTABLE))}")
        super().__setattr__(name, value)

    def __bool__(self) -> bool:
        return self.enabled

    def __repr__(self) -> str:
        return f"Quantizer({self._format if self.enabled else 'disabled'})"

    @property
    def quant_scheme(self) -> QuantScheme:
        return self._scheme

    @property
    def round_mode(self) -> str:
        random = self._qmodel.simulation.setup.settings.stochastic_rounding
        return "stochastic" if random else "nearest"

    @property
    def _format(self) -> Any:
        return self._qmodel.encodings.format(self._live()[0])

    def _live(self) -> Sequence[str]:
        if not self.enabled:
            raise bt.QuantizationError(
                f"{self._place} is disabled: its tensor is float, inside a fused layer, or on "
                "another module's scale. Use the quantizer of the module that rounds it."
            )
        return self._names

    @property
    def enabled(self) -> bool:
        tensors = self._qmodel.encodings
        present = tensors.owns_grid if self._output else tensors.format
        return bool(self._names and present(self._names[0]))

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        tensors = self._qmodel.encodings
        if self.enabled and not enabled:
            before = [(self.bitwidth, tensors.get(name)) for name in self._names]
            for name in self._names:
                tensors.set_bits(name, "float")
            self._before = before
        elif enabled and not self.enabled:
            for name, (bits, encoding) in zip(self._names, self._before, strict=False):
                tensors.set_bits(name, bits)
                if encoding and tensors.format(name):
                    tensors.set(name, encoding)
            if not self._before:
                remedy = "The target's kernels round nothing there; see qmodel.plan"
                raise refuse(self._place, "enabled", True, remedy)

    @property
    def bitwidth(self) -> int:
        return self._before[0][0] if self._before and not self.enabled else self._format.bits

    @bitwidth.setter
    def bitwidth(self, bits: int) -> None:
        for name in self._live():
            self._qmodel.encodings.set_bits(name, bits)

    @property
    def symmetric(self) -> bool:
        return self._format.scheme != "asymmetric"

    @symmetric.setter
    def symmetric(self, symmetric: bool) -> None:
        if symmetric != self.symmetric:
            raise refuse(self._place, "symmetric", symmetric, "Set is_symmetric in the config_file")

    use_symmetric_encodings = symmetric

    def _current(self) -> bt.Encoding | None:
        return self._qmodel.encodings.get(self._names[0]) if self.enabled else None

    @property
    def encoding(self) -> TfEncoding | list[TfEncoding] | None:
        if (found := self._current()) is None:
            return None
        channels = [
            TfEncoding(low, high, scale, found.offset, found.bits)
            for low, high, scale in zip(found.min, found.max, found.scale, strict=True)
        ]
        for channel in channels:
            channel._changed = lambda: setattr(self, "encoding", channels)
        return channels if self._format.per_channel else channels[0]

    @encoding.setter
    def encoding(self, encoding: Any) -> None:
        channels = encoding if isinstance(encoding, list | tuple) else [encoding]
        if not channels or not all(
            hasattr(c, key) for c in channels for key in ("min", "max", "bw")
        ):
            raise refuse(self._place, "encoding", encoding, "Give a TfEncoding, or a list of them")
        low, high = [float(c.min) for c in channels], [float(c.max) for c in channels]
        new = bt.Encoding.from_range(low, high, channels[0].bw, self.symmetric)
        for name in self._live():
            self._qmodel.encodings.set(name, new)

    def set_range(self, min: Any, max: Any) -> None:
        ends = torch.broadcast_tensors(*(torch.as_tensor(end).flatten() for end in (min, max)))
        for name in self._live():
            self._qmodel.encodings.set_range(name, *ends)

    def _tensor(self, key: str) -> Tensor | None:
        found = self._current()
        return None if found is None else torch.tensor(getattr(found, key)).squeeze(0)

    def get_min(self) -> Tensor | None:
        return self._tensor("min")

    def get_max(self) -> Tensor | None:
        return self._tensor("max")

    def get_scale(self) -> Tensor | None:
        return self._tensor("scale")

    def get_offset(self) -> Tensor | None:
        """As in AIMET's later API, whose symmetric codes are signed."""
        found, scale = self._current(), self.get_scale()
        if found is None or scale is None:
            return None
        return torch.full_like(scale, 0 if found.symmetric else found.offset)

    def _set_end(self, low: Any, high: Any) -> None:
        self.set_range(0.0 if low is None else low, 0.0 if high is None else high)

    min = property(get_min, lambda self, low: self._set_end(low, self.get_max()))
    max = property(get_max, lambda self, high: self._set_end(self.get_min(), high))

    def is_initialized(self) -> bool:
        return self._current() is not None

    def allow_overwrite(self, mode: bool) -> None:
        for name in self._live():
            self._qmodel.encodings.freeze(name, not mode)

    def freeze_encoding(self) -> None:
        self.allow_overwrite(False)

    @property
    def is_encoding_frozen(self) -> bool:
        return self.enabled and self._qmodel.encodings.is_frozen(self._names[0])


def _replace(old: Quantizer, new: Any) -> None:
    if new is not None:
        place = getattr(old, "_place", "A bias's quantizer")
        raise refuse(place, "a quantizer object", new, "Set its members, or None to disable it")
    old.enabled = False


class QuantizerList(list[Quantizer]):
    def __setitem__(self, index: Any, value: Any) -> None:
        _replace(self[index], value)


class QuantizerDict(dict[str, Quantizer]):
    def __setitem__(self, key: str, value: Any) -> None:
        _replace(self[key], value)

    def __reduce__(self) -> Any:
        return type(self), (dict(self),)


def recurrent_quantizers(
    qmodel: bt.QuantizedModel, scheme: QuantScheme, path: str, module: nn.RNNBase
) -> dict[str, Mapping[str, Any]]:
    """The four dictionaries of AIMET's recurrent wrapper."""
    parameters: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    inputs, outputs = {}, {}
    prefix = f"{path}." if path else ""

    def made(group: str, names: list[str]) -> Quantizer:
        groups[group] = Quantizer(qmodel, scheme, f"The quantizer {prefix + group!r}", names)
        return groups[group]

    for k in range(module.num_layers):
        ends = [f"l{k}", f"l{k}_reverse"][: 1 + module.bidirectional]
        reads = qmodel.plan.layers[f"{prefix}ih_l{k}"].operands
        inputs[f"input_l{k}"] = Quantizer(
            qmodel, scheme, f"The quantizer '{prefix}input_l{k}'", reads
        )
        for state in ("hidden", "cell")[: 1 + (module.mode == "LSTM")]:
            shared = made(f"{state}_l{k}", [f"{prefix}{state}_{end}" for end in ends])
            inputs[f"initial_{state[0]}_l{k}"] = outputs[f"{state[0]}_l{k}"] = shared
        if module.mode == "LSTM":  # it is off at first, and can be switched on
            bits = groups[f"hidden_l{k}"].bitwidth
            groups[f"cell_l{k}"]._before = [(bits, None)] * len(ends)
        for group, part in (("W", "ih"), ("R", "hh"), ("P", "hr"))[: 2 + bool(module.proj_size)]:
            shared = made(f"{group}_l{k}", [f"{prefix}{part}_{end}.weight" for end in ends])
            parameters |= {f"weight_{part}_{end}": shared for end in ends}
        if module.bias:
            parts = [f"{part}_{end}" for part in ("ih", "hh") for end in ends]
            groups[f"bias_l{k}"] = BiasQuantizer(qmodel, [prefix + p for p in parts], scheme)
            parameters |= {f"bias_{part}": groups[f"bias_l{k}"] for part in parts}
    return {
        "input_quantizers": QuantizerDict(inputs),
        "output_quantizers": QuantizerDict(outputs),
        "param_quantizers": QuantizerDict(parameters),
        "grouped_quantizers": groups,
    }


def attach_quantizers(qmodel: bt.QuantizedModel, scheme: QuantScheme) -> None:
    """Give each module without children the three collections that AIMET's wrappers have."""
    for path, held in qmodel.encodings.modules().items():
        module = qmodel.model.get_submodule(path)
        if isinstance(module, nn.RNNBase):
            if f"{path}.hh_l0".lstrip(".") in qmodel.plan.layers:
                vars(module).update(recurrent_quantizers(qmodel, scheme, path, module))
            continue

        def made(role: str, name: str | None, path: str = path) -> Quantizer:
            place = f"The {role} quantizer of {path!r}"
            return Quantizer(qmodel, scheme, place, [name] if name else [], role == "output")

        own = dict(module.named_parameters(recurse=False))
        inputs = QuantizerList(made("input", name) for name in held.inputs)
        outputs = QuantizerList([made("output", held.output)])
        vars(module).update(
            input_quantizers=inputs,
            output_quantizers=outputs,
            param_quantizers=QuantizerDict({key: made(key, held.weights.get(key)) for key in own}),
            input_quantizer=inputs[0] if inputs else made("input", None),
            output_quantizer=outputs[0],
        )
