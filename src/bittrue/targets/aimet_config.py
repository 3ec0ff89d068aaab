"""AIMET's quantsim configuration, as the keys of a target that extends `aimet`."""

import warnings
from collections import defaultdict
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, FiniteFloat

from bittrue.errors import QuantizationError, QuantizationWarning
from bittrue.schema import Flag, Section, read_json, validated
from bittrue.targets.limits import Activation

_LAYERS = {
    "Conv": ("conv", "depthwise_conv"),
    "ConvTranspose": ("conv_transpose",),
    "Gemm": ("linear",),
}
# The ONNX operators that get a grid of their own here. Others keep their input's, or stay float.
_FAMILIES = _LAYERS | {
    "MatMul": ("matmul",), "Add": ("add",), "Mul": ("mul",), "Concat": ("concat",),
    "AveragePool": ("average_pool",), "GlobalAveragePool": ("average_pool",),
    "ReduceMean": ("average_pool",), "Resize": ("resize",), "Upsample": ("resize",),
    "Relu": ("relu",), "Clip": ("clip", "relu6"), "LeakyRelu": ("leaky_relu",), "PRelu": ("prelu",),
    "Sigmoid": ("sigmoid",), "Tanh": ("tanh",), "HardSigmoid": ("hardsigmoid",),
    "HardSwish": ("hardswish",), "Gelu": ("gelu",), "Mish": ("mish",), "Elu": ("elu",),
    "Selu": ("selu",), "Celu": ("celu",), "Softplus": ("softplus",), "Abs": ("abs",),
    "Softmax": ("softmax",),
}  # fmt: skip
_BEFORE_RELU = ("Add", "Mul", "MatMul", "Concat", "AveragePool")
_OTHER_NAMES = {
    "MaxPool": ("max_pool",),
    "Flatten": ("reshape",),
    "BatchNormalization": ("batch_norm",),
}
# ONNX's operators, and on its last lines those that AIMET adds.
_OPERATORS = Path(__file__).with_name("data") / "aimet-operators.txt"


class _Parameter(Section):
    is_quantized: Flag | None = None
    is_symmetric: Flag | None = None


class _Ops(Section):
    is_input_quantized: Flag | None = None
    is_output_quantized: Flag | None = None
    is_symmetric: Flag | None = None


class _Width(Section):
    bitwidth: Literal[4, 8, 16, 32]
    dtype: Literal["int", "float"]


class _Kernel(Section):
    activation: _Width
    param: _Width | None = None


class _Constraints(Section):
    min: FiniteFloat
    max: FiniteFloat | None = None


class _Defaults(Section):
    ops: _Ops
    params: _Parameter
    strict_symmetric: Flag = False
    unsigned_symmetric: Flag = False
    per_channel_quantization: Flag = False
    hw_version: str = ""
    supported_kernels: tuple[_Kernel, ...] = ()


class _OpType(_Ops):
    params: dict[str, _Parameter] = Field(default_factory=dict)
    per_channel_quantization: Flag | None = None
    supported_kernels: tuple[_Kernel, ...] = ()
    encoding_constraints: _Constraints | None = None


class _Supergroup(Section):
    op_list: Annotated[tuple[str, ...], Field(min_length=2, max_length=8)]


class _Input(Section):
    is_input_quantized: Flag = False


class _Output(Section):
    is_output_quantized: Flag | None = None


class _Config(Section):
    defaults: _Defaults
    params: dict[str, _Parameter]
    op_type: dict[str, _OpType]
    supergroups: tuple[_Supergroup, ...]
    # Layer norms stay float inside, and a matrix product with a bias is one layer, in any case.
    supergroup_pass_list: tuple[
        Literal["LayerNormalization", "RMSNormalization", "MatmulAdd"], ...
    ] = ()
    model_input: _Input
    model_output: _Output


def _last(*flags: bool | None) -> bool:
    """Later sections override earlier ones."""
    return next((flag for flag in reversed(flags) if flag is not None), False)


class _Translation:
    def __init__(self, config: _Config, place: str) -> None:
        self.config, self.defaults, self.place = config, config.defaults, place

    def refuse(self, key: str, why: str) -> QuantizationError:
        return QuantizationError(f"{self.place} sets {key!r}, which cannot be honoured: {why}.")

    def op(self, name: str) -> _OpType:
        return self.config.op_type.get(name, _OpType())

    def check_names(self) -> None:
        config = self.config
        ops = {f"op_type.{name}": name for name in config.op_type}
        ops |= {
            f"supergroups.op_list.{n}": n for group in config.supergroups for n in group.op_list
        }
        known = set(_OPERATORS.read_text("utf-8").split())
        for key, name in ops.items():
            if name not in known:
                self._unknown(key, name, list(_FAMILIES), "an ONNX operator")
        tables = {"params": config.params}
        tables |= {f"op_type.{name}.params": self.op(name).params for name in _LAYERS}
        for key, table in tables.items():
            for name in table.keys() - {"weight", "bias", "running_mean", "running_var"}:
                self._unknown(f"{key}.{name}", name, ["weight", "bias"], "a layer's parameter")
            if table.get("bias", _Parameter()).is_quantized:
                why = (
                    "a bias has 32 bits, at its input's scale times its weight's. Make it \"False\""
                )
                raise self.refuse(f"{key}.bias.is_quantized", why)

    def _unknown(self, key: str, name: str, valid: list[str], what: str) -> None:
        message = f"{self.place} has {key!r:.200}, and {name!r:.100} is not {what}."
        folded = {word.lower(): word for word in valid}
        if near := get_close_matches(name.lower().strip(), folded, 1, 0.7):
            raise QuantizationError(f"{message} Did you mean {folded[near[0]]!r}?")
        if key.startswith("supergroups"):
            raise QuantizationError(f"{message} Remove that supergroup.")
        warnings.warn(f"{message} It applies to nothing.", QuantizationWarning, stacklevel=2)

    def scheme(self, symmetric: bool, may_be_unsigned: bool) -> str:
        if self.defaults.strict_symmetric and self.defaults.unsigned_symmetric:
            raise self.refuse("defaults.unsigned_symmetric", "it excludes strict_symmetric")
        if not symmetric:
            return "asymmetric"
        if self.defaults.strict_symmetric:
            return "narrow"
        return "unsigned" if self.defaults.unsigned_symmetric and may_be_unsigned else "symmetric"

    def widths(self, side: str) -> dict[str, Any]:
        for name in _FAMILIES:
            if self.op(name).supported_kernels not in ((), self.defaults.supported_kernels):
                why = "bit widths are the same for all operators. Use overrides for single layers"
                raise self.refuse(f"op_type.{name}.supported_kernels", why)
        widths = [getattr(kernel, side) for kernel in self.defaults.supported_kernels]
        bits = sorted({w.bitwidth for w in widths if w and w.dtype == "int" and w.bitwidth <= 16})
        if widths and not bits:
            raise self.refuse("defaults.supported_kernels", "none has integers of up to 16 bits")
        return {"bits": bits} if bits else {}

    def weights(self) -> dict[str, Any]:
        general = self.defaults.params, self.config.params.get("weight", _Parameter())
        floats: list[str] = []
        per_tensor: list[str] = []
        symmetries = {}
        for name, families in _LAYERS.items():
            levels = *general, self.op(name).params.get("weight", _Parameter())
            symmetries[name] = _last(*(level.is_symmetric for level in levels))
            if not _last(*(level.is_quantized for level in levels)):
                floats += families
            wanted = self.defaults.per_channel_quantization, self.op(name).per_channel_quantization
            if not _last(*wanted):
                per_tensor += families
            elif not symmetries[name]:
                why = "integer kernels take one zero point. Make the weights symmetric"
                key = "defaults" if wanted[1] is None else f"op_type.{name}"
                raise self.refuse(f"{key}.per_channel_quantization", why)
        if len(set(symmetries.values())) > 1:
            odd = next(n for n in _LAYERS if "weight" in self.op(n).params)
            raise self.refuse(f"op_type.{odd}.params.weight.is_symmetric", "all layers must agree")
        per_channel = len(per_tensor) < sum(map(len, _LAYERS.values()))
        return self.widths("param") | {
            "scheme": self.scheme(symmetries["Conv"], may_be_unsigned=False),
            "per_channel": per_channel,
            "per_tensor_ops": per_tensor * per_channel,
            "float_ops": floats,
        }

    def activations(self) -> dict[str, Any]:
        ops = self.defaults.ops
        floats: list[str] = []
        # Rounding every input rounds every result but the model's own.
        rounded = ops.is_output_quantized or ops.is_input_quantized
        for name, families in _FAMILIES.items():
            own = self.op(name)
            if own.is_symmetric not in (None, bool(ops.is_symmetric)):
                raise self.refuse(f"op_type.{name}.is_symmetric", "all activations must agree")
            if own.is_input_quantized not in (None, bool(ops.is_input_quantized)) and not (
                own.is_input_quantized and rounded
            ):
                why = (
                    "an input is rounded where it is made. Set that operator's is_output_quantized"
                )
                raise self.refuse(f"op_type.{name}.is_input_quantized", why)
            if not _last(rounded, own.is_output_quantized):
                floats += families
        if self.config.model_output.is_output_quantized not in (None, bool(rounded)):
            why = "outputs follow their operator. Use overrides for the last layers"
            raise self.refuse("model_output.is_output_quantized", why)
        if not (self.config.model_input.is_input_quantized or ops.is_input_quantized):
            floats.append("input")
        scheme = self.scheme(bool(ops.is_symmetric), may_be_unsigned=True)
        return self.widths("activation") | {"scheme": scheme, "float_ops": sorted(set(floats))}

    def fixed_ranges(self) -> dict[str, tuple[float, float]]:
        ranges: dict[str, tuple[float, float]] = {}
        for name, families in _FAMILIES.items():
            if (limits := self.op(name).encoding_constraints) is None:
                continue
            if limits.max is not None and limits.min <= 0 <= limits.max and limits.min < limits.max:
                ranges |= dict.fromkeys(families, (limits.min, limits.max))
            elif (name, limits.min, limits.max) != ("Relu", 0, None):
                why = "it needs a min and a max with 0 between them"
                raise self.refuse(f"op_type.{name}.encoding_constraints", why)
        return ranges

    def supergroups(self) -> tuple[dict[str, list[str]], list[tuple[str, ...]]]:
        """Pairs that one kernel computes, and other chains that are float inside."""
        fusions: dict[str, list[str]] = defaultdict(list)
        chains = []
        for group in self.config.supergroups:
            # Batch norm is folded into the layer before it, supergroup or not.
            names = [n for i, n in enumerate(group.op_list) if n != "BatchNormalization" or not i]
            options = [(_FAMILIES | _OTHER_NAMES).get(name, (name.lower(),)) for name in names]
            for chain in product(*options) if len(names) > 1 else ():
                if len(chain) == 2 and names[0] in _FAMILIES and chain[1] in get_args(Activation):
                    fusions[chain[0]].append(chain[1])
                else:
                    chains.append(chain)
        return fusions, chains


def read_config(path: Path, place: str) -> dict[str, Any]:
    required = "An AIMET configuration has all six sections, even if some are empty."
    translation = _Translation(validated(_Config, read_json(path, place), place, required), place)
    translation.check_names()
    fusions, chains = translation.supergroups()
    # AIMET gives a ReLU's input the ReLU's own grid, which is the same as fusing it.
    for family in (f for name in (*_LAYERS, *_BEFORE_RELU) for f in _FAMILIES[name]):
        fusions[family].append("relu")
    hardware = translation.defaults.hw_version
    return {
        "extends": "aimet",
        "description": f"An AIMET configuration{f' for {hardware}' if hardware else ''}",
        "sources": [],
        "fusions": {key: sorted(set(names)) for key, names in sorted(fusions.items())},
        "fixed_ranges": translation.fixed_ranges(),
        "weights": translation.weights(),
        "activations": translation.activations() | {"float_inside": sorted(set(chains))},
    }
