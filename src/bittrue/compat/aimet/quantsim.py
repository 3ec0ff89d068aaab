"""`QuantizationSimModel` and its checkpoints."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

import bittrue as bt
from bittrue import torch_private
from bittrue.compat.aimet.configurations import prepared
from bittrue.compat.aimet.definitions import QuantParams, QuantScheme, configure, require_integers
from bittrue.compat.aimet.exports import OnnxExportApiArgs, exportable, write_graphs
from bittrue.compat.aimet.model import SimModel
from bittrue.compat.refusals import only_defaults, refuse
from bittrue.compat.unknown_names import Foreign, checked, lacking
from bittrue.exporting.encodings import module_document
from bittrue.files import PathLike, all_or_nothing, as_path, write_json

__all__ = ["OnnxExportApiArgs", "QuantParams", "QuantScheme", "QuantizationSimModel"]
__getattr__ = lacking(__name__)
_NAME, _SETTINGS, _NOT_GIVEN = "QuantizationSimModel", "bittrue.compat.aimet", object()
_EXPORT_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "propagate_encodings": ((False,), "Every rounded tensor has an entry already"),
    "export_to_torchscript": ((False,), "Only ONNX is written"),
    "export_model": ((True,), "The encodings name the tensors of the model beside them"),
    "filename_prefix_encodings": ((None,), "The encodings take the model's name"),
    "apply_param_qdq": ((True,), "Weights are always written as they are deployed"),
}


def _shapes(inputs: Any) -> list[list[int]]:
    return [list(x.shape[1:]) for x in torch_private.tree_leaves(inputs) if torch.is_tensor(x)]


class _Onnx(Foreign):
    def __init__(self, sim: "QuantizationSimModel") -> None:
        self._sim = sim

    def export(
        self, args: Any, f: PathLike, *, encoding_version: Any = None, **options: Any
    ) -> None:
        """Write `f` with integer weights and STEM_float.onnx, each with its .encodings."""
        self._sim._check_example(args)
        write_graphs(exportable(self._sim.model), as_path(f), encoding_version, options, True)


class QuantizationSimModel(Foreign):
    """`model` is the quantized model: call it, train it, or give it to bittrue's functions."""

    model: SimModel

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
        widths = default_param_bw, default_output_bw
        qmodel = prepared(_NAME, model, dummy_input, config_file, *widths)
        configure(_NAME, qmodel, scheme, rounding_mode)
        self.model, self._shapes = SimModel(qmodel, scheme, 100.0), _shapes(dummy_input)
        if in_place:
            self.model = self.model.take_over(model)

    def __str__(self) -> str:
        return str(self.model.qmodel.plan)

    def set_percentile_value(self, percentile_value: float) -> None:
        if self.model._scheme.method != "percentile" or not 50 < percentile_value <= 100:
            remedy = 'It needs quant_scheme="percentile", and a number above 50, up to 100'
            raise refuse(_NAME, "percentile_value", percentile_value, remedy)
        self.model._percentile = percentile_value

    def compute_encodings(
        self,
        forward_pass_callback: Callable[..., Any],
        forward_pass_callback_args: Any = _NOT_GIVEN,
    ) -> None:
        args = [] if forward_pass_callback_args is _NOT_GIVEN else [forward_pass_callback_args]
        self.model._calibrate(lambda model: forward_pass_callback(model, *args))

    @property
    def onnx(self) -> _Onnx:
        return _Onnx(self)

    def _check_example(self, dummy_input: Any) -> None:
        if dummy_input is not None and _shapes(dummy_input) != self._shapes:
            remedy = f"Only the batch size may differ from the first dummy_input's {self._shapes}"
            raise refuse("export", "dummy_input", _shapes(dummy_input), remedy)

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
        self._check_example(dummy_input)
        qmodel, stem = exportable(self.model), as_path(path) / filename_prefix
        with all_or_nothing():
            bt.export(qmodel, f"{stem}_torch.encodings")
            file, with_float = as_path(f"{stem}.onnx"), not use_embedded_encodings
            write_graphs(qmodel, file, encoding_version, onnx_export_args, with_float)

    def save_encodings_to_json(self, path: PathLike, filename_prefix: str) -> None:
        (qmodel := exportable(self.model)).simulation.require_calibration("Export")
        write_json(as_path(path) / f"{filename_prefix}.json", module_document(qmodel))

    def load_encodings(
        self,
        encodings: Mapping[str, Any] | PathLike,
        strict: bool = True,
        partial: bool = True,
        requires_grad: bool | None = None,
        allow_overwrite: bool | None = True,
    ) -> None:
        freeze = allow_overwrite is False
        if requires_grad not in (None, self.model._scheme.ranges == "learned" and not freeze):
            remedy = (
                "Ranges learn under a range-learning quant_scheme, unless allow_overwrite=False"
            )
            raise refuse("load_encodings", "requires_grad", requires_grad, remedy)
        qmodel = self.model.qmodel
        loaded = bt.load_encodings(qmodel, encodings, strict=strict, freeze=freeze)
        if not partial:
            groups = {qmodel.encodings.group(name) for name in loaded}
            for quantizer in [q for q in self._quantizers() if q and not q.is_encoding_frozen]:
                names = getattr(quantizer, "_names", ())  # a bias's has no entry in a file
                if quantizer and not (names and qmodel.encodings.group(names[0]) in groups):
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

    def qmodules(self) -> Iterator[nn.Module]:
        return (module for _, module in self.quant_wrappers())

    def quantizers(self) -> Iterator[Any]:
        """The enabled ones, each once."""
        return iter({id(each): each for each in self._quantizers() if each}.values())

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


@checked
def save_checkpoint(quant_sim_model: QuantizationSimModel, file_path: PathLike) -> None:
    sim = quant_sim_model
    settings = json.dumps([sim.model._scheme.name, sim.model._percentile, sim._shapes])
    bt.save(sim.model.qmodel, file_path, metadata={_SETTINGS: settings})


@checked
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
    sim.model, sim._shapes = SimModel(qmodel, QuantScheme.of(scheme), percentile), shapes
    return sim


@checked
def load_encodings_to_sim(
    quant_sim_model: QuantizationSimModel, pytorch_encoding_path: PathLike
) -> None:
    quant_sim_model.load_encodings(pytorch_encoding_path)
