"""Finding images in a folder, and turning each into a model's input."""

import os
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from bittrue.errors import QuantizationError, first_line

MAX_PIXELS = 80_000_000
SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".avif",
}  # fmt: skip
Picture = Path | Image.Image
_GREY, _DARK = 114, 65
_MOST_OWN_PIXELS = 4_000_000
_NO_DATA = ".", "__MACOSX", "lost+found"


@dataclass(frozen=True)
class Preprocessing:
    channels: int = 3
    size: tuple[int, int] | None = None
    crop_share: float = 1.0
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    keeps_aspect: bool = True
    guessed: bool = False  # nothing has said what range of pixels the model takes
    letterbox: Literal["centre", "corner"] | None = None  # where the whole image lies on grey
    bgr: bool = False
    own_size: bool = False  # no size is set, and each image is taken as it is

    def overridden(
        self,
        size: int | Sequence[int] | None,
        mean: Sequence[float] | None,
        std: Sequence[float] | None,
    ) -> "Preprocessing":
        for name, numbers in (("mean", mean), ("std", std)):
            if numbers is not None and len(numbers) not in (1, self.channels):
                raise QuantizationError(
                    f"{name} has {len(numbers)} numbers, and the model reads {self.channels} "
                    "channels. Give one number, or one for each."
                )
        shape: Any = (size, size) if isinstance(size, int) else tuple(size) if size else self.size
        known = replace(self, size=shape, guessed=self.guessed and not (mean or std))
        return replace(known, mean=mean or self.mean, std=std or self.std)

    def _place(self, width: int, height: int) -> tuple[int, int, int, int]:
        assert self.size is not None
        high, wide = self.size
        if self.letterbox:
            zoom = min(high / height, wide / width)
            scaled = max(round(width * zoom), 1), max(round(height * zoom), 1)
            share = 0.5 * (self.letterbox == "centre")
            return int((wide - scaled[0]) * share), int((high - scaled[1]) * share), *scaled
        zoom = max(high // self.crop_share / height, wide // self.crop_share / width)
        scaled = max(int(width * zoom + 1e-6), wide), max(int(height * zoom + 1e-6), high)
        if not self.keeps_aspect:
            scaled = round(wide / self.crop_share), round(high / self.crop_share)
        return -round((scaled[0] - wide) / 2), -round((scaled[1] - high) / 2), *scaled

    def place_of(self, path: Path) -> tuple[int, int, int, int]:
        """Where the whole image lies in the input: left, top, width and height."""
        return self._place(*_open(path, "L").size)

    def is_like(self, other: "Preprocessing") -> bool:
        def plain(x: Preprocessing) -> Preprocessing:
            numbers: Any = {"mean": list(x.mean), "std": list(x.std)}
            return replace(x, interpolation=x.interpolation.lower(), **numbers)

        return plain(self) == plain(other)

    def opened(self, path: Picture) -> Image.Image:
        mode = "L" if self.channels == 1 else "RGB"
        return _open(path, mode) if isinstance(path, Path) else path.convert(mode)

    def fitted(self, path: Picture) -> Image.Image:
        image = self.opened(path)
        if self.size is None:
            if image.width * image.height > _MOST_OWN_PIXELS * (1 if self.own_size else 16):
                raise QuantizationError(
                    f"The image {str(path)!r} is too large to be run at its own size. Give --size."
                )
            return image
        size, resample = self.size[::-1], Image.Resampling[self.interpolation.upper()]
        if self.keeps_aspect and not self.letterbox and is_strip(image):
            return ImageOps.fit(image, size, resample)
        left, top, width, height = self._place(*image.size)
        canvas = Image.new(image.mode, size, (_GREY,) * len(image.mode))
        canvas.paste(image.resize((width, height), resample), (left, top))
        return canvas

    def __call__(self, path: Picture) -> Tensor:
        image = self.fitted(path)
        pixels = torch.from_numpy(np.array(image, np.float32)).view(*image.size[::-1], -1) / 255
        pixels = pixels.flip(2) if self.bgr else pixels
        return ((pixels - torch.tensor(self.mean)) / torch.tensor(self.std)).permute(2, 0, 1)


def is_strip(image: Image.Image) -> bool:
    """Enlarging all of a thin one would take gigabytes."""
    return max(image.size) > 16 * min(image.size)


def require_full_range(files: Sequence[Path]) -> None:
    """A file does not say that it uses only 12 of its 16 bits, and one dark image is no sign."""
    for file in files:
        with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            with warnings.catch_warnings(action="ignore"), Image.open(file) as image:
                is_deep = image.mode.startswith("I") or ";16" in str(image.tile)
            if is_deep and np.asarray(_open(file, "RGB")).max() < _DARK:
                continue
        return
    raise QuantizationError(
        f"The image {str(files[0])!r} has 16 or 32 bits and is nearly black, as are the others "
        "that were tried, so its pixels probably fill only 8 to 14 bits. Scale them to 0 to 65535 "
        "or to 8 bits, or give ready inputs as a .npy file."
    )


def _open(path: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS // 10**6} million pixels")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8 instead of scaling
                if (deep := np.asarray(image)).min() < 0 or deep.max() >= 2**16:
                    raise ValueError("its pixels are 32-bit numbers of unknown range")
                image = Image.fromarray((deep / 257).round().astype(np.uint8))
            if image.mode == "F":
                raise ValueError("its pixels are floats of unknown range")
            if image.has_transparency_data:  # the colour under a clear pixel is mostly black
                paper = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(paper, image.convert("RGBA"))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise QuantizationError(
            f"The image {str(path)!r} cannot be read ({first_line(error)}). Remove or replace it."
        ) from error


def find(root: Path, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """Such files at any depth, in sorted order, leaving out hidden files and folders."""

    def refuse(error: OSError) -> None:
        raise QuantizationError(
            f"The folder {error.filename!r} cannot be read ({error.strerror}), so its files "
            "would be missing. Make it readable, or move it out of the data."
        ) from error

    files, visited = [], set()
    for folder, inner, names in os.walk(root, onerror=refuse, followlinks=True):
        if Path(folder).resolve() in visited:  # a link that leads back
            inner.clear()
            continue
        visited.add(Path(folder).resolve())
        inner[:] = sorted(name for name in inner if not name.startswith(_NO_DATA))
        for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if file.suffix.lower() in suffixes:
                files.append(file)
            elif not file.suffix:  # a link to a folder that is out of reach passes for a file
                try:
                    file.stat()
                except OSError as error:
                    refuse(error)
    return files
