import io

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Lambda, calibrated, run_file, same_state, sqnr, state_of, verified
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import bittrue as bt
from bittrue.capture.structure import flatten

KINDS = {
    "LSTM": nn.LSTM,
    "projected": lambda *a, **k: nn.LSTM(*a, proj_size=5, **k),
    "GRU": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *a, **k: nn.RNN(*a, nonlinearity="relu", **k),
}


def tensors(value):
    return [t for t in flatten(value)[0] if t.is_floating_point()]


def assert_near(expected, actual, least=25):
    assert type(actual) is type(expected)
    for f, q in zip(tensors(expected), tensors(actual), strict=True):
        assert f.shape == q.shape and sqnr(f, q) > least


def assert_integer_and_exact(qmodel, data):
    result = verified(qmodel, data)
    assert result.exact, result
    assert not {"MatMul", "Gemm", "Sigmoid", "Tanh"} & set(result.float_ops)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3)
@given(st.integers(0, 31))
@pytest.mark.sweep
def test_every_form_at_any_length(kind, choice):
    flags = [bool((choice + 7 * len(kind)) >> bit & 1) for bit in range(5)]
    deep, both, batch_first, no_bias, with_state = flags
    options = {"bidirectional": both, "batch_first": batch_first, "bias": not no_bias}
    model = KINDS[kind](4, 8, 1 + deep, **options).eval()

    def batch(rows, time):
        x = torch.randn((rows, time, 4) if batch_first else (time, rows, 4))
        with torch.no_grad():
            return (x, model(x)[1]) if with_state else (x,)

    data = [batch(16, 7) for _ in range(4)]
    qmodel = calibrated(model, data, example_inputs=data[0], method="minmax")
    assert_integer_and_exact(qmodel, [batch(3, 70), batch(1, 1)])
    assert_near(model(*data[0]), qmodel(*data[0]))
    assert_near(qmodel(*data[0]), qmodel.train()(*data[0]))
    sum(y.square().sum() for y in tensors(qmodel(*batch(2, 9)))).backward()
    assert all(p.grad.any() for p in qmodel.model.parameters())


def test_states_are_on_one_grid_and_the_plan_shows_them():
    x = torch.randn(9, 4, 4)
    qmodel = calibrated(nn.LSTM(4, 64), [x], activation_bits=4, narrow_all=True)
    assert len(qmodel(x)[0].unique()) <= 16 < len(qmodel(x)[1][1].unique())
    assert qmodel.plan["hidden_l0:quantized"].format.bits == 4
    assert qmodel.plan["hh_l0.weight"].format.bits == 8 and qmodel.plan["cell_l0"].format is None


def test_a_16_bit_cell_state():
    model, data = nn.LSTM(4, 8), [torch.randn(9, 4, 4)]
    qmodel = calibrated(model, data, overrides={"*": {"cell_bits": 16}})
    assert qmodel.plan["cell_l0:quantized"].format.bits == 16
    assert_near(model(data[0]), qmodel(data[0]))
    assert_integer_and_exact(qmodel, data)


@pytest.mark.parametrize("options", [{"overrides": {"*": "float"}}, {"activation_bits": 16}])
def test_float_products_are_reported(options):
    model, data = nn.GRU(4, 8, bidirectional=True), [torch.randn(9, 4, 4)]
    qmodel = calibrated(model, data, **options)
    result = verified(qmodel, data)
    assert {"MatMul", "Gemm"} & set(result.float_ops) and result.max_steps < 0.5
    assert_near(model(data[0]), qmodel.train()(data[0]), 35)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_streaming_equals_the_whole_sequence(kind, tmp_path):
    model, x = KINDS[kind](4, 8, 2).eval(), torch.randn(20, 3, 4)
    zeros = [torch.zeros(2, 3, 8) for _ in range(1 + (kind == "LSTM"))]
    example = x, tuple(zeros) if kind == "LSTM" else zeros[0]
    qmodel = calibrated(model, [example], example_inputs=example, weight_bits=4)
    path, state, frames = bt.export(qmodel, tmp_path / "m.onnx"), zeros, []
    for frame in x.split(1):
        y, *state = run_file(path, frame, *state)
        frames.append(y)
    for whole in (tensors(qmodel(*example)), tensors(qmodel(x)), run_file(path, x, *zeros)):
        assert all(map(torch.equal, whole, [torch.cat(frames), *state]))
    stored = [onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer]
    assert not any(t.dtype == np.float32 and t.ndim > 1 for t in stored)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells_in_a_loop_share_one_range(kind):
    def forward(m, x):
        state = None
        for time in range(3):
            state = m.cell(x[:, time], state)
        return state

    model, data = Lambda(forward, cell=kind(4, 8)), [torch.randn(16, 3, 4) for _ in range(3)]
    qmodel = bt.quantize(model, data)
    assert len({row.group for row in qmodel.plan if "hidden" in row.name}) == 1
    assert_near(model(data[0]), qmodel(data[0]))
    assert_near(model(data[0]), qmodel.train()(data[0]))
    assert_integer_and_exact(qmodel, data)


class Tagger(nn.Module):
    def __init__(self, fixed=False):
        super().__init__()
        self.embedding, self.head, self.fixed = nn.Embedding(30, 6), nn.Linear(16, 5), fixed
        self.lstm = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True, dropout=0.3)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embedding(tokens), lengths.cpu(), True, False)
        y, (h, _) = self.lstm(packed)
        y, _ = pad_packed_sequence(y, True, total_length=tokens.shape[1] if self.fixed else None)
        return self.head(y), h


def sentences(rows, time):
    return torch.randint(30, (rows, time)), torch.randint(1, time, (rows,))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.slow
def test_packing_inside_a_model(fixed):
    model, data = Tagger(fixed).eval(), [sentences(8, time) for time in (9, 6, 12, 7)]
    qmodel = bt.quantize(model, data)
    assert_near(model(*data[2]), qmodel(*data[2]))
    assert_integer_and_exact(qmodel, [sentences(3, 40), sentences(1, 2)])
    first, second = (qmodel.train()(*data[0])[0] for _ in range(2))
    assert not torch.equal(first, second)  # dropout between the layers
    before = state_of(model)
    first.square().sum().backward()
    torch.optim.SGD(qmodel.parameters(), 0.1).step()
    assert same_state(before, state_of(model))
    assert not any(torch.equal(before[key], v) for key, v in qmodel.float_state_dict().items())


@pytest.mark.slow
def test_a_packed_sequence_as_the_models_input_and_stored_copies(tmp_path):
    def batch(lengths):
        return pack_padded_sequence(
            torch.randn(max(lengths), len(lengths), 4), lengths, False, False
        )

    model, x, buffer = nn.LSTM(4, 8, bidirectional=True), batch([2, 9, 4, 4]), io.BytesIO()
    qmodel = calibrated(model, [batch([5, 3, 7]), x])
    assert isinstance(qmodel(x)[0], PackedSequence)
    assert_near(model(x), qmodel(x))
    assert_integer_and_exact(qmodel, [x])
    bt.save(qmodel, tmp_path / "q")
    torch.save(qmodel, buffer)
    buffer.seek(0)
    fresh = nn.LSTM(4, 8, bidirectional=True)
    for other in (bt.load(tmp_path / "q", fresh), torch.load(buffer, weights_only=False)):
        assert same_state(state_of(qmodel), state_of(other))
        assert all(map(torch.equal, tensors(qmodel(x)), tensors(other(x))))


class Doubled(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0] * 2


def test_a_subclass_after_a_convolution_with_an_example_batch_of_one():
    parts = {"conv": nn.Conv1d(3, 4, 3, 2), "gru": Doubled(4, 8, batch_first=True)}
    model = Lambda(lambda m, x: m.gru(m.conv(x).relu().transpose(1, 2))[:, -1], **parts)
    data = [torch.randn(1, 3, 20 + n) for n in range(9)]
    qmodel = calibrated(model, data)
    assert type(qmodel.model.gru) is Doubled
    assert_near(model(data[3]), qmodel(data[3]))
    assert_integer_and_exact(qmodel, [torch.randn(4, 3, 77)])


@pytest.mark.parametrize("kind", ["LSTM", "projected", "tanh"])
@pytest.mark.sweep
def test_a_large_initial_state_does_not_blur_the_later_ones(kind, tmp_path):
    model = KINDS[kind](4, 8, bidirectional=True).eval()

    def batch(size):
        x = torch.randn(6, 16, 4)
        with torch.no_grad():
            h, *c = tensors(model(x)[1])
        return x, (size * h, *c) if c else size * h

    data = [batch(40) for _ in range(3)]
    qmodel = calibrated(model, data, example_inputs=data[0], method="minmax")
    assert [row.format.bits for row in qmodel.plan if "hidden" in row.name and row.format] == [
        16
    ] * 2
    assert_near(model(*data[0])[0][2:-2], qmodel(*data[0])[0][2:-2], 30)
    assert_integer_and_exact(qmodel, data)
    fresh = bt.prepare(model, data[0])
    fresh.load_state_dict(qmodel.state_dict())
    bt.save(qmodel, tmp_path / "wide.bittrue")
    for twin in (fresh, bt.load(tmp_path / "wide.bittrue", model)):
        assert torch.equal(twin.eval()(*data[0])[0], qmodel(*data[0])[0])

    usual = calibrated(model, [batch(1)], example_inputs=data[0], method="minmax")
    assert not usual.plan.widened
    qmodel.load_state_dict(usual.state_dict())
    assert torch.equal(qmodel(*data[0])[0], usual(*data[0])[0])
