"""Weights in blocks: packed codes and multipliers, and the nodes that join them."""

import numpy as np
import onnx_ir as ir

from bittrue.backends.onnx.writer import Writer
from bittrue.ir.types import Weight

_INT4 = ir.DataType.INT4.numpy()


def _packed_codes(e: Writer, weight: Weight, transposed: bool = False) -> ir.Value:
    packed = weight.packed
    dtype = _INT4 if packed.type.bits <= 4 else np.int8
    stored = e.constant(packed.codes.T if transposed else packed.codes, dtype, packed.name)
    e.blocks[stored] = weight, int(transposed)
    return stored


def unfolded(e: Writer, weight: Weight) -> ir.Value:
    """Each code times its multiplier: int8, or else int32. The runtime folds this as it loads."""
    kind, shape = weight.block_type, weight.codes.shape
    dtype = np.dtype(np.int8 if weight.type.bits <= 8 else np.int32)
    less_one = (kind.scale - 1).view(*kind.scale.shape, *[1] * (len(shape) - 2))
    stored = e.constant(less_one, ir.DataType.UINT4.numpy(), f"{weight.name}/multipliers")
    codes, multipliers = (
        e.op("Cast", x, to=ir.DataType.from_numpy(dtype))
        for x in (_packed_codes(e, weight), stored)
    )
    multipliers = e.op("Add", multipliers, e.shared_constant(np.ones((), dtype)))
    block_of = e.shared_constant(np.arange(shape[1], dtype=np.int32) // kind.block[1])
    return e.op("Mul", codes, e.op("Gather", multipliers, block_of, axis=1))


def halves(e: Writer, codes: ir.Value, worth: int) -> list[tuple[ir.Value, int, int]]:
    """Int32 codes as two uint8 tensors, each with its zero point and what it counts."""
    base = e.shared_constant(np.asarray(worth, np.int32))
    lifted = e.op("Add", codes, e.shared_constant(np.asarray(128 * worth, np.int32)))
    high, low = (e.op("Cast", e.op(k, lifted, base), to=ir.DataType.UINT8) for k in ("Div", "Mod"))
    return [(high, 128, worth), (low, 0, 1)]


def as_columns(e: Writer, weight: Weight) -> ir.Value:
    """Qualcomm's form, for a MatMul: the multipliers are dequantized to the blocks' scales."""
    kind = weight.block_type

    def stored() -> list[ir.Value]:
        multipliers = e.constant(kind.scale.T, np.uint8, f"{weight.name}/multipliers")
        zeros = e.constant(np.zeros(kind.scale.T.shape), _INT4, f"{weight.name}/block_zero_point")
        return [_packed_codes(e, weight, transposed=True), multipliers, zeros]

    codes, multipliers, zeros = e.once((weight.name, "columns"), stored)
    scales = e.dequantize_channels(multipliers, weight.scale, np.uint8(0), weight.name, axis=1)
    return e.op("DequantizeLinear", codes, scales, zeros, axis=0, block_size=kind.block[1])
