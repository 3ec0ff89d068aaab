"""Complex numbers, which a file holds as pairs of floats."""

import pytest
import torch
from support import Lambda, calibrated, is_near, run_file, sqnr
from torch import nn

import bittrue as bt

pytestmark = pytest.mark.filterwarnings("error:.*unchecked")
WINDOW = torch.hann_window(32)


def stft(x, **options):
    return torch.stft(x, 32, 16, window=WINDOW, return_complex=True, **options)


def masked(m, x):
    z = stft(x)
    return torch.istft(z * m.conv(z.abs()).sigmoid(), 32, 16, window=WINDOW, length=x.shape[1])


def through(spectrum):
    return lambda m, x: spectrum(m.conv(x.view(-1, 17, 8)))


CASES = {
    "magnitude": lambda m, x: m.conv(stft(x).abs()),
    "power": lambda m, x: m.conv(stft(x, center=False, normalized=True).abs().square().log1p()),
    "parts": lambda m, x: m.conv(torch.view_as_real(stft(x)).flatten(2)),
    "mask": masked,
    "complex output": lambda m, x: stft(x) * m.conv(stft(x).real),
    "phase": through(lambda y: torch.polar(y.abs(), torch.complex(y, y.roll(1, 1)).angle()).imag),
    "rfft": through(lambda y: torch.fft.irfft(torch.fft.rfft(y) * (1 + 2j), n=8)),
    "odd": through(lambda y: torch.fft.irfft(torch.fft.rfft(y, dim=1).conj(), n=17, dim=1)),
    "fft2": through(lambda y: torch.fft.fft2(y, norm="ortho").real),
    "rfft2": through(lambda y: torch.fft.irfft2(torch.fft.rfft2(y)[..., :3], s=(17, 8))),
    "quotient": through(lambda y: ((z := torch.fft.ifft(y, n=10)) / (z.exp() + 3)).mean(1)),
}
QUICK = "magnitude", "mask", "complex output", "rfft"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES]
)
@pytest.mark.sweep
def test_the_file_follows_the_float_model(tmp_path, name):
    model, data = Lambda(CASES[name], conv=nn.Conv1d(17, 17, 1)), torch.randn(9, 4, 136)
    qmodel, x = calibrated(model, list(data[1:])), data[0, :3]
    (y,) = run_file(path := bt.export(qmodel, tmp_path / "m.onnx"), x)
    expected = model(x)
    expected = torch.view_as_real(expected) if expected.is_complex() else expected
    assert y.shape == expected.shape and sqnr(expected, y) > 25
    result = bt.verify(qmodel, path, [x])
    assert is_near(result), result


@pytest.mark.slow
def test_a_complex_input_is_given_as_pairs(tmp_path):
    model = Lambda(lambda m, z: m.conv(z.abs()) * z, conv=nn.Conv1d(17, 17, 1))
    data = [stft(x) for x in torch.randn(6, 4, 136)]
    path = bt.export(qmodel := bt.quantize(model, data), tmp_path / "m.onnx")
    (y,) = run_file(path, torch.view_as_real(data[0]).contiguous())
    assert sqnr(torch.view_as_real(model(data[0])), y) > 25
    assert bt.analyze(qmodel, data).verdict.sqnr > 25
    result = bt.verify(qmodel, path, data)
    assert is_near(result), result


def test_an_operation_without_a_real_form_is_named(tmp_path):
    model = Lambda(lambda m, x: m.conv(stft(x).sinh().real.tanh()), conv=nn.Conv1d(17, 2, 1))
    qmodel = calibrated(model, [torch.randn(2, 136) / 10])
    with pytest.raises(bt.QuantizationError, match=r"sinh.*for complex numbers"):
        bt.export(qmodel, tmp_path / "m.onnx")
