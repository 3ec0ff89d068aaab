"""Every target and kind of model on CUDA and on Apple's MPS, imitated where there is none."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch
from imitated_device import imitated, is_on_device, never_waiting, real_or_imitated
from language_cases import TINY, language_model, texts
from mobile_cases import after_conv, heads, sloped
from support import Lambda, Net, calibrated, images
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import bittrue as bt

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.QuantizationWarning")
FAMILIES = [
    "onnxruntime", "aimet", "fbgemm", "qnnpack", "qualcomm-htp", "qualcomm-htp-v73", "tidl-tda4vm",
    "tidl-am68a", "vitis-dpu", "litert", "litert-micro", "ethos-u85", "executorch",
]  # fmt: skip


def every_layer():
    def forward(m, x):
        y = m.depthwise(x := m.stem(x))
        x = m.act(x * m.gate(y.mean((2, 3), keepdim=True)) + m.up(m.pool(y)))
        return m.last(torch.cat([x, nn.functional.max_pool2d(y, 3, 1, 1)], 1).flatten(1))

    return Lambda(
        forward,
        stem=after_conv(nn.ReLU6(), nn.Conv2d(8, 8, 1), nn.Hardswish()),
        depthwise=nn.Conv2d(8, 8, 3, padding=1, groups=8),
        gate=nn.Hardsigmoid(),
        pool=nn.AvgPool2d(2),
        up=nn.ConvTranspose2d(8, 8, 2, 2),
        act=nn.LeakyReLU(0.1),
        last=nn.Linear(16 * 64, 4),
    )


def curves():
    larger = nn.Upsample(scale_factor=2, mode="bilinear")
    return after_conv(sloped(nn.PReLU(8)), nn.SiLU(), larger, nn.Tanh(), nn.GELU())


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    return Lambda(lambda m, x: m.layer(x[:, 0]), layer=layer)


def recurrent():
    return Lambda(lambda m, x: m.rnn(x[:, 0, :2])[0], rnn=nn.LSTM(8, 4, batch_first=True))


def llama():
    return language_model("llama", **TINY | {"hidden_size": 32, "num_key_value_heads": 2})


CASES = [(every_layer, target, {}) for target in FAMILIES] + [
    *((curves, target, {}) for target in ("qualcomm-htp", "litert", "litert-micro")),
    *((encoder, target, {}) for target in ("onnxruntime", "qualcomm-htp", "litert", "ethos-u85")),
    *((recurrent, target, {}) for target in ("onnxruntime", "litert-micro")),
    (Net, "litert-micro", {"activation_bits": 16}),
    (heads, "onnxruntime", {}),
    (llama, "onnxruntime", {"weight_bits": 4, "block_size": 16}),
]


@contextmanager
def fast_products():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def first(outputs):
    return tree_leaves(outputs)[0]


def named(value):
    return getattr(value, "__name__", str(value))


@pytest.mark.parametrize(("make", "target", "options"), CASES, ids=named)
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_whole_job(kind, make, target, options, tmp_path):
    data = texts(2, 2, 8) if make is llama else images(2, 2)
    with fast_products(), real_or_imitated(kind):
        x, suffix = data[0].to(kind), bt.Target.load(target).abilities.suffix
        qmodel = bt.quantize(make().eval().to(kind), data, target=target, **options)
        bt.finetune(qmodel, data, steps=2)
        optimizer = torch.optim.SGD(qmodel.parameters(), 1e-3)
        first(qmodel.train()(x)).square().mean().backward()
        optimizer.step()
        y = first(qmodel.eval()(x))
        assert all(map(is_on_device, [y, *qmodel.parameters(), *qmodel.buffers()]))
        y, on_cpu = y.cpu(), copy.deepcopy(qmodel).cpu()
        if kind == "cuda" and suffix != ".pte":  # PyTorch's tracer takes no imitated tensor
            bt.export(qmodel, tmp_path / f"model{suffix}")
    if all(row.format or "exact" in row.rule for row in qmodel.plan) or kind == "mps":
        assert torch.equal(y, first(on_cpu(data[0])))
    else:  # float layers, in which this imitation divides otherwise than the CPU
        torch.testing.assert_close(
            y, first(on_cpu(data[0])), rtol=0, atol=float(y.abs().max()) / 50
        )


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_other_calls(kind, tmp_path):
    data = images(3)
    with real_or_imitated(kind):
        model, given = Net().eval().to(kind), tree_map(lambda x: x.to(kind), data)
        qmodel = bt.prepare(model, given[0])
        bt.calibrate(qmodel, lambda m: [m(x) + x.mean((1, 2, 3))[:, None] for x in given])
        for method in (bt.equalize, bt.correct_bias, bt.adaround, bt.reestimate_batch_norm):
            method(qmodel, given)
        bt.mix_precision(qmodel, given, average_bits=6, widths=[4, 8], effort="fast")
        assert bt.analyze(qmodel, given).verdict.exact
        assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "model.onnx"), given).exact
        bt.export(qmodel, tmp_path / "numbers.safetensors", inputs=given[0])
        bt.save(qmodel, tmp_path / "checkpoint")
        loaded = bt.load(tmp_path / "checkpoint", model)
        loaded.model.conv2.register_forward_hook(lambda m, x, y: seen.append(y))
        seen = []
        assert torch.equal(loaded(given[0]), qmodel(given[0])) and is_on_device(seen[-1])


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_language_model_generates_and_gets_its_cache(kind, tmp_path):
    with fast_products(), real_or_imitated(kind):
        qmodel, prompts = bt.quantize(llama().to(kind), texts(2, 2, 8)), texts(1, 2, 4)[0]
        said = qmodel.generate(prompts.to(kind), max_new_tokens=3, do_sample=False).cpu()
        bt.export(qmodel, tmp_path / "model.onnx", cache=True)
        on_cpu = copy.deepcopy(qmodel).cpu()
    assert torch.equal(said, on_cpu.generate(prompts, max_new_tokens=3, do_sample=False))


@pytest.mark.parametrize(
    ("make", "target"),
    [(llama, "onnxruntime"), (encoder, "litert"), *((every_layer, t) for t in FAMILIES[4:10])],
    ids=named,
)
def test_a_training_step_never_waits_for_cuda(make, target):
    data = texts(1, 2, 8) if make is llama else images(1, 2)
    with real_or_imitated("cuda") as device:
        qmodel, x = calibrated(make().cuda(), data, target=target).train(), data[0].cuda()
        for step in range(3):  # the first ones make what the others keep
            with never_waiting(device) if step == 2 else nullcontext():
                first(qmodel(x)).square().mean().backward()


@pytest.mark.parametrize("make", [llama, encoder], ids=named)
def test_tf32_that_the_environment_forces_changes_no_bit(make):
    data = texts(2, 2, 8) if make is llama else images(2, 2)
    expected = first((qmodel := calibrated(make().eval(), data))(data[0]))
    with imitated("cuda") as device:
        device.forces_tf32 = True
        assert torch.equal(first(qmodel.cuda()(data[0].cuda())).cpu(), expected)


def test_the_imitation_notices_what_a_device_refuses():
    faults = {
        "two devices": lambda x: x + torch.ones(2),
        "float64": lambda x: x.double(),
        "numpy": lambda x: x.numpy(),
    }
    for name, fault in faults.items():
        with pytest.raises(AssertionError, match=name), imitated("mps"):
            fault(torch.ones(2).to("mps"))
    with pytest.raises(AssertionError, match="item"), imitated("cuda") as device:
        x = torch.ones(1).cuda()
        with never_waiting(device):
            x.item()
    with fast_products(), imitated("cuda"):
        x = torch.full((1, 1), 4097.0).cuda()
        assert (x @ torch.ones(1, 1).cuda()).item() == 4096


@pytest.mark.parametrize(
    "setting",
    [torch.backends, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul],
    ids=["all", "cudnn", "mkldnn"],
)
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_precision_by_operator_changes_nothing_and_is_kept(setting, precision, tmp_path):
    def every_setting():
        cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
        each = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul, mkldnn.conv, mkldnn.matmul
        return [one.fp32_precision for one in each], cudnn.enabled

    model, data, usual = Lambda(lambda m, x: m.net(x).erf(), net=Net()), images(), every_setting()
    expected, earlier = calibrated(model, data)(data[0]), setting.fp32_precision
    setting.fp32_precision = precision
    try:
        given, qmodel = every_setting(), calibrated(model, data)
        assert torch.equal(qmodel(data[0]), expected)
        bt.export(qmodel, tmp_path / "model.onnx")
        assert every_setting() == given
    finally:
        setting.fp32_precision = earlier
    assert every_setting() == usual
