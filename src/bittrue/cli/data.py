"""Samples as people keep them: a folder of images or recordings, NumPy arrays, or lines of text."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from bittrue.capture.seq2seq import is_seq2seq
from bittrue.cli import images, language, speech
from bittrue.cli.arrays import read_arrays
from bittrue.cli.models import Source
from bittrue.cli.texts import read_texts
from bittrue.errors import QuantizationError, QuantizationWarning, and_more

_MAX_TOKENS = 512
_UNREADABLE, _UNSEEN = {".m4a", ".aac", ".wma"}, {".heic", ".heif", ".jxl"}
_TRIED = 8  # images whose range is looked at


@dataclass(frozen=True)
class Samples:
    """Iterating gives batches. They are read afresh, so memory does not grow with the data."""

    names: Sequence[str]  # of all the samples: relative paths, texts, or row numbers
    read: Callable[[Sequence[int]], Any]
    kind: str  # "images", "speech", "arrays" or "text"
    rows: Sequence[int]  # the samples in use, in the order of the batches
    batch_size: int
    labels: Sequence[str] | None = None  # those that the file itself holds
    root: Path | None = None  # the folder of the images or recordings

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self.rows), self.batch_size):
            yield self.read(self.rows[start : start + self.batch_size])

    def spread(self, most: int) -> "Samples":
        """Evenly spaced samples, mixed so that each batch draws on all of a sorted folder."""
        total, count = len(self.rows), min(len(self.rows), most)
        rows = [self.rows[i * total // count] for i in range(count)]
        step = math.ceil(count / self.batch_size)
        return replace(self, rows=[row for start in range(step) for row in rows[start::step]])

    def without(self, other: "Samples") -> "Samples":
        return replace(self, rows=sorted(set(self.rows) - set(other.rows)))


def load_samples(path: Path, source: Source, batch_size: int, flag: str = "--data") -> Samples:
    place, labels, root = f"{flag} {str(path)!r}", None, None
    if path.is_dir() or path.suffix.lower() in images.SUFFIXES | speech.SUFFIXES:
        root = path if path.is_dir() else path.parent
        heard = source.extractor is not None or path.suffix.lower() in speech.SUFFIXES
        kind, find = ("speech", _recordings) if heard else ("images", _images)
        names, read = find(path, root, source, place)
    elif path.suffix.lower() in (".npy", ".npz"):
        arrays = read_arrays(path, source.model, place)
        kind, names, labels = "arrays", list(map(str, range(arrays.count))), arrays.labels
        read = arrays.read
        if (pixels := arrays.pixels) is not None:
            kind, read = "images", _prepared(source, lambda row: Image.fromarray(pixels[row]))
    else:
        kind, (names, read, labels) = "text", _texts(path, source, place)
    return Samples(names, read, kind, range(len(names)), batch_size, labels, root)


def _images(
    path: Path, root: Path, source: Source, place: str
) -> tuple[list[str], Callable[..., Any]]:
    found = images.find(path, images.SUFFIXES | _UNSEEN) if path.is_dir() else [path]
    files = [file for file in found if file.suffix.lower() in images.SUFFIXES]
    if others := [file.name for file in found if file.suffix.lower() in _UNSEEN]:
        message = f"{place} has {and_more(others)} in HEIF or JPEG XL. Those are left out."
        warnings.warn(message, QuantizationWarning, stacklevel=1)
    if not files and images.find(path, speech.SUFFIXES):
        raise _no_extractor(place)
    if not files:
        raise QuantizationError(
            f"{place} holds no image ({', '.join(sorted(images.SUFFIXES))}). Check the folder."
        )
    if source.tokenizer is not None:
        raise QuantizationError(
            f"{place} holds images, and the model reads text. Give a text file."
        )
    if not (source.preprocessing.size or source.preprocessing.own_size):
        raise _no_recipe()
    images.require_full_range(files[:: math.ceil(len(files) / _TRIED)])
    names = [file.relative_to(root).as_posix() for file in files]
    return names, _prepared(source, files.__getitem__)


def _no_recipe() -> QuantizationError:
    return QuantizationError(
        "The model does not say how to prepare images. Give --size, --mean and --std; or "
        "give ready inputs as a .npy file. Images need 1 or 3 channels."
    )


def _prepared(source: Source, image_at: Callable[[int], Any]) -> Callable[..., Any]:
    if source.preprocessing.channels not in (1, 3):
        raise _no_recipe()
    return lambda rows: source.arrange(torch.stack([source.prepare(image_at(r)) for r in rows]))


def _no_extractor(place: str) -> QuantizationError:
    return QuantizationError(
        f"{place} holds recordings, and the model does not say how to prepare them. Give an hf: "
        "speech model, or ready inputs as a .npy file."
    )


def _recordings(
    path: Path, root: Path, source: Source, place: str
) -> tuple[list[str], Callable[..., Any]]:
    if source.extractor is None:
        raise _no_extractor(place)
    found = images.find(path, speech.SUFFIXES | _UNREADABLE) if path.is_dir() else [path]
    files = [file for file in found if file.suffix.lower() in speech.SUFFIXES]
    if not files:
        raise QuantizationError(
            f"{place} holds no .wav, .flac, .ogg or .mp3 file, and the model reads speech. Check "
            "the folder, or convert the recordings to WAV."
        )
    if others := len(found) - len(files):
        message = f"{place} has {others} recordings in AAC or WMA. They are left out."
        warnings.warn(message, QuantizationWarning, stacklevel=1)
    names = [file.relative_to(root).as_posix() for file in files]
    return names, lambda rows: speech.batch(
        [files[r] for r in rows], source.extractor, source.length
    )


def most_tokens(source: Source) -> int:
    if language.reads_running_text(source):
        return language.window(source)
    return source.length or min(source.tokenizer.model_max_length, _MAX_TOKENS)


def _texts(path: Path, source: Source, place: str) -> tuple[list[str], Callable[..., Any], Any]:
    """Their names, a function from rows to a batch, and any labels."""
    if (tokenizer := source.tokenizer) is None:
        raise QuantizationError(
            f"{place} is taken for text, and the model has no tokenizer. Give a folder of images "
            "or recordings, a .npy or .npz file, or a text model: an hf: one, or an ONNX file with "
            "its tokenizer's files beside it."
        )
    found, model = read_texts(path, place), source.model
    samples, labels = found.samples, found.labels
    if language.reads_running_text(source):
        return *language.windows([x for each in samples for x in each], source, place), None
    if samples[0][1:] and is_seq2seq(model):
        raise QuantizationError(
            f"{place} holds pairs of texts, and the model reads one. Call that field 'text'."
        )
    if samples[0][1:] and source.hub_name and type(model).__name__.endswith("Model"):
        samples, labels = [(x,) for each in samples for x in each], None  # it embeds each alone
    limit, padding = most_tokens(source), "max_length" if source.length else True

    def read(rows: Sequence[int]) -> dict[str, torch.Tensor]:
        texts = list(map(list, zip(*(samples[row] for row in rows), strict=True)))
        batch = tokenizer(
            *texts, padding=padding, truncation=True, max_length=limit, return_tensors="pt"
        )
        full = batch["input_ids"].shape[1] == limit
        if full and max(map(len, tokenizer(*texts, verbose=False)["input_ids"])) > limit:
            warnings.warn(
                f"Long lines are cut to {limit} tokens.", QuantizationWarning, stacklevel=1
            )
        return dict(batch)

    return [" ".join(each) for each in samples], read, labels
