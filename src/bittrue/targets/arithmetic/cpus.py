"""Whether ONNX Runtime's add and multiply give the same codes on every CPU.

`eval()` follows the AVX2 kernels. Those for Arm64 and for x86 without AVX2 round their partial
results elsewhere, which changes a code only where the true result lies next to a rounding tie.
An 8-bit operation has 65,536 pairs of operands, so all of those cases can be tried.
"""

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from bittrue.ir.types import Grid
from bittrue.targets.arithmetic import ARITHMETIC, integer
from bittrue.targets.arithmetic.base import fma, product_ratio

# The kernels err by a few parts in ten million of their largest term.
_DOUBT = 2e-6 * 256


def _codes(grid: Grid) -> Tensor:
    return torch.arange(grid.low, grid.high + 1, dtype=torch.float64, device="cpu")


def _near_ties(steps: Tensor, doubt: float, a: Grid, b: Grid, out: Grid) -> tuple[Tensor, Tensor]:
    """The pairs of codes whose true results, `steps`, could be rounded either way."""
    near = ((steps - steps.floor() - 0.5).abs() < doubt) & (steps > out.low) & (steps < out.high)
    rows, columns = near.nonzero(as_tuple=True)
    return (rows + a.low).float(), (columns + b.low).float()


def _sums(ka: Tensor, kb: Tensor, a: Grid, b: Grid, out: Grid) -> Iterator[Tensor]:
    yield ARITHMETIC["onnxruntime"].add(ka, kb, a, b, out)
    scale_a, scale_b, scale = torch.tensor([a.scale, b.scale, out.scale], dtype=torch.float32)
    ratio_a, ratio_b = scale_a / scale, scale_b / scale
    fixed = out.zero_point - (ratio_a * a.zero_point + ratio_b * b.zero_point)
    unfused = fixed + (ka + a.zero_point) * ratio_a + (kb + b.zero_point) * ratio_b
    yield integer.to_codes(unfused, out, out.zero_point)  # x86 without AVX2
    if all(2.0**-14 <= ratio < 256 for ratio in (ratio_a, ratio_b)):
        yield ARITHMETIC["qnnpack"].add(ka, kb, a, b, out)  # Arm64, in fixed point
        return
    # Beyond those ratios Arm64 adds floats, and its compiler may or may not fuse a product.
    for real in (fma(ka, scale_a, kb * scale_b), ka * scale_a + kb * scale_b):
        yield integer.to_codes(real / scale + out.zero_point, out, out.zero_point)


@lru_cache(maxsize=4096)
def adds_alike(a: Grid, b: Grid, out: Grid) -> bool:
    """In either order, since the runtime swaps a first operand that is broadcast."""
    ratio_a, ratio_b = a.scale / out.scale, b.scale / out.scale
    steps = _codes(a)[:, None] * ratio_a + _codes(b) * ratio_b
    ka, kb = _near_ties(steps, _DOUBT * (ratio_a + ratio_b + 1), a, b, out)
    first, *others = *_sums(ka, kb, a, b, out), *_sums(kb, ka, b, a, out)
    return all(torch.equal(first, other) for other in others)


@lru_cache(maxsize=4096)
def multiplies_alike(a: Grid, b: Grid, out: Grid) -> bool:
    """Arm64 adds the zero point to a product that it has not rounded yet."""
    ratio = product_ratio(a, b, out)
    ka, kb = _near_ties(_codes(a)[:, None] * _codes(b) * ratio, _DOUBT, a, b, out)
    fused = fma(ka * kb, torch.tensor(ratio, dtype=torch.float32), torch.tensor(out.zero_point))
    return torch.equal(
        ARITHMETIC["onnxruntime"].multiply(ka, kb, a, b, out),
        integer.to_codes(fused, out, out.zero_point),
    )


@lru_cache(maxsize=4096)
def xnnpack_multiplies_alike(a: Grid, b: Grid, out: Grid) -> bool:
    """On x86-64 it rounds a float32 product to even, and on Arm64 the exact one upward."""
    ratio = product_ratio(a, b, out)
    ka, kb = _near_ties(_codes(a)[:, None] * _codes(b) * ratio, _DOUBT, a, b, out)
    upward = (ka.double() * kb * ratio + 0.5).floor().clamp(out.low, out.high).float()
    return torch.equal(ARITHMETIC["xnnpack"].multiply(ka, kb, a, b, out), upward)
