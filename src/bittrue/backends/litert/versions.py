"""The version of an operator that its types and options need, so that an older runtime refuses it.

The facts are those of github.com/google-ai-edge/LiteRT: converter/tools/versioning/op_version.cc.
"""

from bittrue.backends.litert.writer import Operator

# For int8 and for int16 tensors.
_BY_TYPE = {
    (2, 3): "ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEQUANTIZE LOGISTIC MAX_POOL_2D MEAN "
    "PAD PADV2 REDUCE_MAX REDUCE_MIN RSQRT SOFTMAX TANH",
    (2, 4): "GATHER MAXIMUM MINIMUM MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE",
    (2, 5): "TRANSPOSE",
    (1, 4): "DYNAMIC_UPDATE_SLICE",
    (2, 1): "ARG_MAX ARG_MIN DEPTH_TO_SPACE GELU SPACE_TO_DEPTH STRIDED_SLICE",
    (1, 2): "LEAKY_RELU QUANTIZE",
    (3, 1): "CAST",
    (3, 3): "BROADCAST_TO",
    (3, 4): "CONV_2D",
    (3, 5): "DEPTHWISE_CONV_2D",
    (4, 7): "FULLY_CONNECTED",
}
_VERSIONS = {kind: pair for pair, kinds in _BY_TYPE.items() for kind in kinds.split()}
_FOUR_BITS = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10}
_FIVE_AXES = dict.fromkeys(("TRANSPOSE", "PAD", "PADV2", "STRIDED_SLICE"), 4)
_FIVE_AXES |= dict.fromkeys(("MAXIMUM", "MINIMUM", "SUB"), 3) | {"DIV": 2, "SLICE": 5}


def version_of(op: Operator) -> int:
    first, kind, options = op.inputs[0], op.kind, op.options
    typed = op.output if kind == "QUANTIZE" else first
    narrow, wide = _VERSIONS.get(kind, (1, 1))
    needs = [{"INT8": narrow, "INT16": wide}.get(typed.type, 1)]
    if kind in _FOUR_BITS and op.inputs[1].packs:
        needs.append(_FOUR_BITS[kind])
    if (rank := len(first.shape)) > 4:
        needs.append(6 if kind == "TRANSPOSE" and rank > 5 else _FIVE_AXES.get(kind, 1))
    if kind == "CONV_2D" and first.shape[3] != op.inputs[1].shape[3]:
        needs.append(6)
    if kind == "DEPTHWISE_CONV_2D":
        needs.append(min(options["dilationHFactor"] * options["dilationWFactor"], 2))
    if kind == "TRANSPOSE_CONV" or options.get("halfPixelCenters"):
        needs.append(3)
    if kind == "MUL" and first.scales:
        needs.append(1 + 2 * (first.scales[0] * op.inputs[1].scales[0] >= op.output.scales[0]))
    return max(needs)
