"""Against Python's own integers and fractions."""

import math
from fractions import Fraction

import torch
from hypothesis import given
from hypothesis import strategies as st

from bittrue.targets.arithmetic import fixed_point as fp


@given(st.integers(-(2**30), 2**30), st.floats(2**-31, 0.999))
def test_two_roundings(x, ratio):
    m, e = map(int, fp.multiplier(ratio))
    assert 2**30 <= m < 2**31 and abs(Fraction(m, 2 ** (31 - e)) / Fraction(ratio) - 1) <= 2**-31
    first = Fraction(math.floor(Fraction(x * m, 2**31) + Fraction(1, 2)), 2**-e)
    expected = math.copysign(math.floor(abs(first) + Fraction(1, 2)), first)
    assert fp.scaled(torch.tensor(x), ratio) == int(expected)


@given(st.floats(-31, 0), st.floats(0, 0.999))
def test_the_series_are_near_the_true_functions(x, y):
    assert abs(fp.exp_of_negative(torch.tensor(int(x * 2**26))) / 2**31 - math.exp(x)) < 1e-6
    assert abs(fp.reciprocal_of_one_plus(torch.tensor(int(y * 2**31))) / 2**31 - 1 / (1 + y)) < 1e-6
