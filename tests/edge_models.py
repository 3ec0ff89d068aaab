"""Networks made of what edge accelerators run."""

import torch
import torch.nn.functional as F
from torch import nn


def block(inputs, outputs, kernel, activation=None, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(outputs)
    with torch.no_grad():
        norm.weight.uniform_(0.5, 3)
        norm.bias.normal_(0, 0.5)
        norm.running_mean.normal_(0, 0.2)
    return nn.Sequential(conv, norm, activation or nn.Identity())


class Mobile(nn.Module):
    """Depthwise layers, a residual add, a concat and three kinds of pooling, for 24x24 inputs."""

    def __init__(self):
        super().__init__()
        self.stem, self.expand = block(3, 8, 3, nn.ReLU()), block(8, 16, 1, nn.ReLU6())
        self.depthwise, self.project = block(16, 16, 3, nn.ReLU6(), groups=16), block(16, 8, 1)
        self.side, self.down = block(8, 8, 1), block(16, 16, 3, nn.ReLU(), 2, groups=16)
        self.fc = nn.Linear(16, 10)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        x = F.relu(x + self.project(self.depthwise(self.expand(x))))
        x = self.down(torch.cat([x, self.side(x)], 1))
        return self.fc(F.adaptive_avg_pool2d(F.avg_pool2d(x, 2), 1).flatten(1))


class Decoder(nn.Module):
    """Gates, a leaky ReLU, a lone batch norm, slices and three kinds of upsampling."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = block(3, 8, 3, nn.LeakyReLU(26 / 256), 2), block(8, 8, 1)[1]
        self.swish, self.squeeze = block(8, 8, 3, nn.Hardswish(), 2), nn.Conv2d(8, 8, 1)
        self.up, self.head = nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.Conv2d(4, 2, 3)

    def forward(self, x):
        x = self.swish(self.norm(F.avg_pool2d(self.stem(x), 3, 1, 1)))
        x = x * F.hardsigmoid(self.squeeze(F.adaptive_avg_pool2d(x, 1)))
        smooth = F.interpolate(x[:, :4], scale_factor=2.0, mode="bilinear")
        blocky = F.interpolate(x[:, 4:], scale_factor=2.0)
        return self.head(F.relu(self.up(x)) + smooth + blocky * 0.3)


def depthwise():
    """After a ReLU many inputs have the lowest code, which is where Arm64's kernels overflow."""
    return nn.Sequential(
        nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 4, 1)
    )


class _ChangedLimits(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.c(F.gelu(self.b(self.a(x).tanh().relu()), approximate="tanh")).mean(3)


def around_changed_limits():
    """What TIDL runs of this differs from what the first release took it to."""
    return _ChangedLimits().eval()
