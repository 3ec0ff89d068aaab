"""The command's folder holds one whole run, and nothing of the user's is lost."""

import errno
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from support import TESTS, Lambda
from torch import nn

import bittrue as bt

QUANTIZE = "quantize net.py:build --size 8 --mean 0 --data data --effort fast"


def contents(folder="out"):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_weights_in_the_checkpoints_place_are_refused_before_any_work(run):
    Path("out").mkdir()
    weights = {"0.weight": torch.ones(3, 3, 1, 1), "0.bias": torch.zeros(3)}
    safetensors.torch.save_file(weights, "out/checkpoint.safetensors")
    before = contents()
    with mock.patch("bittrue.quantizing.one_call.prepare", side_effect=AssertionError):
        given = run(f"{QUANTIZE} --weights out/checkpoint.safetensors")
        unused = run(QUANTIZE)
    assert given[0] == 2 and "is the float model" in given[2]
    assert unused[0] == 2 and "weights that bittrue did not write" in unused[2]
    assert contents() == before


@pytest.mark.parametrize("name", ["model.tflite", "model.h", "report.html"])
def test_the_users_own_file_is_not_replaced(run, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    code, _, errors = run(f"{QUANTIZE} --target litert-micro")
    assert code == 2 and name in errors and contents() == {name: b"mine"}


def test_a_run_takes_the_place_of_the_earlier_one_whole_or_not_at_all(run):
    assert run(f"{QUANTIZE} --target litert-micro")[0] == 0
    Path("out/notes.txt").write_text("mine")
    before = contents()
    with mock.patch("safetensors.torch.save_file", side_effect=OSError(errno.ENOSPC, "Full")):
        code, _, errors = run(QUANTIZE)
    assert code == 2 and "Full" in errors and contents() == before
    assert run(QUANTIZE)[0] == run(QUANTIZE)[0] == 0
    assert contents().keys() == {"model.onnx", "checkpoint.safetensors", "report.html", "notes.txt"}

    trained = bt.load("out/checkpoint.safetensors", nn.Sequential(
        nn.Conv2d(3, 3, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ))  # fmt: skip
    bt.save(trained, "out/checkpoint.safetensors")
    code, _, errors = run(QUANTIZE)
    assert code == 2 and "is a checkpoint" in errors


def test_the_folder_of_a_release_that_kept_no_record_is_taken_over(run):
    shutil.copytree(TESTS / "data/folder-v7", "out")
    assert run("verify net.py:build --data data")[0] == 0
    assert run(f"{QUANTIZE} --target litert")[0] == 0
    assert contents().keys() == {"model.tflite", "checkpoint.safetensors", "report.html"}


def test_images_need_their_normalization(run):
    torch.onnx.export(nn.Conv2d(3, 3, 1), (torch.zeros(1, 3, 8, 8),), "f.onnx", dynamo=False)
    for model in ("f.onnx", "net.py:build --size 8"):
        code, _, errors = run(f"quantize {model} --data data")
        assert code == 2 and "Give --mean and --std" in errors and not Path("out").exists()


def test_a_file_with_its_channels_last_keeps_them_there(run):
    model = Lambda(
        lambda m, x: (y := m.conv(x.permute(0, 3, 1, 2)), y.permute(0, 2, 3, 1)),
        conv=nn.Conv2d(3, 5, 3),
    )
    torch.onnx.export(model, (torch.zeros(1, 16, 16, 3),), "f.onnx", dynamo=False)
    code, out, _ = run("quantize f.onnx --data data --mean 0 --target litert-micro --json")
    assert code == 0 and json.loads(out)["exact"]
    litert = pytest.importorskip("ai_edge_litert.interpreter").Interpreter("out/model.tflite")
    ends = *litert.get_input_details(), *litert.get_output_details()
    assert [list(end["shape"]) for end in ends] == [[1, 16, 16, 3], *[[1, 14, 14, 5]] * 2]
