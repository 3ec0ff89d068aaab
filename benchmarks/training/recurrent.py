"""Recurrent networks

Two-layer networks of width 128, the LSTM bidirectional, learn spoken digits from 32 frames of band
energies. Scores are the files' on the 300 test recordings, and each file is checked to be exact at
320 frames. The last columns give a QAT step's time over the float step's, written as a Python loop
and as the built-in module.
"""

import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import bittrue as bt
from benchmarks.common.outputs import through_file, top1

FRAMES, BANDS, WIDTH, BATCH = 32, 32, 128, 50


def features(samples):
    """Log energies in bands that widen with frequency, stretched to a fixed number of frames."""
    window = torch.hann_window(256)
    power = torch.stft(torch.tensor(samples) / 32768, 256, 80, window=window, return_complex=True)
    centres = 129 * (torch.linspace(0, 2, BANDS + 2).exp() - 1) / (np.exp(2) - 1)
    low, middle, high, bins = (
        centres[:-2, None],
        centres[1:-1, None],
        centres[2:, None],
        torch.arange(129),
    )
    filters = torch.minimum((bins - low) / (middle - low), (high - bins) / (high - middle))
    bands = (filters.clamp(min=0) @ power.abs().square() + 1e-6).log()
    return F.interpolate((bands - bands.mean())[None] / 4, FRAMES, mode="linear")[0].T


class Recognizer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        both = kind is nn.LSTM
        self.rnn = kind(BANDS, WIDTH, 2, batch_first=True, bidirectional=both)
        self.head = nn.Linear(WIDTH * (1 + both), 10)

    def forward(self, x):
        return self.head(self.rnn(x)[0].mean(1))


def as_loop(model, x):
    """The same float recurrence in Python, with the input products taken out of the loop."""
    rnn, x = model.rnn, x.transpose(0, 1)
    for layer in range(2):
        outputs = []
        for suffix in (f"l{layer}", f"l{layer}_reverse")[: 1 + rnn.bidirectional]:
            w, r, b, rb = (
                getattr(rnn, f"{n}_{suffix}")
                for n in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            order, states = slice(None, None, -1 if "reverse" in suffix else 1), []
            h = c = x.new_zeros(x.shape[1], WIDTH)
            for gates in F.linear(x, w, b).unbind()[order]:
                if rnn.mode == "LSTM":
                    i, f, g, o = (gates + F.linear(h, r, rb)).chunk(4, 1)
                    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                    h = o.sigmoid() * c.tanh()
                else:
                    (xr, xz, xn), (hr, hz, hn) = gates.chunk(3, 1), F.linear(h, r, rb).chunk(3, 1)
                    new = (xn + (xr + hr).sigmoid() * hn).tanh()
                    h = new + (xz + hz).sigmoid() * (h - new)
                states.append(h)
            outputs.append(torch.stack(states[order]))
        x = torch.cat(outputs, 2)
    return model.head(x.mean(0))


def train(model, x, y, epochs, rate):
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * len(x) // BATCH)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model.train()(x[rows]), y[rows]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    return model.eval()


def step_costs(model, qmodel, x, y):
    """A QAT step over the loop's, and over the built-in module's."""
    runs = [(qmodel.train(), qmodel), (lambda x: as_loop(model, x), model), (model.train(), model)]
    torch.testing.assert_close(as_loop(model, x), model(x), atol=1e-3, rtol=1e-3)
    optimizers, times = [torch.optim.AdamW(m.parameters(), 0.0) for _, m in runs], [[], [], []]
    for _ in range(20):
        for (run, _), optimizer, taken in zip(runs, optimizers, times, strict=True):
            start = time.perf_counter()
            optimizer.zero_grad()
            F.cross_entropy(run(x), y).backward()
            optimizer.step()
            taken.append(time.perf_counter() - start)
    ours, loop, fused = map(statistics.median, times)
    return ours / loop, ours / fused


def measured(run, kind):
    file = np.load(run.data / "spoken-digits.npz")
    x = torch.stack(list(map(features, np.split(file["samples"], file["lengths"].cumsum()[:-1]))))
    y, test = torch.tensor(file["digit"]).long(), torch.tensor(file["take"] < 5)
    model = train(Recognizer(getattr(nn, kind)), x[~test], y[~test], 6, 5e-3)
    calibration = x[~test][torch.randperm(2700)[:256]].split(32)
    four = bt.quantize(model, calibration, effort="fast", weight_bits=4)
    scores = [top1(model(x[test]), y[test])]
    for qmodel in bt.quantize(model, calibration), train(four, x[~test], y[~test], 1, 3e-4):
        path = bt.export(qmodel, run.folder("files", kind) / "model.onnx")
        assert bt.verify(qmodel, path, x[test].view(-1, 10 * FRAMES, BANDS)).exact
        scores.append(top1(*through_file(path, [x[test]]), y[test]))
    costs = step_costs(model, four, x[:BATCH], y[:BATCH])
    return kind, *(f"{score:.1f}" for score in scores), *(f"{cost:.2f}" for cost in costs)


def rows(run):
    yield "Model", "Float", "8 bits", "4-bit weights, after QAT", "Step over a loop", "Over `nn`"
    yield from run.each(measured, ["LSTM", "GRU"]).values()
