"""A .tflite file as C++ for tflite-micro: its bytes, its operators and the arena that it needs."""

import re
from pathlib import Path

from bittrue.backends.litert import flatbuffer
from bittrue.backends.litert.session import micro_interpreter
from bittrue.errors import QuantizationError
from bittrue.terminal import captured

_PER_LINE = 16
_METHODS = {
    "CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "MAX_POOL_2D": "MaxPool2D",
    "AVERAGE_POOL_2D": "AveragePool2D", "BATCH_MATMUL": "BatchMatMul", "PADV2": "PadV2",
}  # fmt: skip
_HEADER = """\
// A model for tflite-micro, written by bittrue.
#ifndef {macro}_H_
#define {macro}_H_

extern const unsigned char {name}_data[];
extern const unsigned int {name}_size;

// What the reference kernels take on a 64-bit host. Optimized ones add scratch space of their own.
#define {macro}_ARENA_SIZE {arena}

// For a tflite::MicroMutableOpResolver<{macro}_OPERATOR_COUNT>.
#define {macro}_OPERATOR_COUNT {count}
template <typename Resolver>
void {name}_register_operators(Resolver& resolver) {{
{calls}
}}

#endif
"""
_SOURCE = """\
// The bytes of the model that its header declares, written by bittrue.
extern const unsigned char {name}_data[];
extern const unsigned int {name}_size;

alignas(16) const unsigned char {name}_data[] = {{
{rows}
}};
const unsigned int {name}_size = {size};
"""


def arena_size(path: Path) -> int:
    try:
        with captured(2) as printed:
            micro_interpreter(flatbuffer.unpacked(path), path.read_bytes()).print_allocations()
    except RuntimeError:
        raise QuantizationError(
            f"tflite-micro cannot load {path.name!r} ({' '.join(printed.getvalue().split())[:200]}"
            '), so it gets no C source. Quantize for the target "litert-micro".'
        ) from None
    used = int(re.findall(r"allocation total (\d+)", printed.getvalue())[0])
    return -(-used // 1024) * 1024 + 1024  # planning needs a little more than it leaves in use


def c_source(path: Path) -> dict[str, str]:
    """The texts, by the ending that takes the place of .tflite."""
    model, data = flatbuffer.unpacked(path), path.read_bytes()
    name = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"[^A-Za-z0-9]+", "_", path.stem))
    kinds = sorted({flatbuffer.kind_of(model, op) for op in model.subgraphs[0].operators})
    calls = [f"  resolver.Add{_METHODS.get(k, k.title().replace('_', ''))}();" for k in kinds]
    rows = (
        "  0x" + data[start : start + _PER_LINE].hex(",").replace(",", ", 0x") + ","
        for start in range(0, len(data), _PER_LINE)
    )
    facts = {"arena": arena_size(path), "count": len(kinds), "calls": "\n".join(calls)}
    return {
        ".h": _HEADER.format(name=name, macro=name.upper(), **facts),
        ".cc": _SOURCE.format(name=name, rows="\n".join(rows), size=len(data)),
    }
