"""The targets that AIMET's named configurations stand for.

The facts are those of aimet-torch 2.42.0: common/quantsim_config.
"""

from typing import Any

from torch import nn

import bittrue as bt
from bittrue.compat.refusals import refuse

_TARGETS = {"default": "aimet", "htp_v68": "qualcomm-htp-v68"}
_TARGETS |= {"htp_v69": "qualcomm-htp"}
_TARGETS |= {f"htp_v{version}": "qualcomm-htp-v73" for version in (73, 75, 79, 81, 85)}
_FUSED = ["clip", "gelu", "hardswish", "leaky_relu", "prelu", "relu", "relu6", "sigmoid", "tanh"]
_CONVS, _PER_TENSOR = ("conv", "depthwise_conv"), {"weights": {"per_channel": False}}


def _enpu(**float_before: tuple[str, ...]) -> dict[str, Any]:
    """`float_before` has the operators whose result stays float before all activations but some."""

    def fused(*but: str) -> list[str]:
        return [name for name in _FUSED if name not in but]

    fusions = dict.fromkeys((*_CONVS, "conv_transpose", "average_pool"), fused())
    fusions |= dict.fromkeys(("linear", "add", "mul", "matmul"), fused("prelu"))
    chains = sorted((op, name) for op, but in float_before.items() for name in fused(*but))
    return _PER_TENSOR | {
        "fusions": fusions,
        "fixed_ranges": {"sigmoid": (0, 1), "tanh": (-1, 1), "softmax": (0, 1)},
        "activations": {"scheme": "symmetric", "float_inside": chains},
    }


# These devices have no emulator to follow, so they change what the target `aimet` rounds.
_CHANGES: dict[str, dict[str, Any]] = {
    "per_tensor": _PER_TENSOR | {"fusions": {op: ["clip", "relu", "relu6"] for op in _CONVS}},
    "htp_v66": _PER_TENSOR
    | {"fusions": {op: ["relu"] for op in _CONVS}, "fixed_ranges": {"tanh": (-1, 1)}},
    "enpu_v6": _enpu(max_pool=(), sub=("prelu",)),
    "enpu_v7": _enpu(max_pool=(), sub=("prelu",), batch_norm=("prelu", "leaky_relu")),
}


def get_path_for_per_channel_config() -> str:
    """A name, which `config_file` takes as it does a path."""
    return "default"


def get_path_for_per_tensor_config() -> str:
    return "per_tensor"


def target_for(config_file: Any) -> bt.Target:
    if config_file is not None and not isinstance(config_file, str):
        return bt.Target.load(config_file)
    name = "default" if config_file is None else config_file.strip().lower()
    if name in _CHANGES:
        return bt.Target.load("aimet").changed(name=name, **_CHANGES[name])
    return bt.Target.load(_TARGETS.get(name, str(config_file)))


def prepared(
    caller: str,
    model: nn.Module,
    dummy_input: Any,
    config_file: Any,
    weight_bits: Any,
    activation_bits: Any,
    overrides: Any = None,
) -> bt.QuantizedModel:
    target = target_for(config_file)
    for option, bits, allowed in (
        ("default_output_bw", activation_bits, target.activations.bits),
        ("default_param_bw", weight_bits, target.weights.bits),
    ):
        if bits not in allowed:
            raise refuse(caller, option, bits, f"Choose from: {', '.join(map(str, allowed))}")
    widths = {"weight_bits": weight_bits, "activation_bits": activation_bits, "narrow_all": True}
    return bt.prepare(
        model, dummy_input, target=target, overrides=overrides, transformers="float", **widths
    )
