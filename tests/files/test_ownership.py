"""Which files may be replaced or removed, and that a job's files change together."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import onnx
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, Net, calibrated, images
from torch import nn

import bittrue as bt
from bittrue.files import all_or_nothing, staged
from bittrue.files.ownership import is_sealed, recorded, sealed


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


def refused(folder, cause, function, *args, **kwargs):
    before = contents(folder)
    with pytest.raises(bt.QuantizationError, match=cause):
        function(*args, **kwargs)
    assert contents(folder) == before


@pytest.fixture
def float_file(tmp_path):
    path = tmp_path / "f.onnx"
    torch.onnx.export(nn.Conv2d(3, 32, 3), (images()[0],), path, dynamo=False)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"names": "['cat', 'dog']", "bittrue.form": "float"})
    onnx.save(model, path, save_as_external_data=True, location="weights.onnx")
    return path


def test_the_float_model_is_not_replaced(float_file, tmp_path):
    qmodel = calibrated(bt.from_onnx(float_file))
    (tmp_path / "link.onnx").symlink_to(float_file)
    for name in ("f.onnx", "link.onnx", "weights.onnx"):
        for write in (bt.export, bt.save):
            refused(tmp_path, "is the float model", write, qmodel, tmp_path / name)
    float_file.rename(tmp_path / "moved.onnx")
    bt.export(qmodel, float_file)
    refused(tmp_path, "is the float model", bt.export, qmodel, tmp_path / "moved.onnx")


def test_a_files_metadata_is_kept(float_file, tmp_path):
    path = bt.export(calibrated(bt.from_onnx(float_file)), tmp_path / "m.onnx", metadata={"a": "b"})
    entries = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert (entries["names"], entries["a"]) == ("['cat', 'dog']", "b")
    assert "bittrue.form" not in entries


def test_only_save_replaces_a_checkpoint_and_nothing_replaces_float_weights(tmp_path):
    qmodel, (own, weights) = calibrated(), (tmp_path / f"{n}.safetensors" for n in "mw")
    for _ in range(2):
        bt.export(qmodel, own)
    for _ in range(2):
        bt.save(qmodel, own)
    safetensors.torch.save_file(Net().state_dict(), weights)
    refused(tmp_path, "is a checkpoint", bt.export, qmodel, own)
    for write in (bt.export, bt.save):
        refused(tmp_path, "weights that bittrue did not write", write, qmodel, weights)


@pytest.mark.filterwarnings("ignore:.*was not written with")
@pytest.mark.parametrize(
    ("side", "target", "name", "options"),
    [
        ("m.h", "litert-micro", "m.tflite", {"c_source": True}),
        ("m.cc", "litert-micro", "m.tflite", {"c_source": True}),
        ("m.encodings", "onnxruntime", "m.onnx", {"encodings": "1.0.0"}),
    ],
)
def test_a_side_file_is_replaced_only_while_it_is_bittrues(tmp_path, side, target, name, options):
    (first, second), path = (calibrated(target=target) for _ in range(2)), tmp_path / name
    for qmodel in (first, second):
        bt.export(qmodel, path, **options)
    edited = (tmp_path / side).read_text().replace("\n", "\n ", 1)
    for text in (edited, "mine"):
        (tmp_path / side).write_text(text)
        refused(tmp_path, f"{side}', which bittrue did not", bt.export, first, path, **options)
    bt.export(first, path)
    assert contents(tmp_path).keys() == {name, side} and (tmp_path / side).read_text() == "mine"


@pytest.mark.filterwarnings("ignore:.*was not written with")
def test_two_exports_remove_nothing_of_the_users(tmp_path):
    mine = dict.fromkeys(["m.onnx.data", "m.compile_options.json", "m.fix_positions.json"], b"{}")
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    for _ in range(2):
        bt.export(calibrated(), tmp_path / "m.onnx")
    assert mine.items() < contents(tmp_path).items()


def test_a_copy_of_an_export_does_not_claim_its_side_files(tmp_path):
    path = bt.export(calibrated(), tmp_path / "m.onnx", encodings="1.0.0")
    bt.export(calibrated(), shutil.copy(path, tmp_path / "n.onnx"))
    assert contents(tmp_path).keys() == {"m.onnx", "m.encodings", "n.onnx"}


def test_an_export_of_a_release_that_kept_no_record_is_replaced_whole(tmp_path):
    shutil.copytree(TESTS / "data/folder-v7", tmp_path, dirs_exist_ok=True)
    bt.export(calibrated(), tmp_path / "model.onnx")
    assert contents(tmp_path).keys() == {"model.onnx", "checkpoint.safetensors", "report.html"}


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_file_is_written(tmp_path, exists):
    (store := tmp_path / "store").mkdir()
    if exists:
        (store / "v1.onnx").write_text("earlier")
    (link := tmp_path / "m.onnx").symlink_to("store/v1.onnx")
    qmodel = calibrated()
    bt.export(qmodel, link, encodings="1.0.0")
    assert link.is_symlink() and contents(store).keys() == {"v1.onnx"}
    assert bt.verify(qmodel, store / "v1.onnx", images()).exact
    assert (tmp_path / "m.encodings").is_file()


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "m.onnx")
    refused(tmp_path, "no ordinary file", bt.export, calibrated(), tmp_path / "m.onnx")


JOB = """
import itertools, os, sys
from pathlib import Path
from bittrue.files import all_or_nothing, staged

def job(folder, text):
    with all_or_nothing() as writes:
        writes.supersede([folder / "stale", folder / "side"])
        for name in ("main", "report"):
            with staged(folder / name) as scratch:
                scratch.write_text(text)
                if name == "main":
                    scratch.with_name("side").write_text(text)
                    scratch.with_name("new").write_text(text)

def failing(at, how):
    count, replace = itertools.count(), os.replace
    return lambda *paths: how() if next(count) == at else replace(*paths)

if __name__ == "__main__":
    os.replace = failing(int(sys.argv[2]), lambda: os._exit(9))
    job(Path(sys.argv[1]), "new")
"""


@pytest.mark.parametrize("at", range(5))
@pytest.mark.parametrize("killed", [False, True])
def test_a_job_that_stops_while_it_moves_its_files_is_undone(tmp_path, at, killed):
    for name in ("main", "side", "stale", "report"):
        (tmp_path / name).write_text("old")
    before, script = contents(tmp_path), {"__name__": "job"}
    exec(JOB, script)
    if killed:
        done = subprocess.run([sys.executable, "-c", JOB, tmp_path, str(at)], check=False)
        assert done.returncode == 9 and contents(tmp_path) != before
        with staged(tmp_path / "next") as scratch:
            scratch.touch()
        before["next"] = b""
    else:
        fault = mock.Mock(side_effect=KeyboardInterrupt)
        with (
            mock.patch("os.replace", script["failing"](at, fault)),
            pytest.raises(KeyboardInterrupt),
        ):
            script["job"](tmp_path, "new")
    assert contents(tmp_path) == before


def test_the_scratch_folder_of_a_job_at_work_is_left_alone(tmp_path):
    other = "from bittrue.files import write_json; import sys, pathlib; "
    other += "write_json(pathlib.Path(sys.argv[1]), 1)"
    (tmp_path / ".bittrue-notes").mkdir()
    with all_or_nothing(), staged(tmp_path / "a") as scratch:
        scratch.write_text("a")
        subprocess.run([sys.executable, "-c", other, tmp_path / "b"], check=True)
    assert contents(tmp_path) == {"a": b"a", "b": b"1\n", ".bittrue-notes": False}


@settings(max_examples=50)
@given(st.text(), st.data())
def test_a_seal_holds_until_the_text_changes(tmp_path, text, data):
    whole, file = sealed(f"a{text}", "// {}"), tmp_path / "sealed"
    for line_end in ("\n", "\r\n"):
        file.write_text(whole, "utf-8", newline=line_end)
        assert is_sealed(file)
    at = data.draw(st.integers(0, whole.rindex("\n//")))
    file.write_text(f"{whole[:at]}x{whole[at:]}", "utf-8")
    assert not is_sealed(file)


@pytest.mark.parametrize("key", ["../outside", "/", "*/../../outside"])
def test_a_record_reaches_no_other_folder(tmp_path, key):
    (tmp_path / "outside").touch()
    (folder := tmp_path / "in/m").mkdir(parents=True)
    of_nothing = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    key = str(tmp_path / "outside") if key == "/" else key
    assert recorded(folder.with_suffix(".onnx"), json.dumps({key: of_nothing})) == []
    assert recorded(tmp_path / "m.onnx", json.dumps({"outside": of_nothing})) == [
        tmp_path / "outside"
    ]
