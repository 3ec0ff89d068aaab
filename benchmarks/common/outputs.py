"""What files and modules give, and how near two such outputs are."""

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.common.running import feed, session


def through_file(path, batches, unsigned=False):
    """The first output for each batch."""
    opened = session(path, unsigned=unsigned)
    return [torch.from_numpy(opened.run(None, feed(opened, x))[0]) for x in batches]


@torch.no_grad()
def through_module(model, batches):
    return [tree_leaves(model(**x) if isinstance(x, dict) else model(x))[0] for x in batches]


def sqnr(reference, other):
    signal, noise = reference.double().square().sum(), (reference - other).double().square().sum()
    return float(10 * torch.log10(signal / noise))


def top1(logits, labels):
    return 100 * float((logits.argmax(1) == labels).float().mean())
