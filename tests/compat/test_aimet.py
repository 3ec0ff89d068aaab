import copy
import io
import json

import onnx
import pytest
import torch
import torch.nn.functional as F
from support import (
    Net,
    images,
    is_near,
    run_file,
    same_state,
    sqnr,
    state_of,
    train_steps,
    verified,
)
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import bittrue as bt
from bittrue.compat import aimet
from bittrue.compat.aimet import QcQuantizeOpMode, QuantizationSimModel, QuantScheme, TfEncoding


def chain():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1)
    model = nn.Sequential(*layers, nn.Sigmoid(), nn.Flatten(), nn.Linear(36, 3)).eval()
    model[1].weight.data.uniform_(0.5, 2)
    return model


def run(model, batches):
    for x in batches:
        model(x)


def simulated(model=None, data=None, scheme="tf", **options):
    data = data or images()
    sim = QuantizationSimModel(chain() if model is None else model, data[0], scheme, **options)
    sim.compute_encodings(run, data)
    return sim


def config_with(folder, **defaults):
    ops = {"is_output_quantized": "True", "is_symmetric": defaults.pop("is_symmetric", "False")}
    params = {"is_quantized": "True", "is_symmetric": "True"}
    config = {"defaults": {"ops": ops, "params": params, **defaults}, "params": {}, "op_type": {}}
    config |= {"supergroups": [], "model_input": {"is_input_quantized": "True"}, "model_output": {}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


X = [-7, -5, -3, 0, 0.1, 2.5]


@pytest.mark.parametrize(
    ("defaults", "low", "high", "x", "codes"),
    [
        ({}, -5.19, 2.23, X, [0, 6, 75, 178, 181, 255]),
        ({"is_symmetric": "True"}, -5.20, 5.19, X, [c + 128 for c in (-128, -123, -74, 0, 2, 61)]),
        (
            {"is_symmetric": "True", "unsigned_symmetric": "True"},
            *(0, 5.19, [0, 1.2, 1.5, 4, 4.9, 5.3], [0, 59, 74, 197, 241, 255]),
        ),
    ],
)
def test_golden_vectors(tmp_path, defaults, low, high, x, codes):
    layer, x = nn.Linear(6, 6, bias=False), torch.tensor([x])
    layer.weight.data = torch.eye(6)
    sim = simulated(nn.Sequential(layer), [x], config_file=config_with(tmp_path, **defaults))
    # The stored delta and offset do not count.
    encoding = TfEncoding(low, high, delta=1, offset=0.2, bw=8)
    sim.model[0].input_quantizers[0].encoding = sim.model[0].output_quantizers[0].encoding = (
        encoding
    )
    found = sim.model[0].output_quantizers[0].encoding
    assert (sim.model.eval()(x) / found.delta - found.offset).round().tolist() == [codes]
    if not defaults:
        assert (found.delta, found.offset) == (pytest.approx(0.02909804), -178)
        assert (found.min, found.max) == pytest.approx((-5.179451, 2.240549))


@pytest.mark.parametrize(
    ("defaults", "delta", "offset"),
    [({}, max(2 / 127, 3 / 128), -128), ({"strict_symmetric": "True"}, 3 / 127, -127)],
)
def test_symmetric_weights(tmp_path, defaults, delta, offset):
    layer = nn.Linear(2, 1)
    layer.weight.data = torch.tensor([[-3.0, 2.0]])
    sim = simulated(
        nn.Sequential(layer), [torch.randn(4, 2)], config_file=config_with(tmp_path, **defaults)
    )
    found = sim.model[0].param_quantizers["weight"].encoding
    assert (found.delta, found.offset) == (pytest.approx(delta), offset)


def test_schemes():
    data = [torch.randn(512, 8) ** 3]
    reach = {}
    for scheme in ("tf", QuantScheme.post_training_tf_enhanced, "percentile"):
        sim = QuantizationSimModel(
            nn.Sequential(nn.Linear(8, 2)), data[0], scheme, default_output_bw=4
        )
        if scheme == "percentile":
            sim.set_percentile_value(90)
        sim.compute_encodings(lambda model: model(data[0]))
        reach[scheme] = sim.model[0].input_quantizers[0].encoding.delta
    widths = list(reach.values())
    assert widths[0] == pytest.approx(float(data[0].max() - data[0].min()) / 15)
    assert widths[0] > widths[1] > widths[2]


@pytest.mark.parametrize("scheme", ["tf", "training_range_learning_with_tf_init"])
def test_only_range_learning_moves_ranges_and_never_frozen_ones(scheme):
    sim = simulated(scheme=scheme)
    free, frozen = sim.model[2].output_quantizers[0], sim.model[4].output_quantizers[0]
    weight = sim.model[4].param_quantizers["weight"]
    frozen.set_range(-1, 1)
    frozen.freeze_encoding()
    weight.allow_overwrite(False)
    before = free.encoding, frozen.encoding, weight.encoding
    train_steps(sim.model.train(), torch.optim.Adam(sim.model.parameters(), 1e-2), images())
    assert (free.encoding == before[0]) == (scheme == "tf")
    sim.compute_encodings(run, [x * 3 for x in images()])
    assert (frozen.encoding, weight.encoding) == before[1:] and free.encoding != before[0]
    with pytest.raises(bt.QuantizationError, match="frozen"):
        frozen.set_range(-2, 2)


def test_widths_change_one_tensor_and_keep_the_ranges():
    sim = simulated()
    first, relu = sim.model[0], sim.model[2].output_quantizers[0]
    entry, top = first.input_quantizers[0].encoding, relu.encoding.max
    first.param_quantizers["weight"].bitwidth = relu.bitwidth = 4
    assert first.input_quantizers[0].encoding == entry and relu.encoding.max == pytest.approx(top)
    assert (relu.encoding.bw, first.param_quantizers["weight"].encoding[0].offset) == (4, -8)
    relu.encoding.max = 1.5
    assert relu.encoding.delta == pytest.approx(0.1) and verified(sim.model, images()).exact


def by_hand(model, encodings, x):
    """Fake quantization of exactly the tensors that have an encoding."""

    def snap(x, key):
        if (found := encodings[key]) is None:
            return x
        found = found if isinstance(found, list) else [found]
        delta = torch.tensor([e.delta for e in found]).view(-1, *[1] * (x.dim() - 1))
        offset = found[0].offset
        return (x / delta).round().clamp(offset, offset + 2 ** found[0].bw - 1) * delta

    x = F.conv2d(snap(x, "x"), snap(model[0].weight, "w0"), model[0].bias)
    x = F.max_pool2d(snap(x.relu(), "relu"), 2)
    return snap(F.conv2d(x, snap(model[3].weight, "w3"), model[3].bias), "y")


@pytest.mark.parametrize("off", ["x", "w0", "relu", "w3", "y", "relu w3", "x w0 relu w3 y"])
def test_disabling_leaves_the_other_quantizers_on(off):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)).eval()
    sim, x = simulated(model, default_output_bw=4, default_param_bw=4), torch.randn(64, 3, 8, 8)
    m = sim.model
    quantizers = {"x": m[0].input_quantizers[0], "w0": m[0].param_quantizers["weight"]}
    quantizers |= {"relu": m[1].output_quantizers[0], "w3": m[3].param_quantizers["weight"]}
    quantizers["y"] = m[3].output_quantizers[0]
    before, encodings = m(x), {key: q.encoding for key, q in quantizers.items()}
    for key in off.split():
        quantizers[key].enabled, encodings[key] = False, None
    assert {key: q.encoding for key, q in quantizers.items()} == encodings
    expected = by_hand(model, encodings, x)
    # An integer layer's bias is rounded, which the float one's is not.
    for y in (m(x), m.train()(x)):
        assert sqnr(expected, y) > sqnr(expected, before) + 4
    result = verified(m.eval(), [x])
    assert is_near(result, in_float=True), result
    for key in off.split():
        quantizers[key].enabled = True
    assert torch.equal(m(x), before)


def test_excluded_layers_leave_the_encodings(tmp_path):
    sim = simulated()
    sim.exclude_layers_from_quantization([sim.model[0], sim.model[2]])
    sim.model[7].output_quantizers[0] = None
    sim.export(tmp_path, "m", images()[0])
    found = json.loads((tmp_path / "m_torch.encodings").read_text())
    assert (set(found["activation_encodings"]), set(found["param_encodings"])) == (
        {"4", "5"},
        {"4.weight", "7.weight"},
    )


@pytest.mark.parametrize("version", ["0.6.1", "1.0.0", "2.0.0"])
@pytest.mark.sweep
def test_each_exported_file_names_its_tensors_and_loads_back(tmp_path, version):
    model, data = Net().eval(), images()
    sim = simulated(model, data, "tf_enhanced")
    sim.export(tmp_path, "m", data[0][:1], encoding_version=version)
    expected = sim.model(data[0])
    assert torch.equal(run_file(tmp_path / "m.onnx", data[0])[0], expected)
    assert sqnr(expected, run_file(tmp_path / "m_float.onnx", data[0])[0]) > 30
    for stem in ("m", "m_float"):
        graph, text = (
            onnx.load(tmp_path / f"{stem}.onnx").graph,
            (tmp_path / f"{stem}.encodings").read_text(),
        )
        names = {"x", *(t.name for t in graph.initializer), *(n.output[0] for n in graph.node)}
        document = json.loads(text)
        sections = [v for key, v in document.items() if key.endswith("encodings")]
        listed = {e if isinstance(e, str) else e["name"] for section in sections for e in section}
        assert document["version"] == version and len(listed) >= 9 and listed <= names
        fresh = QuantizationSimModel(model, data[0])
        fresh.load_encodings(tmp_path / f"{stem}.encodings")
        assert torch.equal(fresh.model(data[0]), expected)


def test_loading_only_parameters_or_only_what_is_listed(tmp_path):
    model = chain()
    source = simulated(model, default_param_bw=4)
    source.save_encodings_to_json(tmp_path, "all")
    sim = QuantizationSimModel(model, images()[0], "tf_enhanced")
    sim.set_and_freeze_param_encodings(tmp_path / "all.json")
    assert not sim.model[2].output_quantizers[0].is_initialized()
    sim.compute_encodings(run, images())
    assert (
        sim.model[4].param_quantizers["weight"].encoding
        == source.model[4].param_quantizers["weight"].encoding
    )
    document = json.loads((tmp_path / "all.json").read_text())
    del document["activation_encodings"]["7"]
    sim.load_encodings(document, partial=False)
    assert not sim.model[7].output_quantizers[0] and sim.model[5].output_quantizers[0]


def test_checkpoints_and_copies(tmp_path):
    sim, x = simulated(scheme="percentile"), images()[0]
    sim.model[2].output_quantizers[0].freeze_encoding()
    sim.model[7].param_quantizers["weight"].enabled = False
    aimet.save_checkpoint(sim, tmp_path / "sim.pth")
    with pytest.raises(bt.QuantizationError, match=r"load_checkpoint\(file_path, model\)"):
        aimet.load_checkpoint(tmp_path / "sim.pth")
    for twin in (aimet.load_checkpoint(tmp_path / "sim.pth", chain()), copy.deepcopy(sim)):
        assert torch.equal(twin.model(x), sim.model(x)) and twin.model._scheme is sim.model._scheme
        assert twin.model[2].output_quantizers[0].is_encoding_frozen
        twin.model[4].output_quantizers[0].set_range(-9, 9)
        assert not torch.equal(twin.model(x), sim.model(x))
    assert set(chain().state_dict()) < set(sim.model.state_dict())
    twin.model.load_state_dict(sim.model.state_dict())
    assert torch.equal(twin.model(x), sim.model(x))


def test_in_place():
    model, x = chain(), images()[0]
    before, optimizer = state_of(model), torch.optim.SGD(model.parameters(), 0.1)
    assert simulated(model).model is not model and same_state(before, state_of(model))
    sim = simulated(model, in_place=True)
    assert sim.model is model and len(model(x).unique()) <= 12 and verified(model, [x]).exact
    train_steps(model.train(), optimizer, [x])
    assert not torch.equal(model[7].bias, before["7.bias"])


@pytest.mark.parametrize(
    ("act", "name"),
    [
        (lambda: simulated(rounding_mode=8), "rounding_mode"),
        (lambda: simulated(scheme="tf_enhancd"), "Did you mean 'tf_enhanced'"),
        (lambda: simulated(default_output_bw=32), "default_output_bw"),
        (
            lambda: simulated(default_data_type=aimet.QuantizationDataType.float),
            "default_data_type",
        ),
        (lambda: simulated().export("o", "m", export_to_torchscript=True), "export_to_torchscript"),
        (lambda: simulated().export("o", "m", torch.zeros(1, 3, 9, 9)), "dummy_input"),
        (lambda: simulated().set_percentile_value(99), "percentile_value"),
        (lambda: setattr(simulated().model[0].output_quantizers[0], "enabled", True), "enabled"),
        (
            lambda: setattr(simulated().model[2].output_quantizers[0], "symmetric", True),
            "symmetric",
        ),
        (lambda: setattr(simulated().model[2].output_quantizers[0], "round_mode", 1), "round_mode"),
    ],
)
def test_what_cannot_be_honoured_is_named(act, name):
    with pytest.raises(bt.QuantizationError, match=name):
        act()


LAYERS = {
    "lstm": lambda: nn.LSTM(4, 6, 2, bidirectional=True),
    "gru": lambda: nn.GRU(4, 6, 2, batch_first=True),
    "rnn": lambda: nn.RNN(4, 6, bias=False),
}


def wrapped(layer):
    return aimet.QcQuantizeRecurrent(layer, 8, 8, "nearest", QuantScheme.post_training_tf).eval()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.sweep
def test_recurrent_wrapper(kind):
    layer, x = LAYERS[kind]().eval(), torch.randn(5, 7, 4)
    op, (expected, state) = wrapped(layer), layer(x)
    assert dict(op.named_parameters(recurse=False)).keys() == dict(layer.named_parameters()).keys()
    assert op.param_quantizers.keys() == dict(layer.named_parameters()).keys()
    assert torch.equal(op(x)[0], expected)
    op(x, state)
    op.compute_encoding()
    op.set_mode(QcQuantizeOpMode.ACTIVE)
    y, last = op(x)
    assert (
        25 < sqnr(expected, y) < 60
        and type(last) is type(state)
        and last[0].shape == state[0].shape
    )
    assert (
        op.input_quantizers["initial_h_l0"]
        is op.output_quantizers["h_l0"]
        is op.grouped_quantizers["hidden_l0"]
    )
    steps = y[..., :6] / op.output_quantizers[f"h_l{layer.num_layers - 1}"].encoding.delta
    assert (steps - steps.round()).abs().max() < 1e-3
    packed = pack_sequence([x[0, :2], x[1], x[2, :4]], enforce_sorted=False)
    assert sqnr(layer(packed)[0].data, op(packed)[0].data) > 25
    assert (
        sqnr(layer(x, state)[0], op(x, state)[0]) > 25 and op(x[0])[0].shape == layer(x[0])[0].shape
    )
    torch.save(op, buffer := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)(x)[0], y)

    optimizer = torch.optim.SGD(op.parameters(), 0.1)
    op.train()(x)[0].sum().backward()
    optimizer.step()
    assert not torch.equal(op.weight_hh_l0, layer.weight_hh_l0)
    op.update_params()
    assert all(torch.equal(p, getattr(op, name)) for name, p in layer.named_parameters())


def test_recurrent_quantizers_switch_on_and_off():
    layer, x = LAYERS["lstm"]().eval(), torch.randn(5, 3, 4)
    op = wrapped(layer)
    assert (
        not op.output_quantizers["c_l0"].enabled and not op.param_quantizers["bias_ih_l0"].enabled
    )
    op.output_quantizers["c_l0"].enabled = True
    op(x)
    op.compute_encoding()
    op.set_mode(QcQuantizeOpMode.ACTIVE)
    assert op.output_quantizers["c_l0"].encoding.max > 0
    scores = [sqnr(layer(x)[0], op(x)[0])]
    for group in (op.input_quantizers, op.param_quantizers):
        for quantizer in group.values():
            quantizer.enabled = False
        scores.append(sqnr(layer(x)[0], op(x)[0]))
    assert scores[0] < scores[1] < 80 < scores[2]
