"""Every Python block in the manual runs. A page's blocks share their variables."""

import re
import runpy

import numpy as np
import pytest
from support import TESTS, run_python

import bittrue as bt
from bittrue.cli.recipe import load_recipe

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "toml"):
        (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    assert runpy.run_path(str(tmp_path / "page.py"))["bt"] is bt


def test_the_recipe_in_the_manual(tmp_path):
    (tmp_path / "recipe.toml").write_text(blocks(ROOT / "docs/command-line.md", "toml")[0])
    assert load_recipe(tmp_path / "recipe.toml", {}).overrides["fc"] == {"weight_bits": 8}


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), (page.name, link)


def test_the_reference_pages_are_current():
    for name in ("operators", "api"):
        generated = runpy.run_path(str(ROOT / f"docs/make_{name}.py"))["page"]()
        assert (ROOT / f"docs/{name}.md").read_text("utf-8") == generated + "\n"
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [
        name for name in bt.__all__ if f"`{name}" not in reference or not getattr(bt, name)
    ] == []


def test_the_training_example(tmp_path):
    printed = run_python(ROOT / "examples/train_digits.py", cwd=tmp_path)
    assert re.search("exact +yes", printed) and float(printed.split()[-1]) > 0.95


def test_the_split_example_writes_one_file_from_two_processes(tmp_path):
    for command in ("calibrate", "export"):
        printed = run_python(ROOT / "examples/split_and_residuals.py", command, tmp_path)
        assert re.search("exact +yes", printed) and re.search("float ops +none", printed)
    assert (tmp_path / "calibrate.onnx").read_bytes() == (tmp_path / "export.onnx").read_bytes()


@pytest.mark.parametrize(
    ("script", "runs", "file"),
    [
        ("from_aimet.py", [[]], "out/digits.encodings"),
        ("from_aimet_methods.py", [[]], "analysis/per_layer_quant_enabled.json"),
        ("from_vitis.py", [["calib"], ["test"]], "quantize_result/Sequential_int.xmodel"),
        ("from_vitis_qat.py", [[]], "qat_result/Sequential_int.xmodel"),
        ("from_edgeai.py", [[]], "out/digits.onnx"),
    ],
)
def test_the_migration_examples(tmp_path, script, runs, file):
    printed = [run_python(ROOT / "examples" / script, *args, cwd=tmp_path) for args in runs]
    (accuracy,) = {float(text.split()[-1]) for text in printed}
    assert accuracy > 0.9 and (tmp_path / file).is_file() and "NO" not in printed[0]


def test_the_keyword_spotter_example(tmp_path):
    pytest.importorskip("tflite_micro")
    digit, take = np.divmod(np.arange(100), 10)
    tones = 8000 * np.sin(np.outer(0.2 + 0.25 * digit, np.arange(2000)))
    samples = (tones + np.random.default_rng(0).normal(0, 500, tones.shape)).astype(np.int16)
    np.savez(
        tmp_path / "d.npz", samples=samples.ravel(), lengths=[2000] * 100, digit=digit, take=take
    )
    printed = run_python(ROOT / "examples/keyword_spotter.py", "d.npz", 4, cwd=tmp_path)
    assert re.search("tflite-micro\nexact +yes", printed) and int(printed.split()[-1]) < 100_000
    assert (tmp_path / "out/digits.cc").is_file()


@pytest.mark.slow
def test_the_detector_example(tmp_path):
    printed = run_python(ROOT / "examples/detector.py", cwd=tmp_path)
    assert re.search("exact +yes", printed) and float(printed.split()[-1]) > 0.7
