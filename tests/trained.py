"""A small residual network that has really been trained, on scikit-learn's digits."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from support import Lambda
from torch import nn

_TRAINING = 1200


@cache
def _digits():
    pixels, classes = load_digits(return_X_y=True)
    order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 0.6
    return images[order], torch.tensor(classes)[order]


def batches(rows=40):
    return list(zip(*(x[:_TRAINING].split(rows) for x in _digits()), strict=True))


def unseen():
    return tuple(x[_TRAINING:] for x in _digits())


def augmented(x):
    """Shifted, with a dark border, so that its statistics are not those of plain digits."""
    top, left = torch.randint(3, (2,)).tolist()
    return F.pad(x, (1,) * 4, value=-2.0)[..., top : top + 8, left : left + 8]


def _unit(inputs, outputs, stride=1):
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _forward(m, x):
    x = F.relu(m.stem(x))
    x = F.relu(x + m.second(F.relu(m.first(x))))
    return m.fc(F.relu(m.last(F.relu(m.down(x)))).mean((2, 3)))


@cache
@torch.enable_grad()
def _trained():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        units = {"stem": _unit(1, 12), "first": _unit(12, 12), "second": _unit(12, 12)}
        units |= {"down": _unit(12, 24, 2), "last": _unit(24, 24)}
        model, data = Lambda(_forward, **units, fc=nn.Linear(24, 10)), batches() * 10
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(data))
        for step, (x, y) in enumerate(data):
            # It ends on plain digits with batch norm frozen, so its statistics are of other data.
            model.train(step < len(data) // 2)
            F.cross_entropy(model(augmented(x) if model.training else x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return model.eval()


def classifier():
    return copy.deepcopy(_trained())


@torch.no_grad()
def accuracy(model):
    x, y = unseen()
    return 100 * float((model.eval()(x).argmax(1) == y).float().mean())
