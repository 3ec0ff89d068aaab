import sys

import numpy as np
import pytest
import torch
from PIL import Image

from bittrue.cli import main

MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In a folder with a classifier of colours, its weights, and images in class folders."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(MODEL)
    state = {"module.0.weight": torch.eye(3).view(3, 3, 1, 1), "module.0.bias": torch.zeros(3)}
    torch.save({"epoch": 3, "state_dict": state}, "weights.pt")
    generator = np.random.default_rng(0)
    for channel, name in enumerate(["a red", "b grün", "c blue"]):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(8):
            pixels = generator.integers(0, 100, (10 + index, 12, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(tmp_path / "data" / name / f"{name[0]}{index}.PNG")
    (tmp_path / "data/.DS_Store").write_bytes(b"\0")

    def command(line):
        monkeypatch.setattr(sys, "argv", ["bittrue", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return stop.value.code, printed.out, printed.err

    return command
