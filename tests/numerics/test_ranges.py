from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bittrue.numerics import kernels
from bittrue.numerics.formats import Format
from bittrue.numerics.histogram import Histogram
from bittrue.numerics.levels import fit
from bittrue.numerics.ranges import choose_range


def same(a, b):
    equal = np.array_equal(a.keys, b.keys) and np.array_equal(a.counts, b.counts)
    return equal and (a.low, a.high) == (b.low, b.high)


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 999))
def test_histogram_ignores_batching_order_and_code_path(seed, cut):
    torch.manual_seed(seed)
    x = (torch.randn(1000) * 10 ** torch.randn(1000)).relu() - seed % 2
    assert same(Histogram.of(x), Histogram.of(x[cut:]) + Histogram.of(x[:cut]))
    with mock.patch.object(kernels, "usable", return_value=False):
        plain = Histogram.of(x)
    assert same(Histogram.of(x), plain)


def test_minmax_and_percentile_match_the_data():
    x = torch.randn(200_000)
    histogram = Histogram.of(x)
    assert choose_range(histogram, Format(), "minmax") == (x.min().item(), x.max().item())
    expected = x.quantile(torch.tensor([0.01, 0.99])).tolist()
    assert choose_range(histogram, Format(), "percentile", 99) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_mse_is_as_good_as_a_search_over_the_raw_values(bits):
    x, fmt = torch.distributions.Laplace(0, 1).sample((50_000,)), Format(bits)

    def error(low, high):
        scale, first, last = fit(torch.as_tensor(low), torch.as_tensor(high), fmt)
        return ((x / scale).round().clamp(first, last) * scale - x).square().mean()

    best = min(error(x.min() * share, x.max() * share) for share in torch.linspace(0.1, 1, 60))
    assert error(*choose_range(Histogram.of(x), fmt, "mse")) < 1.05 * best


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "auto"])
@pytest.mark.parametrize("value", [0.0, 3.0, -1e-20])
def test_a_constant_tensor_gets_a_range_that_holds_it(method, value):
    low, high = choose_range(Histogram.of(torch.full((99,), value)), Format(), method)
    assert low < high and low <= value * 0.99 <= high
