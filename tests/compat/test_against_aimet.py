"""Against the real aimet-torch."""

import json
import logging
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import images, is_near, verified
from torch import nn

import bittrue as bt
from bittrue.compat.aimet import QuantizationSimModel, fold_all_batch_norms
from bittrue.compat.aimet.configurations import target_for

aimet_torch = pytest.importorskip("aimet_torch")
custom = pytest.importorskip("aimet_torch.nn.modules.custom")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
FOLDER = Path(aimet_torch.__file__).parent / "common/quantsim_config"
CONFIGS = sorted(file.name for file in FOLDER.glob("*.json"))


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


class Modular(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        bn = nn.BatchNorm2d(8) if norm else nn.Identity()
        if norm:
            bn.weight.data.uniform_(0.5, 2)
        self.stem, self.pool = nn.Sequential(nn.Conv2d(3, 8, 3), bn, nn.ReLU()), nn.MaxPool2d(2)
        self.branch, self.add, self.relu = nn.Conv2d(8, 8, 1), custom.Add(), nn.ReLU()
        self.side, self.leaky = nn.Conv2d(8, 4, 1), nn.LeakyReLU(0.2)
        self.cat, self.mean = custom.Concat(1), nn.AdaptiveAvgPool2d(1)
        self.fc, self.gate = nn.Linear(12, 6), nn.Sigmoid()

    def forward(self, x):
        x = self.pool(self.stem(x))
        x = self.relu(self.add(x, self.branch(x)))
        x = self.cat(x, self.leaky(self.side(x)))
        return self.gate(self.fc(torch.flatten(self.mean(x), 1)))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.fc = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(128, 6)

    def forward(self, x):
        return self.fc(F.relu(self.b(F.relu(self.a(x)))).flatten(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.act = nn.Conv2d(8, 8, 1), nn.Conv2d(16, 8, 1), nn.ReLU()

    def forward(self, x):
        y = self.act(self.act(self.a(x)) + x) + x
        return torch.add(F.relu(self.b(torch.cat([y, x * torch.sigmoid(y)], 1))), x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.fc = nn.Conv2d(3, 8, 3), nn.Linear(8, 6)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        x = self.blocks(F.max_pool2d(F.relu(self.stem(x)), 2))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def pair(model, data, config=None, **widths):
    options = {"config_file": config and str(FOLDER / config), **widths}
    ours = QuantizationSimModel(model.eval(), data[0], "tf", **options)
    return ours, aimet_torch.QuantizationSimModel(model, data[0], "tf", **options)


def calibrate(sim, data):
    sim.compute_encodings(lambda model: [model(x) for x in data])


@torch.no_grad()
def steps_apart(ours, theirs, data):
    name = ours.model.qmodel.encodings.modules()[
        "gate" if hasattr(ours.model, "gate") else "fc"
    ].output
    step, x = ours.model.qmodel.encodings.get(name).scale[0], torch.cat(data)
    return float((ours.model.eval()(x) - theirs.model.eval()(x)).abs().max()) / step


def test_every_shipped_configuration_loads():
    assert len(CONFIGS) >= 19
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        targets = {name: bt.Target.load(FOLDER / name) for name in CONFIGS}
    assert not targets["default_config.json"].weights.per_channel
    assert targets["htp_quantsim_config_v68.json"].weights.per_tensor_ops == ("linear",)
    default = targets["default_config_per_channel.json"]
    assert bt.Target.load("aimet").weights == default.weights


@pytest.mark.parametrize(
    ("config", "widths"),
    [
        (None, {}),
        (None, {"default_param_bw": 4, "default_output_bw": 16}),
        ("default_config.json", {}),
        ("dsp_quantsim_config.json", {}),
        ("htp_quantsim_config_v68.json", {}),
        ("htp_quantsim_config_v73.json", {}),
        ("enpu_quantsim_config_v7.json", {}),
    ],
)
@pytest.mark.sweep
def test_min_max_encodings_agree(tmp_path, config, widths):
    data, documents = images(), []
    ours, theirs = pair(Modular(), data, config, **widths)
    for name, sim in (("ours", ours), ("theirs", theirs)):
        calibrate(sim, data)
        sim.export(str(tmp_path), name, data[0])
        documents.append(json.loads((tmp_path / f"{name}_torch.encodings").read_text()))

    def flat(document):
        found = {
            f"{n}.{i}": e for n, es in document["param_encodings"].items() for i, e in enumerate(es)
        }
        for name, sides in document["activation_encodings"].items():
            found |= {
                f"{name}.{s}{i}": e for s, entries in sides.items() for i, e in entries.items()
            }
        return found

    found, expected = map(flat, documents)
    for key, entry in expected.items():
        # AIMET lists a ReLU's grid for its input too.
        mine = found.pop(key, None) or expected[{"stem.0.output0": "stem.2.output0"}[key]]
        assert mine["scale"] == pytest.approx(entry["scale"], rel=3e-5), key
        if (config, key) == ("enpu_quantsim_config_v7.json", "gate.output0"):
            # The file fixes a sigmoid's range at 0 to 1. AIMET centres it on 0, and clips at 0.5.
            assert (mine["offset"], entry["offset"]) == (0, -128)
        else:
            assert mine["offset"] == entry["offset"], key
    assert not found
    result = verified(ours.model, data)
    assert is_near(result, in_float=True), result


@pytest.mark.parametrize("make", [Modular, lambda: Modular(norm=True), Functional])
def test_ours_load_there(tmp_path, make):
    data = images()
    ours, theirs = pair(make(), data)
    calibrate(ours, data)
    ours.export(tmp_path, "m", data[0])
    theirs.load_encodings(str(tmp_path / "m_torch.encodings"), strict=True)
    assert steps_apart(ours, theirs, data) <= 1.005


@pytest.mark.parametrize("make", [Modular, lambda: Modular(norm=True), Functional])
@pytest.mark.slow
def test_theirs_load_here(tmp_path, make):
    data, model = images(), make()
    _, theirs = pair(model, data, default_param_bw=4)
    calibrate(theirs, data)
    theirs.export(str(tmp_path), "m", data[0])
    files = [tmp_path / "m_torch.encodings", tmp_path / "m.encodings"]
    for version, dynamo in (("0.6.1", False), ("2.0.0", False), ("2.0.0", True)):
        files.append(tmp_path / f"v{version[0]}{dynamo}.encodings")
        path = str(files[-1].with_suffix(".onnx"))
        theirs.onnx.export((data[0],), path, encoding_version=version, dynamo=dynamo)
    files.append(tmp_path / "alone.encodings")
    files[-1].write_bytes(files[1].read_bytes())
    for file in files:
        ours = QuantizationSimModel(model, data[0])
        ours.load_encodings(file)
        assert steps_apart(ours, theirs, data) <= 1.005, file.name


def test_encodings_of_a_prepared_model_load_into_the_original(tmp_path):
    from aimet_torch.model_preparer import prepare_model

    data, model = images(), Residual().eval()
    theirs = aimet_torch.QuantizationSimModel(prepare_model(model), data[0], "tf")
    calibrate(theirs, data)
    theirs.export(str(tmp_path), "m", data[0])
    for name in ("m.encodings", "m_torch.encodings"):
        ours = QuantizationSimModel(model, data[0])
        ours.load_encodings(tmp_path / name)
        assert steps_apart(ours, theirs, data) <= 1.005, name
    # One add of each block is fused, so the file alone does not tell which the others are.
    (tmp_path / "m.onnx").unlink()
    with pytest.raises(bt.QuantizationError, match=r"module_add_1.*ONNX file beside"):
        ours.load_encodings(tmp_path / "m_torch.encodings")


@torch.no_grad()
@pytest.mark.slow
def test_a_deep_model_differs_by_rounding_alone(tmp_path):
    """AIMET's biases and sums are float. The few codes that this moves spread with each layer."""
    from aimet_torch.model_preparer import prepare_model

    data, model = images(1, side=32), torchvision.models.resnet18(num_classes=10)
    for _ in range(30):
        model(data[0])
    fold_all_batch_norms(model.eval(), data[0].shape)
    theirs = aimet_torch.QuantizationSimModel(prepare_model(model), data[0], "tf")
    calibrate(theirs, data)
    theirs.export(str(tmp_path), "m", data[0])
    ours = QuantizationSimModel(model, data[0])
    ours.load_encodings(tmp_path / "m.encodings")
    simulation, found, apart = ours.model.simulation, {}, []

    def keep(stage, values):
        if grid := stage.output.type:
            found[grid.scale, stage.name] = values.real(stage.output)

    def compare_and_go_on_from_ours(module, inputs, y):
        step, y = float(module.output_quantizers[0].get_scale()), y.dequantize()
        alike = [
            x for (s, _), x in found.items() if x.shape == y.shape and abs(s / step - 1) < 1e-4
        ]
        if not alike:  # the pool of one position
            return y
        nearest = min(alike, key=lambda x: (x - y).norm())
        apart.append(((nearest - y) / step).abs().round())
        return nearest

    simulation.interpreter(simulation.graph).run(data, keep)
    for module in theirs.qmodules():
        if any(module.output_quantizers):
            module.register_forward_hook(compare_and_go_on_from_ours)
    theirs.model(data[0])
    assert len(apart) >= 29 and all(steps.max() <= 1 for steps in apart)
    assert torch.cat([steps.flatten() for steps in apart]).mean() < 0.002


def test_aimet_takes_our_file_for_a_model_with_functions(tmp_path):
    ours, theirs = pair(Residual(), data := images())
    calibrate(ours, data)
    ours.export(tmp_path, "m", data[0])
    theirs.load_encodings(str(tmp_path / "m_torch.encodings"), strict=True)
    scale = theirs.model.fc.output_quantizers[0].get_scale().item()
    assert scale == pytest.approx(ours.model.qmodel.encodings.get("fc").scale[0])


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("per_tensor", "default_config.json"),
        ("htp_v66", "htp_quantsim_config_v66.json"),
        ("enpu_v6", "enpu_quantsim_config_v6.json"),
        ("enpu_v7", "enpu_quantsim_config_v7.json"),
    ],
)
def test_a_named_configuration_is_the_shipped_one(name, file):
    ours, theirs = target_for(name), bt.Target.load(FOLDER / file)
    labels = {"name", "description", "sources"}
    assert ours.model_dump(exclude=labels) == theirs.model_dump(exclude=labels)
