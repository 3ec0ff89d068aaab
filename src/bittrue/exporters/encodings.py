"""AIMET's `.encodings` files. docs/files.md gives the versions."""

from dataclasses import dataclass
from typing import Any, Literal

from bittrue.exporters.onnx_graph import BuiltGraph
from bittrue.numerics.formats import Format
from bittrue.simulation.encoding import Encoding
from bittrue.simulation.model import QuantizedModel

Version = Literal["0.6.1", "1.0.0", "2.0.0"]


@dataclass(frozen=True)
class FileEncodings:
    """By ONNX tensor."""

    activations: dict[str, Encoding]
    parameters: dict[str, Encoding]
    axes: dict[str, int | None]


def encodings_of(qmodel: QuantizedModel, built: BuiltGraph) -> FileEncodings:
    grids, e = qmodel._deployment().grids, built.body
    formats = {
        (grids[key].scale, grids[key].zero_point): planned.format
        for key, planned in qmodel.plan.grids.items()
    }
    activations = {}
    for name, grid in e.activations.items():
        fmt = formats.get((grid.scale, grid.zero_point), Format(grid.storage_bits, "symmetric"))
        activations[name] = Encoding.of(fmt, [grid.scale], grid.zero_point)
    read = {name for node in e.nodes for name in node.input}
    used = {name: found for name, found in e.parameters.items() if name in read}
    parameters = {n: Encoding.of(p.format, p.scale, p.zero_point) for n, p in used.items()}
    return FileEncodings(activations, parameters, {name: p.axis for name, p in used.items()})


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


def encodings_document(
    qmodel: QuantizedModel, found: FileEncodings, version: Version
) -> dict[str, Any]:
    if version == "2.0.0":
        everything = (found.activations | found.parameters).items()
        entries = [_as_quantize_linear(n, e, found.axes.get(n)) for n, e in everything]
        return {"version": version, "encodings": entries}
    # These versions leave 32-bit biases for the converter to derive.
    parameters = {name: e for name, e in found.parameters.items() if e.bits < 32}
    sections = [
        {name: legacy_entries(e) for name, e in group.items()}
        if version == "0.6.1"
        else [_listed(name, e) for name, e in group.items()]
        for group in (found.activations, parameters)
    ]
    options, weights = qmodel._options, qmodel.target.weights
    return {
        "version": version,
        "activation_encodings": sections[0],
        "param_encodings": sections[1],
        "excluded_layers": [],
        "quantizer_args": {
            "activation_bitwidth": options.activation_bits,
            "param_bitwidth": options.weight_bits,
            "dtype": "int",
            "is_symmetric": weights.scheme != "asymmetric",
            "per_channel_quantization": any(len(e.scale) > 1 for e in parameters.values()),
            "quant_scheme": "post_training_tf",  # the ranges are final, and need no search
        },
    }
