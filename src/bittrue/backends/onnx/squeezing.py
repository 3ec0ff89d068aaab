"""Outputs that lose an axis when its size is 1, as those of `squeeze()` do."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bittrue.backends.onnx.dialect import Dialect


def with_axes_squeezed(e: Dialect, y: ir.Value, axes: Sequence[int]) -> ir.Value:
    """The output that takes the place of `y`. Its declared shape is that for larger sizes."""
    if not axes:
        return y
    assert y.shape is not None
    e.scope = f"{y.name}/squeezed"
    sizes = e.op("Shape", y)
    stays = e.constant([axis not in axes for axis in range(len(y.shape))], np.bool_)
    kept = e.op("Or", stays, e.op("Not", e.op("Equal", sizes, e.ints([1]))))
    new = e.op("Reshape", y, e.op("Compress", sizes, kept, axis=0), allowzero=1)
    new.name, y.name, new.type, new.shape = y.name, f"{y.name}/whole", y.type, y.shape
    return new
