"""Vitis AI's `quant_config_file`, as a target and a way to calibrate."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

import bittrue as bt
from bittrue.schema import Section, read_json, validated

_METHODS = {"diffs": "auto", "mse": "mse", "maxmin": "minmax", "percentile": "percentile"}
_KINDS = ("input", "weights", "bias", "activation")


class _Settings(Section):
    """The defaults are the DPU's."""

    datatype: Literal["int"] = "int"
    bit_width: Annotated[int, Field(ge=2, le=32, strict=True)] = 8
    method: Literal["diffs", "mse", "maxmin", "percentile"] = "diffs"
    percentage: Annotated[float, Field(gt=50, le=100)] = 99.99
    round_mode: Literal["half_even", "half_up", "half_down", "std_round"] = "std_round"
    symmetry: StrictBool = True
    per_channel: StrictBool = False
    signed: StrictBool = True
    narrow_range: StrictBool = False
    scale_type: Literal["float", "power_of_two", "poweroftwo"] = "power_of_two"
    calib_statistic_method: Literal["modal", "max"] = "modal"

    def keys(self) -> dict[str, Any]:
        """The same in a target file's words."""
        signs = "narrow" if self.narrow_range else "symmetric"
        return {
            "scheme": "asymmetric" if not self.symmetry else signs if self.signed else "unsigned",
            "power_of_two": self.scale_type != "float",
            "rounding": self.round_mode.replace("std_round", "half_away"),
        }


class _Config(Section):
    convert_relu6_to_relu: StrictBool = False
    convert_silu_to_hswish: StrictBool = False
    convert_sigmoid_to_hsigmoid: StrictBool = False
    keep_first_last_layer_accuracy: StrictBool = False
    keep_add_layer_accuracy: StrictBool = False
    include_cle: StrictBool = True
    include_bias_corr: StrictBool = True
    target_device: Literal["DPU", "CPU", "GPU"] = "DPU"
    quantizable_data_type: tuple[Literal["input", "weights", "bias", "activation"], ...] = _KINDS  # type: ignore[assignment]
    overall_quantize_config: _Settings
    tensor_quantize_config: dict[Literal["input", "weights", "bias", "activation"], _Settings] = (
        Field(default_factory=dict)
    )
    layer_quantize_config: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Recipe:
    target: bt.Target | None  # None: a DPU
    widths: dict[str, int]
    calibration: dict[str, Any]
    whole_weights: bool  # no weight is clipped
    equalize: bool
    correct_bias: bool


def read_recipe(path: Path) -> Recipe:
    place = f"The quant_config_file {str(path)!r}"
    config = validated(_Config, read_json(path, place), place)

    def refuse(key: str, remedy: str) -> bt.QuantizationError:
        return bt.QuantizationError(f"{place} sets {key!r}, which cannot be honoured. {remedy}.")

    for key, value in config:
        if value and key.startswith("convert_"):
            raise refuse(key, "Replace the activation in the model itself")
        if value and key.startswith(("keep_", "layer_")):
            raise refuse(key, "Use bittrue.quantize with overrides")
    if lacking := {*_KINDS} - {
        *config.quantizable_data_type,
        *["bias"] * (config.target_device != "DPU"),
    }:
        raise refuse("quantizable_data_type", f"An integer model needs {min(lacking)!r} too")
    own: dict[str, Any] = {
        k: s.model_dump(exclude_unset=True) for k, s in config.tensor_quantize_config.items()
    }
    inputs, weights, _, activations = (
        config.overall_quantize_config.model_copy(update=own.get(kind, {})) for kind in _KINDS
    )
    if weights.method not in ("maxmin", activations.method):
        raise refuse("weights.method", 'Use "maxmin", or the activations\' method')
    if config.target_device == "DPU":
        target = None
        for kind in _KINDS:
            settings = config.overall_quantize_config.model_dump() | own.get(kind, {})
            for key in ("bit_width", "symmetry", "per_channel", "signed", "narrow_range"):
                if settings[key] != _Settings.model_fields[key].default:
                    raise refuse(key, 'The DPU has one format; set target_device to "CPU"')
            if settings["scale_type"] == "float":
                raise refuse("scale_type", 'The DPU has one format; set target_device to "CPU"')
            if settings["round_mode"] not in (
                "std_round",
                *["half_up"] * (kind in ("input", "activation")),
            ):
                raise refuse("round_mode", 'The DPU has one format; set target_device to "CPU"')
    else:
        if own.get("bias", {}).get("bit_width", 32) != 32:
            raise refuse("bias.bit_width", "A CPU's biases have 32 bits")
        if activations.per_channel:
            raise refuse("per_channel", "Set it for weights only, in tensor_quantize_config")
        if (inputs.keys(), inputs.bit_width) != (activations.keys(), activations.bit_width):
            raise refuse("tensor_quantize_config.input", "Give inputs the activations' format")
        if not (weights.signed or not weights.symmetry) or (
            weights.per_channel and not weights.symmetry
        ):
            raise refuse(
                "symmetry", "Weights are signed if symmetric, and symmetric if per channel"
            )
        if max(weights.bit_width, activations.bit_width) > 16:
            raise refuse("bit_width", "Give at most 16")
        target = bt.Target.load("onnxruntime").changed(
            name=f"vitis-{config.target_device.lower()}",
            portable=False,
            weights=weights.keys() | {"per_channel": weights.per_channel},
            activations=activations.keys(),
        )
    return Recipe(
        target,
        {"weight_bits": weights.bit_width, "activation_bits": activations.bit_width},
        {"method": _METHODS[activations.method], "percentile": activations.percentage},
        weights.method == "maxmin",
        config.include_cle,
        config.include_bias_corr,
    )
