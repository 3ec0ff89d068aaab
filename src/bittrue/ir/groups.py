"""ATen operators that are treated alike, wherever one of them is looked for."""

TRANSPOSES = frozenset(
    {"permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "numpy_T", "mT"}
)
RESHAPES = frozenset({"reshape", "flatten", "unflatten", "squeeze", "unsqueeze"})
CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
HARD_GATES = frozenset({"hardsigmoid", "hardswish"})
