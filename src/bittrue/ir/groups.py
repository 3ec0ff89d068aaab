"""ATen operators that are treated alike, wherever one of them is looked for."""

TRANSPOSES = frozenset(
    {"permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "numpy_T", "mT"}
)
RESHAPES = frozenset({"reshape", "flatten", "unflatten", "squeeze", "unsqueeze"})
CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
HARD_GATES = frozenset({"hardsigmoid", "hardswish"})
# Functions whose results lie between two limits, whatever the input.
BOUNDED = {"sigmoid": (0.0, 1.0), "hardsigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}
