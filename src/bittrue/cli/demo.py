"""`bittrue demo`: the whole job on data that scikit-learn ships."""

from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from bittrue.cli.job import run_job
from bittrue.runtimes.onnx_runtime import Session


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

    code = run_job(model, images[train][:256].split(32), out)
    deployed = torch.from_numpy(Session(out / "model.onnx").run([images[test].numpy()])[0])
    float_score, file_score = (
        (y.argmax(1) == labels[test]).float().mean() for y in (model(images[test]), deployed)
    )
    print(
        f"Accuracy on {len(deployed)} other digits: float {float_score:.1%}, exported file {file_score:.1%}"
    )
    return code
