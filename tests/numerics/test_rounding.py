import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bittrue.numerics.rounding import round_to_integer

HALF = Fraction(1, 2)
EXACT = {
    "half_even": round,
    "half_up": lambda x: math.floor(x + HALF),
    "half_away": lambda x: math.floor(x + HALF) if x > 0 else math.ceil(x - HALF),
    "half_down": lambda x: math.ceil(x - HALF) if x > 0 else math.floor(x + HALF),
    "floor": math.floor,
}
values = st.floats(-70000, 70000, width=32) | st.integers(-600, 600).map(lambda n: n / 2)


@pytest.mark.parametrize("mode", EXACT)
@given(st.lists(values, min_size=1, max_size=20))
def test_each_mode_equals_rational_arithmetic(mode, numbers):
    x = torch.tensor([*numbers, 0.49999997, -0.49999997])
    assert round_to_integer(x, mode).tolist() == [EXACT[mode](Fraction(v)) for v in x.tolist()]


def test_stochastic_rounding_is_unbiased():
    rounded = round_to_integer(torch.full((50_000,), -1.3), "stochastic")
    assert set(rounded.tolist()) == {-2, -1}
    assert rounded.mean() == pytest.approx(-1.3, abs=0.01)
