import numpy as np
import onnx
import pytest
import torch
from edge_models import Mobile
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Net, assert_exact, calibrated, images, sqnr
from torch import nn

import bittrue as bt
from bittrue.numerics import pairs


def stored_weights(qmodel, path):
    graph = onnx.load(bt.export(qmodel, path)).graph
    found = (t for t in graph.initializer if t.name.endswith(".weight"))
    return {t.name: onnx.numpy_helper.to_array(t) for t in found}


def test_pairs():
    weight = torch.tensor([[100.0, 28, -128, 127], [64, 65, 0, 0]]).view(2, 4, 1)
    assert pairs.cannot_saturate(weight[:1]) and not pairs.cannot_saturate(weight)
    assert pairs.partners(torch.Size([1, 2, 3])).tolist() == [3, 4, 5, 0, 1, 2]
    assert pairs.partners(torch.Size([1, 3, 3])).tolist() == [3, 6, 5, 0, 7, 2, 1, 4, 8]


@settings(max_examples=40)
@given(
    st.integers(1, 9), st.lists(st.integers(1, 3), max_size=2), st.booleans(), st.integers(0, 99)
)
def test_the_largest_pair_is_found_in_every_layout(channels, kernel, last, seed):
    torch.manual_seed(seed)
    weight = torch.randn(3, channels, *kernel)
    rows, partners = weight.flatten(1), pairs.partners(weight.shape)
    sums = (rows + rows[:, partners]).abs() * (partners != torch.arange(len(partners)))
    weight = weight.movedim(1, -1).contiguous().movedim(-1, 1) if last else weight
    assert torch.equal(pairs.largest_pairs(weight), sums.amax(1))
    torch.testing.assert_close(pairs.largest_pairs(weight.double()).float(), sums.amax(1))


LAYERS = {
    "image": (lambda: nn.Conv2d(3, 32, 3), (3, 3, 3)),
    "short rows": (lambda: nn.Conv2d(16, 32, 1), (16, 1, 1)),
    "long rows": (lambda: nn.Conv2d(64, 24, 3), (64, 3, 3)),
    "odd channels": (lambda: nn.Conv2d(7, 16, (2, 3)), (7, 2, 3)),
    "six channels": (lambda: nn.Conv1d(6, 16, 5), (6, 5)),
    "groups": (lambda: nn.Conv2d(10, 32, 3, groups=2), (10, 3, 3)),
    "linear": (lambda: nn.Linear(37, 24), (37,)),
}


@pytest.mark.parametrize(
    ("name", "effort"), [*((n, "fast") for n in LAYERS), ("image", "default"), ("groups", "best")]
)
def test_signed_weights_are_exact_on_the_worst_input(tmp_path, name, effort):
    make, shape = LAYERS[name]
    model, data = nn.Sequential(make()), [torch.rand(4, *shape) for _ in range(6)]
    model[0].weight.data.uniform_(-1, 1)  # many pairs are near the limit
    qmodel = bt.quantize(model, data, effort=effort)
    stored = stored_weights(qmodel, tmp_path / "m.onnx")["0.weight"]
    assert stored.dtype == np.int8 and np.abs(stored.astype(int)).max() > 70
    assert sqnr(model(data[0]), qmodel(data[0])) > 30
    # Every input is at the top of its grid, so each pair gives its largest sum.
    qmodel.encodings.set_range("0", -40, 40)
    worst = torch.cat([torch.ones(1, *shape), (torch.rand(7, *shape) < 0.8).float()]) * 9
    assert_exact(qmodel, [worst, worst[:1]])


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("ranges", ["learned", "frozen"])
@pytest.mark.sweep
def test_weights_stay_signed_through_training(tmp_path, effort, ranges):
    data = images(6, side=24)
    qmodel = bt.quantize(Mobile(), data, effort=effort).configure_training(ranges=ranges).train()
    before, optimizer = (
        stored_weights(qmodel, tmp_path / "a.onnx"),
        torch.optim.Adam(qmodel.parameters(), 0.01),
    )
    for x in data:
        optimizer.zero_grad()
        qmodel(x).square().mean().backward()
        optimizer.step()
    after = stored_weights(qmodel.eval(), tmp_path / "b.onnx")
    assert len(after) > 3 and {weight.dtype for weight in after.values()} == {np.dtype(np.int8)}
    assert all((after[name] != before[name]).mean() > 0.5 for name in after)
    assert_exact(qmodel, data[:2])


def test_training_uses_the_scale_that_the_file_will_have():
    qmodel = calibrated(nn.Linear(8, 4, bias=False), [x := torch.eye(8)])
    qmodel.configure_training(ranges="frozen").model.weight.data.uniform_(0.1, 0.3)
    qmodel.encodings.set_range(next(reversed(qmodel.plan.grids)), 0, 0.3)
    torch.testing.assert_close(qmodel.train()(x), qmodel.eval()(x))


def test_a_range_that_is_asked_for_and_an_older_state_leave_no_room():
    def is_plain(qmodel):
        scale = torch.tensor(qmodel.encodings.get("fc.weight").scale)
        return torch.allclose(scale, qmodel.model.fc.weight.abs().amax(1) / 127)

    model, data = Net(), images()
    qmodel = bt.quantize(model, data, effort="fast")
    assert not is_plain(qmodel)
    assert is_plain(bt.quantize(model, data, effort="fast", method="minmax"))
    state = qmodel.state_dict()
    del state["quantizers.paired"]
    qmodel.load_state_dict(state)
    assert is_plain(qmodel)
    qmodel = bt.quantize(model, data, effort="fast")
    qmodel.encodings.set_range("fc.weight", -0.0127, 0.0127)
    assert qmodel.encodings.get("fc.weight").scale[0] == pytest.approx(1e-4)
