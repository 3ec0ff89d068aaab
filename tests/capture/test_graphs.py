import dataclasses
import inspect
import random
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from support import (
    Lambda,
    Net,
    assert_exact,
    calibrated,
    images,
    is_near,
    same_state,
    sqnr,
    state_of,
    verified,
)
from torch import nn

import bittrue as bt


def conv(inputs=3, outputs=3):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def assert_faithful(model, qmodel, x, least=25):
    assert sqnr(model.eval()(x.clone()), qmodel.eval()(x.clone())) > least


def test_functional_operations_in_a_loop_are_all_quantized():
    def forward(m, x):
        for _ in range(3):
            y = m.conv(x)
            y += x
            x = F.relu(torch.cat([y[:, :1], (y + y)[:, 1:]], 1))
        return x

    model = Lambda(forward, conv=conv())
    qmodel = calibrated(model)
    assert all(row.format is not None for row in qmodel.plan)
    assert_exact(qmodel, images())
    assert_faithful(model, qmodel, images()[0], 20)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.size, self.ramp = conv(), None, None

    def forward(self, x, double=False):
        if x.shape[-1] != self.size:
            self.size, self.ramp = x.shape[-1], torch.linspace(0, 1, x.shape[-1])
        y = self.conv(x) + self.ramp
        return {"flat": y.view(len(x), -1), "map": y * 2 if double else y}


def test_shape_cache_flag_len_and_dict_output():
    model, x = Cached(), images(rows=5)[0]
    qmodel = calibrated(model)
    assert model.size is None
    for flag in (False, True):
        expected, actual = model(x, flag), qmodel(x, double=flag)
        assert list(actual) == ["flat", "map"]
        assert all(sqnr(expected[key], actual[key]) > 25 for key in expected)
    assert verified(qmodel, [x, x[:1]]).exact


def test_each_mode_returns_what_the_original_does():
    def forward(m, x):
        y = m.conv(x).relu()
        extra = m.aux(y + 1).relu() if m.training else None
        return (m.head(y), extra) if m.training else m.head(y)

    model, x = Lambda(forward, conv=conv(), aux=conv(3, 2), head=conv(3, 4)), images()[0]
    qmodel = calibrated(model)
    assert_faithful(model, qmodel, x)
    outputs = qmodel.train()(x)
    assert all(sqnr(f, q) > 25 for f, q in zip(model.train()(x), outputs, strict=True))
    outputs[1].sum().backward()
    assert qmodel.model.aux.weight.grad.any()


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    pair: Pair
    note: str


def test_nested_outputs_keep_their_types():
    model = Lambda(lambda m, x: Result(Pair(m.conv(x), [m.conv(-x), None]), "hi"), conv=conv())
    qmodel = calibrated(model)
    result = qmodel(images()[0])
    assert isinstance(result.pair, Pair) and result.note == "hi" and result.pair.second[1] is None
    assert_exact(qmodel, images())


def test_writes_to_slices():
    def forward(m, x):
        y = m.conv(x)
        view = y[:, :2]
        y[:, :1] = y[:, 1:2] * 2
        y[..., 0] += 1
        return m.conv(y) + view.sum(1, keepdim=True)

    model = Lambda(forward, conv=conv())
    qmodel = calibrated(model)
    assert_faithful(model, qmodel, images()[0], 20)
    result = verified(qmodel, images())
    assert is_near(result, in_float=True)


def test_no_grad_inside_forward_stops_gradients():
    def forward(m, x):
        with torch.no_grad():
            x = m.frozen(x)
        return m.conv(x)

    qmodel = calibrated(Lambda(forward, frozen=conv(), conv=conv())).train()
    qmodel(images()[0]).sum().backward()
    assert qmodel.model.frozen.weight.grad is None and qmodel.model.conv.weight.grad.any()


def test_an_example_batch_of_one_stays_dynamic():
    assert_exact(calibrated(data=images(rows=1)), images(rows=5))


def test_a_frozen_submodule_stays_frozen():
    qmodel = calibrated().train()
    qmodel.model.bn1.eval()
    qmodel(images()[0])
    assert not qmodel.model.bn1.running_mean.any() and qmodel.model.bn2.running_mean.any()


def test_batch_norm_with_a_cumulative_average_trains():
    model = nn.Sequential(conv(), nn.BatchNorm2d(3, momentum=None))
    qmodel, data = calibrated(model).train(), images()
    for x in data:
        model(x), qmodel(x)
    assert qmodel.model[1].num_batches_tracked == 3
    assert sqnr(model[1].running_var, qmodel.model[1].running_var) > 25


@pytest.mark.parametrize("wrap", ["weight_norm", "spectral_norm"])
def test_parametrized_weights_are_integers_and_train(wrap):
    model = nn.Sequential(getattr(nn.utils.parametrizations, wrap)(conv()), nn.ReLU())
    qmodel = calibrated(model)
    assert_exact(qmodel, images())
    assert_faithful(model, qmodel, images()[0])
    qmodel.train()(images()[0]).square().sum().backward()
    assert all(p.grad.any() for p in qmodel.model.parameters())


def test_forward_hooks_are_captured():
    model = nn.Sequential(conv(), conv())
    model[0].register_forward_hook(lambda module, args, y: y * -2)
    assert_faithful(model, calibrated(model), images()[0])


def test_prepare_leaves_the_model_and_the_random_state_alone():
    model, x = Net(dropout=0.5), images()[0]
    before, generator = state_of(model), torch.get_rng_state()
    qmodel = bt.prepare(model, x)
    assert torch.equal(generator, torch.get_rng_state())
    bt.calibrate(qmodel, [x])
    qmodel(x).sum().backward()
    assert model.training and same_state(before, state_of(model))
    assert all(p.grad is None for p in model.parameters())


def by_value(m, x):
    return m.conv(x) if x.sum() > 0 else x


def by_chance(m, x):
    return m.conv(x) * random.random()


@pytest.mark.parametrize(
    ("forward", "advice"),
    [(by_value, "submodules before and after"), (by_chance, "random")],
)
def test_what_no_graph_can_hold_is_refused_with_its_line(forward, advice):
    with pytest.raises(bt.QuantizationError, match=advice) as caught:
        bt.prepare(Lambda(forward, conv=conv()), images()[0])
    assert f"test_graphs.py:{forward.__code__.co_firstlineno + 1}" in str(caught.value)


class ByBatch(nn.Linear):
    def forward(self, x):
        return super().forward(x * 2 if x.shape[0] > 1 else x)


def test_a_branch_on_the_batch_size_is_refused_with_its_line():
    line = ByBatch.forward.__code__.co_firstlineno + 1
    with pytest.raises(bt.QuantizationError, match=f"another path.*test_graphs.py:{line}"):
        bt.prepare(ByBatch(2, 2), torch.randn(4, 2))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize("always", [True, False])
def test_a_custom_backward_is_never_lost_silently(always):
    inner = Lambda(lambda m, x: Reverse.apply(x) if always or m.training else x)
    qmodel = calibrated(nn.Sequential(conv(), inner))
    with pytest.raises(bt.QuantizationError, match=r"Reverse .*test_graphs.py"):
        qmodel.train()(images()[0])


def test_dynamic_height_and_width():
    def forward(m, x):
        return F.interpolate(m.conv(F.max_pool2d(x, 2)), size=x.shape[2:]).flatten(2).mean(2)

    auto = torch.export.Dim.AUTO
    qmodel = calibrated(Lambda(forward, conv=conv()), dynamic_shapes=({2: auto, 3: auto},))
    assert_exact(qmodel, [torch.randn(2, 3, 12, 20), torch.randn(1, 3, 6, 4)])


def test_len_keeps_the_batch_free_and_leaves_no_trace():
    seen = []

    class Rows(Lambda):
        def forward(self, x):
            seen.append(("len" in globals(), type(self.rnn)))
            return self.rnn(x)[0].reshape(len(x), -1)

    model = Rows(None, rnn=nn.GRU(3, 4, batch_first=True))
    qmodel = calibrated(model, [torch.randn(4, 5, 3)])
    assert "float32[batch, 4*length]" in str(qmodel.program)
    assert set(seen) == {(False, nn.GRU)} and inspect.isbuiltin(len)


def test_len_outside_the_models_files_keeps_the_released_layer_names():
    model = Lambda(lambda m, x: m.conv(x).reshape(len(x) * 2, -1) * 3, conv=conv())
    qmodel = calibrated(model, images(rows=4))
    assert [stage.name for stage in qmodel.program.stages if "mul" in stage.name] == ["mul"]
    assert_faithful(model, qmodel, images(rows=3)[0])
