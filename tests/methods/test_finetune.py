import copy

import pytest
import torch
import torch.nn.functional as F
import trained
from edge_models import Mobile
from language_cases import TINY, language_model, texts
from mobile_cases import heads
from support import Lambda, Net, assert_exact, calibrated, images, same_state, sqnr, state_of
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from transformer_cases import TEXT, tokens

import bittrue as bt

pytestmark = pytest.mark.filterwarnings("ignore:The quantized model is far")


def narrow(effort="fast", **options):
    options = {"weight_bits": 3, "activation_bits": 4} | options
    return bt.quantize(trained.classifier(), trained.batches()[:8], effort=effort, **options)


def nearness(qmodel, *args, **kwargs):
    with torch.no_grad():
        pair = (tree_leaves(m.eval()(*args, **kwargs))[0] for m in (qmodel.model, qmodel))
        return sqnr(*pair)


def cross_entropy(output, batch):
    return F.cross_entropy(output, batch[1])


def test_with_no_labels_it_wins_back_a_trained_models_accuracy(tmp_path):
    qmodel, x = narrow(weight_bits=2), trained.unseen()[0]
    before, floats = nearness(qmodel, x), state_of(qmodel.model)
    assert bt.finetune(qmodel.train(), [x for x, _ in trained.batches()], steps=150) is qmodel
    assert not qmodel.training and same_state(floats, state_of(qmodel.model))
    assert nearness(qmodel, x) > before + 6
    assert trained.accuracy(qmodel) > trained.accuracy(qmodel.model) - 2
    assert qmodel.quality and qmodel.improvements[-1].name == "finetune"
    assert qmodel.curve.is_complete and qmodel.curve.best.loss < qmodel.curve.checks[0].loss
    assert_exact(qmodel, [x[:50]])

    bt.save(qmodel, tmp_path / "tuned.safetensors")
    loaded = bt.load(tmp_path / "tuned.safetensors", trained.classifier())
    assert loaded.curve == qmodel.curve and torch.equal(loaded(x), qmodel(x))
    page = bt.analyze(loaded, [x[:8]]).to_html(tmp_path / "report.html").read_text()
    assert 'id="curve"' in page and f"step {qmodel.curve.best.step} of 150 is kept" in page


def test_an_own_loss_gets_the_labels():
    qmodel, (x, y) = narrow(weight_bits=2), trained.unseen()
    before = F.cross_entropy(qmodel(x), y)
    bt.finetune(qmodel, trained.batches(), steps=60, loss=cross_entropy)
    assert F.cross_entropy(qmodel(x), y) < before / 2


def test_a_teacher_takes_the_float_models_place():
    qmodel, teacher, x = narrow(), trained.classifier(), trained.unseen()[0]
    teacher.fc.weight.data /= 2
    before = sqnr(teacher(x), qmodel(x))
    bt.finetune(qmodel, trained.batches(), steps=60, teacher=teacher.train())
    assert teacher.training and sqnr(teacher.eval()(x), qmodel(x)) > before + 6


def test_what_looks_like_classes_keeps_its_level():
    """A softmax would not see the level, but these may be read by a sigmoid."""
    qmodel, teacher, x = narrow(), trained.classifier(), trained.unseen()[0]
    teacher.fc.bias.data += 1
    bt.finetune(qmodel, trained.batches(), steps=60, teacher=teacher)
    assert (qmodel(x) - teacher(x)).mean().abs() < 0.2


def test_a_rate_that_ruins_the_model_leaves_it_as_it_was():
    qmodel = narrow("default")
    before, quality = state_of(qmodel), qmodel.quality
    bt.finetune(qmodel, trained.batches(), steps=10, lr=5.0)
    assert same_state(before, state_of(qmodel)) and qmodel.quality == quality
    assert qmodel.curve.best.step == 0 and not qmodel.improvements[-1].kept


def test_a_metric_chooses_the_state():
    qmodel, seen = narrow(), []

    def likes_the_third(model):
        seen.append(y := model(trained.unseen()[0][:20]))
        return float(len(seen) > 2 and torch.equal(y, seen[2]))

    bt.finetune(qmodel, trained.batches(), steps=20, metric=likes_the_third)
    assert qmodel.curve.best.step == 4 and likes_the_third(qmodel)


def test_a_loader_that_shuffles_never_trains_on_what_is_held_back():
    rows = [(x, index) for index, x in enumerate(images(1, 80)[0])]
    judged, trained_on = set(), set()

    def loss(output, batch):
        (trained_on if output.requires_grad else judged).update(batch[1].tolist())
        return output.square().mean()

    bt.finetune(calibrated(Net().eval()), DataLoader(rows, 5, True), steps=50, loss=loss)
    assert len(judged) == 10 and trained_on == set(range(80)) - judged


def recurrent(kind):
    parts = {"rnn": kind(8, 16, batch_first=True), "fc": nn.Linear(16, 24)}
    return lambda: Lambda(lambda m, x: m.fc(m.rnn(x[:, 0])[0]), **copy.deepcopy(parts))


def pictures(side=8):
    """Real data is not white noise, on which no rounding is better than the nearest."""

    def batch():
        coarse = torch.randn(16, 1, 2, 2) + 0.2 * torch.randn(16, 3, 2, 2)
        return F.interpolate(coarse, side, mode="bilinear") + 0.05 * images(1, 16, side=side)[0]

    return batch


KINDS = {
    "heads": (heads, pictures(), {}),
    "lstm": (recurrent(nn.LSTM), pictures(), {}),
    "gru": (recurrent(nn.GRU), pictures(), {}),
    "bert": (TEXT["bert"], lambda: tokens(rows=16), {}),
    "bert, fixed ranges": (TEXT["bert"], lambda: tokens(rows=16), {"transformers": "integer"}),
    "llama": (
        lambda: language_model("llama", **TINY | {"hidden_size": 32, "intermediate_size": 64}),
        lambda: {"input_ids": texts(1, 8)[0]},
        {"block_size": 16},
    ),
    **{
        target: (Mobile, pictures(24), {"target": target, "weight_bits": bits})
        for target, bits in {
            "aimet": 4, "fbgemm": 8, "qualcomm-htp": 4, "tidl-tda4vm": 8, "tidl-am68a": 8,
            "vitis-dpu": 8, "litert": 4, "litert-micro": 4, "ethos-u55": 8, "executorch": 8,
        }.items()
    },
}  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_each_kind_of_model_and_target_comes_nearer_to_float(kind, tmp_path):
    make, batch, options = KINDS[kind]
    data, options = [batch() for _ in range(24)], {"weight_bits": 3} | options
    qmodel = bt.quantize(make().eval(), data[:4], effort="fast", **options)
    others = [batch() for _ in range(8)]

    def mean_nearness():
        each = (
            nearness(qmodel, **x) if isinstance(x, dict) else nearness(qmodel, x) for x in others
        )
        return sum(each) / len(others)

    before = mean_nearness()
    bt.finetune(qmodel, data, steps=240 if kind == "llama" else 80)  # its gain starts late
    assert mean_nearness() > before + 0.3
    path = bt.export(qmodel, tmp_path / f"model{qmodel.target.abilities.suffix}")
    assert (result := bt.verify(qmodel, path, others[:1])).exact or result.rounding_only


def test_a_pruned_weight_keeps_its_zeros_and_a_frozen_layer_its_codes():
    model = trained.classifier()
    model.first[0].weight.data[:, ::2] = 0
    model.down.requires_grad_(False)
    qmodel = bt.quantize(model, trained.batches()[:4], effort="fast", weight_bits=3)

    def codes(name):
        return qmodel.simulation.take_deployment().weight_of(name).real

    frozen, other = codes("down.0"), codes("last.0")
    bt.finetune(qmodel, trained.batches(), steps=40)
    assert torch.equal(codes("down.0"), frozen) and not torch.equal(codes("last.0"), other)
    assert not codes("first.0")[:, ::2].any()


@pytest.mark.parametrize("place", [0, 15])  # trained on, and held back
def test_a_nan_batch_is_dropped(place):
    qmodel, data, x = narrow(), [x for x, _ in trained.batches()], trained.unseen()[0]
    data, before = [*data[:place], data[0] * torch.nan, *data[place:]], nearness(qmodel, x)
    data += [x[:40]] * (place == 0)
    with pytest.warns(bt.QuantizationWarning, match="NaN"):
        bt.finetune(qmodel, data if place == 0 else [*data[:7], data[15], *data[:7]], steps=40)
    assert nearness(qmodel, x) > before + 1


BAD = {
    "ran out after 4 of 20 steps": lambda: {"data": iter(trained.batches()[:5])},
    "training data is empty": lambda: {"data": []},
    "is one batch": lambda: {"data": trained.batches()[:1]},
    "is a function": lambda: {"data": print},
    "Wrap it in a DataLoader": lambda: {"data": torch.utils.data.TensorDataset(torch.ones(4))},
    "steps=0": lambda: {"steps": 0},
    "lr=nan": lambda: {"lr": torch.nan},
    "no run of finetune": lambda: {"resume": True},
    "loss is a str": lambda: {"loss": "mse"},
    r"fails \(TypeError": lambda: {"loss": nn.CrossEntropyLoss()},
    r"of shape \(40, 10\)": lambda: {"loss": lambda y, _: y},
    "gives float": lambda: {"loss": lambda y, _: y.sum().item()},
    "has no gradient": lambda: {"loss": lambda y, b: (y.argmax(1) != b[1]).float().mean()},
    "NaN or infinite on every": lambda: {"loss": lambda y, _: y.sum() * torch.nan},
    "teacher fails": lambda: {"teacher": nn.Linear(3, 3)},
    r"teacher gives \(40, 64\)": lambda: {"teacher": nn.Flatten()},
    "metric is a int": lambda: {"metric": 3},
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input_is_named_and_changes_nothing(words):
    qmodel = narrow().train()
    before, quality = state_of(qmodel), qmodel.quality
    with pytest.raises(bt.QuantizationError, match=words):
        bt.finetune(qmodel, **{"data": trained.batches(), "steps": 20} | BAD[words]())
    assert same_state(before, state_of(qmodel)) and qmodel.training
    assert (qmodel.quality, qmodel.curve) == (quality, None)


def test_ctrl_c_leaves_the_best_state_and_the_run_can_go_on():
    qmodel, x, steps = narrow(), trained.unseen()[0], []

    def loss(output, batch):
        steps.extend([1] * output.requires_grad)
        if len(steps) == 23 and output.requires_grad:
            raise KeyboardInterrupt
        return cross_entropy(output, batch)

    before = qmodel(x)
    with pytest.raises(KeyboardInterrupt):
        bt.finetune(qmodel, trained.batches(), steps=40, loss=loss)
    stopped = qmodel.curve
    assert 0 < stopped.best.step <= 20 and not stopped.is_complete
    assert not qmodel.training and not torch.equal(qmodel(x), before)
    bt.finetune(qmodel, trained.batches(), loss=loss, resume=True)
    assert qmodel.curve.is_complete and len(steps) == 23 + 40 - stopped.best.step
    assert qmodel.curve.checks[0] == stopped.checks[0]
    assert qmodel.curve.best.loss <= stopped.best.loss * 1.001
