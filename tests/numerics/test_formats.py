import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bittrue.ir.types import grid_of
from bittrue.numerics.formats import Format
from bittrue.numerics.levels import fit, next_power_of_two

formats = st.builds(
    Format,
    bits=st.integers(2, 16),
    scheme=st.sampled_from(["symmetric", "narrow", "unsigned", "asymmetric"]),
    power_of_two=st.booleans(),
)
sizes = st.just(0.0) | st.floats(1e-30, 1e30)


def levels(low, high, fmt):
    return [float(part) for part in fit(torch.tensor(low), torch.tensor(high), fmt)]


@given(formats, sizes, sizes)
def test_levels_hold_zero_cover_the_range_and_fit_the_bits(fmt, below, above):
    scale, low, high = levels(-below, above, fmt)
    assert 0 < scale < math.inf
    assert low <= 0 <= high
    assert high - low == 2**fmt.bits - 1 - (fmt.scheme == "narrow")
    assert (low - 0.51) * scale <= -below and above <= (high + 0.51) * scale
    assert not fmt.power_of_two or math.frexp(scale)[0] == 0.5


@given(formats, st.floats(0.01, 100), st.floats(0.01, 100))
def test_stored_codes_fit_their_type_and_survive_a_round_trip(fmt, below, above):
    grid = grid_of(*levels(-below, above, fmt), fmt)
    assert 0 <= grid.low + grid.zero_point < grid.high + grid.zero_point < 2**fmt.storage_bits
    codes = torch.arange(grid.low, grid.high + 1.0)
    assert torch.equal(grid.quantize(grid.dequantize(codes)), codes)


def test_known_asymmetric_codes():
    grid = grid_of(*levels(-5.19, 2.23, Format()), Format())
    codes = grid.quantize(torch.tensor([-7, -5, -3, 0, 0.1, 2.5])) + grid.zero_point
    assert codes.tolist() == [0, 6, 75, 178, 181, 255]


@pytest.mark.parametrize(("low", "expected"), [(0.0, [0, 255]), (-1.0, [-128, 127])])
def test_unsigned_turns_signed_only_for_negative_values(low, expected):
    assert levels(low, 1.0, Format(scheme="unsigned"))[1:] == expected


@given(st.floats(2.0**-100, 2.0**100, width=32), st.sampled_from([torch.float32, torch.float64]))
def test_the_next_power_of_two(x, dtype):
    power = float(next_power_of_two(torch.tensor(x, dtype=dtype)))
    assert math.frexp(power)[0] == 0.5 and power / 2 < x <= power
