import copy
from functools import partial

import pytest
import torch
from support import Lambda, Net, assert_exact, calibrated, images, sqnr
from torch import nn

import bittrue as bt


class Recorder:
    def __init__(self, seen):
        self.seen = seen

    def __call__(self, module, args, y):
        self.seen.append(y)

    def method(self, module, args, y):
        self.seen.append(y)


WATCHERS = {
    "lambda": lambda seen: lambda module, args, y: seen.append(y),
    "partial": lambda seen: partial(lambda out, module, args, y: out.append(y), seen),
    "object": Recorder,
    "method": lambda seen: Recorder(seen).method,
}


@pytest.mark.parametrize("kind", WATCHERS)
@pytest.mark.parametrize("early", [True, False])
@pytest.mark.sweep
def test_a_hook_sees_each_batch_with_gradients(kind, early):
    model, seen = Net().eval(), []
    if early:
        model.bn2.register_forward_hook(WATCHERS[kind](seen))
    qmodel = calibrated(model).configure_training(freeze_batch_norm=True).train()
    if not early:
        qmodel.model.bn2.register_forward_hook(WATCHERS[kind](seen))
    for x in images(2, rows=3):
        expected = model.bn2(model.conv2(model.bn1(model.conv1(x)).relu()))
        seen.clear()
        qmodel.zero_grad()
        qmodel(x)
        (features,) = seen
        assert sqnr(expected, features) > 25
        features.square().sum().backward()
        assert qmodel.model.conv1.weight.grad.any() and qmodel.model.fc.weight.grad is None
    assert_exact(qmodel.eval(), images())


def test_in_eval_a_hook_sees_the_devices_values():
    qmodel, seen, x = calibrated(Net().eval()), {}, images(1)[0]
    expected = qmodel(x)
    qmodel.model.fc.register_forward_hook(lambda m, args, y: seen.update(x=args[0], y=y))
    assert torch.equal(qmodel(x), expected) and torch.equal(seen["y"], expected)
    codes = seen["x"] / torch.as_tensor(qmodel.encodings.get("adaptive_avg_pool2d").scale)
    assert codes.max() > 10 and (codes - codes.round()).abs().max() < 1e-3


class ReadsItsHook(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.kept = Net(), nn.Conv2d(8, 2, 1), {}
        self.body.bn1.register_forward_hook(lambda m, args, y: self.kept.update(early=y))

    def forward(self, x):
        return self.body(x), self.head(self.kept["early"])


def test_a_model_reads_what_its_own_hook_stored():
    model = ReadsItsHook().eval()
    qmodel, x = calibrated(model), images(1)[0]
    assert not model.kept
    for twin in qmodel, copy.deepcopy(qmodel):
        assert min(map(sqnr, model(x), twin(x))) > 25
    assert_exact(qmodel, images())
    qmodel.train()(x)[1].sum().backward()
    assert qmodel.model.body.conv1.weight.grad.any()


@pytest.mark.parametrize(
    "hook", [lambda m, a, y: y * -2, lambda m, a, y: y.mul_(-2) is None or None]
)
def test_a_hook_that_changes_a_tensor_is_part_of_the_file_or_an_error(hook):
    model, x = Net().eval(), images(1)[0]
    late = calibrated(model)
    model.conv2.register_forward_hook(hook)
    qmodel = calibrated(model)
    assert sqnr(model(x), qmodel(x)) > 25 > sqnr(model(x), late(x))
    assert_exact(qmodel, images())
    late.model.conv2.register_forward_hook(hook)
    with pytest.raises(bt.QuantizationError, match=r"hook of 'conv2' changes a tensor"):
        late(x)


def test_a_shared_layer_shows_both_calls_and_a_backward_hook_is_refused():
    model, seen = Lambda(lambda m, x: m.a(m.a(x).relu()), a=nn.Conv2d(3, 3, 3)), []
    qmodel = calibrated(model).train()
    qmodel.model.a.register_forward_pre_hook(lambda m, args: seen.append(args[0].shape[-1]))
    qmodel(images(1)[0])
    assert seen == [8, 6]
    qmodel.model.a.register_full_backward_hook(lambda *given: None)
    with pytest.raises(bt.QuantizationError, match="backward hook of 'a' would not be called"):
        qmodel(images(1)[0])
