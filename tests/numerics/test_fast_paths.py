"""Each fast path against its plain twin."""

import copy
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from edge_models import Mobile
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    Lambda,
    Net,
    calibrated,
    images,
    run_script,
    same_state,
    state_of,
    train_steps,
)
from torch import nn

import bittrue as bt
from bittrue.numerics import kernels
from bittrue.numerics.formats import Format
from bittrue.numerics.fused_norm import mean_and_variance
from bittrue.numerics.histogram import summarize
from bittrue.numerics.ranges import choose_weight_clip, row_extremes
from bittrue.numerics.rounding import rounded_by_token
from bittrue.numerics.token_grids import snapped_by_token
from bittrue.training import delayed_checks
from bittrue.training import run as training_run


def plainly():
    return mock.patch.object(kernels, "available", return_value=False)


@settings(max_examples=50)
@given(
    shape=st.sampled_from(
        [(1,), (70_000,), (3, 9001), (9001, 3), (2, 5, 3, 4), (4, 24, 30, 31), (2, 1, 9, 9)]
    ),
    axis=st.sampled_from([None, 0, 1, -1]),
    channels_last=st.booleans(),
    seed=st.integers(0, 999),
)
def test_summaries_agree(shape, axis, channels_last, seed):
    torch.manual_seed(seed)
    x = torch.randn(shape) * 10.0 ** (seed % 9 - 4)
    x = x.relu() if seed % 2 else x
    if channels_last and len(shape) == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    axis = None if axis is None else axis % len(shape)

    def both():
        histogram, ends = summarize(x, axis)
        total = histogram + summarize(-2 * x, None)[0]
        return total.keys, total.counts, [total.low, total.high], ends

    fast = both()
    with plainly():
        assert all(map(np.array_equal, fast, both()))
    rows = x.reshape(1, -1) if axis is None else x.movedim(axis, 0).reshape(shape[axis], -1)
    assert torch.equal(fast[3], torch.stack(rows.aminmax(dim=1))) and fast[1].sum() == 2 * x.numel()


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf])
def test_a_summary_reveals_any_value_that_is_not_finite(bad):
    x = torch.randn(4, 8, 50, 50)
    x[2, 3, 4, 5] = bad
    histogram, _ = summarize(x, 1)
    assert not np.isfinite(histogram.low + histogram.high)


@settings(max_examples=20)
@given(st.sampled_from([(1,), (3, 5, 70), (9, 1100)]), st.sampled_from([8, 16]), st.integers(0, 99))
def test_scales_for_each_token_agree(shape, bits, seed):
    torch.manual_seed(seed)
    x = (torch.randn(shape) * torch.randn(*shape[:-1], 1).relu()).requires_grad_()  # some are zero
    factors = (torch.rand(shape[-1]) + 0.1, torch.randn(shape[-1])) if seed % 2 else None
    gain, shift = factors or (1, 0)
    held = ((x - shift) * gain).detach()
    y = snapped_by_token(x, bits, factors)
    assert torch.equal(y, x + (rounded_by_token(held, bits) - held) / gain)
    assert torch.equal(torch.autograd.grad(y, x, held)[0], held)


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_token_only(bad):
    x = torch.randn(3, 40)
    x[1, 7] = bad
    assert snapped_by_token(x, 8, None).isfinite().sum(1).tolist() == [40, 0, 40]


@pytest.mark.parametrize("shape", [(2, 3), (3, 5, 31, 17), (40, 1100)])
def test_the_statistics_of_channels_agree(shape):
    x = (torch.randn(shape) * 3 + 500).movedim(1, -1).contiguous().movedim(-1, 1)
    variance, mean = torch.var_mean(x.double(), [0, *range(2, x.dim())])
    expected = torch.stack([mean, variance]).float()
    torch.testing.assert_close(mean_and_variance(x), expected, rtol=1e-4, atol=1e-6)


@settings(max_examples=20)
@given(st.integers(2, 8), st.booleans(), st.booleans(), st.integers(0, 999))
def test_weight_ranges_agree(bits, per_channel, power_of_two, seed):
    torch.manual_seed(seed)
    rows, fmt = torch.randn(6, 301) ** 3, Format(bits, "symmetric", per_channel, power_of_two)
    fast = *row_extremes(rows, per_channel), choose_weight_clip(rows, fmt)
    with plainly():
        assert all(
            map(
                torch.equal, fast, (*row_extremes(rows, per_channel), choose_weight_clip(rows, fmt))
            )
        )


def gradients(qmodel, x, penalty):
    qmodel, x = copy.deepcopy(qmodel).train(), x.clone().requires_grad_()
    loss = qmodel(x).square().sum()
    if penalty:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    return [loss, *(p.grad for p in qmodel.parameters())]


@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("path", ["compact weights", "deferred guard"])
@pytest.mark.sweep
def test_training_paths_agree(monkeypatch, penalty, effort, path):
    data = images(6, side=24)
    qmodel = bt.quantize(Mobile(), data, effort=effort)
    usual = gradients(qmodel, data[0], penalty)
    if path == "compact weights":
        monkeypatch.setattr(training_run, "COMPACT_FROM", 0)
    else:
        monkeypatch.setattr(delayed_checks, "defers", lambda device: True)
        monkeypatch.setattr(delayed_checks, "_PART_BYTES", 500)
    for a, b in zip(usual, gradients(qmodel, data[0], penalty), strict=True):
        torch.testing.assert_close(
            a, b, rtol=1e-3, atol=0 if a is None else 1e-4 * a.abs().max().item()
        )


def tied():
    table = nn.Embedding(9, 6)
    return Lambda(
        lambda m, x: m.table((x * 2).long().abs().clamp(max=8)) @ m.table.weight.T, table=table
    )


def frozen(layer):
    return layer.requires_grad_(False)


def times_a_matrix(function):
    model = Lambda(function)
    model.w, model.b = nn.Parameter(torch.randn(6, 5)), nn.Parameter(torch.randn(5))
    return model


LAYERS = {
    "tied embedding": (tied, (4, 5)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2, bias=False), (4, 4, 9)),
    "conv3d": (lambda: nn.Conv3d(2, 3, (1, 2, 3), (1, 2, 1)), (4, 2, 3, 5, 5)),
    "same padding": (lambda: nn.Conv2d(2, 3, 3, padding="same"), (4, 2, 5, 5)),
    "circular": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), (4, 2, 5, 5)),
    "no batch axis": (lambda: Lambda(lambda m, x: m.c(x[0]), c=nn.Conv2d(2, 3, 3)), (4, 2, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 4, 3, 2, groups=2), (4, 4, 5, 5)),
    "vector": (lambda: Lambda(lambda m, x: m.fc(x[0]), fc=nn.Linear(6, 3)), (4, 6)),
    "frozen": (lambda: nn.Sequential(frozen(nn.Linear(6, 6)), nn.Linear(6, 3)), (4, 2, 6)),
    "in place": (lambda: Lambda(lambda m, x: m.fc(x).mul_(2), fc=nn.Linear(6, 3)), (4, 2, 6)),
    "matmul": (lambda: times_a_matrix(lambda m, x: x @ m.w), (4, 2, 6)),
    "addmm": (lambda: times_a_matrix(lambda m, x: torch.addmm(m.b, x, m.w)), (4, 6)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), (4, 2, 6)),
    "lone norm": (lambda: nn.BatchNorm1d(6), (4, 6)),
    "attention": (lambda: nn.TransformerEncoderLayer(6, 2, 8, 0, batch_first=True), (4, 3, 6)),
    "recurrent": (
        lambda: Lambda(lambda m, x: m.r(x)[0], r=nn.GRU(6, 4, batch_first=True)),
        (4, 3, 6),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sweep
def test_every_kind_of_layer_trains_alike_when_its_weight_is_large(monkeypatch, name):
    make, shape = LAYERS[name]
    qmodel = calibrated(make(), [x := torch.randn(shape)])
    usual = gradients(qmodel, x, False)
    monkeypatch.setattr(training_run, "COMPACT_FROM", 0)
    torch.testing.assert_close(gradients(qmodel, x, False), usual, rtol=1e-3, atol=1e-4)


def test_the_deferred_guard_undoes_a_bad_batch_and_reports_it_later(monkeypatch):
    monkeypatch.setattr(delayed_checks, "defers", lambda device: True)
    qmodel, x = calibrated().train(), images()[0]
    before, optimizer = state_of(qmodel), torch.optim.SGD(qmodel.parameters(), 0.1)
    (loss,) = train_steps(qmodel, optimizer, [x / (x > -1)])
    before["quantizers.recentring"] = qmodel.quantizers.recentring  # it only counts the batch
    assert loss != loss and same_state(before, state_of(qmodel))
    with pytest.warns(bt.QuantizationWarning) as caught:
        qmodel.eval()
    assert ["infinity in the input 'x'" in str(warning.message) for warning in caught] == [True]
    (qmodel.train()(x) * torch.nan).sum().backward()
    assert not any(p.grad.any() for p in qmodel.parameters())
    with pytest.warns(bt.QuantizationWarning, match="NaN gradient"):
        qmodel(x)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.slow
def test_triton_kernels_in_the_interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    source = """
        import torch
        from bittrue.numerics import fake_quant as fq, triton_kernels as gpu
        from bittrue.numerics.levels import Levels
        from bittrue.numerics.rounding import ROUNDINGS

        torch.manual_seed(0)
        x, grad = (torch.randn(3, 2500) * 200).round() / 8, torch.randn(3, 2500)
        for scale in (torch.tensor([0.25]), torch.tensor([0.25, 0.37, 1.0])):
            table = fq.level_table(Levels(scale, scale * 0 - 128, scale * 0 + 127))
            for mode, rounding in enumerate(ROUNDINGS[:5]):
                unit, codes = fq.residual_unit(rounding), torch.empty_like(x, dtype=torch.uint8)
                expected = *fq.snap(x, table, rounding, codes), codes
                y, residual, theirs, grad_x = map(torch.empty_like, (x, expected[1], codes, x))
                reach = gpu.forward(x, table, mode, unit, y, residual, theirs)
                assert all(map(torch.equal, expected, (y, residual, reach, theirs)))
                grad_table = gpu.backward(grad, residual, table, unit, grad_x)
                plain = fq.snap_backward(grad, residual, table, unit)
                assert torch.equal(plain[0], grad_x)
                torch.testing.assert_close(plain[1], grad_table, rtol=1e-3, atol=0.05)
        print("agree")
    """
    assert "agree" in run_script(tmp_path, source)


@pytest.mark.slow
def test_kernels_are_cached_follow_the_thread_count_and_survive_a_fork(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    monkeypatch.setenv("NUMBA_DEBUG_CACHE", "1")
    calibrated(Net()).train()(images()[0]).sum().backward()  # compiles, if nothing has yet
    source = """
        import numba, torch
        from support import Net, calibrated, images

        qmodel, x = calibrated(Net()), images()[0]
        for threads in (2, 1):
            torch.set_num_threads(threads)
            qmodel.train()(x).sum().backward()
            assert numba.get_num_threads() == torch.get_num_threads() == threads

        class Outputs(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return qmodel(x)

        expected = qmodel.eval()(x)
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(Outputs(), None, **options)
        assert all(torch.equal(y, expected) for y in loader)
    """
    calibrated(Net())(images()[0])
    printed = run_script(tmp_path, source)
    assert "data loaded" in printed and "data saved" not in printed


def test_kernels_run_where_no_cache_can_be_written():
    def double(x):
        return 2 * x

    with mock.patch("numba.core.caching.CacheImpl._locator_classes", []):
        assert kernels.kernel(parallel=False)(double)(21) == 42
