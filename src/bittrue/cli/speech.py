"""Turning recordings into a speech model's input."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bittrue.errors import QuantizationError, QuantizationWarning, first_line

SUFFIXES = {".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"}
MAX_SECONDS = 30
MAX_BYTES = 1_000_000_000
_RATES = range(1000, 384_001)


def has_one_length(extractor: Any) -> bool:
    """Whisper's pads every recording to 30 seconds."""
    return hasattr(extractor, "n_samples")


def read(path: Path, rate: int) -> np.ndarray:
    """One channel at this rate, from -1 to 1."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 10**9} GB")
        with soundfile.SoundFile(path) as file:
            if (own := file.samplerate) not in _RATES:
                raise ValueError(f"it claims {own} samples a second")
            samples = file.read(MAX_SECONDS * own + 1, always_2d=True)
        if not samples.size or not np.isfinite(samples).all():
            raise ValueError("it holds no sound, or NaN")
    except Exception as error:  # a damaged header can fail anywhere in the reader
        raise QuantizationError(
            f"The recording {str(path)!r} cannot be read ({first_line(error)}). Remove it, or "
            "save it again as uncompressed WAV."
        ) from error
    if len(samples) > MAX_SECONDS * own:
        message = f"Long recordings are cut to {MAX_SECONDS} seconds."
        warnings.warn(message, QuantizationWarning, stacklevel=1)
    return resample_poly(samples[: MAX_SECONDS * own].mean(1), rate, own).astype(np.float32)


def batch(files: Sequence[Path], extractor: Any, length: int | None) -> dict[str, Tensor]:
    """`length` is that of the model's input, if it takes only one."""
    rate = extractor.sampling_rate
    waves = [read(file, rate) for file in files]
    # A model's first layers take some hundredths of a second at a time.
    waves = [np.pad(wave, (0, max(rate // 10 - len(wave), 0))) for wave in waves]
    padding: dict[str, Any] = {} if has_one_length(extractor) else {"padding": True}
    if length and padding:
        padding = {"padding": "max_length", "max_length": length, "truncation": True}
        if max(map(len, waves)) > length:
            message = f"Long recordings are cut to the file's {length} samples."
            warnings.warn(message, QuantizationWarning, stacklevel=1)
    return dict(extractor(waves, sampling_rate=rate, return_tensors="pt", **padding))
