"""AIMET's `.encodings` files. docs/files.md gives the versions."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from bittrue.backends.protocol import Written
from bittrue.errors import QuantizationError, QuantizationWarning
from bittrue.ir.types import Weight
from bittrue.model.encodings.encoding import Encoding
from bittrue.model.quantized_model import QuantizedModel

Version = Literal["0.6.1", "1.0.0", "2.0.0"]
# AIMET gives a module an input quantizer only for these, and refuses an encoding for any other.
_ROUNDED_BY_READER = "input", "add", "mul", "div", "cat"


@dataclass(frozen=True)
class FileEncodings:
    """By ONNX tensor."""

    activations: dict[str, Encoding]
    parameters: dict[str, Encoding]
    axes: dict[str, int | None]
    blocks: dict[str, tuple[Weight, int]] = field(default_factory=dict)


def encodings_of(written: Written) -> FileEncodings:
    parameters = written.parameters.items()
    return FileEncodings(
        {n: Encoding.of(t, [t.scale], t.zero_point) for n, t in written.activations.items()},
        {n: Encoding.of(t, t.scale.tolist(), t.zero_point) for n, (t, _) in parameters},
        {n: axis if t.block else None for n, (t, axis) in parameters},
        written.blocks,
    )


def legacy_entries(encoding: Encoding) -> list[dict[str, Any]]:
    """One for each channel, as versions up to 0.6.1 have them."""
    return [
        {
            "bitwidth": encoding.bits,
            "dtype": "int",
            "is_symmetric": str(encoding.symmetric),
            "max": high,
            "min": low,
            "offset": encoding.offset,
            "scale": scale,
        }
        for scale, low, high in zip(encoding.scale, encoding.min, encoding.max, strict=True)
    ]


def _listed(name: str, encoding: Encoding) -> dict[str, Any]:
    return {
        "name": name,
        "dtype": "INT",
        "bw": encoding.bits,
        "is_sym": encoding.symmetric,
        "enc_type": "PER_CHANNEL" if len(encoding.scale) > 1 else "PER_TENSOR",
        "scale": list(encoding.scale),
        "offset": [float(encoding.offset)] * len(encoding.scale),
    }


def _as_quantize_linear(name: str, encoding: Encoding, axis: int | None) -> dict[str, Any]:
    signed = encoding.symmetric and encoding.offset < 0
    entry: dict[str, Any] = {
        "name": name,
        "output_dtype": f"{'u' * (not signed)}int{encoding.bits}",
    }
    entry["y_scale"] = encoding.scale[0] if axis is None else list(encoding.scale)
    if encoding.offset and not signed:
        entry["y_zero_point"] = -encoding.offset
    return entry if axis is None else entry | {"axis": axis}


def _in_blocks(name: str, weight: Weight, axis: int, version: Version) -> dict[str, Any]:
    """`axis` is that of the output channels in the file."""
    kind, scales = weight.block_type, weight.scale.tolist()
    entry = {"name": name, "block_size": kind.block[1]}
    if version == "2.0.0":
        return entry | {
            "output_dtype": f"int{kind.bits}",
            "per_block_int_scale": kind.scale.movedim(0, axis).tolist(),
            "per_channel_float_scale": weight.scale[:, None].movedim(0, axis).tolist(),
            "axis": 1 - axis,
        }
    whole = _listed(name, Encoding.of(weight.type, scales, 0))
    parts = {"compressed_bw": kind.bits, "per_block_int_scale": kind.scale.flatten().tolist()}
    return whole | entry | parts | {"enc_type": "LPBQ"}


def _check_describable(qmodel: QuantizedModel, takes_blocks: bool) -> None:
    if qmodel.plan.scales_tokens:
        raise QuantizationError(
            "An encodings file holds fixed ranges, and this model scales each token as it runs. "
            'Use bittrue.save, or prepare it with transformers="integer".'
        )
    blocked = [weight.step for weight in qmodel.plan.weights.values() if weight.format.block]
    if blocked and not takes_blocks:
        raise QuantizationError(
            f"{blocked[0]!r} has weights in blocks, which this kind of encodings file cannot "
            'describe. Export to .onnx with encodings="1.0.0", or use bittrue.save.'
        )


def encodings_document(
    qmodel: QuantizedModel, found: FileEncodings, version: Version
) -> dict[str, Any]:
    _check_describable(qmodel, version != "0.6.1")
    blocks = [_in_blocks(name, *entry, version) for name, entry in found.blocks.items()]
    if version == "2.0.0":
        everything = (found.activations | found.parameters).items()
        entries = [_as_quantize_linear(n, e, found.axes.get(n)) for n, e in everything]
        return {"version": version, "encodings": entries + blocks}
    # Biases are listed too, or else Qualcomm's converter would give them 8 bits.
    sections = [
        {name: legacy_entries(e) for name, e in group.items()}
        if version == "0.6.1"
        else [_listed(name, e) for name, e in group.items()]
        for group in (found.activations, found.parameters)
    ]
    return {
        "version": version,
        "activation_encodings": sections[0],
        "param_encodings": [*sections[1], *blocks] if blocks else sections[1],
        "excluded_layers": [],
        "quantizer_args": _arguments(qmodel),
    }


def _arguments(qmodel: QuantizedModel) -> dict[str, Any]:
    return {
        "activation_bitwidth": qmodel.simulation.setup.options.activation_bits,
        "param_bitwidth": qmodel.simulation.setup.options.weight_bits,
        "dtype": "int",
        "is_symmetric": qmodel.target.weights.scheme != "asymmetric",
        "per_channel_quantization": any(w.format.per_channel for w in qmodel.plan.weights.values()),
        "quant_scheme": "post_training_tf",  # the ranges are final, and need no search
    }


def _in_own_units(qmodel: QuantizedModel, name: str, encoding: Encoding) -> Encoding:
    """A weight's encoding before batch norm is folded in, which gives the same integers."""
    layer = qmodel.simulation.layer(qmodel.plan.layers[name.removesuffix(".weight")])
    if not layer.step.folded:
        return encoding
    if not layer.format.per_channel:
        warnings.warn(
            f"The encoding of {name!r} has {layer.step.folded[0]!r} folded in, which one scale "
            "cannot undo. Fold batch norm in the model that is to load this file.",
            QuantizationWarning,
            stacklevel=2,
        )
        return encoding
    scale = torch.tensor(encoding.scale) / layer.row_gain.abs().cpu().clamp(min=1e-12)
    return replace(encoding, scale=tuple(scale.tolist()))


def _unlisted(qmodel: QuantizedModel, listed: list[str]) -> dict[str, Any]:
    """The encodings that no module has a place for, such as a residual add's. AIMET skips these."""
    tensors, plan, found = qmodel.encodings, qmodel.plan, {}
    done = {tensors.group(name) for name in listed if tensors.format(name)}
    names = {f"{name}/output": name for name in plan.producers if tensors.owns_grid(name)}
    for key, name in (names | {f"{n}.weight": f"{n}.weight" for n in plan.layers}).items():
        if (encoding := tensors.get(name)) and tensors.group(name) not in done:
            done.add(tensors.group(name))
            found[key] = legacy_entries(encoding)
    return found


def module_document(qmodel: QuantizedModel) -> dict[str, Any]:
    """Encodings by module and parameter name: the file that AIMET's simulation loads."""
    _check_describable(qmodel, takes_blocks=False)
    if qmodel.quantizers.is_scaled():
        raise QuantizationError(
            "The model's channels are equalized or smoothed, so its encodings do not fit the "
            'original modules. Nothing was written. Export .onnx with encodings="1.0.0", use '
            'effort="fast", or equalize the float model with AIMET\'s call, equalize_model.'
        )
    tensors, activations, parameters = qmodel.encodings, {}, {}
    listed: list[str | None] = []
    for path, held in tensors.modules().items():
        own = [held.output] * tensors.owns_grid(held.output)
        inputs = [
            n if n and qmodel.simulation.graph[n].op in _ROUNDED_BY_READER else None
            for n in held.inputs
        ]
        if held.reused:  # AIMET has one quantizer for all of its calls, or none
            own, inputs = [], []
        sides = {
            side: {
                str(i): legacy_entries(e)[0]
                for i, n in enumerate(names)
                if n and (e := tensors.get(n))
            }
            for side, names in (("input", inputs), ("output", own))
        }
        listed += *inputs, *own, *held.weights.values()
        if any(sides.values()):
            activations[path] = {side: entries for side, entries in sides.items() if entries}
        for key, name in held.weights.items():
            if encoding := tensors.get(name):
                entries = legacy_entries(_in_own_units(qmodel, name, encoding))
                parameters[f"{path}.{key}".lstrip(".")] = entries
    return {
        "version": "0.6.1",
        "activation_encodings": activations,
        "param_encodings": parameters,
        "function_encodings": _unlisted(qmodel, list(filter(None, listed))),
        "excluded_layers": [],
        "quantizer_args": _arguments(qmodel),
    }
