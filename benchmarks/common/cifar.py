"""CIFAR-10, and the ResNet-20 that was trained on it."""

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from benchmarks.common.imagenet import IMAGENET

BATCH = 64


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.added = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.bn1, self.relu1 = nn.BatchNorm2d(outputs), nn.ReLU()
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2, self.relu2 = nn.BatchNorm2d(outputs), nn.ReLU()

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu1(self.bn1(self.conv1(x)))))
        if self.added:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added))
        return self.relu2(y + x)


class ResNet20(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.relu, self.pool = nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(inputs, width), Block(width, width), Block(width, width))
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(self.relu(self.bn1(self.conv1(x))))))
        return self.linear(self.pool(x).flatten(1))


def resnet20(data):
    model = ResNet20()
    model.load_state_dict(load_file(data / "models/cifar-resnet20.safetensors"))
    return model.eval()


def read(data, part):
    with np.load(data / "cifar10" / f"{part}.npz") as arrays:
        pixels, labels = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
    mean, std = map(torch.tensor, IMAGENET)
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2).contiguous(), labels.long()


class Augmented:
    """Shuffled batches of images and labels. Each image is shifted and may be flipped."""

    def __init__(self, images, labels, seed=0):
        mean, std = (torch.tensor(x).view(3, 1, 1) for x in IMAGENET)
        black = -mean / std
        self._padded, self._labels = F.pad(images - black, (4,) * 4) + black, labels
        self._random = torch.Generator().manual_seed(seed)

    def __len__(self):
        return len(self._labels) // BATCH

    def __iter__(self):
        order = torch.randperm(len(self._labels), generator=self._random)
        for rows in order.split(BATCH)[: len(self)]:
            draws = torch.randint(18, (BATCH, 2), generator=self._random).tolist()
            crops = [
                x[:, top // 2 :, left // 2 :][:, :32, :32].flip([2] * (top % 2))
                for x, (top, left) in zip(self._padded[rows], draws, strict=True)
            ]
            yield torch.stack(crops), self._labels[rows]

    def take(self, steps):
        while steps > 0:
            yield from (batch for _, batch in zip(range(steps), self, strict=False))
            steps -= len(self)
