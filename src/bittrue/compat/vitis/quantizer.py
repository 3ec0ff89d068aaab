"""`torch_quantizer`."""

import copy
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

import bittrue as bt
from bittrue.compat.facade import Facade
from bittrue.compat.recording import Recording
from bittrue.compat.refusals import only_defaults, refuse
from bittrue.compat.vitis.config import read_recipe
from bittrue.compat.vitis.inspector import dpu_target
from bittrue.files import staged

CHECKPOINT, _FINETUNED, _NAME = "bittrue.safetensors", "fast_finetuned", "torch_quantizer"
_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "state_dict_file": ((None,), "Load the weights into the module first"),
    "mix_bit": ((False,), "Use bittrue.mix_precision"),
    "lstm": ((False,), "Use bittrue.quantize, which takes recurrent layers as they are"),
    "app_deploy": (("CV",), "Use bittrue.quantize, which takes recurrent layers as they are"),
    "qat_proc": ((False,), "Use bittrue.prepare, and train the result"),
    "custom_quant_ops": ((None, []), "bittrue.inspect lists what stays float"),
    "dynamo": ((False, True), ""),
}


class torch_quantizer:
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
        self._options: dict[str, Any] = {"target": asked or "vitis-dpu"}
        self._options |= recipe.widths if recipe else {}
        if bitwidth not in (None, self._options.get("weight_bits", 8)):
            raise refuse(
                _NAME, "bitwidth", bitwidth, "The DPU has 8 bits; a config file has its own"
            )
        if self._mode == "calib":
            qmodel = bt.prepare(self._module, self._example, **self._options)
            self.quant_model = Facade(qmodel.eval(), Recording())
        else:
            self.quant_model = Facade(self._load(asked or None).eval())

    def _load(self, asked: bt.Target | None) -> bt.QuantizedModel:
        path = self._folder / CHECKPOINT
        if not path.is_file():
            raise bt.QuantizationError(
                f"{str(self._folder)!r} holds no calibration of bittrue's. Run with "
                'quant_mode="calib" and the same output_dir first, and call export_quant_config().'
            )
        qmodel = bt.load(path, self._module)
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
        with safetensors.safe_open(path, "pt") as file:
            self._finetuned = file.metadata().get(_FINETUNED) == "True"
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
            bt.equalize(qmodel, data)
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
            Facade.__init__(self.quant_model, self._quantize(recording).eval())
        qmodel = self.quant_model.qmodel
        bt.save(qmodel, self._folder / CHECKPOINT, metadata={_FINETUNED: str(self._finetuned)})
        info: dict[str, Any] = {"param": {}, "output": {}, "input": {}}
        for row in qmodel.plan:
            if row.format and row.kind != "bias" and (found := qmodel.encodings.get(row.name)):
                steps = [
                    -round(math.log2(s)) if row.format.power_of_two else s for s in found.scale
                ]
                side = "input" if row.rule == "model input" else "output"
                section = info["param" if row.kind == "weight" else side]
                section[row.name] = [[found.bits, step] for step in steps]
        info |= {"target": qmodel.target.name, _FINETUNED: self._finetuned}
        with staged(self._folder / "quant_info.json") as scratch:
            scratch.write_text(json.dumps(info, indent=2) + "\n", "utf-8")

    def export_onnx_model(
        self,
        output_dir: Any = None,
        verbose: bool = False,
        dynamic_batch: bool = False,
        opset_version: int | None = None,
    ) -> Path:
        """Write CLASS_int.onnx, and beside it a DPU's fix positions."""
        self._require("test", "export_onnx_model")
        qmodel, name = self.quant_model.qmodel, "export_onnx_model"
        rules = qmodel.target.file
        if dynamic_batch and rules.static_shapes:
            raise refuse(name, "dynamic_batch", True, "The target takes fixed shapes only")
        if opset_version not in (None, rules.opset):
            raise refuse(name, "opset_version", opset_version, f"The target's is {rules.opset}")
        if verbose:
            print(qmodel.plan)
        path = Path(output_dir or self._folder) / f"{type(self._module).__name__}_int.onnx"
        example = self._example
        first = example if torch.is_tensor(example) else None
        if isinstance(example, tuple | list | dict):
            first = next(iter(example.values() if isinstance(example, dict) else example), None)
        fixed = rules.static_shapes and torch.is_tensor(first) and first.dim()
        return bt.export(qmodel, path, batch_size=len(first) if fixed else None)  # type: ignore[arg-type]

    def export_xmodel(self, *_: Any, **__: Any) -> None:
        raise bt.QuantizationError(
            "export_xmodel needs AMD's compiler, which is closed, so bittrue cannot write an "
            "xmodel. Call export_onnx_model(), and give that QDQ file to ONNX Runtime's "
            "VitisAIExecutionProvider."
        )

    def export_torch_script(self, *_: Any, **__: Any) -> None:
        raise bt.QuantizationError(
            "export_torch_script is not offered: TorchScript would hold float weights. Call "
            "export_onnx_model()."
        )
