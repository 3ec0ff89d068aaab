"""Whole files, as exporters write them, against ONNX Runtime."""

import copy
import pickle
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import parser
from support import Lambda, images, is_near
from torch import nn

import bittrue as bt
from bittrue.ir import ops


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6())
        self.deep = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
        self.mask, self.fc = nn.Conv2d(16, 2, 1), nn.Linear(8, 5)

    def forward(self, x):
        deep = self.deep(near := self.stem(x))
        both = torch.cat([near, F.interpolate(deep, scale_factor=2.0)], 1)
        return self.mask(both), self.fc(F.adaptive_avg_pool2d(deep, 1).view(x.size(0), -1))


def exported(model, inputs, path, opset=17, axes=None, names=None, outputs=None, **options):
    """By the older exporter, unless `dynamo` is given."""
    options = {"dynamo": False, "dynamic_axes": axes, "opset_version": opset} | options
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), inputs, path, input_names=names, output_names=outputs, **options
        )
    return path


def written(text, path, opset=17):
    onnx.save(parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}'), path)
    return path


def run(path, *inputs):
    session = ort.InferenceSession(path)
    feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


def assert_like_runtime(model, path, *inputs):
    actual = model(*inputs)
    actual = list(actual) if isinstance(actual, tuple) else [actual]
    torch.testing.assert_close(actual, run(path, *inputs), rtol=1e-4, atol=1e-5)


def decibels(expected, actual):
    return 20 * torch.log10(expected.norm() / (expected - actual).norm())


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 20])
@pytest.mark.sweep
def test_a_file_of_any_opset_quantizes_like_its_module(opset, tmp_path):
    net, data = Segmenter().eval(), images(side=16)
    path = exported(net, (data[0][:1],), tmp_path / "float.onnx", opset)
    assert_like_runtime(model := bt.from_onnx(path), path, data[0][:1])
    ours, theirs = (bt.quantize(each, data, effort="fast") for each in (model, net))
    result = bt.verify(ours, bt.export(ours, tmp_path / "m.onnx"), data)
    assert result.exact and not result.float_ops
    for f, a, b in zip(net(data[0]), ours(data[0]), theirs(data[0]), strict=True):
        assert decibels(f, a) > decibels(f, b) - 0.5


def test_names_and_dynamic_axes_are_kept(tmp_path):
    axes = {"frame.1": {0: "N", 2: "height", 3: "width"}}
    path = tmp_path / "float.onnx"
    exported(Segmenter(), (images()[0],), path, 13, axes, ["frame.1"], ["mask:0", "scores"])
    data, model = images(side=16), bt.from_onnx(path)
    assert torch.equal(model(**{"frame.1": data[0]})[1], model(data[0])[1])
    qmodel = bt.quantize(model, [{"frame.1": x} for x in data])
    graph = onnx.load(file := bt.export(qmodel, tmp_path / "m.onnx")).graph
    assert [x.name for x in (*graph.input, *graph.output)] == ["frame.1", "mask:0", "scores"]
    assert [d.dim_param for d in graph.input[0].type.tensor_type.shape.dim][2:] == [
        "height",
        "width",
    ]
    layers = {n.name for n in onnx.load(path).graph.node if n.op_type in ("Conv", "Gemm")}
    assert len(layers) == 4 and layers <= {n.name for n in graph.node} & qmodel.plan.layers.keys()
    assert bt.verify(qmodel, file, [torch.randn(3, 3, 24, 32)]).exact
    again = bt.load(
        bt.save(qmodel, saved := tmp_path / "q.safetensors") or saved, bt.from_onnx(path)
    )
    assert torch.equal(again(data[0])[0], qmodel(data[0])[0])


@pytest.mark.parametrize(
    "target,suffix",
    [("litert", "tflite"), ("tidl-am68a", "onnx"), ("vitis-dpu", "onnx"), ("qualcomm-htp", "onnx")],
)
@pytest.mark.slow
def test_other_targets_take_it(target, suffix, tmp_path):
    data, axes = images(side=16), {"x": {0: "N", 2: "height"}}
    path = exported(Segmenter(), (data[0],), tmp_path / "float.onnx", 13, axes, ["x"])
    model = bt.from_onnx(path)
    assert not bt.inspect(model, data[0], target=target).findings
    qmodel = bt.quantize(model, data, target=target, effort="fast")
    assert bt.export(qmodel, tmp_path / f"m.{suffix}").exists()
    assert decibels(model(data[0])[0], qmodel(data[0])[0]) > 20


@pytest.mark.parametrize(
    "opset,dynamo", [(11, False), (17, False), pytest.param(23, True, marks=pytest.mark.slow)]
)
def test_a_transformer_is_recognised_from_its_pieces(opset, dynamo, tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
            self.q, self.k, self.v, self.up = (nn.Linear(32, 32) for _ in range(4))

        def forward(self, input_ids, attention_mask):
            x = self.norm(self.embed(input_ids))
            shape = (*x.shape[:2], 4, 8)
            q, k, v = (f(x).view(shape).transpose(1, 2) for f in (self.q, self.k, self.v))
            bias = (1.0 - attention_mask[:, None, None].float()) * -1e4
            if dynamo:
                y = F.scaled_dot_product_attention(q, k, v, bias.expand(-1, 1, x.shape[1], -1))
            else:
                y = (q @ k.transpose(2, 3) / 8**0.5 + bias).softmax(-1) @ v
            return F.gelu(self.up(x + y.transpose(1, 2).reshape(x.shape)))

    names, net = ["input_ids", "attention_mask"], Block()
    data = [
        (torch.randint(50, (4, n)), (torch.arange(n) < n - 2).long().repeat(4, 1)) for n in (9, 12)
    ]
    axes = {name: {0: "batch_size", 1: "length"} for name in names}
    options = {"dynamo": True, "dynamic_shapes": axes} if dynamo else {"axes": axes}
    path = exported(net, data[0], tmp_path / "float.onnx", opset, names=names, **options)
    assert_like_runtime(model := bt.from_onnx(path), path, *data[1])
    qmodel = bt.quantize(model, data * 4, effort="fast")
    found = {node.op for node in qmodel.simulation.graph}
    assert {"layer_norm", "gelu", "embedding"} <= found and not {"erf", "sqrt", "softmax"} & found
    assert sum(isinstance(op, ops.MatMul) for op in qmodel.program) == 2
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), data).exact
    assert decibels(net(*data[1]), qmodel(*data[1])) > 25


@pytest.mark.slow
def test_a_hugging_face_model_from_the_newer_exporter(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, image_size=16, patch_size=8, **sizes)
    vit, data = transformers.ViTForImageClassification(config), images(side=16)
    net = Lambda(lambda self, x: self.vit(x).logits, vit=vit)
    model = bt.from_onnx(exported(net, (data[0][:1],), tmp_path / "f.onnx", 20, dynamo=True))
    torch.testing.assert_close(model(data[0]), net(data[0]))
    qmodel = bt.quantize(model, data)
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), data).exact


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.slow
def test_recurrent_layers_are_quantized_whole(kind, tmp_path):
    rnn = kind(6, 8, 2, batch_first=True, bidirectional=True)
    net, data = Lambda(lambda self, x: self.rnn(x)[0], rnn=rnn), [torch.randn(4, 7, 6)] * 4
    axes = {"x": {0: "batch", 1: "time"}}
    path = exported(net, (data[0][:1],), tmp_path / "float.onnx", 14, axes, ["x"])
    assert_like_runtime(model := bt.from_onnx(path), path, torch.randn(3, 5, 6))
    qmodel = bt.quantize(model, data, effort="fast")
    assert len(qmodel.plan.layers) == 8
    assert bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), [torch.randn(2, 9, 6)]).exact


@pytest.mark.slow
def test_a_gru_that_resets_first_is_unrolled(tmp_path):
    net = Lambda(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(6, 8, bidirectional=True))
    data, axes = list(torch.randn(4, 3, 2, 6)), {"x": {}}
    file = onnx.load(path := exported(net, (data[0],), tmp_path / "float.onnx", 14, axes, ["x"]))
    (node,) = (node for node in file.graph.node if node.op_type == "GRU")
    next(a for a in node.attribute if a.name == "linear_before_reset").i = 0
    onnx.save(file, path)
    assert_like_runtime(model := bt.from_onnx(path), path, data[0])
    qmodel = bt.quantize(model, data, effort="fast")
    assert (qmodel(data[0]) - model(data[0])).abs().max() < 0.03
    result = bt.verify(qmodel, bt.export(qmodel, tmp_path / "m.onnx"), data)
    assert is_near(result, in_float=True)


@pytest.mark.slow
def test_it_trains_in_float_and_quantized(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1))
    net = Lambda(lambda self, x: self.net(x - torch.ones(3, 1, 1) / 2), net=net)
    model, x = bt.from_onnx(exported(net, (images()[0],), tmp_path / "f.onnx")), images()[0]
    assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in net.parameters())
    for twin in pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double():
        torch.testing.assert_close(twin(x).float(), model(x))
    torch.testing.assert_close(model.train()(x), net.train()(x))
    for each in model, bt.quantize(model.eval(), images()):
        optimizer, losses = torch.optim.Adam(each.train().parameters(), 1e-2), []
        for _ in range(12):
            optimizer.zero_grad()
            (loss := each(x).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < 0.8 * losses[0]


def test_a_half_precision_file_is_quantized_in_float32(tmp_path):
    net = Lambda(lambda self, x: self.conv(x.half()).relu().float(), conv=nn.Conv2d(3, 4, 3).half())
    model, x = bt.from_onnx(exported(net, (images()[0],), tmp_path / "f.onnx")), images()[0]
    assert decibels(net(x), bt.quantize(model, images(20))(x)) > 30


def test_a_batch_that_the_nodes_fix_is_named(tmp_path):
    text = """g (float[1,2,3] x) => (float[2,3] y) <int64[3] s = {2,1,3}, int64[2] t = {2,3}> {
        a = Reshape(x, s)  b = Softmax<axis=0>(a)  y = Reshape(b, t) }"""
    model = bt.from_onnx(path := written(text, tmp_path / "f.onnx"))
    assert_like_runtime(model, path, torch.randn(1, 2, 3))
    with pytest.raises(bt.QuantizationError, match="fix its batch size at 1"):
        bt.quantize(model, [torch.randn(4, 2, 3)])


def test_branches_on_a_shape_are_followed(tmp_path):
    text = """g (float[N,1,3] x) => (float[N,3] y)
        <int64[1] one = {1}, float[3,3] w = {1,2,3,4,5,6,7,8,9}> {
        s = Shape<start=1, end=2>(x)  c = Equal(s, one)
        z = If(c) <then_branch = a () => (float[N,3] p) { p = Squeeze(x, one) },
                   else_branch = b () => (float[N,3] q) { q = ReduceSum<keepdims=0>(x, one) }>
        y = MatMul(z, w) }"""
    model, x = bt.from_onnx(path := written(text, tmp_path / "f.onnx")), torch.randn(5, 1, 3)
    assert_like_runtime(model, path, x)
    assert decibels(model(x), bt.quantize(model, [x])(x)) > 30


def test_every_unknown_operator_is_listed_at_once(tmp_path):
    text = "g (float[2,2] x) => (float y) { a = Det(x) b = Det(a) c = EyeLike(b) y = my.Own(c) }"
    with pytest.raises(
        bt.QuantizationError, match=r"\(Det\).*\(EyeLike\).*\(my\.Own\).*Runtime cannot run"
    ):
        bt.from_onnx(written(text, tmp_path / "f.onnx"))
    text = "g (float[2] x) => (float[2] y) { a = Relu<alpha=2.0>(x) y = Cast<to=8>(a) }"
    with pytest.raises(bt.QuantizationError, match=r"Relu\) has alpha=2\.0.*the type string"):
        bt.from_onnx(written(text, tmp_path / "f.onnx"))


def test_files_that_are_no_float_model_get_their_cause(tmp_path):
    whole = exported(Segmenter(), (images()[0],), tmp_path / "f.onnx").read_bytes()
    dangling = written("g (float[2] x) => (float[2] y) { y = Add(x, z) }", tmp_path / "z.onnx")
    for content in b"", b"not a model", whole[: len(whole) // 2], dangling.read_bytes():
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(bt.QuantizationError, match="damaged or not an ONNX model"):
            bt.from_onnx(tmp_path / "bad.onnx")
    with pytest.raises(bt.QuantizationError, match="No such file"):
        bt.from_onnx(tmp_path / "none.onnx")
    text = "g (float[2] x) => (float[2] y) { k, s, z = DynamicQuantizeLinear(x) y = Cast<to=1>(k) }"
    file = written(text, tmp_path / "q.onnx")
    with pytest.raises(bt.QuantizationError, match="quantized already"):
        bt.from_onnx(file)
    calls = [
        f'<domain: "f", opset_import: ["f": 1]> f{n} (x) => (y) '
        f"{{ z = f.f{n + 1}(x) y = f.f{n + 1}(z) }}"
        for n in range(40)
    ]
    text = "g (float[2] x) => (float[2] y) { y = f.f0(x) } " + " ".join(calls)
    with pytest.raises(bt.QuantizationError, match="over 200,000 nodes"):
        bt.from_onnx(written(text, tmp_path / "f.onnx"))


def test_external_data_is_read_only_from_the_files_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    x, path = images()[0], folder / "f.onnx"
    proto = onnx.load(exported(Segmenter(), (x,), path))
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=256)
    assert_like_runtime(bt.from_onnx(path), path, x)
    (folder / "w.bin").rename(outside := tmp_path / "w.bin")
    (folder / "link.bin").symlink_to(outside)
    for location in "w.bin", "../w.bin", str(outside), "link.bin":
        proto = onnx.load(path, load_external_data=False)
        for entry in (e for t in proto.graph.initializer for e in t.external_data):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(bt.QuantizationError, match="weights in another file"):
            bt.from_onnx(path)


def single(kind, x, constants, folder, **attributes):
    tensors = [
        onnx.numpy_helper.from_array(c, f"c{i}") for i, c in enumerate(constants) if c is not None
    ]
    names = ["" if c is None else f"c{i}" for i, c in enumerate(constants)]
    ends = [onnx.helper.make_tensor_value_info(n, 1, s) for n, s in (("x", x.shape), ("y", None))]
    node = onnx.helper.make_node(kind, ["x", *names], ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "g", ends[:1], ends[1:], tensors)
    opsets = [onnx.helper.make_opsetid("", 19)]
    onnx.save(onnx.helper.make_model(graph, ir_version=9, opset_imports=opsets), folder / "n.onnx")
    assert_like_runtime(bt.from_onnx(folder / "n.onnx"), folder / "n.onnx", x)


def pairs(low, high, count=2):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]), st.data())
def test_windows_agree_with_the_runtime(tmp_path_factory, kind, data):
    kernel, strides = data.draw(pairs(2, 4)), data.draw(pairs(1, 2))
    options = {"kernel_shape": kernel, "strides": strides}
    if auto := data.draw(st.sampled_from(["", "", "SAME_UPPER", "SAME_LOWER", "VALID"])):
        options["auto_pad"] = auto
    else:
        options["pads"] = [
            min(n, k - 1) for n, k in zip(data.draw(pairs(0, 3, 4)), kernel * 2, strict=True)
        ]
        options |= {"ceil_mode": data.draw(st.integers(0, 1))} if "Pool" in kind else {}
    options |= {"count_include_pad": data.draw(st.integers(0, 1))} if "Average" in kind else {}
    weights = [torch.randn(2, 2, *kernel).numpy(), torch.randn(2).numpy()] * ("Conv" in kind)
    x = torch.randn(1, 2, *data.draw(pairs(7, 10)))
    single(kind, x, weights, tmp_path_factory.mktemp("n"), **options)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.lists(st.sampled_from([0.5, 1.5, 2, 3, 4]), min_size=2, max_size=2),
    st.booleans(),
)
def test_resizing_agrees_with_the_runtime(tmp_path_factory, mode, how, rounding, scales, by_size):
    x, scales = torch.randn(1, 2, 4, 6), np.array([1, 1, *scales], np.float32)
    constants = [None, None, (scales * x.shape).astype(np.int64)] if by_size else [None, scales]
    options = {"mode": mode, "coordinate_transformation_mode": how, "nearest_mode": rounding}
    single("Resize", x, constants, tmp_path_factory.mktemp("n"), **options)
