"""Layers that a microcontroller has only as several integer kernels, against its runtimes."""

import pytest
import torch
import torch.nn.functional as F
from support import Lambda, calibrated, images, sqnr
from torch import nn

import bittrue as bt
from bittrue.backends.litert import flatbuffer

pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
TARGETS = "litert-micro", "ethos-u55", "ethos-u85"


def on_images(function, **parts):
    model = Lambda(function, a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(3, 8, 3), **parts)
    model.register_buffer("grid", torch.rand(1, 8, 6, 6))
    return model, images(6)


def on_tokens(layer):
    model = nn.Sequential(nn.Linear(6, 16), layer, nn.Linear(16, 4))
    return model, [torch.randn(4, 5, 6) for _ in range(6)]


def embedded():
    model = Lambda(
        lambda m, x: m.fc(m.table(x).mean(1)), table=nn.Embedding(20, 8), fc=nn.Linear(8, 4)
    )
    return model, [torch.randint(20, (4, 5)) for _ in range(6)]


CASES = {
    "difference": lambda: on_images(lambda m, x: m.a(x) - m.b(x)),
    "difference of the input": lambda: on_images(lambda m, x: m.a(x - x.flip(3))),
    "grid": lambda: on_images(lambda m, x: m.a(x).relu() + m.grid),
    "decoding": lambda: on_images(lambda m, x: (m.a(x).sigmoid() * 2) ** 2 * m.grid - 0.5),
    "layer norm": lambda: on_tokens(nn.LayerNorm(16)),
    "unit length": lambda: on_tokens(Lambda(lambda m, x: F.normalize(x, dim=-1))),
    "attention": lambda: on_tokens(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)),
    "embedding": embedded,
}


def exported(qmodel, folder):
    return bt.export(qmodel, folder / "model.tflite", io="integer", channels_last=True)


def types_in(path):
    return {tensor.type for tensor in flatbuffer.unpacked(path).subgraphs[0].tensors}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_each_is_in_integers_exact_and_near_float(name, target, effort, tmp_path):
    model, data = CASES[name]()
    qmodel = bt.quantize(model.eval(), data[1:], target=target, effort=effort)
    assert bt.verify(qmodel, path := exported(qmodel, tmp_path), data).exact
    assert flatbuffer.schema.TensorType.FLOAT32 not in types_in(path)
    assert sqnr(model(data[0]), qmodel(data[0])) > 22
    assert target == "ethos-u85" or path.stat().st_size < 25_000
    bt.save(qmodel, tmp_path / "saved")
    assert torch.equal(bt.load(tmp_path / "saved", model)(data[0]), qmodel(data[0]))


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("eps", [1e-12, 1e-2])
def test_the_inverse_root_is_exact_from_zero_to_its_largest_code(target, eps, tmp_path):
    sizes = torch.cat([torch.zeros(1), torch.logspace(-3, 0, 1999)])[:, None]
    data = [(torch.randn(2000, 8) * sizes)[None]]
    qmodel = bt.quantize(nn.LayerNorm(8, eps), data, target=target, effort="fast")
    assert bt.verify(qmodel, exported(qmodel, tmp_path), data).exact


@pytest.mark.parametrize("size", [0.7, 1.9, 5.3])
def test_the_inverse_root_is_exact_next_to_its_ties(size, tmp_path):
    sizes = size * torch.linspace(0.3, 1, 30_000)[:, None]
    data = [torch.randn(1, 30_000, 8) * sizes for _ in range(2)]
    qmodel = calibrated(nn.LayerNorm(8), data, target="litert-micro", activation_bits=16)
    path = exported(qmodel, tmp_path)
    assert bt.verify(qmodel, path, data).exact
    assert sqnr(qmodel(data[0]), bt.from_tflite(path)(data[0])) > 30
    qmodel.model.bias.data += 0.5
    assert not bt.verify(qmodel, path, data).rounding_only


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activation", [nn.Hardswish, nn.ELU])
@pytest.mark.parametrize("effort", ["fast", "default"])
def test_curves_of_16_bits(effort, activation, target, tmp_path):
    model, data = nn.Sequential(nn.Conv2d(3, 8, 3), activation(), nn.Conv2d(8, 4, 1)), images()
    qmodel = bt.quantize(model, data, target=target, activation_bits=16, effort=effort)
    assert bt.verify(qmodel, path := exported(qmodel, tmp_path), data).exact
    assert sqnr(model(data[0]), qmodel(data[0])) > 35
    assert activation is nn.ELU or path.stat().st_size < 10_000


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bits", [8, 16])
def test_argmax(target, bits, tmp_path):
    model, data = on_images(lambda m, x: m.a(x).argmax(1))
    qmodel = bt.quantize(model, data, target=target, effort="fast", activation_bits=bits)
    assert bt.verify(qmodel, path := exported(qmodel, tmp_path), data).exact
    assert (flatbuffer.schema.TensorType.FLOAT32 in types_in(path)) == (bits == 16)
    assert (qmodel(data[0]) == model(data[0])).float().mean() > 0.9


@pytest.mark.parametrize("target", TARGETS)
def test_prepare_lists_every_layer_that_cannot_run(target):
    parts = {"norm": nn.GroupNorm(2, 8), "slope": nn.PReLU()}
    model, data = on_images(lambda m, x: m.slope(m.a(x)) + m.norm(m.b(x)).erf(), **parts)
    with pytest.raises(bt.QuantizationError) as caught:
        bt.prepare(model, data[0], target=target, activation_bits=16)
    assert all(name in str(caught.value) for name in ("'norm'", "'erf'", "'slope'"))
    assert {x.layer for x in bt.inspect(model, data[0], target=target).findings} >= {"norm", "erf"}


@pytest.mark.parametrize("layer", [nn.Softmax(1), nn.PReLU(), nn.UpsamplingBilinear2d(9)], ids=str)
def test_a_layer_without_16_bits_works_with_8_as_the_error_says(layer, tmp_path):
    model, data = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1), layer), images()
    options = {"target": "litert-micro", "activation_bits": 16, "effort": "fast"}
    with pytest.raises(bt.QuantizationError, match="'3' and '2' activation_bits=8"):
        bt.quantize(model, data, **options)
    qmodel = bt.quantize(model, data, overrides={"[23]": {"activation_bits": 8}}, **options)
    assert bt.verify(qmodel, exported(qmodel, tmp_path), data).exact


def test_a_detectors_boxes_are_decoded_with_16_bits(tmp_path):
    def forward(m, x):
        boxes, scores = m.a(x).sigmoid(), m.b(x).sigmoid()
        return torch.cat([(boxes * 2 + m.grid * 80) * 8, scores], 1).flatten(2)

    model, data = on_images(forward)
    qmodel = bt.quantize(model, data, target="litert-micro", effort="fast")
    assert bt.verify(qmodel, exported(qmodel, tmp_path), data).exact
    errors = (qmodel(data[0]) - model(data[0])).abs()
    assert errors[:, :8].max() < 0.5 and errors[:, 8:].max() < 0.04


def test_a_float_tail_that_the_user_names_can_be_left_out_of_the_file(tmp_path):
    model, data = on_images(lambda m, x: (y := m.a(x), y.erf()))
    qmodel = bt.quantize(model, data, target="litert-micro", overrides={"erf": "float"})
    with pytest.raises(bt.QuantizationError, match="'erf'"):
        exported(qmodel, tmp_path)
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.tflite", outputs=[0]), data).exact


@pytest.mark.parametrize(
    "function",
    [
        lambda y: F.normalize(y),
        lambda y: F.normalize(y, 1, dim=-1),
        lambda y: F.interpolate(y, scale_factor=1.7, mode="bicubic"),
        lambda y: F.interpolate(y, (4, 13), mode="bicubic", align_corners=True),
    ],
)
def test_litert_has_unit_lengths_and_bicubic_resizing(function, tmp_path):
    model, data = on_images(lambda m, x: function(m.a(x)))
    qmodel = bt.quantize(model, data, target="litert", effort="fast")
    result = bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.tflite"), data)
    assert result.exact or result.float_rounding_only
    assert sqnr(model(data[0]), qmodel(data[0])) > 25
