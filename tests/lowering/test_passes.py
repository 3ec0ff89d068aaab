from typing import get_args

import pytest
import torch
from edge_models import block
from support import Lambda, calibrated, images
from torch import nn

import bittrue as bt
from bittrue.execution import Interpreter
from bittrue.lowering.passes import PASSES
from bittrue.targets.target import Pass

HTP = bt.Target.load("qualcomm-htp")
WIDE = {"overrides": {"b": {"activation_bits": 16}}}


def then(layer):
    return lambda: nn.Sequential(block(3, 8, 3), layer())


def joined():
    parts = {"a": block(3, 8, 3), "b": nn.Conv2d(8, 8, 1), "c": nn.Conv2d(16, 4, 1)}
    return Lambda(lambda m, x: m.c(torch.cat([y := m.a(x), m.b(y)], 1)), **parts)


# For each of the file's passes, a model that it rewrites.
NEEDED = {
    "widen": (joined, WIDE),
    "regrid_first": (joined, {}),
    "undilate": (then(lambda: nn.Conv2d(8, 8, 3, 2, 2, 2, groups=8)), {}),
    "reach_every_output": (then(lambda: nn.ConvTranspose2d(8, 4, 2, 2, 0, 1)), {}),
    "pool_as_conv": (then(lambda: nn.AvgPool2d(3, 1, 1)), {}),
    "widen_large_outputs": (then(lambda: nn.Linear(12, 300)), {}),
    "fence_activations": (then(lambda: nn.Sequential(nn.Conv2d(8, 4, 1), nn.Hardswish())), {}),
}


def test_a_target_can_name_every_pass():
    assert (
        set(get_args(Pass))
        == set(PASSES)
        == {*NEEDED, *HTP.passes, *bt.Target.load("litert-micro").passes}
    )


@pytest.mark.parametrize("name", NEEDED)
def test_a_files_pass_changes_the_program_and_not_its_function(name):
    make, options = NEEDED[name]
    qmodel = calibrated(make().eval(), data := images(side=12), target=HTP, **options)
    rewritten = PASSES[name](qmodel.program)
    assert str(rewritten) != str(qmodel.program)
    errors = (Interpreter(rewritten).run([data[0]])[0] - qmodel(data[0])).abs()
    steps = (errors / list(qmodel.program)[-1].inputs[0].grid.scale).round()
    assert steps.max() <= (name == "widen") and steps.mean() < 0.1  # it alone rounds twice


@pytest.mark.parametrize(
    ("text", "passes", "file_passes"),
    [
        ("", HTP.passes, HTP.file.passes),
        ('passes = []\n[file]\npasses = ["undilate"]', (), ("undilate",)),
        ('arithmetic = "exact"', (), HTP.file.passes),
        ('[file]\nform = "qdq"', HTP.passes, ()),
    ],
)
def test_passes_go_with_the_arithmetic_and_the_form(tmp_path, text, passes, file_passes):
    (path := tmp_path / "chip.toml").write_text(f'extends = "qualcomm-htp"\n{text}')
    target = bt.Target.load(path)
    assert (target.passes, target.file.passes) == (passes, file_passes)


def test_an_unknown_pass_is_refused(tmp_path):
    (path := tmp_path / "chip.toml").write_text('extends = "aimet"\npasses = ["widen_layer"]')
    with pytest.raises(bt.QuantizationError, match="widen_layers"):
        bt.Target.load(path)
