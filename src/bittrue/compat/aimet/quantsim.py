"""`QuantizationSimModel` and its checkpoints."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

import bittrue as bt
from bittrue import torch_private
from bittrue.compat.aimet.definitions import QuantScheme, configure, require_integers
from bittrue.compat.aimet.quantizers import attach_quantizers
from bittrue.compat.facade import Facade
from bittrue.compat.refusals import only_defaults, refuse

PathLike = str | os.PathLike[str]
_NAME, _SETTINGS, _NOT_GIVEN = "QuantizationSimModel", "bittrue.compat.aimet", object()
_CONFIGS = {None: "aimet", "default": "aimet"}
_CONFIGS |= {f"htp_v{version}": "qualcomm-htp" for version in (68, 69, 73, 75, 79, 81, 85)}
_EXPORT_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "propagate_encodings": ((False,), "Every rounded tensor has an entry already"),
    "export_to_torchscript": ((False,), "Only ONNX is written"),
    "export_model": ((True,), "The encodings name the tensors of the model beside them"),
    "filename_prefix_encodings": ((None,), "The encodings take the model's name"),
    "apply_param_qdq": ((True,), "Weights are always written as they are deployed"),
}


def _shapes(inputs: Any) -> list[list[int]]:
    return [list(x.shape[1:]) for x in torch_private.tree_leaves(inputs) if torch.is_tensor(x)]


class QuantizationSimModel:
    """`model` is the quantized model: call it, train it, or give it to bittrue's functions."""

    model: Facade

    def __init__(
        self,
        model: nn.Module,
        dummy_input: Any,
        quant_scheme: QuantScheme | str | None = None,
        rounding_mode: str | None = "nearest",
        default_output_bw: int = 8,
        default_param_bw: int = 8,
        in_place: bool = False,
        config_file: PathLike | bt.Target | None = None,
        default_data_type: Any = int,
    ) -> None:
        scheme = QuantScheme.of(quant_scheme or "tf_enhanced")
        require_integers(_NAME, "default_data_type", default_data_type)
        named = config_file is None or isinstance(config_file, str)
        target = bt.Target.load(_CONFIGS.get(config_file, config_file) if named else config_file)  # type: ignore[arg-type]
        for option, bits, allowed in (
            ("default_output_bw", default_output_bw, target.activations.bits),
            ("default_param_bw", default_param_bw, target.weights.bits),
        ):
            if bits not in allowed:
                raise refuse(_NAME, option, bits, f"Choose from: {', '.join(map(str, allowed))}")
        widths = {"weight_bits": default_param_bw, "activation_bits": default_output_bw}
        qmodel = bt.prepare(model, dummy_input, target=target, **widths)  # type: ignore[arg-type]
        configure(_NAME, qmodel, scheme, rounding_mode)
        self._wrap(qmodel, scheme, 100.0, _shapes(dummy_input))
        if in_place:
            self.model = self.model.take_over(model)

    def _wrap(
        self, qmodel: bt.QuantizedModel, scheme: QuantScheme, percentile: float, shapes: Any
    ) -> None:
        attach_quantizers(qmodel)
        self.model = Facade(qmodel)
        self._scheme, self._percentile, self._shapes = scheme, percentile, shapes

    def __str__(self) -> str:
        return str(self.model.qmodel.plan)

    def set_percentile_value(self, percentile_value: float) -> None:
        if self._scheme.method != "percentile" or not 50 < percentile_value <= 100:
            remedy = 'It needs quant_scheme="percentile", and a number above 50, up to 100'
            raise refuse(_NAME, "percentile_value", percentile_value, remedy)
        self._percentile = percentile_value

    def compute_encodings(
        self,
        forward_pass_callback: Callable[..., Any],
        forward_pass_callback_args: Any = _NOT_GIVEN,
    ) -> None:
        args = [] if forward_pass_callback_args is _NOT_GIVEN else [forward_pass_callback_args]
        training = self.model.training
        self.model.training = False
        try:
            bt.calibrate(
                self.model.qmodel,
                lambda _: forward_pass_callback(self.model, *args),
                method=self._scheme.method,
                percentile=self._percentile,
                distributed=False,
                quantized_weights=True,
            )
        finally:
            self.model.training = training

    def export(
        self,
        path: PathLike,
        filename_prefix: str,
        dummy_input: Any = None,
        onnx_export_args: Any = None,
        *,
        use_embedded_encodings: bool = False,
        encoding_version: Any = None,
        **options: Any,
    ) -> None:
        """Write PREFIX.onnx with integer weights and PREFIX_float.onnx as AIMET has it, each with
        its .encodings, and PREFIX_torch.encodings.
        """
        only_defaults("export", options, _EXPORT_OPTIONS)
        if onnx_export_args:
            remedy = "The names are those of forward(), and the opset is the target's"
            raise refuse("export", "onnx_export_args", onnx_export_args, remedy)
        if dummy_input is not None and _shapes(dummy_input) != self._shapes:
            remedy = f"Only the batch size may differ from the first dummy_input's {self._shapes}"
            raise refuse("export", "dummy_input", _shapes(dummy_input), remedy)
        version: Any = encoding_version or os.environ.get("AIMET_ENCODING_VERSION", "1.0.0")
        qmodel, stem = self.model.qmodel, Path(path) / filename_prefix
        bt.export(qmodel, f"{stem}.onnx", encodings=version)
        if not use_embedded_encodings:
            bt.export(qmodel, f"{stem}_float.onnx", form="float", encodings=version)
        bt.export(qmodel, f"{stem}_torch.encodings")

    def save_encodings_to_json(self, path: PathLike, filename_prefix: str) -> None:
        scratch = bt.export(self.model.qmodel, Path(path) / f".{filename_prefix}.encodings")
        scratch.replace(Path(path) / f"{filename_prefix}.json")

    def load_encodings(
        self,
        encodings: Mapping[str, Any] | PathLike,
        strict: bool = True,
        partial: bool = True,
        requires_grad: bool | None = None,
        allow_overwrite: bool | None = True,
    ) -> None:
        freeze = allow_overwrite is False
        if requires_grad not in (None, self._scheme.ranges == "learned" and not freeze):
            remedy = (
                "Ranges learn under a range-learning quant_scheme, unless allow_overwrite=False"
            )
            raise refuse("load_encodings", "requires_grad", requires_grad, remedy)
        qmodel = self.model.qmodel
        loaded = bt.load_encodings(qmodel, encodings, strict=strict, freeze=freeze)
        if not partial:
            groups = {qmodel.encodings.group(name) for name in loaded}
            for quantizer in [q for q in self._quantizers() if q and not q.is_encoding_frozen]:
                if quantizer and qmodel.encodings.group(quantizer._names[0]) not in groups:
                    quantizer.enabled = False

    def load_and_freeze_encodings(
        self, encoding_path: PathLike, ignore_when_quantizer_disabled: bool = False
    ) -> None:
        self.load_encodings(
            encoding_path, not ignore_when_quantizer_disabled, allow_overwrite=False
        )

    def set_and_freeze_param_encodings(self, encoding_path: PathLike) -> None:
        bt.load_encodings(self.model.qmodel, encoding_path, freeze=True, activations=False)

    def quant_wrappers(self) -> Iterator[tuple[str, nn.Module]]:
        return ((n, m) for n, m in self.model.named_modules() if "output_quantizers" in vars(m))

    named_qmodules = quant_wrappers

    def _quantizers(self, modules: Iterable[nn.Module] | None = None) -> Iterator[Any]:
        for module in (m for _, m in self.quant_wrappers()) if modules is None else modules:
            for key in ("param_quantizers", "output_quantizers", "input_quantizers"):
                group = vars(module).get(key, [])
                yield from group.values() if isinstance(group, dict) else group

    def exclude_layers_from_quantization(self, layers_to_exclude: Iterable[nn.Module]) -> None:
        layers, own = list(layers_to_exclude), set(self.model.modules())
        if stranger := next((layer for layer in layers if layer not in own), None):
            raise refuse(_NAME, "layers_to_exclude", stranger, "Give modules of sim.model")
        for quantizer in self._quantizers(m for layer in layers for m in layer.modules()):
            quantizer.enabled = False


def save_checkpoint(quant_sim_model: QuantizationSimModel, file_path: PathLike) -> None:
    sim = quant_sim_model
    settings = json.dumps([sim._scheme.name, sim._percentile, sim._shapes])
    bt.save(sim.model.qmodel, file_path, metadata={_SETTINGS: settings})


def load_checkpoint(file_path: PathLike, model: nn.Module | None = None) -> QuantizationSimModel:
    """`model` is the float architecture; its weights do not matter."""
    if model is None:
        raise bt.QuantizationError(
            "load_checkpoint needs the float model too, since a checkpoint here is no pickle and "
            "holds no code. Call load_checkpoint(file_path, model)."
        )
    qmodel, sim = bt.load(file_path, model), object.__new__(QuantizationSimModel)
    with safetensors.safe_open(Path(file_path).expanduser(), "pt") as file:
        settings = file.metadata().get(_SETTINGS)
    try:
        scheme, percentile, shapes = json.loads(settings)
    except (TypeError, ValueError):
        raise bt.QuantizationError(
            f"{str(file_path)!r} was not written by save_checkpoint. Open it with bittrue.load."
        ) from None
    sim._wrap(qmodel, QuantScheme.of(scheme), percentile, shapes)
    return sim


def load_encodings_to_sim(
    quant_sim_model: QuantizationSimModel, pytorch_encoding_path: PathLike
) -> None:
    quant_sim_model.load_encodings(pytorch_encoding_path)
