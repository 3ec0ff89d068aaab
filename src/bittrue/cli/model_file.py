"""An ONNX or LiteRT file as the model, with what its inputs and its folder say about the data."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.cli.hugging_face import preprocessing_of
from bittrue.cli.images import Preprocessing
from bittrue.errors import QuantizationError, first_line


def beside(file: Path, name: str) -> Path | None:
    """Hugging Face's repositories keep their ONNX files in a folder `onnx`, one level down."""
    folder = file.absolute().parent
    places = folder, *[folder.parent] * (folder.name == "onnx")
    return next((place / name for place in places if (place / name).is_file()), None)


def reads_text(model: Any) -> bool:
    return any(x.name == "input_ids" for x in model.inputs)


def tokenizer_of(transformers: Any, folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise QuantizationError(
            f"The tokenizer in {str(folder)!r} cannot be loaded ({first_line(error)}). Copy its "
            "files again, or move them away and give token numbers as an .npz file."
        ) from error
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _is_channels_last(shape: Any) -> bool:
    return shape[3] in (1, 3) and shape[1] not in (1, 3)


def preprocessing(model: Any, file: Path) -> Preprocessing:
    shape = model.inputs[0].shape if model.inputs else None
    if shape is None or len(shape) != 4:
        return Preprocessing(guessed=True)
    channels, *size = (shape[3], *shape[1:3]) if _is_channels_last(shape) else shape[1:]
    takes_bytes = model.inputs[0].dtype == torch.uint8
    found = Preprocessing(channels if isinstance(channels, int) else 3, guessed=not takes_bytes)
    if settings := beside(file, "preprocessor_config.json"):
        try:
            found = preprocessing_of(json.loads(settings.read_bytes()), found.channels)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise QuantizationError(
                f"{str(settings)!r} does not say how to prepare images ({first_line(error)}). "
                "Move it away, and give --size, --mean and --std."
            ) from error
    return replace(found, size=tuple(size)) if all(isinstance(n, int) for n in size) else found


def arranged(model: Any, images: Tensor) -> Tensor:
    """Prepared images in the layout and the type that the file takes."""
    first = model.inputs[0]
    if len(first.shape or ()) == 4 and _is_channels_last(first.shape):
        images = images.permute(0, 2, 3, 1).contiguous()
    return (images * 255).round().clamp(0, 255).byte() if first.dtype == torch.uint8 else images
