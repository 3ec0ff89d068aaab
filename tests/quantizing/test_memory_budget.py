"""`max_flash` and `max_ram`, against the exported file and tflite-micro's own allocator."""

import re

import pytest
import torch
from support import Lambda, images, sqnr
from torch import nn

import bittrue as bt

micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
from bittrue.backends.litert import file as litert_file  # noqa: E402
from bittrue.backends.litert.arena import arena_size  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.QuantizationWarning")
INTEGER = {"io": "integer", "channels_last": True}


def two_branches():
    """The faint one matters little, and has as many weights as the other."""

    def forward(m, x):
        x = m.depthwise(m.stem(x).relu()).relu()
        return m.head((m.loud(x) + m.faint(x) / 20).mean((2, 3)))

    layers = {name: nn.Conv2d(32, 32, 3) for name in ("loud", "faint")}
    layers |= {"stem": nn.Conv2d(3, 32, 3), "depthwise": nn.Conv2d(32, 32, 3, 2, groups=32)}
    return Lambda(forward, **layers, head=nn.Linear(32, 4)).eval()


def widths(qmodel):
    return {row.name: row.format.bits for row in qmodel.plan if row.kind == "weight"}


def figure(error, words):
    return int(re.search(rf"{words} ([\d,]+\d)", str(error.value))[1].replace(",", ""))


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("target", ["litert-micro", "onnxruntime"])
def test_the_layer_that_loses_least_is_narrowed_and_the_whole_file_fits(target, effort, tmp_path):
    model, data = two_branches(), images(6, side=16)
    options, suffix = {"target": target, "effort": effort}, bt.Target.load(target).abilities.suffix
    free = bt.export(bt.quantize(model, data, **options), tmp_path / f"free{suffix}")
    qmodel = bt.quantize(model, data, max_flash=(limit := free.stat().st_size - 2500), **options)
    path = bt.export(qmodel, tmp_path / f"model{suffix}")
    assert path.stat().st_size <= limit and bt.verify(qmodel, path, data).exact
    assert [name for name, bits in widths(qmodel).items() if bits < 8] == ["faint.weight"]
    assert sqnr(model(data[0]), qmodel(data[0])) > 25
    assert "faint" in qmodel.improvements[0].detail
    fresh = bt.prepare(model, data[0], target=target)
    fresh.load_state_dict(qmodel.state_dict())
    assert torch.equal(fresh.eval()(data[0]), qmodel(data[0]))


def test_what_narrowing_cost_is_judged_on_the_same_rows_however_they_are_batched():
    model, rows = two_branches(), images(1, 4, side=16)[0]
    size = bt.inspect(model, rows, target="litert-micro").memory.flash
    options = {"target": "litert-micro", "max_flash": size - 2500, "effort": "fast"}
    whole, apart = (
        bt.quantize(model, data, **options).improvements[0] for data in ([rows], rows.split(1))
    )
    assert (apart.before, apart.after) == pytest.approx((whole.before, whole.after), rel=1e-3)


def test_a_budget_that_is_met_changes_nothing():
    model, data = two_branches(), images(6, side=16)
    free = bt.quantize(model, data, target="litert-micro")
    bound = bt.quantize(model, data, target="litert-micro", max_flash=10**6, max_ram=10**6)
    assert torch.equal(free(data[0]), bound(data[0]))


def test_a_width_that_an_override_gives_is_kept():
    model, data = two_branches(), images(side=16)
    size = bt.inspect(model, data[0], target="litert-micro").memory.flash
    options = {"target": "litert-micro", "overrides": {"faint": {"weight_bits": 8}}}
    found = widths(bt.quantize(model, data, max_flash=size - 2500, effort="fast", **options))
    assert (found["faint.weight"], found["loud.weight"], found["depthwise.weight"]) == (8, 4, 8)


@pytest.mark.parametrize(("key", "layer"), [("max_flash", "'loud'"), ("max_ram", "'depthwise'")])
def test_the_error_gives_the_least_that_does_fit_and_its_layer(key, layer):
    model, data = two_branches(), images(side=32)
    options = {"target": "litert-micro", "effort": "fast"}
    with pytest.raises(bt.QuantizationError, match=layer) as error:
        bt.quantize(model, data, **options, **{key: 1000})
    bt.quantize(model, data, **options, **{key: (least := figure(error, "least is"))})
    with pytest.raises(bt.QuantizationError, match="No model fits"):
        bt.quantize(model, data, **options, **{key: least - 1})


def test_only_the_activations_at_the_peak_are_narrowed(tmp_path):
    model, data = two_branches(), images(side=48)
    options = {"target": "litert-micro", "activation_bits": 16}
    limit = int(0.9 * bt.inspect(model, data[0], **options).memory.ram)
    qmodel = bt.quantize(model, data, max_ram=limit, **options)
    path = bt.export(qmodel, tmp_path / "model.tflite", **INTEGER)
    micro.Interpreter.from_file(str(path), arena_size=limit).invoke()
    assert qmodel.encodings.format("stem").bits == 8 and qmodel.encodings.format("head").bits == 16
    assert bt.verify(qmodel, path, data).exact


def test_a_weight_that_would_be_unpacked_past_the_arena_stays(tmp_path):
    sizes = 64, 256, 16, 64, 16, 64, 8
    model = nn.Sequential(*map(nn.Linear, sizes, sizes[1:])).eval()
    with torch.no_grad():
        model[0].weight.copy_(model[0].weight.sign())  # so it would lose nothing
    data, options = [torch.randn(16, 64) for _ in range(3)], {"target": "litert-micro"}
    given = bt.inspect(model, data[0], **options).memory
    options |= {"max_flash": given.flash - 1000, "effort": "fast"}
    assert widths(bt.quantize(model, data, **options))["0.weight"] == 4
    qmodel = bt.quantize(model, data, max_ram=(ram := given.ram + 5000), **options)
    assert widths(qmodel)["0.weight"] == 8
    assert arena_size(bt.export(qmodel, tmp_path / "model.tflite", **INTEGER)) <= ram


def test_max_drop_widens_nothing_past_the_flash():
    model, data = two_branches(), images(6, side=16)
    size = bt.inspect(model, data[0], target="litert-micro").memory.flash

    def metric(candidate):
        return -float((candidate(data[0]) - model(data[0])).abs().max())

    options = {"target": "litert-micro", "metric": metric, "max_flash": size - 7000}
    with pytest.raises(bt.QuantizationError, match="max_drop") as error:
        bt.quantize(model, data, max_drop=1e-9, **options)
    assert widths(error.value.nearest)["loud.weight"] == 4
    assert widths(bt.quantize(model, data, max_drop=1, **options))["loud.weight"] == 4


def test_an_ethos_u_counts_what_vela_makes():
    pytest.importorskip("ethosu")
    model, data = two_branches(), images(side=16)
    given = bt.inspect(model, data[0], target="ethos-u55")
    assert (given.memory.flash, given.memory.ram) == (given.vela.file_bytes, given.vela.sram_bytes)
    limit = given.memory.flash - 3000
    qmodel = bt.quantize(model, data, target="ethos-u55", max_flash=limit, effort="fast")
    result = bt.analyze(qmodel, data)
    assert result.verdict.memory.flash <= limit and widths(qmodel)["faint.weight"] == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_flash": "64k"}, "number of bytes"),
        ({"max_flash": 0}, "number of bytes"),
        ({"max_ram": float("nan"), "target": "litert-micro"}, "number of bytes"),
        ({"max_ram": 10**5}, "microcontroller's arena"),
    ],
)
def test_an_unusable_budget(options, words):
    with pytest.raises(bt.QuantizationError, match=words):
        bt.quantize(two_branches(), images(side=16), **options)


def test_inspect_and_the_report_give_both_figures_and_name_the_peak(tmp_path):
    model, data = two_branches(), images(side=32)
    qmodel = bt.quantize(model, data, target="litert-micro", effort="fast")
    path = bt.export(qmodel, tmp_path / "model.tflite", **INTEGER)
    foreseen, result = bt.inspect(model, data[0], target="litert-micro"), bt.analyze(qmodel, data)
    assert foreseen.memory.flash == pytest.approx(path.stat().st_size, rel=0.02)
    assert foreseen.memory.ram == arena_size(path) == result.verdict.memory.ram
    assert "depthwise needs most" in str(foreseen) and "depthwise needs most" in str(result)
    assert dict(foreseen.memory.layers)["depthwise"] >= 32 * (30**2 + 14**2)
    result.to_html(tmp_path / "report.html")
    assert 'id="memory"' in (tmp_path / "report.html").read_text()


def test_branches_are_ordered_so_that_the_arena_is_least(tmp_path, monkeypatch):
    def forward(m, x):
        wide = [layer(x) for layer in m.widening]
        return sum(layer(y) for layer, y in zip(m.narrowing, wide, strict=True))

    layers = (nn.ModuleList(nn.Conv2d(*n, 1) for _ in range(4)) for n in ((3, 32), (32, 2)))
    model, data = Lambda(forward, widening=next(layers), narrowing=next(layers)), images(side=32)
    qmodel = bt.quantize(model, data, target="litert-micro", effort="fast")
    path, limit = bt.export(qmodel, tmp_path / "model.tflite", **INTEGER), 2 * 32 * 32**2
    assert arena_size(path) < limit and bt.verify(qmodel, path, data).exact
    monkeypatch.setattr(litert_file, "order_for_least_arena", lambda model: None)
    assert arena_size(bt.export(qmodel, path, **INTEGER)) > 2 * limit


def test_a_channel_costs_little_more_than_its_scales_and_its_bias(tmp_path):
    model = nn.Sequential(*(nn.Conv2d(256, 256, 1, groups=256) for _ in range(8)))
    qmodel = bt.quantize(model, images(channels=256, side=2), target="litert-micro", effort="fast")
    assert bt.export(qmodel, tmp_path / "m.tflite", **INTEGER).stat().st_size < 17 * 8 * 256
