"""Spoken digits on a microcontroller: train, fine-tune in integers, and write C for tflite-micro.

    python examples/keyword_spotter.py SPOKEN_DIGITS_NPZ [EPOCHS]

docs/benchmarks.md describes the data. Takes 0 to 4 are the test set.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import bittrue as bt

SIDE, WIDTH = 32, 48


def spectrogram(samples):
    """Log energies, squeezed to a square. The application computes these itself."""
    signal, window = torch.tensor(samples) / 32768, torch.hann_window(256)
    power = torch.stft(signal, 256, 80, window=window, return_complex=True).abs().square()
    bands = (F.adaptive_avg_pool2d(power[None], SIDE) + 1e-6).log()
    return (bands - bands.mean()) / 4


def layer(inputs, kernel, stride=1, groups=1):
    conv = nn.Conv2d(inputs, WIDTH, kernel, stride, kernel // 2, groups=groups, bias=False)
    return conv, nn.BatchNorm2d(WIDTH), nn.ReLU()


def network():
    layers = [*layer(1, 5, 2)]
    for stride in (1, 2, 1, 1):
        layers += [*layer(WIDTH, 3, stride, WIDTH), *layer(WIDTH, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10))


def train(model, inputs, labels, epochs, lr):
    optimizer = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * (len(labels) // 50))
    for _ in range(epochs):
        for rows in torch.randperm(len(labels))[: len(labels) // 50 * 50].split(50):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def accuracy(model, inputs, labels):
    return f"{(model(inputs).argmax(1) == labels).float().mean():.1%}"


def main(path, epochs="12"):
    torch.manual_seed(0)
    data = np.load(path)
    recordings = np.split(data["samples"], data["lengths"].cumsum()[:-1])
    inputs, labels = (
        torch.stack(list(map(spectrogram, recordings))),
        torch.tensor(data["digit"]).long(),
    )
    held_out = torch.tensor(data["take"] < 5)
    training, test = ((inputs[rows], labels[rows]) for rows in (~held_out, held_out))

    model = train(network(), *training, int(epochs), 1e-2)
    qmodel = bt.prepare(model, inputs[:2], target="litert-micro")
    bt.calibrate(qmodel, training[0][::10].split(50))
    train(qmodel, *training, 2, 3e-4)

    file = bt.export(qmodel, "out/digits.tflite", io="integer", channels_last=True, c_source=True)
    print(bt.verify(qmodel, file, test[0].split(50)))
    print(f"float {accuracy(model, *test)}, integers {accuracy(qmodel, *test)}")
    print("bytes", file.stat().st_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
