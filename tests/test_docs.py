"""Every Python block in the manual runs. A page's blocks share their variables."""

import importlib
import re
import runpy
import shlex

import numpy as np
import pytest
import timm
from support import TESTS, pretrained, run_python
from typer.main import get_command

import bittrue as bt
from bittrue.cli import app
from bittrue.cli.recipe import load_recipe

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks(page, tmp_path, monkeypatch):
    for name in re.findall(r'create_model\("(.*)", pretrained', page.read_text("utf-8")):
        pretrained(timm.create_model, name, pretrained=True)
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


def test_the_generated_parts_are_current(monkeypatch):
    regenerated = runpy.run_path(str(ROOT / "docs/generate.py"))["regenerated"]
    for page in PAGES:
        assert (text := page.read_text("utf-8")) == regenerated(text), page.name
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [x for x in bt.__all__ if f"`{x}" not in reference or not getattr(bt, x)] == []
    monkeypatch.syspath_prepend(ROOT)
    figures = importlib.import_module("benchmarks.page")
    assert figures.FILE.read_text("utf-8") == figures.page()


def test_the_readme_repeats_the_scorecard():
    readme, figures = ((ROOT / x).read_text("utf-8") for x in ("README.md", "docs/benchmarks.md"))
    rows = re.findall(r"^\| .*", readme.split("## Accuracy")[1].split("\n## ")[0], re.M)
    assert len(rows) > 5 and [row for row in rows if row not in figures] == []


def test_the_command_takes_each_line_of_the_manual():
    lines = [
        x
        for page in PAGES
        for x in re.findall(r"^(?:\$ )?bittrue ([a-z]+ \S+ --.*)", page.read_text("utf-8"), re.M)
    ]
    assert len(lines) > 5
    for name, *arguments in map(shlex.split, lines):
        assert get_command(app).commands[name].make_context(name, arguments).params["model"]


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
