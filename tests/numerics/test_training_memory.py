import copy

import pytest
import torch
from edge_models import Mobile
from language_cases import TINY, language_model, texts
from support import Net, calibrated, images
from torch import nn

import bittrue as bt
from bittrue.numerics import blocks, fused_norm
from bittrue.numerics.channel_factors import Factors
from bittrue.numerics.fake_quant import decode, fake_quantize, level_table
from bittrue.numerics.hadamard_rotation import turned
from bittrue.numerics.levels import Levels
from bittrue.training import run as training_run
from bittrue.training import weight_rounding


def saved_bytes(model, x):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(sizes.values())


def test_a_large_weight_is_not_kept_for_backward_and_must_not_change_before_it():
    qmodel = calibrated(nn.Linear(512, 512), [x := torch.randn(2, 512)]).train()
    assert saved_bytes(qmodel, x) < 0.25 * 512**2
    loss = qmodel(x).sum()
    with torch.no_grad():
        qmodel.model.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def turned_llama(**options):
    """Its layers are scaled and turned."""
    sizes = TINY | {"hidden_size": 64, "intermediate_size": 128}
    qmodel = bt.quantize(language_model("llama", **sizes), data := texts(2, 2, 8), **options)
    assert any(x.rotation > 1 for x in qmodel.simulation.layers())
    return qmodel.train(), data[0]


def rounded_plainly(self, weight, packs):
    """The whole weight at once, with autograd's own gradients."""
    layer, scale = self.layer, self.table[:, :1].detach()
    gain = layer.input_factors[0] if layer.input_factors else 1
    offset = layer.quantizers.offset(layer.key)
    held = weight if offset is None else weight + offset.view(weight.shape)
    y, reach = fake_quantize(held := turned(held / gain, layer.rotation), self.table)
    if layer.format.block:
        steps = held.detach() / scale
        coarse = blocks.rounded(steps, blocks.multipliers(steps, layer.format), layer.format)
        y = coarse * scale + (y - y.detach())
    return turned(y, layer.rotation) * gain, reach, None


@pytest.mark.filterwarnings("ignore::bittrue.QuantizationWarning")
@pytest.mark.parametrize("options", [{}, {"weight_bits": 4, "block_size": 16}], ids=str)
def test_a_turned_weight_is_rounded_in_parts_and_kept_as_codes(monkeypatch, options):
    (qmodel, x), results, sizes = turned_llama(**options), [], []
    monkeypatch.setattr(training_run, "COMPACT_FROM", 0)
    monkeypatch.setattr(weight_rounding, "_AT_ONCE", 1000)
    for rounding in (weight_rounding.WeightRounding.__call__, rounded_plainly):
        monkeypatch.setattr(weight_rounding.WeightRounding, "__call__", rounding)
        twin = copy.deepcopy(qmodel)
        (y := twin(x).logits).square().sum().backward()
        results.append([y, *(p.grad for p in twin.parameters())])
        sizes.append(saved_bytes(twin, x[:1, :2]))
    assert all(close(a, b) for a, b in zip(*results, strict=True))
    assert sizes[0] < 0.6 * sizes[1]


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("inner", [96, 1100])
def test_a_weight_with_scaled_inputs_is_rounded_in_one_pass_and_not_kept(monkeypatch, inner, twice):
    model, x = (
        nn.TransformerEncoderLayer(32, 2, inner, 0.0, batch_first=True),
        torch.randn(4, 9, 32),
    )
    qmodel, results, sizes = bt.quantize(model, [x], effort="fast").train(), [], []
    assert any(each.input_factors and each.step.token_bits for each in qmodel.simulation.layers())
    monkeypatch.setattr(training_run, "COMPACT_FROM", 0)
    for factors in (training_run._weight_factors, lambda *_: None):
        monkeypatch.setattr(training_run, "_weight_factors", factors)
        twin = copy.deepcopy(qmodel)
        loss = ((y := twin(x)) * x).sum()
        grads = torch.autograd.grad(loss, [*twin.parameters()], create_graph=twice)
        results.append([y, *grads])
        sizes.append(saved_bytes(twin, x[:1, :2]))
    assert all(close(a, b) for a, b in zip(*results, strict=True))
    assert sizes[0] < sizes[1] - 4 * 32 * inner


def test_activations_are_kept_as_codes():
    block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
    model, x = nn.Sequential(*(copy.deepcopy(block) for _ in range(6))), torch.randn(8, 8, 32, 32)
    assert saved_bytes(calibrated(model, [x]).train(), x) < 0.55 * saved_bytes(model, x)


def close(a, b):
    return (a - b).norm() <= 2e-3 * a.norm() + 1e-5


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 31, 17), (40, 1100)])
def test_the_fused_norm_is_batch_norm_and_then_fake_quantization(shape, training, scaled, twice):
    x = (torch.randn(shape) * 3 + 50).movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
    gamma, beta, gain, shift = (torch.rand(shape[1]).add(0.5) for _ in range(4))
    column, aim = (-1, *[1] * (len(shape) - 2)), torch.randn(shape)
    factors = Factors(gain.view(column), shift.view(column)) if scaled else None
    table = level_table(Levels(*torch.tensor([0.01, -55, 200])))
    sources, results = [x, *(t.requires_grad_() for t in (gamma, beta, table))], []
    for fused in (False, True):
        running = torch.full_like(gain, 49), torch.full_like(gain, 8)
        if fused:
            norm, codes = (
                fused_norm.Norm(gamma, beta, *running, training, 0.1, 1e-5),
                torch.empty_like(x, dtype=torch.uint8),
            )
            y, reach = fused_norm.normalized_and_snapped(
                x, norm, table, "half_even", factors, codes
            )
            assert torch.equal(decode(codes, table.detach(), factors), y)
        else:
            y = nn.functional.batch_norm(
                x.double(),
                *(running := [t.double() for t in running]),
                gamma.double(),
                beta.double(),
                training,
            )
            y, reach = fake_quantize(y, table, factors=factors)
        grads = torch.autograd.grad((y * aim).sum(), sources, create_graph=twice)
        grads = torch.autograd.grad(grads[0].square().sum(), gamma) if twice else grads
        results.append([y, reach, *running, *grads])
    # A value at the edge of the grid may pass in one and be clipped in the other.
    assert all((a - b).norm() <= 0.02 * a.norm() for a, b in zip(*results, strict=True))
    assert close(*(each[0] for each in results))


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("make", [Net, Mobile])
@pytest.mark.sweep
def test_a_model_trains_alike_with_its_norms_fused(monkeypatch, make, effort):
    data = images(6, side=24)
    qmodel, results, calls = bt.quantize(make(), data, effort=effort, activation_bits=16), [], []
    fused = fused_norm.normalized_and_snapped
    monkeypatch.setattr(
        fused_norm, "normalized_and_snapped", lambda *a: calls.append(a) or fused(*a)
    )
    for least in (2**30, 0):
        monkeypatch.setattr(training_run, "FUSED_FROM", least)
        twin = copy.deepcopy(qmodel).train()
        (y := twin(data[0])).square().sum().backward()
        gradient = torch.cat([p.grad.flatten() for p in twin.model.parameters()])
        results.append([y, gradient, *(b.float() for b in twin.model.buffers())])
    assert calls and all((a - b).norm() <= 0.02 * a.norm() for a, b in zip(*results, strict=True))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_fused_norm_leaves_no_trace_of_a_bad_batch(monkeypatch):
    monkeypatch.setattr(training_run, "FUSED_FROM", 0)
    qmodel, x = calibrated(Net()).train(), images()[0]
    before = copy.deepcopy(qmodel.model.state_dict())
    with pytest.warns(bt.QuantizationWarning, match="NaN in the input"):
        qmodel(x * torch.nan).sum().backward()
    torch.testing.assert_close(qmodel.model.state_dict(), before)


@pytest.mark.parametrize("side", [9, 190])
def test_max_pooling_keeps_only_its_places(monkeypatch, side):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True))
    qmodel, grads = calibrated(model, [x := torch.randn(2, 1, side, side)]).train(), []
    for least in (2**30, 0):
        monkeypatch.setattr(training_run, "COMPACT_FROM", least)
        loss = copy.deepcopy(qmodel)(x.requires_grad_()).square().sum()
        grads.append(torch.autograd.grad(loss, x)[0])
    torch.testing.assert_close(*grads)


def test_a_relu_before_equalized_channels_keeps_its_result():
    data = images(6)
    qmodel = bt.prepare(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)), data[0])
    bt.equalize(qmodel, data)
    for layout in (torch.contiguous_format, torch.channels_last):
        qmodel.train().zero_grad()
        qmodel(data[0].contiguous(memory_format=layout)).sum().backward()
        assert qmodel.quantizers.is_scaled() and qmodel.model[0].weight.grad.any()
