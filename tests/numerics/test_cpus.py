"""One file, and the real runtime on emulated x86 and Arm64 CPUs."""

import numpy as np
import other_cpus
import pytest
import safetensors.torch
import torch
from edge_models import Mobile, depthwise
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, Lambda, Net, calibrated, images, run_file_on, train_steps
from torch import nn
from torch.utils._pytree import tree_leaves

import bittrue as bt
from bittrue.ir.types import Grid
from bittrue.numerics.levels import as_float32
from bittrue.targets.arithmetic import cpus


def on(*names):
    missing = "run `make other-cpus`, which needs Debian's apt"
    skip = {n: pytest.mark.skipif(not other_cpus.is_available(n), reason=missing) for n in names}
    return pytest.mark.parametrize("cpu", [pytest.param(n, marks=skip[n]) for n in names])


def assert_same_bits(cpu, qmodel, folder, *inputs):
    deployed = run_file_on(cpu, bt.export(qmodel, folder / "m.onnx"), *inputs)
    assert torch.equal(torch.cat(deployed), torch.cat(tree_leaves(qmodel.eval()(*inputs))))


def with_lowest_weights():
    model = depthwise()
    model[2].weight.data[:8, :, :2] = -0.4
    return model


@on(*other_cpus.ARM, *other_cpus.X86)
@pytest.mark.sweep
def test_one_file_gives_the_same_bits(cpu, tmp_path):
    data = images(side=24)
    assert_same_bits(cpu, bt.quantize(Mobile().eval(), data), tmp_path, data[0])
    assert_same_bits(cpu, calibrated(with_lowest_weights(), data), tmp_path, data[0])


@on(*other_cpus.ARM)
def test_after_training_and_with_signed_weights(cpu, tmp_path):
    qmodel, data = calibrated(Net(16)).train(), images()
    train_steps(qmodel, torch.optim.Adam(qmodel.parameters(), 1e-2), data)
    assert_same_bits(cpu, qmodel, tmp_path, data[0])
    signed = calibrated(with_lowest_weights(), target="onnxruntime-vnni")
    assert_same_bits(cpu, signed, tmp_path, data[0])


def every_pair(target, count=24):
    """Sums and products of all 65,536 pairs of codes, on `count` sets of grids."""
    codes = torch.linspace(0, 1, 256)
    ends = torch.rand(2, count, 2) * torch.tensor([-1.0, 3.0])
    a, b = ([low + codes * (high - low) for low, high in side] for side in ends)
    inputs = [x[:, None].expand(256, 256)[None] for x in a] + [x.expand(1, 256, 256) for x in b]

    def forward(_, *x):
        pairs = list(zip(x[:count], x[count:], strict=True))
        return [p + q for p, q in pairs] + [p * q for p, q in pairs]

    inputs = tuple(x.contiguous() for x in inputs)
    return calibrated(Lambda(forward), [inputs], target=target, method="minmax"), inputs


@on(*other_cpus.ARM, *other_cpus.X86)
@pytest.mark.slow
def test_every_pair_of_codes_adds_and_multiplies_alike(cpu, tmp_path):
    qmodel, inputs = every_pair("onnxruntime")
    assert_same_bits(cpu, qmodel, tmp_path, *inputs)


@on("cortex-a72")
def test_that_takes_portable_scales(cpu, tmp_path):
    qmodel, inputs = every_pair(bt.Target.load("onnxruntime").changed(portable=False))
    deployed = run_file_on(cpu, bt.export(qmodel, tmp_path / "m.onnx", check=False), *inputs)
    assert not all(map(torch.equal, deployed, qmodel(*inputs)))


@pytest.mark.skipif(other_cpus.ON_ARM, reason="the kernel that overflows depends on the CPU")
@on("cortex-a72")
def test_an_earlier_checkpoints_code_of_minus_128_does_not_overflow_on_arm(cpu, tmp_path):
    qmodel = bt.load(TESTS / "data/checkpoint-v2-x86.safetensors", depthwise())
    x = safetensors.torch.load_file(TESTS / "data/checkpoint-v2-x86-outputs.safetensors")["x"]
    assert_same_bits(cpu, qmodel, tmp_path, x)


grids = st.builds(
    lambda scale, zero: Grid(as_float32(scale), zero, -zero, 255 - zero),
    st.floats(0.01, 0.05),
    st.integers(0, 255),
)


@settings(max_examples=40)
@given(grids, grids, grids)
def test_a_sum_that_is_called_alike_is_so_in_arms_fixed_point(a, b, out):
    """Plain integers, as Arm64's kernel has them, against the float formula of AVX2."""
    ratios = [np.float32(grid.scale) / np.float32(out.scale) for grid in (a, b)]
    shift = 22 - np.frexp(max(ratios))[1]
    ka, kb = np.meshgrid(np.arange(a.low, a.high + 1), np.arange(b.low, b.high + 1))
    total = ka * round(float(ratios[0]) * 2.0**shift) + kb * round(float(ratios[1]) * 2.0**shift)
    arm = (np.sign(total) * ((abs(total) + (1 << shift - 1)) >> shift)).clip(out.low, out.high)
    x86 = cpus.ARITHMETIC["onnxruntime"].add(
        *(torch.tensor(k).float() for k in (ka, kb)), a, b, out
    )
    assert not cpus.adds_alike(a, b, out) or np.array_equal(arm, x86.numpy())


def test_ties_are_not_alike():
    whole, halved = Grid(1.0, 0, 0, 255), Grid(2.0, 0, 0, 255)
    assert cpus.adds_alike(whole, whole, whole) and not cpus.adds_alike(whole, whole, halved)


def test_scales_that_cannot_move_are_warned_of(tmp_path):
    target = bt.Target.load("onnxruntime").changed(activations={"power_of_two": True})
    model = Lambda(lambda m, x: m.a(x) + m.a(x) * 0.9, a=nn.Conv2d(3, 8, 1))
    with pytest.warns(bt.QuantizationWarning, match="On Arm64 CPUs .* a step off"):
        bt.export(calibrated(model, target=target), tmp_path / "m.onnx")
