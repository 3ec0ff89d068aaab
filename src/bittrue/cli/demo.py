"""`bittrue demo`: the whole job on data that scikit-learn ships."""

from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import bittrue as bt
from bittrue.algorithms.samples import collect
from bittrue.analysis.diagnosis import diagnose
from bittrue.analysis.verdict import judge_file
from bittrue.reporting.text import verdict_rows
from bittrue.terminal import table


class DigitNet(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()
        )
        self.block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.head = nn.Linear(width * 16, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = F.relu(x + self.block(x))
        return self.head(F.max_pool2d(x, 2).flatten(1))


def run_demo(out: Path) -> int:
    torch.manual_seed(0)
    pixels, classes = load_digits(return_X_y=True)
    order = torch.randperm(len(classes))
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8)[order] / 16
    labels, train, test = torch.tensor(classes)[order], slice(0, 1300), slice(1300, None)

    print("Training on 1,300 handwritten digits...")
    model = DigitNet()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(8):
        for rows in torch.randperm(1300).split(50):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    model.eval()

    qmodel, others = bt.quantize(model, images[train][:256].split(32)), images[test].split(100)
    path = bt.export(qmodel, out / "model.onnx")
    verdict = judge_file(qmodel, path, others, "digits that it has not seen", labels[test])
    report = diagnose(qmodel, collect(qmodel, others[:1], None), verdict).to_html(
        out / "report.html"
    )
    print(table([("model", path), ("report", report), *verdict_rows(verdict)]))
    return int(not verdict.exact)
