import json

import pytest
import torch
from support import Net, images, sqnr, train_steps, verified
from torch import nn
from vendor_rules import File, check_dpu, check_tidl

import bittrue as bt
from bittrue.compat import recording
from bittrue.compat.edgeai import QuantCalibrateModule, QuantTrainModule
from bittrue.compat.vitis import Inspector, torch_quantizer


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calibrate(model, **options):
    quantizer = torch_quantizer("calib", model, (torch.zeros(1, 3, 8, 8),), **options)
    for x in images(6):
        quantizer.quant_model(x)
    quantizer.export_quant_config()
    return quantizer


def test_the_calibration_records_its_target(tmp_path):
    model, x = Net().eval(), images(1)[0]
    first = calibrate(model, target="DPUCZDX8G_ISA1_B1024", device=torch.device("cpu"))
    for target in (None, "DPUCZDX8G_ISA1_B1024"):
        second = torch_quantizer("test", model, x[:1], target=target)
        assert torch.equal(second.quant_model(x), first.quant_model(x))
    assert 20 < sqnr(model(x), second.quant_model(x)) < 60
    check_dpu(path := second.export_onnx_model())
    assert path.name == "Net_int.onnx" and File(path).shapes["x"] == [1, 3, 8, 8]
    info = json.loads((path.parent / "quant_info.json").read_text())
    positions = json.loads((path.parent / "Net_int.fix_positions.json").read_text())
    assert (
        info["param"]["fc.weight"] == positions["param"]["fc.weight"]
        and info["input"] == positions["input"]
    )
    with pytest.raises(bt.QuantizationError, match=r"B1024.*B4096"):
        torch_quantizer("test", model, x, target="DPUCZDX8G_ISA1_B4096")
    with pytest.raises(bt.QuantizationError, match=r"'conv1\.weight' is not the one"):
        torch_quantizer("test", Net(), x)
    with pytest.raises(bt.QuantizationError, match="without fast_finetune"):
        second.load_ft_param()


CPU = {"bit_width": 8, "method": "maxmin", "round_mode": "half_even", "scale_type": "float"}


def config(**keys):
    with open("config.json", "w") as file:  # noqa: PTH123
        json.dump({"overall_quantize_config": {}} | keys, file)
    return "config.json"


def test_a_config_file():
    tensors = {"weights": {"per_channel": True, "bit_width": 4}, "activation": {"method": "mse"}}
    file = config(
        target_device="CPU",
        overall_quantize_config=CPU,
        tensor_quantize_config=tensors,
        include_cle=False,
    )
    qmodel = calibrate(model := Net().eval(), quant_config_file=file).quant_model.qmodel
    assert str(qmodel.plan["fc.weight"].format) == "4-bit symmetric per-channel"
    low, high = model.fc.weight.aminmax(dim=1)
    assert qmodel.encodings.get("fc.weight").scale == pytest.approx(
        torch.maximum(high / 7, -low / 8).tolist()
    )
    assert verified(qmodel, images()).exact
    assert calibrate(model, quant_config_file=config()).quant_model.target.name == "vitis-dpu"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (lambda: {"bitwidth": 4}, "bitwidth"),
        (lambda: {"lstm": True}, "lstm"),
        (lambda: {"mixbit": True}, "Did you mean 'mix_bit'"),
        (lambda: {"target": "0x101000016010407"}, "DPUCZDX8G_ISA1_B4096"),
        (
            lambda: {"quant_config_file": config(convert_relu6_to_relu=True)},
            "convert_relu6_to_relu",
        ),
        (lambda: {"quant_config_file": config(include_clee=True)}, "'include_cle'"),
        (lambda: {"quant_config_file": config(overall_quantize_config=CPU)}, "scale_type"),
        (
            lambda: {"quant_config_file": config(overall_quantize_config={"method": "entropy"})},
            "method",
        ),
    ],
)
def test_vitis_options_that_cannot_be_honoured(options, name):
    with pytest.raises(bt.QuantizationError, match=name):
        calibrate(Net(), **options())


def test_steps_out_of_order():
    with pytest.raises(bt.QuantizationError, match="holds no calibration"):
        torch_quantizer("test", Net(), images()[0])
    with pytest.raises(bt.QuantizationError, match="seen no data"):
        torch_quantizer("calib", Net(), images()[0]).export_quant_config()


def test_the_inspector(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh())
    Inspector("DPUCZDX8G_ISA1_B512").inspect(model, (images()[0],), verbose_level=0)
    assert "tanh" in (tmp_path / "quantize_result/inspect_DPUCZDX8G_ISA1_B512.txt").read_text()


def test_a_long_stream_is_thinned_evenly(monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 40)
    kept = recording.Recording()
    for index in range(100):
        kept.add((torch.tensor([float(index)]),), {})
    assert [int(args[0]) for args, _ in kept.calls] == list(range(0, 100, 16))


def test_the_freezing_schedule():
    model, moved = QuantTrainModule(Net(), images()[0], total_epochs=6), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    train_steps(model, optimizer, images(1))
    for epoch in range(6):
        before = model.module.bn1.running_mean.clone(), model.module.quantizers.ranges.clone()
        train_steps(model.train(), optimizer, [x * (1 + epoch) for x in images(2)])
        after = model.module.bn1.running_mean, model.eval().module.quantizers.ranges
        moved.append([not torch.equal(*pair) for pair in zip(before, after, strict=True)])
    assert moved == [[epoch < 2, epoch < 4] for epoch in range(6)]
    check_tidl(model.export("model.onnx"), symmetric=True)


def test_the_inner_module_takes_float_weights_and_its_own_state():
    source, x = Net().eval(), images()[0]
    model = QuantTrainModule(Net(), x, total_epochs=2)
    model.module.load_state_dict(source.state_dict())
    assert 20 < sqnr(source(x), model.eval()(x)) < 60
    twin = QuantTrainModule(Net(), x, total_epochs=2).eval()
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(x * 2), model(x * 2)) and bt.export(model, "a.onnx").exists()
    with pytest.raises(bt.QuantizationError, match=r"bittrue\.export"):
        torch.jit.trace(model.module, x)


def test_calibration_needs_no_labels_and_keeps_batch_norm():
    source, data = Net().eval(), images(6)
    model = QuantCalibrateModule(source, data[0], per_channel_q="all", bitwidth_weights=4)
    for x in data:
        model(x)
    model.eval()
    assert torch.equal(model.module.bn1.running_mean, source.bn1.running_mean)
    assert model.module.quantizers.bias_offset.any() and sqnr(source(data[0]), model(data[0])) > 20
    plan = model.module.plan
    assert plan["conv1.weight"].format.per_channel and not plan["fc.weight"].format.per_channel


@pytest.mark.parametrize(
    "options", [{"total_epochs": -1}, {"constrain_bias": 3}, {"quantize_in": False}]
)
def test_edgeai_options_that_cannot_be_honoured(options):
    with pytest.raises(bt.QuantizationError, match=next(iter(options))):
        QuantTrainModule(Net(), images()[0], **{"total_epochs": 2} | options)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_tis_earlier_guide(dynamo):
    model = QuantTrainModule(Net(), dummy_input=(x := images()[0]))
    for _ in range(3):
        train_steps(model.train(), torch.optim.SGD(model.parameters(), 0.01), [x])
    assert model.module.bn1.num_batches_tracked == 3
    with pytest.raises(Exception, match=r'bittrue\.export\(model, "model\.onnx"\)'):
        torch.onnx.export(model.eval().module, (x,), "model.onnx", dynamo=dynamo, verbose=False)
    check_tidl(bt.export(model, "model.onnx"), symmetric=True)
