"""A long recurrence is one time step in a loop, in a microcontroller's file."""

import pytest
import safetensors.torch
import torch
from support import TESTS
from torch import nn

import bittrue as bt

pytest.importorskip("tflite_micro")
from bittrue.backends.litert import arena, flatbuffer


class Sequence(nn.Module):
    def __init__(self, kind, pick=lambda y: y, **options):
        super().__init__()
        self.rnn, self.pick = kind(4, 8, batch_first=True, **options), pick
        self.head = nn.Linear(8 * (1 + self.rnn.bidirectional), 3)

    def forward(self, x):
        return self.head(self.pick(self.rnn(x)[0]))


class Cells(nn.Module):
    """Two layers and a head in one Python loop."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.LSTMCell(4, 8), nn.GRUCell(8, 6), nn.Linear(6, 3)

    def forward(self, x):
        first, second, results = None, None, []
        for frame in x.unbind(1):
            first = self.first(frame, first)
            second = self.second(first[0], second)
            results.append(self.head(second))
        return torch.stack(results, 1)


class Tapped(Cells):
    """It reads one step in the middle."""

    def forward(self, x):
        states = [None]
        for frame in x.unbind(1):
            states.append(self.first(frame, states[-1]))
        return states[-1][0] + states[len(states) // 2][1]


MODELS = {
    "last step": lambda: Sequence(nn.LSTM, lambda y: y[:, -1]),
    "every step": lambda: Sequence(nn.GRU),
    "both ways": lambda: Sequence(nn.LSTM, lambda y: y.mean(1), bidirectional=True),
    "two layers": lambda: Sequence(nn.RNN, num_layers=2),
    "cells": Cells,
}


def quantized(make, steps, effort="fast", **options):
    torch.manual_seed(0)
    model, data = make().eval(), [torch.randn(8, steps, 4) for _ in range(3)]
    return bt.quantize(model, data, target="litert-micro", effort=effort, **options), data


def exported(qmodel, data, path, **options):
    """The number of operators in an exact file."""
    assert bt.verify(qmodel, bt.export(qmodel, path, **options), data).exact
    return sum(len(graph.operators) for graph in flatbuffer.unpacked(path).subgraphs)


@pytest.mark.parametrize("name", MODELS)
def test_a_longer_sequence_takes_no_more_operators(name, tmp_path):
    short, long = (exported(*quantized(MODELS[name], n), tmp_path / "m.tflite") for n in (9, 24))
    assert long <= short


@pytest.mark.parametrize(
    "options",
    [{"activation_bits": 16}, {"effort": "default", "weight_bits": 4}, {"effort": "best"}],
)
def test_widths_and_methods_keep_the_loop(options, tmp_path):
    qmodel, data = quantized(MODELS["every step"], 12, **options)
    assert exported(qmodel, data, tmp_path / "m.tflite", io="integer") < 100


def test_training_and_a_checkpoint_keep_the_loop(tmp_path):
    qmodel, data = quantized(make := MODELS["every step"], 12)
    optimizer = torch.optim.Adam(qmodel.parameters(), 1e-2)
    for x in data:
        optimizer.zero_grad()
        qmodel.train()(x).square().mean().backward()
        optimizer.step()
    bt.save(qmodel.eval(), tmp_path / "m.safetensors")
    loaded = bt.load(tmp_path / "m.safetensors", make())
    assert torch.equal(loaded(data[0]), qmodel(data[0]))
    assert exported(loaded, data, tmp_path / "m.tflite") < 100


def test_a_batch_loops_too(tmp_path):
    qmodel, data = quantized(MODELS["both ways"], 12)
    assert exported(qmodel, data, tmp_path / "m.tflite", batch_size=2) < 200


def test_a_step_that_is_read_elsewhere_stays_exact(tmp_path):
    exported(*quantized(Tapped, 16), tmp_path / "m.tflite")


def test_the_header_has_the_loops_operators_and_room(tmp_path):
    qmodel, data = quantized(MODELS["every step"], 40)
    exported(qmodel, data, path := tmp_path / "m.tflite", io="integer", c_source=True)
    header = path.with_suffix(".h").read_text()
    assert all(f"Add{name}(" in header for name in ("While", "Less", "Slice", "DynamicUpdateSlice"))
    # The sequence of results is held four times.
    assert max(size for _, size in arena.in_use_by_layer(path)) > 4 * 36 * 8
    assert path.stat().st_size < 24_000


def test_a_file_with_a_loop_reads_back(tmp_path):
    qmodel, data = quantized(MODELS["every step"], 12)
    model = bt.from_tflite(bt.export(qmodel, tmp_path / "m.tflite"))
    torch.testing.assert_close(model(data[0]), qmodel(data[0]), atol=0.05, rtol=0)


def test_a_version_10_checkpoint_opens_whole():
    """Its time steps repeat."""
    qmodel = bt.load(TESTS / "data/checkpoint-v10.safetensors", Sequence(nn.RNN))
    recorded = safetensors.torch.load_file(TESTS / "data/checkpoint-v10-outputs.safetensors")
    assert torch.equal(qmodel(recorded["x"]), recorded["y"])
    assert any(step.repeats for step in qmodel.plan.steps)
