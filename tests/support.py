"""Small models and checks that several test files share."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import onnxruntime as ort
import other_cpus
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bittrue as bt
from bittrue.model.batches import call_for
from bittrue.model.quantized_model import unwrap

TESTS = Path(__file__).parent
# What the runtime computes in float between two grids, as a table would.
_SAME_ON_EVERY_CPU = {"HardSigmoid", "Tanh", "Gelu", "Elu", "Selu", "Softplus", "Abs", "Mish"}


class Lambda(nn.Module):
    """`function(self, *inputs)`, with the keyword arguments as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Net(nn.Module):
    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.drop, self.fc = nn.Dropout(dropout), nn.Linear(width, 5)

    def forward(self, x):
        x = F.relu(self.bn1(self.conv1(x)))
        x = F.relu(x + self.bn2(self.conv2(x)))
        return self.fc(self.drop(F.adaptive_avg_pool2d(x, 1).flatten(1)))


def images(count=3, rows=4, channels=3, side=8):
    return [torch.randn(rows, channels, side, side) for _ in range(count)]


def calibrated(model=None, data=None, **options):
    return bt.quantize(
        Net() if model is None else model, data or images(), effort="fast", **options
    )


def sqnr(reference, other):
    reference, other = reference.detach().double(), other.detach().double()
    return float(10 * torch.log10(reference.square().sum() / (reference - other).square().sum()))


def run_file(path, *inputs):
    """The outputs under ONNX Runtime's default options, with no bittrue code involved."""
    session = ort.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    if session.get_inputs()[0].shape[:1] == [1] and len(inputs[0]) > 1:  # it takes one sample
        rows = [run_file(path, *row) for row in zip(*(x.split(1) for x in inputs), strict=True)]
        return list(map(torch.cat, zip(*rows, strict=True)))
    feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


def run_file_on(cpu, path, *inputs):
    arrays = other_cpus.run_on(cpu, path, *(x.numpy() for x in inputs))
    return [torch.from_numpy(y) for y in arrays]


def verified(qmodel, data):
    """The CPUs named in $OTHER_CPUS must also give this one's bits, for any all-integer file."""
    with tempfile.TemporaryDirectory() as folder:
        path = bt.export(qmodel, Path(folder) / "model.onnx")
        result = bt.verify(qmodel, path, data)
        qmodel = unwrap(qmodel, "verified")
        integer = set(result.float_ops) <= _SAME_ON_EVERY_CPU and result.exact
        for cpu in os.environ.get("OTHER_CPUS", "").split() if qmodel.target.portable else ():
            for batch in data if integer and isinstance(data, list) else ():
                inputs = call_for(qmodel.simulation.example, batch, "").to("cpu").tensors
                here, there = run_file(path, *inputs), run_file_on(cpu, path, *inputs)
                assert all(map(torch.equal, here, there)), f"{cpu} gives other values"
        return result


def is_near(result, steps=2, in_float=False):
    """Exact, or shown to differ by rounding alone, and then by at most so many steps."""
    rounding = result.float_rounding_only if in_float else result.rounding_only
    return result.exact or (rounding and result.max_steps <= steps)


def assert_exact(qmodel, data, float_ops=()):
    result = verified(qmodel, data)
    assert result.exact, result
    assert set(result.float_ops) <= set(float_ops), result


def state_of(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


def same_state(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def train_steps(qmodel, optimizer, data):
    losses = []
    for x in data:
        optimizer.zero_grad()
        loss = (qmodel(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def run_python(*arguments, cwd=None):
    """A new process that can import this module. Returns what it printed."""
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_script(folder, source):
    (folder / "script.py").write_text(textwrap.dedent(source))
    return run_python("script.py", cwd=folder)


def pretrained(load, name, **options):
    try:
        return load(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
