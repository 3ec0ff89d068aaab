import json
from pathlib import Path

import numpy as np
import pytest
import torch
import trained

from bittrue.methods.finetuning.run import Run

COMMON = "digits.py:classifier --data digits.npz"
NARROW = "--weight-bits 3 --activation-bits 4 --effort fast"


@pytest.fixture
def run(run):
    Path("digits.py").write_text("from trained import classifier")
    x, y = map(torch.cat, zip(*trained.batches(), strict=True))
    np.savez("digits.npz", x=x.numpy(), labels=y.numpy())
    return run


def files():
    return {file.name: file.read_bytes() for file in Path("out").iterdir()}


def test_it_improves_the_folder_that_quantize_wrote(run):
    run(f"quantize {COMMON} {NARROW}")
    before = json.loads(run(f"verify {COMMON} --json")[1])
    code, out, _ = run(f"finetune {COMMON} --steps 60 --json")
    result = json.loads(out)
    assert (code, result["exact"], result["data"]) == (0, True, "data held back from training")
    assert result["samples"] == 240 and result["accuracy"] > 0.9 and result["curve"]["steps"] == 60
    assert sorted(files()) == ["checkpoint.safetensors", "model.onnx", "report.html"]
    assert b'id="curve"' in files()["report.html"]
    assert json.loads(run(f"verify {COMMON} --json")[1])["sqnr"] > before["sqnr"] + 2


@pytest.mark.parametrize("is_quantized", [True, False])
def test_the_same_command_goes_on_after_ctrl_c(run, monkeypatch, is_quantized):
    steps, step = [], Run._step

    def interrupted(self, batch, index, *rest):
        steps.append(index)
        if len(steps) == 25:
            raise KeyboardInterrupt
        step(self, batch, index, *rest)

    monkeypatch.setattr(Run, "_step", interrupted)
    before = (run(f"quantize {COMMON} {NARROW}") and files()) if is_quantized else {}
    code, _, err = run(command := f"finetune {COMMON} {NARROW} --steps 40")
    assert code == 130 and "The same command goes on" in err
    assert files() == before | {"finetune.safetensors": files()["finetune.safetensors"]}
    code, _, err = run(f"finetune {COMMON} --weight-bits 8")
    assert code == 2 and "has weight_bits 3, and not 8" in err
    code, out, err = run(command)
    assert code == 0 and f"from step {steps[25]} of 40" in err and steps[25] > 0
    assert "of 40 is kept" in out and "finetune.safetensors" not in files()


def test_bad_input_is_refused_before_any_work(run):
    assert "has no interrupted run" in run(f"finetune {COMMON} --resume")[2]
    assert "--lr 0 is not usable" in run(f"finetune {COMMON} --lr 0")[2]
    Path("out").mkdir()
    for name in ("finetune.safetensors", "model.onnx"):
        Path("out", name).write_text("mine")
        code, _, err = run(f"finetune {COMMON}")
        assert code == 2 and name in err and files() == {name: b"mine"}
        Path("out", name).unlink()
