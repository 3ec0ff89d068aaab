"""Calibration data from a folder of images or a NumPy file."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from bittrue.errors import QuantizationError, first_line

MAX_PIXELS = 80_000_000
_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
}


@dataclass(frozen=True)
class Preprocessing:
    channels: int = 3
    size: tuple[int, int] | None = None
    crop_share: float = 1.0
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)

    def overridden(self, size: int | None, mean: str | None, std: str | None) -> "Preprocessing":
        return replace(
            self,
            size=(size, size) if size else self.size,
            mean=self._numbers("--mean", mean) if mean else self.mean,
            std=self._numbers("--std", std) if std else self.std,
        )

    def _numbers(self, flag: str, text: str) -> list[float]:
        try:
            numbers = [float(part) for part in text.replace(",", " ").split()]
        except ValueError:
            numbers = []
        sound = all(math.isfinite(n) and (n > 0 or flag == "--mean") for n in numbers)
        if len(numbers) not in (1, self.channels) or not sound:
            raise QuantizationError(
                f"{flag} {text!r} is not usable. Give one number, or {self.channels} with commas between."
            )
        return numbers

    def __call__(self, path: Path) -> Tensor:
        assert self.size is not None
        image, (height, width) = _open(path, "L" if self.channels == 1 else "RGB"), self.size
        zoom = max(height // self.crop_share / image.height, width // self.crop_share / image.width)
        resample = Image.Resampling[self.interpolation.upper()]
        if max(image.size) > 16 * min(image.size):  # enlarging all of a thin strip takes gigabytes
            image = ImageOps.fit(image, (width, height), resample)
        else:
            scaled = (
                max(int(image.width * zoom + 1e-6), width),
                max(int(image.height * zoom + 1e-6), height),
            )
            left, top = round((scaled[0] - width) / 2), round((scaled[1] - height) / 2)
            image = image.resize(scaled, resample).crop((left, top, left + width, top + height))
        pixels = torch.from_numpy(np.array(image, np.float32)).view(height, width, -1) / 255
        return ((pixels - torch.tensor(self.mean)) / torch.tensor(self.std)).permute(2, 0, 1)


def _open(path: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS // 10**6} million pixels")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8 instead of scaling
                image = Image.fromarray(
                    (np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8)
                )
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise QuantizationError(
            f"The image {str(path)!r} cannot be read ({first_line(error)}). Remove or replace it."
        ) from error


@dataclass(frozen=True)
class ImageBatches:
    """Read afresh on each pass, so that memory does not grow with the folder."""

    files: list[Path]
    preprocessing: Preprocessing
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.files) / self.batch_size)

    def __iter__(self) -> Iterator[Tensor]:
        # Each batch takes from all over the folder, which is often sorted by class.
        for start in range(len(self)):
            yield torch.stack([self.preprocessing(file) for file in self.files[start :: len(self)]])


def _spread(total: int, most: int) -> list[int]:
    return [i * total // min(total, most) for i in range(min(total, most))]


def load_batches(
    path: Path, preprocessing: Preprocessing, samples: int, batch_size: int
) -> ImageBatches | list[Tensor]:
    if path.is_file():
        return list(_read_array(path, samples).split(batch_size))
    files, visited = [], set()
    for folder, inner, names in os.walk(path, followlinks=True):
        fresh = Path(folder).resolve() not in visited
        visited.add(Path(folder).resolve())
        inner[:] = sorted(
            name for name in inner if fresh and not name.startswith((".", "__MACOSX"))
        )
        files += [
            Path(folder, n)
            for n in sorted(names)
            if fresh and n[0] != "." and Path(n).suffix.lower() in _SUFFIXES
        ]
    if not files:
        raise QuantizationError(
            f"--data {str(path)!r} holds no image ({', '.join(sorted(_SUFFIXES))}). Check the folder."
        )
    if preprocessing.size is None or preprocessing.channels not in (1, 3):
        raise QuantizationError(
            "The model does not say how to prepare images. Give --size, and --mean and --std if it "
            "needs them; or give ready inputs as a .npy file. Images need 1 or 3 channels."
        )
    return ImageBatches([files[i] for i in _spread(len(files), samples)], preprocessing, batch_size)


def _read_array(path: Path, samples: int) -> Tensor:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(array, np.ndarray):
            if len(array.files) != 1:
                raise ValueError(f"it holds the arrays {', '.join(array.files)}, not just one")
            array = array[array.files[0]]
        if array.dtype.kind != "f" or array.ndim < 2 or not len(array):
            raise ValueError(f"it holds {array.dtype} of shape {array.shape}")
        return torch.from_numpy(array[_spread(len(array), samples)].astype(np.float32))
    except Exception as error:
        raise QuantizationError(
            f"--data {str(path)!r} is not usable ({first_line(error)}). Give a folder of images, or "
            "one float array of preprocessed inputs with the samples along its first axis."
        ) from error
