"""A small network and scikit-learn's digits, for the migration examples."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

_digits = load_digits()
_images = torch.tensor(_digits.images, dtype=torch.float32)[:, None] / 16
_batches = list(zip(_images.split(64), torch.tensor(_digits.target).split(64), strict=True))
TRAIN, TEST = _batches[:22], _batches[22:]
EXAMPLE = _images[:1]


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 16, 10)),
    )


def train(model, epochs, lr):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(epochs):
        model.train()
        for images, labels in TRAIN:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model.eval()


def pretrained():
    torch.manual_seed(0)
    return train(network(), 4, 3e-3)


@torch.no_grad()
def accuracy(model, batches=TEST):
    hits = [model(images).argmax(1) == labels for images, labels in batches]
    return float(torch.cat(hits).float().mean())
