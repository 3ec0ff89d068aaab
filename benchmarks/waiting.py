"""How long a user waits: for the default `quantize`, and for the command to say anything.

python benchmarks/waiting.py IMAGES
"""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from imagenet import load_images, load_model
from speed import ratios

import bittrue as bt

COMMANDS = (
    "--help",
    "targets",
    "quantize timm:resnet18 --data . --efort fast",
    "quantize timm:resnet18 --data nowhere",
    "quantize timm:resnet18 --data . --target onxruntime",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/")
    model, normalization = load_model("resnet18")
    batches = load_images(parser.parse_args().images / "calibration", normalization)[0].split(25)

    def start(*arguments):
        return partial(subprocess.run, [sys.executable, *arguments], capture_output=True)

    jobs = {command: start("-m", "bittrue", *command.split()) for command in COMMANDS}
    for command, ratio in ratios(jobs | {"import torch": start("-c", "import torch")}, 5).items():
        print(f"| `{command}`, over `--help` | {ratio:.1f} |")
    passes = {
        "float": torch.no_grad()(lambda: [model(x) for x in batches]),
        "quantize": lambda: bt.quantize(model, batches),
    }
    print(f"| Default `quantize`, in float passes | {ratios(passes, 2, 0)['quantize']:.1f} |")


if __name__ == "__main__":
    main()
