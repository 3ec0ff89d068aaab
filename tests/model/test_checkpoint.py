import copy
import errno
import io
from unittest import mock

import pytest
import safetensors.torch
import torch
from edge_models import depthwise
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    TESTS,
    Net,
    calibrated,
    images,
    run_script,
    same_state,
    state_of,
    train_steps,
)
from torch import nn

import bittrue as bt


def test_before_calibration(tmp_path):
    qmodel, data = (
        bt.prepare(Net().eval(), images()[0], overrides={"fc": {"weight_bits": 4}}),
        images(),
    )
    bt.save(qmodel, tmp_path / "q.safetensors")
    loaded = bt.load(tmp_path / "q.safetensors", Net())
    for each in (qmodel, loaded):
        bt.calibrate(each, data)
    assert str(loaded.plan) == str(qmodel.plan)
    assert torch.equal(loaded(data[0]), qmodel(data[0]))


@pytest.mark.slow
def test_a_new_process_writes_the_same_file_and_takes_the_same_step(tmp_path):
    def optimizer_for(qmodel):
        return bt.GradBoost(torch.optim.Adam(qmodel.parameters(), 1e-2))

    data = images(6)
    qmodel = bt.quantize(Net(), data).train().configure_training(ranges="tracked")
    optimizer = optimizer_for(qmodel)
    train_steps(qmodel, optimizer, data[:3])
    bt.save(qmodel, tmp_path / "q.safetensors")
    bt.export(qmodel, tmp_path / "first.onnx")
    torch.save((optimizer.state_dict(), data[3:], torch.get_num_threads()), tmp_path / "run.pt")
    train_steps(qmodel, optimizer, data[3:])
    run_script(
        tmp_path,
        """
        import torch, bittrue as bt
        from support import Net, train_steps
        state, data, threads = torch.load("run.pt")
        torch.set_num_threads(threads)
        qmodel = bt.load("q.safetensors", Net())
        bt.export(qmodel, "second.onnx")
        optimizer = bt.GradBoost(torch.optim.Adam(qmodel.parameters()))
        optimizer.load_state_dict(state)
        train_steps(qmodel, optimizer, data)
        torch.save(qmodel.state_dict(), "after.pt")
        """,
    )
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()
    assert same_state(state_of(qmodel), torch.load(tmp_path / "after.pt"))


def test_a_version_1_checkpoint_opens_whole():
    qmodel = bt.load(TESTS / "data/checkpoint-v1.safetensors", Net())
    recorded = safetensors.torch.load_file(TESTS / "data/checkpoint-v1-outputs.safetensors")
    assert torch.equal(qmodel(recorded["x"]), recorded["y"])
    assert qmodel.plan["conv2.weight"].format.bits == 4 and qmodel.improvements


def test_a_version_2_checkpoint_opens_whole():
    qmodel = bt.load(TESTS / "data/checkpoint-v2.safetensors", Net())
    recorded = safetensors.torch.load_file(TESTS / "data/checkpoint-v2-outputs.safetensors")
    assert torch.equal(qmodel(recorded["x"]), recorded["y"])
    assert qmodel.target.shifts.read == 7 and qmodel.encodings.is_frozen("fc.weight")


def test_a_version_4_checkpoint_opens_whole():
    qmodel = bt.load(TESTS / "data/checkpoint-v4.safetensors", Net())
    recorded = safetensors.torch.load_file(TESTS / "data/checkpoint-v4-outputs.safetensors")
    assert torch.equal(qmodel(recorded["x"]), recorded["y"])
    assert qmodel.plan["fc"].format.scheme == qmodel.target.activations.wide_scheme


def test_a_version_7_checkpoint_opens_whole():
    qmodel = bt.load(TESTS / "data/checkpoint-v7.safetensors", Net())
    recorded = safetensors.torch.load_file(TESTS / "data/checkpoint-v7-outputs.safetensors")
    assert torch.equal(qmodel(recorded["x"]), recorded["y"])
    assert qmodel.quantizers.paired.any()


@pytest.mark.parametrize(("name", "scheme"), [("v2-x86", "symmetric"), ("v3", "narrow")])
def test_a_checkpoint_and_its_state_dict_bring_their_own_formats(tmp_path, name, scheme):
    file = TESTS / f"data/checkpoint-{name}.safetensors"
    recorded = safetensors.torch.load_file(file.with_stem(f"{file.stem}-outputs"))
    fresh, inside = (bt.prepare(depthwise().eval(), recorded["x"]) for _ in range(2))
    state = safetensors.torch.load_file(file)
    fresh.load_state_dict(state)
    nn.Sequential(inside).load_state_dict({f"0.{key}": value for key, value in state.items()})
    bt.save(fresh, tmp_path / "again")
    for qmodel in (fresh, inside, *(bt.load(f, depthwise()) for f in (file, tmp_path / "again"))):
        assert torch.equal(qmodel(recorded["x"]), recorded["y"])
        assert qmodel.plan["2.weight"].format.scheme == scheme


@pytest.mark.parametrize("key", ["ranges", "weight_clip", "scaling"])
def test_numbers_that_are_nan_are_refused(tmp_path, key):
    qmodel = calibrated(depthwise())
    getattr(qmodel.quantizers, key).fill_(torch.nan)
    bt.save(qmodel, tmp_path / "q")
    with pytest.raises(bt.QuantizationError, match=f"NaN or infinity in 'quantizers.{key}'"):
        bt.load(tmp_path / "q", depthwise())


@pytest.mark.parametrize(
    ("write", "name"), [(bt.save, "q"), (bt.export, "m.onnx"), (bt.export, "m.safetensors")]
)
def test_a_private_file_stays_private(tmp_path, write, name):
    (tmp_path / name).touch(0o600)
    write(calibrated(), tmp_path / name)
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600 and (tmp_path / name).stat().st_size


def test_copies_are_equal_and_independent():
    qmodel, x, buffer = bt.quantize(Net(), images()), images()[0], io.BytesIO()
    expected = qmodel(x)
    torch.save(qmodel, buffer)
    buffer.seek(0)
    restored = bt.prepare(Net().eval(), x)
    restored.load_state_dict(qmodel.state_dict())
    for other in (copy.deepcopy(qmodel), torch.load(buffer, weights_only=False), restored):
        assert torch.equal(other(x), expected)
        train_steps(other.train(), torch.optim.SGD(other.parameters(), 0.1), [x])
        assert not torch.equal(other.eval()(x), expected)
    assert torch.equal(qmodel(x), expected)


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (8, {"weight_bits": 4}, "weight_bits=4"),
        (8, {"target": "onnxruntime-vnni"}, "target=onnxruntime-vnni"),
        (8, {"overrides": {"fc": {"weight_bits": 4}}}, "other bit widths"),
        (6, {}, r"'conv1.weight' with shape \(6"),
    ],
)
def test_a_foreign_state_dict_is_refused_whole(width, options, message):
    qmodel, state = calibrated(), calibrated(Net(width), **options).state_dict()
    before = state_of(qmodel)
    with pytest.raises(bt.QuantizationError, match=message):
        qmodel.load_state_dict(state)
    assert same_state(before, state_of(qmodel))


class Rewired(Net):
    def forward(self, x):
        return super().forward(x).sigmoid()


@pytest.mark.parametrize(
    ("model", "message"),
    [(Net(6), "conv1.weight"), (Rewired(), "sigmoid"), (nn.Linear(2, 2), "this model")],
)
def test_another_architecture_is_named(model, message):
    with pytest.raises(bt.QuantizationError, match=message):
        bt.load(TESTS / "data/checkpoint-v1.safetensors", model)


@settings(max_examples=20)
@given(st.floats(0, 0.999))
def test_a_truncated_checkpoint(tmp_path, share):
    whole = (TESTS / "data/checkpoint-v1.safetensors").read_bytes()
    (tmp_path / "cut").write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(bt.QuantizationError, match="truncated"):
        bt.load(tmp_path / "cut", Net())


@pytest.mark.parametrize(
    ("write", "name"), [(bt.save, "q.st"), (bt.export, "m.onnx"), (bt.export, "m.safetensors")]
)
@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), bt.QuantizationError), (KeyboardInterrupt,) * 2],
)
def test_a_failed_write_leaves_the_earlier_file(tmp_path, write, name, fault, raised):
    (tmp_path / name).write_text("earlier")
    qmodel = calibrated()
    with mock.patch("os.fsync", side_effect=fault), pytest.raises(raised):
        write(qmodel, tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_checkpoint_is_as_readable_as_any_new_file(tmp_path):
    bt.save(calibrated(), tmp_path / "q")
    (tmp_path / "other").touch()
    assert (tmp_path / "q").stat().st_mode == (tmp_path / "other").stat().st_mode
