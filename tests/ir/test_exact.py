"""Each exact formula, against PyTorch in float64 and against ONNX Runtime."""

import pytest
import torch
import torch.nn.functional as F
from support import Lambda, calibrated, run_file
from torch import nn

import bittrue as bt
from bittrue.ir import ops

# Each with the largest error that it may have, as a share of its largest result.
FUNCTIONS = {
    "layer_norm": (lambda x: F.layer_norm(x + 30 * x[..., :1], (24,)), 2e-3),
    "two axes": (lambda x: F.layer_norm(x, (6, 24), eps=1e-2), 1e-4),
    "rms_norm": (lambda x: F.rms_norm(x, (24,), eps=1e-6), 1e-4),
    "group_norm": (lambda x: F.group_norm(x, 3), 1e-4),
    "instance_norm": (F.instance_norm, 1e-4),
    "softmax": (lambda x: x.softmax(1), 4e-3),
    "gelu": (F.gelu, 4e-3),
    "tanh gelu": (lambda x: F.gelu(x, approximate="tanh"), 4e-3),
    "silu": (F.silu, 7e-4),
    "tanh": (torch.tanh, 1.3e-3),
    "erf": (torch.erf, 1e-3),
    "waves": (lambda x: x.sin() + x.cos(), 2e-3),
    "sum": (lambda x: x.sum((0, 2)), 1e-6),
    "mean": (lambda x: x.mean(), 1e-5),
    "global average": (lambda x: F.adaptive_avg_pool1d(x, 1), 1e-6),
    "var": (lambda x: x.var(-1) + x.std(-1, correction=0) ** 2, 1e-6),
    "norm": (lambda x: torch.linalg.vector_norm(x, dim=1, keepdim=True), 1e-6),
    "powers": (lambda x: x.abs().rsqrt() * x**3 + x.abs().sqrt() * x.reciprocal() * x**2, 1e-6),
    "product": (lambda x: x @ x.mT, 1e-5),
}


def spread_out(seed):
    """Rows of very different sizes, some with an outlier."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(50, 6, 24, generator=generator)
    x[::7, :, 5] *= 300
    return x * 10 ** torch.linspace(-3, 2, 50)[:, None, None]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep
def test_it_is_near_the_true_value_and_the_runtime_gives_its_bits(name, tmp_path):
    function, error = FUNCTIONS[name]
    model = Lambda(lambda m, x: function(x + 0 * m.norm(x)), norm=nn.LayerNorm(24))
    qmodel = calibrated(model, [spread_out(0)])
    assert not qmodel.plan.grids and any(isinstance(op, ops.Exact) for op in qmodel.program)
    path = bt.export(qmodel, tmp_path / "m.onnx", check=False)
    for x in map(spread_out, range(1, 4)):
        true, ours = function(x.double()), qmodel(x)
        rows = (-1,) if true.dim() < 3 else (len(x), -1)
        largest = true.abs().reshape(rows).amax(-1).clamp(min=1)
        assert ((ours - true).abs().reshape(rows).amax(-1) <= error * largest).all()
        assert torch.equal(run_file(path, x)[0], ours)


def test_rows_that_are_constant_or_masked_throughout(tmp_path):
    def forward(_, x, keep):
        y = F.layer_norm(x, (8,), eps=1e-12)
        return y, F.scaled_dot_product_attention(x, x, x, keep)

    x, keep = torch.randn(2, 5, 8), torch.rand(2, 5, 5) < 0.7
    x[0, 0], x[0, 1], keep[1, 2] = 0, 3, False
    qmodel = calibrated(Lambda(forward), [(x, keep)], example_inputs=(x, keep))
    for y, attended in qmodel(x, keep), run_file(bt.export(qmodel, tmp_path / "m.onnx"), x, keep):
        assert not y[0, :2].any() and not attended[1, 2].any() and attended.isfinite().all()
