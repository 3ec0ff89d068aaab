"""`torch_quantizer`."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import bittrue as bt
from bittrue.compat.recording import Recording
from bittrue.compat.refusals import only_defaults, refuse
from bittrue.compat.vitis.config import read_recipe
from bittrue.compat.vitis.exports import Exports
from bittrue.compat.vitis.inspector import dpu_target
from bittrue.compat.vitis.model import QuantModel, restore, store
from bittrue.errors import check_choice
from bittrue.methods.cross_layer_equalization import equalize_layers

_NAME = "torch_quantizer"
_FORMATS = {
    "xmodel": "export_xmodel",
    "onnx": "export_onnx_model",
    "torch_script": "export_torch_script",
}
_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "state_dict_file": ((None,), "Load the weights into the module first"),
    "mix_bit": ((False,), "Use bittrue.mix_precision"),
    "lstm": ((False,), "Use bittrue.quantize, which takes recurrent layers as they are"),
    "app_deploy": (("CV",), "Use bittrue.quantize, which takes recurrent layers as they are"),
    "qat_proc": ((False,), "Use QatProcessor"),
    "custom_quant_ops": ((None, []), "bittrue.inspect lists what stays float"),
    "dynamo": ((False, True), ""),
}


class torch_quantizer(Exports):
    """In `calib` mode `quant_model` computes in float and keeps its inputs, until
    `export_quant_config` quantizes it. In `test` mode it gives the device's values.
    """

    def __init__(
        self,
        quant_mode: str,
        module: nn.Module,
        input_args: Any = None,
        input_kwargs: dict[str, Any] | None = None,
        *,
        output_dir: Any = "quantize_result",
        bitwidth: int | None = None,
        device: Any = None,
        quant_config_file: Any = None,
        target: Any = None,
        **options: Any,
    ) -> None:
        only_defaults(_NAME, options, _OPTIONS)
        self._mode = {1: "calib", 2: "test"}.get(quant_mode, quant_mode)  # type: ignore[call-overload]
        if self._mode not in ("calib", "test"):
            raise refuse(_NAME, "quant_mode", quant_mode, 'Give "calib" or "test"')
        if input_kwargs and input_args is not None:
            raise refuse(
                _NAME, "input_kwargs", "...", "Give all inputs by position or all by keyword"
            )
        self._example = input_kwargs or input_args
        self._module = module if device is None else copy.deepcopy(module).to(device)
        self._folder, self._finetuned = Path(output_dir), False
        self._recipe = recipe = read_recipe(Path(quant_config_file)) if quant_config_file else None
        if recipe and recipe.target and target:
            raise refuse(_NAME, "target", target, "The quant_config_file is for another device")
        asked = dpu_target(_NAME, "target", target) if target else recipe and recipe.target
        self._options: dict[str, Any] = {"target": asked or "vitis-dpu", "narrow_all": True}
        self._options |= recipe.widths if recipe else {}
        if bitwidth not in (None, self._options.get("weight_bits", 8)):
            raise refuse(
                _NAME, "bitwidth", bitwidth, "The DPU has 8 bits; a config file has its own"
            )
        if self._mode == "calib":
            qmodel = bt.prepare(self._module, self._example, **self._options)
            self.quant_model = QuantModel(qmodel.eval(), Recording())
        else:
            self.quant_model = QuantModel(self._load(asked or None).eval())
        Exports.latest = self

    def _load(self, asked: bt.Target | None) -> bt.QuantizedModel:
        remedy = 'First call export_quant_config() with quant_mode="calib" and the same output_dir'
        qmodel, self._finetuned = restore(self._folder, self._module, remedy)
        if asked is not None and asked != qmodel.target:
            other = " with other settings" * (asked.name == qmodel.target.name)
            raise bt.QuantizationError(
                f"{str(self._folder)!r} was calibrated for the target {qmodel.target.name!r}, and "
                f"this test asks for {asked.name!r}{other}. Leave target out to use the "
                "calibration's, or calibrate again."
            )
        calibrated = qmodel.model.state_dict()
        for key, value in self._module.state_dict().items():
            if value.is_floating_point() and not torch.equal(value.float(), calibrated[key]):
                raise bt.QuantizationError(
                    f"The module's {key!r} is not the one that {str(self._folder)!r} was "
                    "calibrated with. Load the same weights, or calibrate again."
                )
        return qmodel

    def _require(self, mode: str, method: str) -> None:
        if self._mode != mode:
            raise bt.QuantizationError(
                f'{method} needs quant_mode="{mode}", and this quantizer has "{self._mode}".'
            )

    def fast_finetune(self, run_fn: Callable[..., Any], run_args: Sequence[Any] = ()) -> None:
        """Keep the data that `run_fn(*run_args)` passes through `quant_model`, to round on it."""
        self._require("calib", "fast_finetune")
        recording = self.quant_model.recording = self.quant_model.recording or Recording()
        run_fn(*run_args)
        if not recording.calls:
            raise bt.QuantizationError("run_fn did not call quant_model. Pass it in run_args.")
        self._finetuned = True

    def load_ft_param(self) -> None:
        """The calibration holds the fine-tuned integers already; this checks that it has some."""
        self._require("test", "load_ft_param")
        if not self._finetuned:
            raise bt.QuantizationError(
                f"{str(self._folder)!r} was calibrated without fast_finetune. Call that in calib "
                "mode, or leave load_ft_param out."
            )

    def _quantize(self, data: Recording) -> bt.QuantizedModel:
        recipe, qmodel = self._recipe, self.quant_model.qmodel
        if recipe is None:
            effort: Any = "best" if self._finetuned else "default"
            example = self._example
            return bt.quantize(
                self._module, data, effort=effort, example_inputs=example, **self._options
            )
        if recipe.equalize:
            equalize_layers(qmodel, data, None, through_gates=False)  # as Vitis AI does
        for row in (
            qmodel.plan if recipe.whole_weights and recipe.calibration["method"] != "minmax" else ()
        ):
            if row.kind == "weight":
                qmodel.encodings.freeze(row.name)
        bt.calibrate(qmodel, data, **recipe.calibration)
        if self._finetuned or recipe.correct_bias:
            (bt.adaround if self._finetuned else bt.correct_bias)(qmodel, data)
        return qmodel

    def export_quant_config(self) -> None:
        """Quantize, and write the calibration and quant_info.json to `output_dir`."""
        self._require("calib", "export_quant_config")
        if (recording := self.quant_model.recording) is not None:
            if not recording.calls:
                raise bt.QuantizationError(
                    "export_quant_config has seen no data. Run batches through quant_model first."
                )
            QuantModel.__init__(self.quant_model, self._quantize(recording).eval())
        store(self.quant_model.qmodel, self._folder, self._finetuned)

    def quantize(
        self, run_fn: Callable[..., Any], run_args: Sequence[Any], ft_run_args: Any = None
    ) -> None:
        """Calibrate on what `run_fn(*run_args)` passes through `quant_model`."""
        self._require("calib", "quantize")
        self.quant_model.recording = Recording()
        if ft_run_args is not None:
            self.fast_finetune(run_fn, ft_run_args)
        run_fn(*run_args)
        self.export_quant_config()

    def test(self, run_fn: Callable[..., Any], run_args: Sequence[Any]) -> Any:
        """A quantizer that has calibrated goes on in test mode."""
        if self.quant_model.recording is not None:
            QuantModel.__init__(self.quant_model, self._load(None).eval())
        self._mode = "test"
        return run_fn(*run_args)

    def deploy(
        self, run_fn: Callable[..., Any], run_args: Sequence[Any], fmt: str = "xmodel"
    ) -> Any:
        check_choice("fmt", fmt, list(_FORMATS))
        self.test(run_fn, run_args)
        return getattr(self, _FORMATS[fmt])()

    def _batch_size(self) -> int | None:
        """Scripts calibrate on large batches, and give the file's size in the test run."""
        first = self._example
        if isinstance(first, tuple | list | dict):
            first = next(iter(first.values() if isinstance(first, dict) else first), None)
        return len(first) if torch.is_tensor(first) and first.dim() else None

    def _deployed(self, caller: str) -> QuantModel:
        self._require("test", caller)
        return self.quant_model
