"""`bittrue demo`: the whole job on digits that it draws itself."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

import bittrue as bt
from bittrue.analysis.diagnosis import diagnose
from bittrue.analysis.verdict import judge_file
from bittrue.cli import folder
from bittrue.exporting.earlier_files import entries_of_export
from bittrue.files import all_or_nothing
from bittrue.methods.samples import collect
from bittrue.reporting.text import verdict_rows
from bittrue.terminal import table


class DigitNet(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()
        )
        self.block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.head = nn.Linear(width * 36, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = F.relu(x + self.block(x))
        return self.head(F.max_pool2d(x, 2).flatten(1))


def _drawn(labels: Tensor) -> Tensor:
    """A 12x12 image of each digit, tilted, stretched and moved at random, with noise."""
    glyphs = []
    for digit in "0123456789":
        image = Image.new("L", (24, 24))
        ImageDraw.Draw(image).text((12, 12), digit, 255, ImageFont.load_default(22), "mm")
        glyphs.append(np.array(image, np.float32) / 255)
    upright = torch.from_numpy(np.stack(glyphs))[labels, None]
    warps = torch.eye(2, 3) + 0.14 * torch.randn(len(labels), 2, 3)
    grid = F.affine_grid(warps, list(upright.shape), align_corners=False)
    images = F.avg_pool2d(F.grid_sample(upright, grid, align_corners=False), 2)
    return images + 0.05 * torch.randn_like(images)


def run_demo(out: Path) -> int:
    torch.manual_seed(0)
    labels, train, test = torch.randint(10, (1800,)), slice(0, 1300), slice(1300, None)
    images = _drawn(labels)

    print("Training on 1,300 drawings of digits...")
    model = DigitNet()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(8):
        for rows in torch.randperm(1300).split(50):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    model.eval()

    qmodel, others = bt.quantize(model, images[train][:256].split(32)), images[test].split(100)
    path, what = folder.model_in(out, qmodel.target), "digits that it has not seen"
    with all_or_nothing(folder=out) as writes:
        writes.supersede([*[path] * bool(entries_of_export(path)), *folder.unsealed_report(out)])
        verdict = judge_file(
            qmodel, writes.waiting[bt.export(qmodel, path)], others, what, labels[test]
        )
        analysis = diagnose(qmodel, collect(qmodel, others[:1], None), verdict)
        report = analysis.to_html(out / folder.REPORT)
    print(table([("model", path), ("report", report), *verdict_rows(verdict)]))
    return int(not verdict.exact)
