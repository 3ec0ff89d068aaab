"""A network with `*inputs`, hand-written swish, slices and residuals, quantized with no edit.

Each command is a process of its own:

    python examples/split_and_residuals.py calibrate out
    python examples/split_and_residuals.py export out
"""

import sys
from pathlib import Path

import torch
from torch import nn

import bittrue as bt


class SwishConv(nn.Module):
    def __init__(self, inputs, outputs, kernel=3, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)

    def forward(self, x):
        x = self.conv(x)
        return x * torch.sigmoid(x)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(SwishConv(width, width), SwishConv(width, width))

    def forward(self, x):
        return x + self.body(x)


class SplitNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            SwishConv(3, 8, 3, 2), SwishConv(8, 16, 3, 2), SwishConv(16, 16, 1)
        )
        self.first, self.second = Residual(8), Residual(8)

    def forward(self, *inputs):
        x = self.stem(inputs[0])
        left, right = x[:, :8], x[:, 8:]
        once = self.first(right)
        return torch.cat([left, right, once, self.second(once)], 1)


def main(command, folder):
    data = [torch.randn(8, 3, 32, 32) for _ in range(4)]
    if command == "calibrate":
        qmodel = bt.quantize(SplitNet(), data)
        bt.save(qmodel, folder / "calibrated.safetensors")
    else:
        qmodel = bt.load(folder / "calibrated.safetensors", SplitNet())
    print(bt.verify(qmodel, bt.export(qmodel, folder / f"{command}.onnx"), data))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
