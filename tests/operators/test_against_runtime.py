"""Each operator, over random shapes and attributes: `eval()` against ONNX Runtime and float."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import Lambda, calibrated, is_near, sqnr, verified
from torch import nn

few = settings(max_examples=12)
small = st.integers(1, 3)


def check(model, *shapes, float_ops=(), exact=True, least=22, **options):
    """The file must equal `eval()`, and both modes must be near the float model."""
    model.eval()

    def batch(rows):
        return tuple(torch.randn(rows, *shape) * (1 + i) + 0.3 for i, shape in enumerate(shapes))

    data = batch(24)
    try:
        expected = model(*(x.clone() for x in data))
    except (RuntimeError, ValueError):
        assume(False)
    qmodel = calibrated(model, [data], example_inputs=data, method="minmax", **options)
    result = verified(qmodel, [data, batch(1), batch(3)])
    assert result.exact or (not exact and is_near(result, in_float=True)), result
    assert float_ops is None or set(result.float_ops) <= set(float_ops), result
    assert sqnr(expected, qmodel(*data)) > least
    qmodel.training = True
    assert sqnr(expected, qmodel(*data)) > least
    return result


def between(function, channels=4, dims=2, **parts):
    """`function` on the result of a convolution, so that its input is on a grid."""
    conv = getattr(nn, f"Conv{dims}d")(channels, channels, 1)
    return Lambda(lambda m, x: function(m.conv(x)), conv=conv, **parts)


def axes(data, dims, strategy):
    return tuple(data.draw(strategy) for _ in range(dims))


@settings(max_examples=25)
@given(st.data(), small, small, small, small, st.booleans())
def test_conv(data, dims, groups, inputs, outputs, bias):
    same = data.draw(st.integers(0, 3)) == 0
    conv = getattr(nn, f"Conv{dims}d")(
        groups * inputs,
        groups * outputs,
        axes(data, dims, st.integers(1, 4)),
        stride=1 if same else axes(data, dims, small),
        padding="same" if same else axes(data, dims, st.integers(0, 2)),
        dilation=axes(data, dims, st.integers(1, 2)),
        groups=groups,
        bias=bias,
        padding_mode=data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    check(conv, (groups * inputs, *axes(data, dims, st.integers(5, 9))))


@settings(max_examples=20)
@given(st.data(), small, st.integers(1, 2), small, small)
def test_conv_transpose(data, dims, groups, inputs, outputs):
    stride = axes(data, dims, small)
    conv = getattr(nn, f"ConvTranspose{dims}d")(
        groups * inputs,
        groups * outputs,
        axes(data, dims, st.integers(1, 4)),
        stride=stride,
        padding=axes(data, dims, st.integers(0, 2)),
        output_padding=tuple(data.draw(st.integers(0, s - 1)) for s in stride),
        dilation=axes(data, dims, st.integers(1, 2)),
        groups=groups,
    )
    check(conv, (groups * inputs, *axes(data, dims, st.integers(5, 7))))


@few
@given(st.lists(small, max_size=3), st.integers(1, 700), st.integers(1, 9), st.booleans())
def test_linear(leading, inputs, outputs, wide):
    check(nn.Linear(inputs, outputs), (*leading, inputs), wide_outputs=wide)


@few
@given(st.integers(2, 8), st.integers(2, 8), st.booleans())
def test_narrow_widths(weight_bits, activation_bits, wide):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))
    options = {"weight_bits": weight_bits, "activation_bits": activation_bits, "wide_outputs": wide}
    check(model, (3, 6, 6), least=-10, **options)


@pytest.mark.parametrize(("weight_bits", "activation_bits"), [(8, 16), (16, 8), (12, 10)])
def test_wide_formats_run_in_float_and_say_so(weight_bits, activation_bits):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1))
    options = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    assert "Conv" in check(model, (3, 6, 6), float_ops=None, exact=False, **options).float_ops


@few
@given(st.lists(small, max_size=2), st.integers(1, 5), st.integers(1, 300), st.integers(1, 5))
def test_matmul(leading, rows, inner, columns):
    head = nn.Linear(columns, 3)
    model = Lambda(lambda m, a, b: m.head(a @ b), head=head)
    check(model, (*leading, rows, inner), (*leading, inner, columns), least=18)


@settings(max_examples=20)
@given(st.data(), st.sampled_from([torch.add, torch.mul]), st.booleans())
def test_two_tensors_with_broadcasting(data, function, swap):
    shape = axes(data, data.draw(small), st.integers(1, 19))
    other = tuple(size if data.draw(st.booleans()) else 1 for size in shape)
    model = Lambda(lambda _, a, b: function(b, a) if swap else function(a, b))
    check(model, shape, other, least=18)


@settings(max_examples=16)
@given(st.sampled_from(["add", "radd", "sub", "rsub", "mul", "truediv"]), st.floats(-5, 5))
def test_scalars(name, value):
    assume(abs(value) > 1e-3)
    model = between(lambda x: getattr(x.relu(), f"__{name}__")(value))
    check(model, (4, 5, 5), float_ops=None if name == "rsub" else (), exact=name != "rsub")


@settings(max_examples=24)
@given(st.data(), small, st.sampled_from(["Max", "Avg"]), st.booleans(), st.booleans())
def test_pooling(data, dims, kind, ceil_mode, flag):
    kernel = axes(data, dims, st.integers(1, 4))
    extra = {"dilation": 1 + flag} if kind == "Max" else {"count_include_pad": flag}
    padding = tuple(data.draw(st.integers(0, k // 2)) for k in kernel)
    pool = getattr(nn, f"{kind}Pool{dims}d")(
        kernel, axes(data, dims, small), padding, ceil_mode=ceil_mode, **extra
    )
    shape = 4, *axes(data, dims, st.integers(7, 10))
    check(between(pool, dims=dims), shape, least=18)


@few
@given(st.integers(1, 4), st.integers(1, 12))
def test_adaptive_average(result, side):
    model, even = between(nn.AdaptiveAvgPool2d(result)), side % result == 0
    check(model, (4, side, side), float_ops=() if even else None, exact=even, least=18)


@few
@given(st.sets(st.integers(1, 3), min_size=1), st.booleans(), st.integers(1, 9))
def test_mean(dims, keep, side):
    check(between(lambda x: x.mean(sorted(dims), keep)), (4, side, 3), least=15)


@few
@given(st.sampled_from(["nearest", "nearest-exact", "bilinear"]), st.data(), st.booleans())
def test_resize(mode, data, by_factor):
    factors, sizes = st.sampled_from([0.5, 1.5, 2.0, 3.0]), st.integers(2, 13)
    size = {"scale_factor": data.draw(factors)} if by_factor else {"size": axes(data, 2, sizes)}
    model, linear = between(lambda x: F.interpolate(x, mode=mode, **size)), mode == "bilinear"
    check(model, (4, 5, 6), float_ops=["Resize"] * linear, exact=not linear)


INTEGER = {
    "relu6": lambda x: F.relu6(x * 5),
    "clamp": lambda x: x.clamp(-0.4, 0.7),
    "clamp of a shared tensor": lambda x: x.clamp(-0.4, 0.7) + x,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.13),
    "neg": lambda x: -x.relu(),
    "cat": lambda x: torch.cat([x, x.relu() * 3], 1).relu(),
    "stack": lambda x: torch.stack([x, x.sigmoid()], 2),
    "chunk": lambda x: x.chunk(2, 1)[1] + x.split(2, 1)[0],
    "slice": lambda x: x[:, 1:, ::2, -3:],
    "select": lambda x: x[:, 2, None],
    "permute": lambda x: x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 2).transpose(1, 2),
    "shuffle": lambda x: F.channel_shuffle(x, 2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "pad": lambda x: F.pad(x, (1, 2, 0, -1)),
    "roll": lambda x: x.roll((1, -2), (2, 3)),
    "flip": lambda x: x.flip(2),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "expand": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "amax": lambda x: x.amax((2, 3)),
    "index": lambda x: x[:, [2, 0, 1]],
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, 1) + F.adaptive_max_pool2d(x, 3),
    "max": lambda x: x.max(1).values,
}
TABLES = [F.hardswish, F.hardsigmoid, F.gelu, F.mish, F.elu, F.softplus, torch.tanh, torch.abs]
FLOAT = {
    "sub": lambda x: x - x.sigmoid(),
    "div": lambda x: x / (x.abs() + 1),
    "exp": lambda x: x.exp().sqrt(),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, (6, 6)),
    "rms_norm": lambda x: F.rms_norm(x, (6,)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "instance_norm": F.instance_norm,
    "normalize": F.normalize,
    "prelu": lambda x: F.prelu(x, torch.tensor([0.1, 0.2, 0.3, 0.4])),
    "where": lambda x: torch.where(x > 0, x, x * 0.5),
    "sum": lambda x: x.sum(1),
    "std": lambda x: x.std(1),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "causal attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
}


@pytest.mark.parametrize("name", INTEGER)
@pytest.mark.sweep
def test_integer_operations(name):
    check(between(INTEGER[name]), (4, 6, 6))


@pytest.mark.parametrize("function", TABLES, ids=lambda f: f.__name__)
@pytest.mark.sweep
def test_tables_are_exact_although_the_runtime_computes_them_in_float(function):
    assert check(between(function), (4, 16, 16), float_ops=None).float_ops


@pytest.mark.parametrize("name", FLOAT)
@pytest.mark.sweep
def test_float_operations_are_reported(name):
    result = check(between(FLOAT[name]), (4, 6, 6), float_ops=None, exact=False, least=20)
    assert result.float_ops and not {"Conv", "Gemm"} & set(result.float_ops)


@pytest.mark.parametrize("shape", [(5,), (5, 7), (5, 4, 4), (5, 2, 3, 3)])
def test_batch_norm_with_no_layer_to_fold_into(shape):
    norm = getattr(nn, f"BatchNorm{max(len(shape) - 1, 1)}d")(5)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.data.normal_()
    check(nn.Sequential(norm, nn.ReLU()), shape)


@pytest.mark.parametrize("bits", [4, 8])
def test_embedding(bits):
    model, data = nn.Embedding(50, 16), [torch.randint(50, (4, 7))]
    qmodel = calibrated(model, data, weight_bits=bits)
    assert verified(qmodel, data).exact
    assert 6 * bits - 10 < sqnr(model(data[0]), qmodel(data[0])) < 6 * bits + 3


@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_attention_has_integer_projections(batch_first):
    def forward(m, x):
        x = x if batch_first else x.transpose(0, 1)
        return m.attention(x, x, x)[0]

    attention = nn.MultiheadAttention(16, 4, batch_first=batch_first)
    result = check(Lambda(forward, attention=attention), (5, 16), float_ops=None, exact=False)
    assert "Gemm" not in result.float_ops


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.LeakyReLU])
@pytest.mark.parametrize("shape", [(16,), (3, 16)])
@pytest.mark.sweep
def test_a_linear_in_a_float_stretch_stays_integer_before_an_activation(activation, shape):
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), activation(), nn.Linear(16, 4))
    assert not {"Gemm", "MatMul"} & set(check(model, shape, float_ops=None, exact=False).float_ops)


def test_a_standardized_weight_is_a_constant():
    def forward(m, x):
        weight = F.batch_norm(m.weight.view(1, 4, -1), None, None, training=True)
        return F.conv2d(x, weight.view_as(m.weight))

    check(Lambda(forward, weight=nn.Parameter(torch.randn(4, 3, 3, 3))), (3, 5, 5))


def test_transformer_encoder_layer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    assert "Gemm" not in check(layer, (5, 16), float_ops=None, exact=False, least=30).float_ops
