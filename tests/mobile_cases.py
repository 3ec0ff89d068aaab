"""Small models for each operator of the targets for phones and microcontrollers, on 3x12x12."""

import torch
import torch.nn.functional as F
from edge_models import block
from support import Lambda, Net
from torch import nn

import bittrue as bt


def after_conv(*layers):
    layers = (layer if isinstance(layer, nn.Module) else function(layer) for layer in layers)
    return nn.Sequential(block(3, 8, 3, nn.Identity()), *layers)


def function(of_x):
    return Lambda(lambda m, x: of_x(x))


def sloped(prelu):
    prelu.weight.data.normal_(0, 0.4)
    return prelu


def squeeze_and_excite():
    def forward(m, x):
        x = F.silu(m.conv(x))
        return m.last(x * m.up(m.down(x.mean((2, 3), keepdim=True)).relu()).sigmoid())

    parts = {"down": nn.Conv2d(16, 4, 1), "up": nn.Conv2d(4, 16, 1), "last": nn.Conv2d(16, 8, 1)}
    return Lambda(forward, conv=nn.Conv2d(3, 16, 3), **parts)


def heads():
    def forward(m, x):
        maps = [m.a(x), m.b(F.max_pool2d(x, 2))]
        return torch.cat([y.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 4) for y in maps], 1), maps[
            1
        ]

    return Lambda(forward, a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(3, 4, 1))


def recurrent(kind, **options):
    rnn = kind(12, 6, batch_first=True, **options)
    width = 6 * (1 + rnn.bidirectional)
    return Lambda(lambda m, x: m.fc(m.rnn(x[:, 0, :4])[0]), rnn=rnn, fc=nn.Linear(width, 5))


def _functions(*layers):
    return lambda: Lambda(
        lambda m, x: tuple(layer(m.conv(x) * 2) for layer in m.layers),
        conv=block(3, 8, 3, nn.Identity()),
        layers=nn.ModuleList(layers),
    )


CASES = {
    "residual": Net,
    "convolutions": lambda: after_conv(
        nn.ReLU6(),
        nn.Conv2d(8, 8, 3, 2, 1, groups=8),
        nn.Conv2d(8, 16, (1, 3), padding=(0, 2), dilation=2, groups=8),
        nn.Hardtanh(-0.1, 0.2),
        nn.Conv2d(16, 6, 2, padding="same", groups=2),
        nn.Conv2d(6, 1, 1),
    ),
    "signals": lambda: after_conv(
        nn.Flatten(2), nn.Conv1d(8, 8, 5, 2, 1), nn.ReLU(), nn.MaxPool1d(3), nn.Conv1d(8, 4, 3)
    ),
    "transposed": lambda: after_conv(
        nn.ConvTranspose2d(8, 4, 4, 2, 1),
        nn.ReLU(),
        nn.ConvTranspose2d(4, 4, 2, 2, output_padding=1, groups=2),
    ),
    "linear": lambda: after_conv(
        nn.Linear(12, 7), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 12 * 7, 33), nn.Linear(33, 10)
    ),
    "pools": _functions(
        nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), function(lambda x: x.mean(1)),
    ),
    "uneven averages": _functions(
        nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    ),
    "curves": _functions(nn.Sigmoid(), nn.Tanh(), nn.Hardsigmoid(), nn.LeakyReLU(0.1)),
    "tables": _functions(nn.Hardswish(), nn.GELU(), nn.ELU(), nn.Mish(), function(torch.abs)),
    "prelu": lambda: after_conv(sloped(nn.PReLU(8)), nn.Conv2d(8, 4, 1)),
    "squeeze and excite": squeeze_and_excite,
    "concat": lambda: Lambda(
        lambda m, x: m.c(torch.cat([y := m.a(x), m.b(y).relu(), y.sigmoid()], 1)),
        a=block(3, 4, 3, nn.Identity()),
        b=nn.Conv2d(4, 4, 1),
        c=nn.Conv2d(12, 4, 1),
    ),
    "heads": heads,
    "product": lambda: Lambda(lambda m, x: m.a(x) @ m.b(x), a=block(3, 4, 3), b=block(3, 4, 1)),
    "bilinear": _functions(
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.Upsample((17, 7), mode="bilinear"),
        nn.UpsamplingBilinear2d(scale_factor=3),
    ),
    "moves": _functions(
        nn.Upsample(scale_factor=3), nn.ZeroPad2d((1, 2, 0, -1)),
        function(lambda x: x[:, 2:7:2, 3]),
        function(lambda x: x.view(-1, 2, 4, 12, 12).transpose(1, 2).flatten(1, 2)),
    ),
    "gathers": _functions(
        nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ReflectionPad2d(2), nn.Upsample((7, 20)),
        function(lambda x: x.flip(1).unfold(3, 4, 2)), function(lambda x: x.amax(2)),
    ),
    "lone norm": lambda: after_conv(nn.ReLU(), block(8, 8, 1)[1], lambda x: x * 3 - 1),
    "softmax": _functions(nn.Softmax(1), nn.Softmax(-1)),
    "lstm": lambda: recurrent(nn.LSTM, bidirectional=True),
    "gru": lambda: recurrent(nn.GRU),
}  # fmt: skip


def _everything(m, x, y):
    curves = x.sigmoid(), x.tanh(), F.leaky_relu(x, 0.13), F.hardsigmoid(x)
    narrow = (F.hardswish(x), F.gelu(x), m.prelu(x), x.softmax(-1)) if m.narrow else ()
    means = x.mean((2, 3)), x[..., :7, :7].mean((2, 3)), y.mean(3)
    larger = F.interpolate(y, (37, 50), mode="bilinear") if m.narrow else x * x
    return x + y, x * y, *curves, *narrow, *means, larger


def on_random_grids(target, bits, trials):
    """Every formula on many codes: each trial gives the model other ranges, and an input."""
    model = Lambda(_everything, prelu=sloped(nn.PReLU(64)), narrow=bits == 8).eval()
    shape = 1, 64, 32, 32
    qmodel = bt.prepare(model, (torch.zeros(shape),) * 2, target=target, activation_bits=bits)
    for _ in range(trials):
        inputs = tuple((torch.rand(shape) - torch.rand(())) * 30 ** torch.rand(()) for _ in "xy")
        bt.calibrate(qmodel, [inputs], method="minmax")
        yield qmodel, inputs
