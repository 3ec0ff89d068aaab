import re
from dataclasses import replace

import pytest
import torch
from support import TESTS, Lambda, Net, calibrated, images, same_state, sqnr, state_of
from torch import nn

import bittrue as bt


def chain(middle=lambda x: x, width=8):
    parts = {
        "first": nn.Conv2d(3, 8, 3),
        "second": nn.Conv2d(8, 8, 1),
        "last": nn.Conv2d(width, 4, 1),
    }
    model = Lambda(lambda m, x: m.last(middle(m.second(m.first(x).relu()))), **parts)
    return model.eval()


def outlier():
    model = chain()
    model.second.bias.data[2], model.last.weight.data[:, 2] = 300, 0
    return model, {}, "second", "outlier channel"


def coarse():
    return chain(), {"second": {"weight_bits": 2}}, "second", "too few bits"


def uneven():
    model = chain()
    model.first.weight.data[0] *= 60
    model.first.bias.data[0] = -1e3  # the channel stays off, so only the weight is at fault
    return model, {"first": {"per_channel": False}}, "first", "uneven channels"


def concat():
    model = chain(lambda x: torch.cat([x, x * 500], 1), 16)
    model.last.weight.data[:, 8:] = 0
    return model, {}, "cat", "mixed ranges in a concat"


def mask():
    holes = torch.zeros(6, 6)
    holes[::2, ::2] = -300

    def pool(x):
        return nn.functional.max_pool2d(x + holes.expand(x.shape[0], 1, 6, 6), 2)

    return chain(pool), {}, "add", "mask"


@pytest.mark.parametrize("plant", [outlier, coarse, uneven, concat, mask])
def test_a_planted_fault_comes_first_and_the_advice_repairs_it(plant):
    (model, overrides, layer, cause), data, x = plant(), images(4, rows=8), images(rows=32)[0]
    qmodel = calibrated(model, data, overrides=overrides, method="minmax")
    before = state_of(qmodel)
    analysis = bt.analyze(qmodel, data)
    assert same_state(before, state_of(qmodel))
    worst = analysis.layers[0]
    assert worst.name == layer, analysis
    assert worst.cause == cause, analysis
    repaired = calibrated(model, data, overrides=analysis.overrides, method="minmax")
    assert sqnr(model(x), qmodel(x)) + 8 < sqnr(model(x), repaired(x)) > 30


def test_a_tensors_own_harm_is_that_of_quantizing_it_alone():
    model, data = nn.Linear(64, 64), [torch.randn(32, 64)]
    qmodel = calibrated(model, data, weight_bits=3, activation_bits=16)
    worst = bt.analyze(qmodel, data).layers[0]
    assert worst.kind == "weight" and worst.measured and worst.share > 0.99
    assert worst.sqnr == pytest.approx(sqnr(model(data[0]), qmodel(data[0])), abs=0.05)


def test_data_beyond_the_calibrated_range_is_called_clipping():
    qmodel = calibrated(nn.Linear(8, 8), [torch.rand(99, 8)], method="minmax", wide_outputs=True)
    worst = bt.analyze(qmodel, [torch.rand(400, 8) * 2], samples=400).layers[0]
    assert worst.cause == "clipping" and worst.clipped == pytest.approx(0.5, abs=0.03)


def test_the_users_metric_decides_the_order():
    layers = {"loud": nn.Linear(8, 8), "wanted": nn.Linear(8, 8)}
    model, x = Lambda(lambda m, x: (m.loud(x), m.wanted(x)), **layers), torch.randn(32, 8)
    overrides = {"loud": {"weight_bits": 2}, "wanted": {"weight_bits": 4}}
    qmodel = calibrated(model, [x], overrides=overrides)
    assert bt.analyze(qmodel, [x]).layers[0].name == "loud"
    by_metric = bt.analyze(qmodel, [x], metric=lambda q: -(q(x)[1] - model(x)[1]).norm())
    assert by_metric.layers[0].name == "wanted" and by_metric.layers[0].metric_drop > 0


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (nn.LSTM(4, 8, proj_size=3), torch.randn(6, 5, 4)),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(6, 5, 8)),
        (nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 3)), torch.randint(9, (6, 5))),
        (nn.Softmax(1), torch.randn(6, 5)),
    ],
)
@pytest.mark.sweep
def test_other_kinds_of_model(model, x, tmp_path):
    qmodel = bt.quantize(model, [x, x, x])
    analysis = bt.analyze(qmodel, [x])
    assert len(analysis.layers) == len(qmodel.plan.grids) + len(qmodel.plan.weights)
    assert all(layer.sqnr > 20 for layer in analysis.layers) and analysis.verdict.sqnr > 20
    assert "latency" in analysis.to_html(tmp_path / "report.html").read_text()


def test_a_long_latency_is_written_out():
    x = torch.randn(6, 5)
    analysis = bt.analyze(bt.quantize(nn.Linear(5, 2), [x]), [x])
    verdict = replace(analysis.verdict, milliseconds=2431.7, float_milliseconds=0.12345)
    printed = " ".join(str(replace(analysis, verdict=verdict)).split())
    assert "2,432 ms for one sample on this CPU; float takes 0.123 ms" in printed


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    name, model = "<script>alert(1)<script> $x$ \x1b[31m{{7*7}}", nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))
    data = [torch.randn(16, 4)]
    analysis = bt.analyze(calibrated(model, data, weight_bits=2), data)
    page = analysis.to_html(tmp_path / "new/report.html").read_text()
    assert "&lt;script&gt;" in page and "{{7*7}}" in page
    for shown in (page, analysis._repr_html_()):
        assert "<script" not in shown and "\x1b" not in shown
    assert "\x1b" not in str(analysis)
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', page))
    assert page.index('id="verdict"') < page.index("Error by layer") < page.index('id="plan"')


def test_inspect_names_what_the_target_lacks():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sigmoid(), nn.Conv2d(4, 4, 1), nn.Flatten())
    result = bt.inspect(model, images()[0], target=TESTS / "data/target-v1.toml")
    assert [(f.layer, f.reason) for f in result.findings] == [
        ("1", "the target has no integer sigmoid")
    ]
    assert result.pieces == 2 and result.findings[0].fix in str(result)
    for sound in (model, Net()):
        result = bt.inspect(sound, images()[0], target="onnxruntime")
        assert (result.findings, result.pieces) == ([], 1)


def test_an_even_spread_is_no_outlier_and_a_used_effort_is_not_advised():
    for seed in range(3):
        torch.manual_seed(seed)
        model, data = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)), torch.randn(64, 4).split(8)
        for layer in bt.analyze(bt.quantize(model, data, effort="best"), data).layers:
            assert layer.cause != "outlier channel" and "effort" not in layer.advice, layer
