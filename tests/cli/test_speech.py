import numpy as np
import pytest
from scipy.io import wavfile

from bittrue import QuantizationError, QuantizationWarning
from bittrue.cli import speech


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


SAVED = {
    "16 bits": (16_000, lambda x: (x * 2**15).astype(np.int16)),
    "8 bits": (8_000, lambda x: (x * 2**7 + 128.5).astype(np.uint8)),
    "32 bits": (48_000, lambda x: (x * 2**31).astype(np.int32)),
    "float stereo": (44_100, lambda x: np.stack([1.5 * x, 0.5 * x], 1).astype(np.float32)),
}


@pytest.mark.parametrize("name", SAVED)
def test_any_width_rate_and_channels_give_the_same_sound(name, tmp_path):
    rate, stored = SAVED[name]
    wavfile.write(tmp_path / "a.wav", rate, stored(tone(rate)))
    wave = speech.read(tmp_path / "a.wav", 16_000)
    assert wave.shape == (8000,) and np.abs(wave - tone(16_000))[50:-50].max() < 0.01


@pytest.mark.parametrize("length", [0, 10, 30, 44])
def test_a_damaged_file_is_named(length, tmp_path):
    wavfile.write(path := tmp_path / "a.wav", 8000, tone(8000).astype(np.float32))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(QuantizationError, match=r"a\.wav' cannot be read"):
        speech.read(path, 16_000)


def test_a_long_recording_is_cut_with_a_warning(tmp_path):
    wavfile.write(tmp_path / "a.wav", 2000, tone(2000, 31).astype(np.float32))
    with pytest.warns(QuantizationWarning, match="cut to 30 seconds"):
        assert len(speech.read(tmp_path / "a.wav", 2000)) == 60_000
