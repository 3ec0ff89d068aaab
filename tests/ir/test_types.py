import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from bittrue.ir.types import QType, Weight

SIZES = st.integers(1, 7)


@given(SIZES, SIZES, SIZES, SIZES, st.sampled_from([2, 4, 8, 16]))
def test_each_element_takes_the_scale_of_its_block(rows, columns, tall, wide, bits):
    real = torch.randn(rows, columns, 2) * 2 ** (bits - 1)
    scales = 2.0 ** torch.randint(-2, 3, (-(-rows // tall), -(-columns // wide)))
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    weight = Weight.of("w", real, QType(scales, 0, low, high, bits, block=(tall, wide)))
    assert weight.codes.dtype == (torch.int8 if bits <= 8 else torch.int16)
    restored = weight.real
    for at in itertools.product(*map(range, real.shape)):
        scale = float(scales[at[0] // tall, at[1] // wide])
        code = min(max(round(float(real[at]) / scale), low), high)
        assert (int(weight.codes[at]), float(restored[at])) == (code, code * scale)


def test_codes_that_a_byte_cannot_centre_take_a_wider_type():
    weight = Weight.of("w", torch.tensor([-5.0, 250.0]), QType(torch.ones(1), 5, -5, 250))
    assert weight.codes.tolist() == [-5, 250] and weight.codes.dtype == torch.int16


@given(st.integers(0, 255), st.floats(2**-10, 8, width=32))
def test_a_widened_type_holds_every_value(zero, scale):
    narrow = QType(scale, zero, -zero, 255 - zero)
    wide, values = narrow.widened(), narrow.dequantize(torch.arange(-zero, 256.0 - zero))
    assert torch.equal(wide.dequantize(wide.quantize(values)), values)
