import json
import shutil
from pathlib import Path

import pytest
from support import TESTS

pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
QUANTIZE = "quantize Net.TFLITE --data data --mean 0 --std 1 --target litert-micro"


@pytest.fixture(autouse=True)
def _file(run):
    shutil.copy(TESTS / "data/keras/mobile.tflite", "Net.TFLITE")


def test_from_a_file_and_a_budget_to_a_header(run):
    code, printed, _ = run("inspect Net.TFLITE --target litert-micro --json")
    memory = json.loads(printed)["memory"]
    limits = f"--max-flash {(flash := memory['flash'] - 300)} --max-ram {memory['ram'] + 4096}"
    code, printed, _ = run(f"{QUANTIZE} {limits} --min-sqnr 10")
    assert code == 0 and (size := Path("out/model.tflite").stat().st_size) <= flash
    assert f"{size:,} bytes" in printed and "needs most" in printed and "narrower" in printed
    assert "MODEL_INPUT_0_SHAPE {1, 18, 15, 3}" in Path("out/model.h").read_text()
    assert 'id="memory"' in Path("out/report.html").read_text()
    assert run("verify Net.TFLITE --data data --min-sqnr 10")[0] == 0


def test_a_budget_that_nothing_meets_writes_nothing(run):
    code, _, errors = run(f"{QUANTIZE} --max-flash 2000")
    assert code == 2 and "--max-flash of 2,000" in errors and not list(Path().glob("out/*"))


def test_the_file_is_not_written_over(run):
    Path("out").mkdir()
    before = Path(shutil.move("Net.TFLITE", "out/model.tflite")).read_bytes()
    assert run(QUANTIZE.replace("Net.TFLITE", "out/model.tflite"))[0] == 2
    assert Path("out/model.tflite").read_bytes() == before


def test_a_keras_file_is_told_how_to_convert(run):
    code, _, errors = run("quantize model.h5 --data data")
    assert code == 2 and "TFLiteConverter" in errors
