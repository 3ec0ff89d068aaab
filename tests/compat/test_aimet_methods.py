"""AIMET's methods, in its own order of calls."""

import copy
import json
import warnings

import onnx
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import TESTS, Lambda, Net, images, same_state, sqnr, state_of
from torch import nn

import bittrue as bt
from bittrue.compat import aimet
from bittrue.compat.aimet import QuantizationSimModel

SHAPE = (1, 3, 8, 8)


def run(model, batches):
    for x in batches:
        model(x)


def simulated(model, data, **options):
    sim = QuantizationSimModel(model, data[0], "tf", **options)
    sim.compute_encodings(run, data)
    return sim


def trained(model):
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 2)
            if module.affine:
                module.weight.data.uniform_(0.5, 2)
                module.bias.data.normal_(0, 0.3)
    return model.eval()


def norms(model):
    return [name for name, module in model.named_modules() if hasattr(module, "running_var")]


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return F.relu(super().forward(x))


def test_folding_keeps_the_function_and_leaves_what_it_cannot_fold():
    def forward(m, x):
        x = m.n1(m.grouped(m.n0(m.first(x))))
        x = m.n3(m.twice(m.twice(m.n2(m.a(x)))))
        x = m.n4(y := m.b(x)) + y
        return m.n5(m.fc(x.mean((2, 3))))

    parts = {name: nn.Conv2d(4, 4, 1) for name in ("a", "b", "twice")}
    parts |= {f"n{i}": nn.BatchNorm2d(4, affine=i > 0) for i in (0, 1, 3, 4)}
    model = Lambda(forward, **parts, n2=WithActivation(4), n5=nn.BatchNorm1d(6), fc=nn.Linear(4, 6))
    model.first = nn.Conv2d(3, 4, 3, bias=False)
    model.grouped = nn.ConvTranspose2d(4, 4, 2, groups=2)
    x = images()[0]
    expected, first = trained(model)(x), (model.first, model.n0)
    pairs = aimet.fold_all_batch_norms(model, x.shape)
    assert len(pairs) == 3 and pairs[0] == first and norms(model) == ["n3", "n4", "n2"]
    assert sqnr(expected, model(x)) > 100


def test_a_layer_that_would_ignore_its_new_bias_is_refused():
    class Plain(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight)

    model = trained(nn.Sequential(Plain(3, 4, 1, bias=False), nn.BatchNorm2d(4)))
    before = state_of(model)
    for method in (aimet.fold_all_batch_norms, aimet.equalize_model):
        with pytest.raises(bt.QuantizationError, match="Nothing was changed"):
            method(model, SHAPE)
        with pytest.raises(bt.QuantizationError, match="input_shapes"):
            method(model, None)
    assert same_state(before, state_of(model))


def uneven(activation=nn.ReLU):
    first, depthwise = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8)
    last, spread = nn.Conv2d(8, 4, 1), torch.logspace(-2.5, 0, 8)
    layers = first, nn.BatchNorm2d(8), activation(), depthwise, activation(), last
    model = trained(nn.Sequential(*layers))
    model[1].weight.data *= spread
    model[1].bias.data *= spread
    depthwise.weight.data /= spread.view(-1, 1, 1, 1)
    return model


def test_equalizing_and_then_exporting(tmp_path):
    model, data = uneven(), images()
    expected, config = model(data[0]), aimet.get_path_for_per_tensor_config()
    before = sqnr(expected, simulated(model, data, config_file=config).model(data[0]))
    aimet.equalize_model(model, [SHAPE])
    assert not norms(model) and sqnr(expected, model(data[0])) > 90
    sim = simulated(model, data, config_file=config)
    assert sqnr(expected, sim.model(data[0])) > before + 15
    sim.export(tmp_path, "m", data[0])
    assert len(list(tmp_path.iterdir())) == 5
    assert bt.verify(sim.model, tmp_path / "m.onnx", data).exact


def test_ceilings_are_lifted_from_modules_and_kept_in_functions():
    with pytest.warns(bt.QuantizationWarning, match="ReLU6 of '2'"):
        aimet.equalize_model(model := uneven(nn.ReLU6), SHAPE)
    assert type(model[2]) is nn.ReLU
    model, x = uneven(lambda: nn.Hardtanh(0, 0.2)), images()[0]
    expected = model(x)
    aimet.equalize_model(model, dummy_input=x)
    assert sqnr(expected, model(x)) > 90


def test_an_export_writes_all_or_nothing(tmp_path):
    sim = simulated(uneven(), data := images())
    (tmp_path / "m_float.encodings").mkdir()
    (tmp_path / "m.onnx").write_text("earlier")
    with pytest.raises(bt.QuantizationError, match="is a folder"):
        sim.export(tmp_path, "m", data[0])
    bt.equalize(sim.model, data)
    with pytest.raises(bt.QuantizationError, match="equalize_model"):
        sim.export(tmp_path, "m", data[0])
    assert len(list(tmp_path.iterdir())) == 2 and (tmp_path / "m.onnx").read_text() == "earlier"


@pytest.mark.parametrize("config", [None, "per_tensor", "htp_v68"])
@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.sweep
def test_adaround_survives_the_way_through_a_float_model(tmp_path, config, fold):
    model = trained(Net(16))
    data = [x.mean(1, keepdim=True) + 0.3 * x for x in images(10, rows=16)]
    if fold:
        aimet.fold_all_batch_norms(model, SHAPE)
    before, expected = state_of(model), model(data[-1])
    params = aimet.AdaroundParameters([(x, 0) for x in data], 8)
    with warnings.catch_warnings(action="error", category=bt.QuantizationWarning):
        warnings.filterwarnings("ignore", ".*one scale cannot undo")  # for AIMET itself
        rounded = aimet.Adaround.apply_adaround(
            model, data[0], params, tmp_path, "m", 4, [(model.fc, 8)], default_config_file=config
        )
    assert same_state(before, state_of(model))
    options = {"default_param_bw": 4, "config_file": config}
    sim = QuantizationSimModel(rounded, data[0], "tf", **options)
    sim.set_and_freeze_param_encodings(tmp_path / "m.encodings")
    sim.compute_encodings(run, data[:8])
    assert sim.model.fc.param_quantizers["weight"].bitwidth == 8
    for layer in sim.model.simulation.layers():
        weight = sim.model.simulation.deployment().weight_of(layer.step.name)
        assert sqnr(layer.weight, weight.real) > 90
    nearest = simulated(model, data[:8], **options).model(data[-1])
    assert sqnr(expected, sim.model(data[-1])) > sqnr(expected, nearest) + 6


def test_adaround_options(tmp_path):
    model, data = trained(Net()), images()
    with pytest.warns(bt.QuantizationWarning, match="no effect"):
        params = aimet.AdaroundParameters(
            [{"x": x} for x in data], 3, 32, 0.5, forward_fn=lambda m, batch: m(batch["x"])
        )
    arguments = model, data[0], params, tmp_path, "m"
    rounded = aimet.Adaround.apply_adaround(*arguments, ignore_quant_ops_list=[model.fc])
    assert torch.equal(rounded.fc.weight, model.fc.weight)
    assert len(rounded.conv1.weight[0].unique()) <= 16
    with pytest.raises(bt.QuantizationError, match="modules of the model"):
        aimet.Adaround.apply_adaround(*arguments, ignore_quant_ops_list=[nn.ReLU()])
    params.num_batches = 4
    with pytest.raises(bt.QuantizationError, match="has 3"):
        aimet.Adaround.apply_adaround(*arguments)


def test_bias_correction_removes_the_mean_error():
    model, data = trained(Net()), [x + 2 for x in images(8)]
    expected, corrected = model(x := torch.cat(data)), copy.deepcopy(model)
    settings = aimet.QuantParams(weight_bw=4, quant_scheme="tf")
    aimet.correct_bias(corrected, settings, 32, [(x, 0) for x in data], 32)
    errors = [
        (simulated(m, data, default_param_bw=4).model(x) - expected).mean(0).norm()
        for m in (model, corrected)
    ]
    assert errors[1] < errors[0] / 4


def test_the_analyzer_finds_the_harmful_layer(tmp_path):
    model, data = uneven(), images()
    expected = model(data[0])
    analyzer = aimet.QuantAnalyzer(
        model,
        data[0],
        aimet.CallbackFunc(run, data),
        lambda m: min(sqnr(expected, m(data[0])), 100),
        modules_to_ignore=[],
    )
    analyzer.enable_per_layer_mse_loss(data, 2)
    analyzer.analyze(results_dir=tmp_path)
    found = {file.stem: json.loads(file.read_text()) for file in tmp_path.rglob("*.json")}
    alone, without = found["per_layer_quant_enabled"], found["per_layer_quant_disabled"]
    assert min(alone, key=alone.get) == max(without, key=without.get) == "0"
    scores = found["model_sensitivity"]
    assert scores["float"] == 100 and scores["weights"] > scores["activations"] + 10
    sim = QuantizationSimModel(model, data[0])
    sim.compute_encodings(run, data)
    x = torch.cat(data[:2])
    loss = F.mse_loss(sim.model(x), model(x))
    assert found["per_layer_mse_loss"]["5"] == pytest.approx(loss.item(), rel=0.05)
    assert found["activations"]["5_output_0"][1] == sim.model[5].output_quantizer.encoding.max
    assert len(found["weights"]["5_weight"]) == 4 and (tmp_path / "analysis.html").is_file()


def test_the_validator_and_the_preparer():
    model, x = Net().eval(), images()[0]
    prepared = aimet.prepare_model(model)
    assert prepared is not model and torch.equal(prepared(x), model(x))
    assert aimet.ModelValidator.validate_model(prepared, model_input=x)
    with pytest.warns(bt.QuantizationWarning):
        assert not aimet.ModelValidator.validate_model(model, x[:, :2])


def test_calibration_in_a_block_equals_the_callback():
    model, data = trained(Net()), images()
    sim = QuantizationSimModel(model.train(), data[0], "tf")
    with aimet.nn.compute_encodings(sim.model):
        run(sim.model, data)
    assert sim.model.training and sim.model.bn1.training
    assert torch.equal(sim.model.eval()(data[0]), simulated(model, data).model.eval()(data[0]))
    assert list(sim.qmodules()) == [m for _, m in sim.named_qmodules()] and all(sim.quantizers())
    with (
        pytest.raises(bt.QuantizationError, match="no data"),
        aimet.nn.compute_encodings(sim.model),
    ):
        pass


def ends(path):
    file = onnx.load(path)
    return file.graph.input[0].name, file.graph.output[0].name, file.opset_import[0].version


@pytest.mark.parametrize("config", [None, "htp_v73"])
def test_names_and_opsets(tmp_path, config):
    sim = simulated(Net().eval(), data := images(), config_file=config)
    arguments = aimet.OnnxExportApiArgs(17, ["image"], ["logits"])
    with pytest.warns(bt.QuantizationWarning, match=r"'a\.onnx' cannot be written at opset"):
        sim.export(tmp_path, "a", data[0], arguments)
    sim.onnx.export(data[0], tmp_path / "b.onnx", input_names=["image"], encoding_version="2.0.0")
    aimet.onnx.export(sim.model, data[0], tmp_path / "c.onnx", output_names=["y"], dynamo=False)
    assert ends(tmp_path / "a_float.onnx") == ("image", "logits", 17)
    for stem, names in {
        "a": ("image", "logits"),
        "b": ("image", "output"),
        "c": ("x", "y"),
    }.items():
        assert ends(tmp_path / f"{stem}.onnx") == (*names, 21)
        assert bt.verify(sim.model, tmp_path / f"{stem}.onnx", data).max_steps <= 1
    for stem in ("a", "a_float", "b"):
        twin = QuantizationSimModel(sim.model.model, data[0], config_file=config)
        twin.load_encodings(tmp_path / f"{stem}.encodings")
        assert torch.equal(twin.model(data[0]), sim.model(data[0]))
    with pytest.raises(bt.QuantizationError, match="axis 1 of 'x'"):
        sim.export(tmp_path, "d", onnx_export_args={"dynamic_axes": {"x": {1: "channels"}}})


@pytest.mark.parametrize("config", ["htp_v68", "htp_v73"])
def test_a_state_dict_from_when_these_names_had_one_target(config):
    stored = safetensors.torch.load_file(TESTS / "data/state-htp.safetensors")
    x, expected = stored.pop("x"), stored.pop("y")
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 3)).eval()
    sim = QuantizationSimModel(model, x, config_file=config)
    assert sim.model.plan["2.weight"].format.per_channel == (config != "htp_v68")
    with pytest.warns(bt.QuantizationWarning, match="earlier description"):
        sim.model.load_state_dict(stored)
    assert torch.equal(sim.model(x), expected)
