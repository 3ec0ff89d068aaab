"""A .tflite file as C++ for tflite-micro: its bytes, its operators and the arena that it needs."""

import re
from pathlib import Path

from bittrue.backends.litert import flatbuffer
from bittrue.backends.litert.arena import arena_size
from bittrue.files.ownership import sealed

_PER_LINE = 16
_METHODS = {
    "CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "MAX_POOL_2D": "MaxPool2D",
    "AVERAGE_POOL_2D": "AveragePool2D", "BATCH_MATMUL": "BatchMatMul", "PADV2": "PadV2",
}  # fmt: skip
_HEADER = """\
// A model for tflite-micro.
#ifndef {macro}_H_
#define {macro}_H_

extern const unsigned char {name}_data[];
extern const unsigned int {name}_size;

// Enough for the reference kernels, and for CMSIS-NN's with their scratch memory.
// ESP-NN's assembly for the ESP32-S3 and P4 asks for more. Align the arena to 16 bytes.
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
// The bytes of the model that its header declares.
extern const unsigned char {name}_data[];
extern const unsigned int {name}_size;

alignas(16) const unsigned char {name}_data[] = {{
{rows}
}};
const unsigned int {name}_size = {size};
"""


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
    texts = {
        ".h": _HEADER.format(name=name, macro=name.upper(), **facts),
        ".cc": _SOURCE.format(name=name, rows="\n".join(rows), size=len(data)),
    }
    return {ending: sealed(text, "// {}") for ending, text in texts.items()}
