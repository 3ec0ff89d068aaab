"""Damaged files, and checkpoints that meet a model which computes something else."""

import json
import shutil

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, Lambda, Net, calibrated, images, run_script
from torch import nn
from torch.nn.utils import parametrize

import bittrue as bt

NEWEST = TESTS / "data/checkpoint-v8.safetensors"


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, weight):
        return weight * self.factor


def model(padding=1, gain=2.0, mean=0.5, mask=3, slope=0.1, swapped=False, weight=2.0, eps=1e-5):
    def forward(m, x):
        a, b = m.norm(m.conv(x - m.mean)) * gain, m.other(x * (torch.arange(8) != mask))
        return (b, m.act(a)) if swapped else (m.act(a), b)

    conv = nn.Conv2d(3, 4, 3, padding=padding)
    other = parametrize.register_parametrization(nn.Conv2d(3, 4, 1), "weight", Scaled(weight))
    made = Lambda(
        forward, conv=conv, norm=nn.BatchNorm2d(4, eps), act=nn.LeakyReLU(slope), other=other
    )
    made.register_buffer("mean", torch.full((3, 1, 1), mean), persistent=False)
    return made.eval()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"padding": 2}, r"padding=\[1, 1\] at 'conv'"),
        ({"gain": 3.0}, "other=2.0 at 'mul'"),
        ({"mean": 0.51}, "another constant tensor at 'sub'"),
        ({"mask": 4}, "another constant tensor at 'mul_1'"),
        ({"slope": 0.2}, "at 'act'"),
        ({"eps": 1e-3}, "eps=1e-05 at 'norm'"),
        ({"weight": 3.0}, "other.parametrizations.weight"),
        ({"swapped": True}, "returns"),
    ],
    ids=str,
)
def test_a_model_that_computes_something_else_is_refused(change, named):
    with pytest.raises(bt.QuantizationError, match=named):
        bt.load(NEWEST, model(**change))


def test_a_version_8_checkpoint_opens_whole_into_what_computes_the_same():
    same = model(mean=0.5 + 1e-7)
    same.norm.momentum = 0.5
    assert bt.load(NEWEST, same).calibrated
    recorded = safetensors.torch.load_file(NEWEST.with_stem("checkpoint-v8-outputs"))
    assert torch.equal(bt.load(NEWEST, model())(recorded["x"])[0], recorded["y"])


@settings(max_examples=40)
@given(st.data())
def test_any_changed_byte_is_noticed(tmp_path, data):
    whole = bytearray(NEWEST.read_bytes())
    at = data.draw(st.integers(0, len(whole) - 1).filter(lambda at: whole[at] != ord(" ")))
    whole[at] ^= data.draw(st.sampled_from([1, 4, 128]))
    (tmp_path / "q").write_bytes(whole)
    with pytest.raises(bt.QuantizationError, match=r"damaged|not written by|format version"):
        bt.load(tmp_path / "q", model())


def test_zeroed_weights_are_damage(tmp_path):
    bt.save(calibrated(Net(32)), file := tmp_path / "q")
    with file.open("r+b") as handle:
        handle.seek(-20_000, 2)
        handle.write(bytes(4096))
    with pytest.raises(bt.QuantizationError, match="damaged"):
        bt.load(file, Net(32))


@pytest.mark.parametrize("key", ["grid", "weight", "output", "reads_scaled", "within"])
def test_a_plan_that_names_what_is_not_there(tmp_path, key):
    with safetensors.safe_open(file := TESTS / "data/checkpoint-v7.safetensors", "pt") as opened:
        header = json.loads(opened.metadata()["bittrue"])
    header["plan"]["steps"][-1][key] = "nowhere"
    tensors = safetensors.torch.load_file(file)
    safetensors.torch.save_file(tensors, tmp_path / "q", {"bittrue": json.dumps(header)})
    with pytest.raises(bt.QuantizationError, match=r"nowhere|unknown layer"):
        bt.load(tmp_path / "q", Net())


@pytest.mark.parametrize("target", ["litert", "litert-micro"])
def test_a_tflite_file_with_a_zeroed_tail(tmp_path, target):
    qmodel, data = calibrated(target=target), images(1, 1)
    whole = bt.export(qmodel, path := tmp_path / "m.tflite").read_bytes()
    for kept in range(8, len(whole) - 64, len(whole) // 60):
        path.write_bytes(whole[:kept].ljust(len(whole), b"\0"))
        try:
            assert not bt.verify(qmodel, path, data).exact
        except bt.QuantizationError as error:
            assert "m.tflite" in str(error)


@pytest.mark.skipif(shutil.disk_usage(".").free < 2**33, reason="the file may not be sparse")
def test_gigabytes_of_zeros_are_refused_unread(tmp_path):
    with (tmp_path / "zeros.onnx").open("wb") as file:
        file.truncate(3 * 10**9)
    script = """
        import resource, pytest, bittrue as bt
        from support import calibrated, images
        qmodel, _ = calibrated(), bt.from_onnx
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for call in bt.from_onnx, lambda path: bt.verify(qmodel, path, images()):
            with pytest.raises(bt.QuantizationError, match="over 2 GiB"):
                call("zeros.onnx")
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < before + 10**6
    """
    run_script(tmp_path, script)


def test_a_layers_name_stays_text():
    named = nn.Sequential()
    named.add_module("a\x1b[2Jb", nn.Conv2d(3, 3, 1))
    qmodel = calibrated(named)
    for shown in (qmodel.program, qmodel.plan, bt.analyze(qmodel, images())):
        assert "\x1b" not in str(shown) and r"a\x1b[2Jb" in str(shown)
