"""Transformers against ONNX Runtime, LiteRT, Vela and Qualcomm's emulator."""

import os

import onnx
import onnxruntime as ort
import other_cpus
import pytest
import torch
import transformers as hf
from support import Lambda, calibrated, is_near, run_file, run_file_on, sqnr
from torch import nn
from transformer_cases import LENGTH, SIZES, TEXT, Block, first, tokens

import bittrue as bt
from bittrue.backends.onnx import qnn
from bittrue.exporting.vela import compiled

OTHERS = os.environ.get("OTHER_CPUS", "").split()
# Single IEEE operations, comparisons, and sums and products of whole numbers.
SAME_BITS = {
    "Add", "Sub", "Mul", "Div", "Sqrt", "Neg", "Abs", "Round", "Clip", "Relu", "Where", "Greater",
    "ReduceMax", "ReduceSum", "MatMul",
}  # fmt: skip


def cases(*quick, bits=(8, 16), leaving=()):
    return pytest.mark.parametrize(
        ("name", "bits"),
        [
            pytest.param(name, width, marks=[] if (name, width) in quick else pytest.mark.slow)
            for name in TEXT
            for width in bits
            if name not in leaving
        ],
    )


def near_float(name, least, **options):
    model, batch = TEXT[name](), tokens()
    qmodel = calibrated(model, [tokens() for _ in range(12)], **options)
    assert sqnr(first(model(**batch)), first(qmodel(**batch))) > least
    # What lies under the mask changes no token's result.
    other = batch | {"input_ids": batch["input_ids"].where(batch["attention_mask"] == 1, 7)}
    a, b = (first(qmodel(**each)) for each in (batch, other))
    kept = batch["attention_mask"] == 1 if a.dim() == 3 else ...
    assert name == "roberta" or torch.equal(a[kept], b[kept])
    return qmodel, batch


def assert_alike_on(cpus, qmodel, path, batch):
    for cpu in cpus:
        assert torch.equal(run_file_on(cpu, path, *batch.values())[0], first(qmodel(**batch))), cpu


@cases(("bert", 8), ("llama", 8), ("by hand", 16), ("sentences", 8), ("gpt2", 8))
@pytest.mark.sweep
def test_the_file_is_exact_at_any_size_and_on_any_threads(name, bits, tmp_path):
    qmodel, _ = near_float(name, 22, activation_bits=bits, dynamic_shapes=LENGTH)
    path = bt.export(qmodel, tmp_path / "m.onnx")
    result = bt.verify(qmodel, path, [tokens(33, 3), tokens(2, 1), tokens(600, 1)])
    assert result.exact and set(result.float_ops) <= SAME_BITS, result
    batch = tokens(70, 5)
    for threads in (1, 3):
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        y = ort.InferenceSession(path, options).run(None, {k: x.numpy() for k, x in batch.items()})
        assert torch.equal(torch.from_numpy(y[0]), first(qmodel(**batch)))
    assert_alike_on(OTHERS, qmodel, path, tokens(21))


@pytest.mark.parametrize("cpu", [*other_cpus.ARM, *other_cpus.X86])
@pytest.mark.sweep
def test_signed_weights_of_long_rows_give_the_same_bits_on(cpu, tmp_path):
    if not other_cpus.is_available(cpu):
        pytest.skip("run `make other-cpus`, which needs Debian's apt")
    model = hf.BertModel(
        hf.BertConfig(**SIZES | {"hidden_size": 256}, initializer_range=0.05)
    ).eval()
    qmodel, batch = calibrated(model, [tokens(), tokens()], transformers="integer"), tokens()
    path = bt.export(qmodel, tmp_path / "m.onnx")
    matrices = [x for x in onnx.load(path).graph.initializer if list(x.dims)[1:] == [256]]
    signed = [x.dims[0] for x in matrices if x.data_type == onnx.TensorProto.INT8]
    assert 3 * 256 in signed  # the queries, keys and values, in one kernel
    assert_alike_on([cpu], qmodel, path, batch)


def test_a_sentence_gets_the_same_bits_alone_and_in_a_padded_batch():
    qmodel, batch = calibrated(TEXT["by hand"](), [tokens()], dynamic_shapes=LENGTH), tokens(30)
    alone = qmodel(**{key: x[1:2, :3] for key, x in batch.items()})
    assert torch.equal(alone[0], qmodel(**batch)[1, :3])


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
def test_causal_and_grouped_attention(target, tmp_path):
    def forward(m, x):
        q, k, v = (f(x).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (m.q, m.k, m.v))
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    model = Lambda(forward, q=nn.Linear(16, 32), k=nn.Linear(16, 16), v=nn.Linear(16, 16))
    data = list(torch.randn(8, 4, 7, 16) * 2)
    qmodel, later = calibrated(model, data, target=target), data[0].clone()
    later[:, 4:] = data[1][:, 4:]
    assert sqnr(model(data[0]), qmodel(data[0])) > 26
    assert torch.equal(qmodel(later)[:, :, :4], qmodel(data[0])[:, :, :4])
    path = bt.export(qmodel, tmp_path / f"m{qmodel.target.abilities.suffix}")
    assert bt.verify(qmodel, path, data[:2]).exact


def test_the_float_form_is_an_option(tmp_path):
    qmodel, batch = near_float("bert", 22, transformers="float")
    path = bt.export(qmodel, tmp_path / "m.onnx")
    assert {"Softmax", "LayerNormalization"} <= {n.op_type for n in onnx.load(path).graph.node}
    assert sqnr(qmodel(**batch)[0], run_file(path, *batch.values())[0]) > 40
    with pytest.raises(bt.QuantizationError, match=r"'vitis-dpu' cannot do"):
        bt.prepare(qmodel.model, batch, target="vitis-dpu", transformers="integer")


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
@pytest.mark.parametrize("glob", ["*.softmax", "*LayerNorm", "*.attention.self"])
@pytest.mark.slow
def test_an_override_keeps_a_part_in_float(target, glob, tmp_path):
    qmodel, batch = near_float("bert", 20, target=target, overrides={glob: "float"})
    path = bt.export(qmodel, tmp_path / f"m{qmodel.target.abilities.suffix}")
    result = bt.verify(qmodel, path, [batch])
    assert is_near(result, in_float=True), result
    assert set(result.float_ops) - SAME_BITS


@cases(("bert", 8), ("llama", 16), ("by hand", 8))
@pytest.mark.sweep
def test_litert_is_integer_and_exact(name, bits, tmp_path):
    pytest.importorskip("ai_edge_litert")
    qmodel, batch = near_float(name, 18, target="litert", activation_bits=bits)
    path = bt.export(qmodel, tmp_path / "m.tflite")
    result = bt.verify(qmodel, path, [batch, tokens()])
    assert result.exact and set(result.float_ops) <= {"CAST"}, result
    assert_alike_on(OTHERS, qmodel, path, {key: x[1:2] for key, x in batch.items()})


@cases(("bert", 8), leaving=["sentences"])
def test_the_ethos_u85_takes_it(name, bits, tmp_path):
    pytest.importorskip("ethosu.vela")
    qmodel, batch = near_float(name, 18, target="ethos-u85", activation_bits=bits)
    path = bt.export(qmodel, tmp_path / "m.tflite")
    result = bt.verify(qmodel, path, [batch])
    assert result.exact and not result.float_ops, result
    assert compiled(path, qmodel.target).cpu_operators <= 8


@pytest.mark.skipif(not qnn.is_installed(), reason="needs onnxruntime-qnn")
@cases(("bert", 8), ("llama", 16))
def test_the_htp_runs_all_of_it(name, bits, tmp_path):
    qmodel, batch = near_float(name, 18, target="qualcomm-htp", activation_bits=bits)
    path = bt.export(qmodel, tmp_path / "m.onnx")
    result = bt.verify(qmodel, path, [batch], runtime="qnn-htp")
    assert result.runtime == "qnn-htp" and not result.float_ops, result
    assert result.exact or (
        is_near(result, 16 if bits == 8 else 256) and f"{bits}-bit " in result.cause
    ), result
    floats = [x for x in onnx.load(path).graph.initializer if x.data_type == onnx.TensorProto.FLOAT]
    assert all(len(x.dims) < 2 for x in floats)  # the embedding too is integer
    for form in ("float",) if bits == 8 else ():
        plain = run_file(bt.export(qmodel, tmp_path / "f.onnx", form=form), *batch.values())
        assert sqnr(first(qmodel.model(**batch)), plain[0]) > 22


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "qualcomm-htp"])
@pytest.mark.sweep
def test_training_goes_through_all_of_it(target):
    model = TEXT["pytorch"]()
    data, wanted = [tokens() for _ in range(4)], torch.randn(99, 32)
    qmodel = calibrated(model, data, target=target)
    optimizer = torch.optim.Adam(qmodel.parameters(), 2e-2)

    def loss(batch):
        return (qmodel(**batch) - wanted[batch["input_ids"]]).square().mean()

    before = loss(data[0])
    for batch in data * 10:
        optimizer.zero_grad()
        (qmodel.train() and loss(batch)).backward()
        optimizer.step()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in qmodel.model.parameters())
    assert qmodel.eval() and loss(data[0]) < before / 3


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "dilation"), [(10, 5, 0, 1), (3, 2, 1, 2), (1, 1, 0, 1)]
)
def test_a_transformers_convolution_over_time_scales_each_frame(
    taps, stride, padding, dilation, tmp_path
):
    conv = torch.nn.Conv1d(4, 16, taps, stride, padding, dilation, bias=False)
    model = Lambda(lambda m, x: m.norm(m.conv(x).mT), conv=conv, norm=torch.nn.LayerNorm(16))
    shapes = (({2: torch.export.Dim("time")},),)
    qmodel = calibrated(model, [torch.randn(4, 4, 60)], dynamic_shapes=shapes)
    x = torch.randn(3, 4, 91) * torch.logspace(1, -1.5, 91)  # loud, and then ever quieter
    assert sqnr(model(x), qmodel(x)) > 35 and sqnr(qmodel(x), qmodel.train()(x)) > 40
    assert bt.verify(qmodel.eval(), bt.export(qmodel, tmp_path / "m.onnx"), [x]).exact
    bt.save(qmodel, tmp_path / "m.safetensors")
    assert torch.equal(bt.load(tmp_path / "m.safetensors", model)(x), qmodel(x))


def test_a_state_of_fixed_ranges_loads_into_todays_default_form():
    model, batch = Block().eval(), tokens()
    fixed, by_token = calibrated(model, [batch], transformers="integer"), calibrated(model, [batch])
    assert by_token.plan.scales_tokens and not fixed.plan.scales_tokens
    without_plan = {k: v for k, v in fixed.state_dict().items() if "extra_state" not in k}
    for state in fixed.state_dict(), without_plan:
        (fresh := bt.prepare(model, batch).eval()).load_state_dict(state)
        assert torch.equal(fresh(**batch), fixed(**batch))
