"""`train()` computes the model that `eval()` deploys, once ranges and batch norm are frozen."""

import pytest
import torch
import torch.nn.functional as F
from edge_models import block
from mobile_cases import after_conv, heads, squeeze_and_excite
from support import Lambda, Net, images, sqnr
from torch import nn
from torch.utils._pytree import tree_leaves

import bittrue as bt
from bittrue.quantized.constraints.ties import MOST_MOVED
from bittrue.quantized.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.QuantizationWarning")
TARGETS = [
    "onnxruntime", "aimet", "executorch", "fbgemm", "qnnpack", "qualcomm-htp", "qualcomm-htp-v73",
    "tidl-tda4vm", "tidl-am68a", "vitis-dpu", "litert", "litert-micro", "ethos-u55",
]  # fmt: skip
# These round as float32 does. The others keep a last bit of their own.
ROUND_ONCE = "onnxruntime", "aimet", "executorch"


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 24), nn.ReLU(), nn.Linear(24, 64))


def large_biases():
    model = after_conv(nn.ReLU(), nn.Conv2d(8, 8, 1))
    model[2].weight.data *= torch.logspace(0, -3, 8).view(-1, 1, 1, 1)
    model[2].bias.data *= 30
    return model


def lone_norm():
    norm = nn.BatchNorm2d(8)
    norm.weight.data = torch.logspace(0, -2, 8)
    return after_conv(nn.ReLU(), norm, nn.ReLU(), nn.Conv2d(8, 4, 1))


def loud():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Hardswish(), nn.Conv2d(8, 4, 1))
    model[0].weight.data *= 200
    return model


def joined():
    def forward(m, x):
        return m.c(torch.cat([m.a(x).relu(), m.b(x) * 20], 1))

    return Lambda(forward, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(3, 4, 1), c=nn.Conv2d(8, 4, 3))


def attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    return Lambda(lambda m, x: m.layer(x[:, 0]), layer=layer)


FEED_FORWARD = {
    "linear": linear,
    "residual": Net,
    "separable": lambda: after_conv(
        nn.ReLU6(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU6(), block(8, 8, 1, nn.Identity())
    ),
    "large biases": large_biases,
    "lone norm": lone_norm,
    "loud": loud,
    "joined": joined,
    "heads": heads,
    "excited": squeeze_and_excite,
    "decoder": lambda: after_conv(
        nn.LeakyReLU(0.1), lambda x: F.avg_pool2d(x, 2), nn.ConvTranspose2d(8, 4, 2, 2)
    ),
    "sloped": lambda: after_conv(nn.PReLU(8, 0.3), nn.Conv2d(8, 4, 1), nn.Tanh()),
}
NETS = FEED_FORWARD | {
    "attention": attention,
    "recurrent": lambda: Lambda(
        lambda m, x: m.rnn(x[:, 0, :3])[0], rnn=nn.GRU(8, 8, batch_first=True)
    ),
}


def flat(outputs):
    return torch.cat([y.detach().flatten() for y in tree_leaves(outputs)])


def both_modes(name, target, bits):
    """The float outputs, those of `train()` and those of `eval()`."""
    torch.manual_seed(0)
    model, data = NETS[name]().eval(), images(4, 8)
    (x,) = images(1, 2048 if target in ROUND_ONCE else 256)
    allowed = bt.Target.load(target)
    widths = {
        "weight_bits": bits if bits in allowed.weights.bits else None,
        "activation_bits": bits if bits in allowed.activations.bits else None,
    }
    widths = {key: value for key, value in widths.items() if value}
    qmodel = bt.quantize(model, data, target=target, **widths)
    qmodel.configure_training(ranges="frozen", freeze_batch_norm=True)
    return flat(model(x)), flat(qmodel.train()(x)), flat(qmodel.eval()(x))


CELLS = [
    (name, target, bits)
    for name in NETS
    for target in TARGETS
    for bits in (8, 4)
    if bits in bt.Target.load(target).weights.bits
]


@pytest.mark.sweep(8)
@pytest.mark.parametrize(("name", "target", "bits"), CELLS)
def test_both_modes_are_as_near_to_float(name, target, bits):
    expected, trained, deployed = both_modes(name, target, bits)
    assert abs(sqnr(expected, trained) - sqnr(expected, deployed)) <= 1
    if target in ROUND_ONCE and name in FEED_FORWARD:
        # Less than the 8-bit step of any of these outputs, and more than a search moves one.
        differ = (trained - deployed).abs() > deployed.abs().max() / 1000
        assert differ.float().mean() <= 0.001


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "qualcomm-htp", "vitis-dpu"])
def test_deployment_adds_only_its_searches_to_trainings_scales(target):
    simulation = bt.quantize(
        squeeze_and_excite(), images(), target=target, effort="fast"
    ).simulation
    resolver = simulation.training_program(simulation.graph).resolver
    measured = Weights(resolver.channels, simulation.quantizers, simulation.constants())
    trained = resolver.resolve(measured, searches=False).grids.scale[:-1].detach()
    deployed = torch.tensor([grid.scale for grid in simulation.deployment().grids.values()])
    assert (deployed / trained - 1).abs().max() <= MOST_MOVED < 0.01
