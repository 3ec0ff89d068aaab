"""A bidirectional LSTM and a GRU on the Free Spoken Digit Dataset.

python benchmarks/recurrent.py SPOKEN_DIGITS_NPZ
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from imagenet import run_file, top1
from torch import nn

import bittrue as bt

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    file = np.load(parser.parse_args().recordings)
    x = torch.stack(list(map(features, np.split(file["samples"], file["lengths"].cumsum()[:-1]))))
    y, test = torch.tensor(file["digit"]).long(), torch.tensor(file["take"] < 5)
    print(
        "| Model | Float | 8-bit | Size | 4-bit weights, QAT | Exact at 320 frames | Step, over a "
        "loop | Over `nn` |"
    )
    print("|---" * 8 + "|")
    for kind in (nn.LSTM, nn.GRU):
        torch.manual_seed(0)
        model = train(Recognizer(kind), x[~test], y[~test], 6, 5e-3)
        calibration = x[~test][torch.randperm(2700)[:256]].split(32)
        eight = bt.quantize(model, calibration)
        four = bt.quantize(model, calibration, effort="fast", weight_bits=4)
        train(four, x[~test], y[~test], 1, 3e-4)
        with tempfile.TemporaryDirectory() as folder:
            paths = [bt.export(q, Path(folder) / f"{i}.onnx") for i, q in enumerate((eight, four))]
            scores = [top1(run_file(path, x[test])[0], y[test]) for path in paths]
            long = x[test].view(-1, 10 * FRAMES, BANDS)
            exact = all(
                bt.verify(q, path, long).exact for q, path in zip((eight, four), paths, strict=True)
            )
            size = paths[0].stat().st_size / sum(4 * p.numel() for p in model.parameters())
        reference = top1(model(x[test]), y[test])
        costs = step_costs(model, four, x[:BATCH], y[:BATCH])
        print(
            f"| {kind.__name__} | {reference:.1f} | {scores[0]:.1f} | {size:.1%} | {scores[1]:.1f} "
            f"| {exact} | {costs[0]:.2f} | {costs[1]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
