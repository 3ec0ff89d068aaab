"""How the inputs were prepared, as the command stores it in the file and says it in words."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from bittrue.backends import format_of
from bittrue.cli.data import most_tokens
from bittrue.cli.images import Preprocessing
from bittrue.cli.models import Source
from bittrue.errors import QuantizationError
from bittrue.schema import validated

KEY = "bittrue.preprocessing"
_Side = Annotated[int, Field(ge=1, le=8192)]
_Filter = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]


class Record(BaseModel):
    """Images are RGB, BGR or grey, with pixels from 0 to 1 before `mean` and `std` apply."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    kind: Literal["images", "text", "speech", "arrays"]
    channels: Literal[1, 3] | None = None
    size: tuple[_Side, _Side] | None = None
    crop_share: Annotated[float, Field(ge=0.1, le=10)] | None = None
    interpolation: _Filter | None = None
    keeps_aspect: bool | None = None
    letterbox: Literal["centre", "corner"] | None = None
    bgr: bool | None = None
    own_size: bool | None = None
    mean: Annotated[list[float], Field(min_length=1)] | None = None
    std: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1)] | None = None
    camera: bool | None = None  # the file takes bytes, and applies `mean` and `std` itself
    tokenizer: str | None = None
    most_tokens: int | None = None
    extractor: str | None = None
    sample_rate: int | None = None
    padded_to: Annotated[int, Field(ge=1, le=2**24)] | None = (
        None  # tokens or samples, for a file that takes one length
    )

    @classmethod
    def of(cls, source: Source, kind: str) -> "Record":
        fields: dict[str, object] = {}
        if kind == "images":
            fields = dataclasses.asdict(source.preprocessing)
            del fields["guessed"]
            fields |= {key: fields[key] or None for key in ("bgr", "own_size")}
            fields["camera"] = source.takes_frames or None
            fields["interpolation"] = source.preprocessing.interpolation.lower()
        elif kind == "text":
            fields = {"tokenizer": type(source.tokenizer).__name__, "padded_to": source.length}
            fields["most_tokens"] = most_tokens(source)
        elif kind == "speech":
            fields = {"extractor": type(source.extractor).__name__, "padded_to": source.length}
            fields["sample_rate"] = source.extractor.sampling_rate
        return validated(cls, fields | {"kind": kind}, "The model's preprocessing")

    @classmethod
    def in_file(cls, path: Path) -> "Record | None":
        """None also for a file that cannot be read, which the runtime goes on to explain."""
        try:
            entries = format_of(path.suffix).backend.metadata(path)
        except QuantizationError:
            return None
        if KEY not in entries:
            return None
        place = f"The entry {KEY} of {str(path)!r}"
        try:
            data = json.loads(entries[KEY])
        except (ValueError, RecursionError):
            raise QuantizationError(f"{place} is not JSON. Quantize again.") from None
        return validated(cls, data, place, "Quantize again.")

    @property
    def fields(self) -> dict[str, object]:
        return self.model_dump(mode="json", exclude_none=True)

    def over(self, own: Preprocessing) -> Preprocessing:
        names = {field.name for field in dataclasses.fields(own)}
        stored = dataclasses.replace(own, **self.model_dump(include=names, exclude_none=True))
        return stored.overridden(None, stored.mean, stored.std)

    def __str__(self) -> str:
        if self.kind == "arrays":
            return "none: the arrays are the model's inputs"
        padded = f", padded to {self.padded_to}" * bool(self.padded_to)
        if self.kind == "text":
            return f"{self.tokenizer}, at most {self.most_tokens} tokens{padded}"
        if self.kind == "speech":
            return f"one channel at {self.sample_rate} Hz, {self.extractor}{padded}"
        assert self.mean and self.std
        colours = "grey" if self.channels == 1 else "BGR" if self.bgr else "RGB"
        mean, std = (",".join(f"{n:.6g}" for n in numbers) for numbers in (self.mean, self.std))
        pixels = "uint8 NHWC; the file itself applies" if self.camera else "pixels 0 to 1,"
        return f"{colours}, {self._fitting()}, {pixels} mean {mean}, std {std}"

    def _fitting(self) -> str:
        if not (self.size and self.crop_share):
            return "at its own size"
        height, width = self.size
        if self.letterbox:
            where = "the centre" if self.letterbox == "centre" else "the top left"
            return f"scaled to fit {height}x{width} ({self.interpolation}), at {where} of grey 114"
        outer = f"{height // self.crop_share:.0f}x{width // self.crop_share:.0f}"
        resized = f"{'scaled to cover' if self.keeps_aspect else 'squeezed to'} {outer}"
        return f"{resized} ({self.interpolation}), central {height}x{width}"
