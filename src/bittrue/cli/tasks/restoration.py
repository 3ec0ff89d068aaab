"""PSNR, for a model that makes a picture of a picture."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from bittrue.cli import images
from bittrue.cli.data import Samples
from bittrue.cli.tasks.base import Task, picture
from bittrue.errors import QuantizationError, and_more

# What tells the two pictures of a pair apart, in the usual data sets.
_ROLE = re.compile(r"(?<![a-z])(low|high|lr|hr|lq|hq|gt|noisy|clean|input|target|x\d)(?![a-z\d])")
_MOST_DB = 100.0


def references(folder: Path, names: Sequence[str]) -> list[Path]:
    """Each sample's true picture: the one of its name, or of its name but for a word like LR."""

    def keys(name: str) -> list[str]:
        stem = str(PurePosixPath(name).with_suffix("")).casefold()
        return [stem, "".join(filter(str.isalnum, _ROLE.sub("", stem)))]

    known: dict[tuple[int, str], list[Path]] = defaultdict(list)
    for file in images.find(folder):
        for key in enumerate(keys(file.relative_to(folder).as_posix())):
            known[key].append(file)
    found = {n: next(filter(None, map(known.get, enumerate(keys(n)))), []) for n in names}
    if unclear := [name for name, files in found.items() if len(files) != 1]:
        fault = "several pictures" if found[unclear[0]] else "no picture"
        raise QuantizationError(
            f"--labels {str(folder)!r} has {fault} for {and_more(unclear)}. Give each true "
            "picture the name of its sample."
        )
    return [files[0] for files in found.values()]


class Restoration(Task):
    """The output is taken to be normalized as the input is, and is rounded to bytes."""

    metric = "PSNR"

    def __init__(
        self, samples: Samples, preprocessing: images.Preprocessing, folder: Path | None
    ) -> None:
        self._preprocessing, self.is_labelled = preprocessing, folder is not None
        self._truth = references(folder, samples.names) if folder else []

    def _bytes(self, y: Tensor) -> Tensor:
        """(height, width, channels)"""
        y = y.float() if y.shape[2] in (1, 3) and y.shape[0] > 3 else y.float().permute(1, 2, 0)
        own = self._preprocessing
        pixels = (y * torch.tensor(own.std) + torch.tensor(own.mean)).nan_to_num(0) * 255
        return (pixels.flip(2) if own.bgr else pixels).round().clamp(0, 255)

    def result(self, row: int, outputs: list[Tensor]) -> float:
        y, file = self._bytes(outputs[0]), self._truth[row]
        size: Any = self._preprocessing.size and tuple(y.shape[:2])
        plain = replace(
            self._preprocessing, size=size, mean=(0.0,), std=(1.0,), bgr=False, own_size=False
        )
        truth = (plain(file) * 255).round().permute(1, 2, 0)
        if truth.shape != y.shape:
            raise QuantizationError(
                f"The picture {str(file)!r} is {truth.shape[0]}x{truth.shape[1]}, and the model's "
                f"is {y.shape[0]}x{y.shape[1]}. Give pictures of the model's size, or --size."
            )
        error = float((y - truth).square().mean())
        return min(10 * math.log10(255**2 / error), _MOST_DB) if error else _MOST_DB

    def value(self, results: dict[int, Any]) -> float:
        return statistics.fmean(results.values())

    def shown(self, row: int, outputs: list[Tensor]) -> str:
        return picture(Image.fromarray(self._bytes(outputs[0]).byte().squeeze(2).numpy()))
