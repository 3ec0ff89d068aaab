"""Files with nodes that have no PyTorch form, with branches, with noise, or with scales."""

import hashlib

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import numpy_helper, parser
from onnxruntime import quantization
from support import images, sqnr
from torch import nn

import bittrue as bt

pytestmark = pytest.mark.filterwarnings("ignore:These pass through", "ignore:Only the branch")


def written(text, folder, opset=15, **weights):
    """`weights` gives the shape of each."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "ai.onnx.ml": 2]>'
    model = parser.parse_model(f"{header} {text}")
    for name, shape in weights.items():
        weight = torch.randn(shape) / shape[0] ** 0.5
        model.graph.initializer.append(numpy_helper.from_array(weight.numpy(), name))
    onnx.save(model, folder / "float.onnx")
    return folder / "float.onnx"


def run(path, *inputs):
    session = ort.InferenceSession(path)
    feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


def kinds_in(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def exported(path, data):
    """The model, and its exact file, which a checkpoint gives too."""
    qmodel, saved = bt.quantize(bt.from_onnx(path), data), path.with_name("q.safetensors")
    bt.save(qmodel, saved)
    file = bt.export(bt.load(saved, bt.from_onnx(path)), path.with_name("q.onnx"))
    assert bt.verify(qmodel, file, data).exact and "QuantizeLinear" in kinds_in(file)
    return qmodel, file


@pytest.mark.parametrize(
    "node", ["Hardmax(a)", 'ai.onnx.ml.Normalizer<norm="L1">(a)', "LpPool<kernel_shape=[1]>(u)"]
)
def test_an_unknown_node_between_layers_passes_through(node, tmp_path):
    text = f"""g (float[N,8] x) => (float[N,4] y) <int64[3] s = {{0,8,1}}, int64[2] t = {{0,8}}> {{
        a = MatMul(x, v) u = Reshape(a, s) b = {node} c = Reshape(b, t) y = MatMul(c, w) }}"""
    path, data = written(text, tmp_path, v=(8, 8), w=(8, 4)), torch.randn(4, 16, 8).unbind()
    with pytest.warns(bt.QuantizationWarning, match="pass through in float"):
        qmodel, file = exported(path, list(data))
    assert len(qmodel.plan.weights) == 2
    x = torch.randn(50, 8)
    assert (run(path, x)[0] - run(file, x)[0]).abs().median() < 0.03
    with pytest.raises(bt.QuantizationError, match=r"'litert' has no kernel for .*extract_model"):
        bt.prepare(bt.from_onnx(path), data[0], target="litert")


@pytest.mark.parametrize("least", [0.5, 0.999])
def test_suppression_at_the_end(least, tmp_path):
    text = f"""g (float[1,20,8] x) => (float[K,4] y, int64[K,3] kept)
        <int64[1] most = {{9}}, float[1] overlap = {{0.5}}, float[1] least = {{{least}}},
         int64 two = {{2}}, int64 zero = {{0}}> {{
        boxes = MatMul(x, v) a = MatMul(x, w) b = Sigmoid(a) scores = Transpose<perm=[0,2,1]>(b)
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        rows = Gather<axis=1>(kept, two) all = Gather(boxes, zero) y = Gather(all, rows) }}"""
    path = written(text, tmp_path, 11, v=(8, 4), w=(8, 2))
    qmodel, file = exported(path, list(torch.randn(8, 1, 20, 8)))
    assert qmodel.quality.good and "NonMaxSuppression" in kinds_in(file)
    x = 4 * torch.randn(1, 20, 8)
    assert all(map(torch.equal, run(file, x), qmodel(x))) and (least > 0.9 or len(qmodel(x)[0]) > 2)


def test_what_decides_a_length_stays_float_and_later_layers_do_not(tmp_path):
    text = """g (float[N,8] x) => (float[T,4] y)
        <float zero = {0}, float one = {1}, float three = {3}, int64[1] last = {1}> {
        a = MatMul(x, u) b = Abs(a) c = ReduceSum<keepdims=0>(b) d = Ceil(c) n = Add(d, three)
        t = Range(zero, n, one) column = Unsqueeze(t, last) e = Sin(column)
        f = MatMul(e, v) noise = RandomNormalLike<scale=0.1>(f) g = Add(f, noise)
        y = MatMul(g, w) }"""
    path = written(text, tmp_path, u=(8, 16), v=(1, 8), w=(8, 4))
    qmodel, file = exported(path, list(torch.randn(6, 2, 8)))
    assert len(qmodel.plan.weights) == 2 and qmodel.quality.good
    for x in torch.randn(5, 8), torch.zeros(1, 8):
        assert run(file, x)[0].shape == run(path, x)[0].shape == qmodel(x).shape
    session = ort.InferenceSession(file)  # which still draws new numbers at each call
    assert not np.array_equal(*(session.run(None, {"x": x.numpy()})[0] for _ in range(2)))


BRANCHES = """g (float[N,L] x, int64 rate) => (float[N,4,?] y)
    <int64 usual = {16000}, int64[4] pads = {0,0,0,3}, int64[1] one = {1}> {
    p = Pad<mode="reflect">(x, pads) u = Unsqueeze(p, one) is = Equal(rate, usual)
    y = If(is) <then_branch = a () => (float[N,4,?] z) { z = Conv(u, v) },
                else_branch = b () => (float[N,4,?] z) { z = Conv(u, w) }> }"""


@pytest.mark.parametrize("rate", [16000, 8000])
def test_a_branch_on_a_rate_and_a_reflection_of_any_length(rate, tmp_path):
    path = written(BRANCHES, tmp_path, v=(4, 1, 3), w=(4, 1, 5))
    data = [(torch.randn(4, 12), torch.tensor(rate)) for _ in range(4)]
    with pytest.warns(bt.QuantizationWarning, match=rf"branch for rate=\[{rate}\]"):
        qmodel, file = exported(path, data)
    x, other = torch.randn(3, 31), torch.tensor(24000 - rate)
    assert sqnr(run(path, x, data[0][1])[0], run(file, x, data[0][1])[0]) > 25
    with pytest.raises(Exception, match=f"rate must be {rate}"):
        run(file, x, other)
    for refused in lambda: qmodel(x, other), lambda: bt.calibrate(qmodel, [(x, other)]):
        with pytest.raises(bt.QuantizationError, match="once for each value"):
            refused()


def test_a_branch_on_the_data_passes_through(tmp_path):
    text = """g (float[N,8] x) => (float[N,4] y) <float zero = {0}> {
        a = MatMul(x, v) m = ReduceMean<keepdims=0>(a) is = Greater(m, zero)
        y = If(is) <then_branch = p () => (float[N,4] z) { z = Neg(a) },
                    else_branch = q () => (float[N,4] z) { z = Relu(a) }> }"""
    _, file = exported(path := written(text, tmp_path, v=(8, 4)), list(torch.randn(4, 8, 8)))
    for x in (sample := torch.randn(1, 8)), -sample:
        torch.testing.assert_close(run(file, x), run(path, x), atol=0.1, rtol=0)


def test_a_model_and_its_data_in_a_hub_cache(tmp_path):
    path = written("g (float[N,8] x) => (float[N,64] y) { y = MatMul(x, w) }", tmp_path, w=(8, 64))
    x = torch.randn(2, 8)
    (expected,) = run(path, x)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="float.onnx_data")
    for folder in "blobs", "snapshot":
        (tmp_path / folder).mkdir()
    for file in path, path.with_name("float.onnx_data"):
        blob = hashlib.sha256(file.read_bytes()).hexdigest()
        (tmp_path / "snapshot" / file.name).symlink_to(f"../blobs/{blob}")
        file.rename(tmp_path / "blobs" / blob)
    torch.testing.assert_close(bt.from_onnx(tmp_path / "snapshot/float.onnx")(x), expected)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.MaxPool2d(2))
        self.branch, self.fc = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(3 * x)
        return self.fc(nn.functional.adaptive_avg_pool2d((x + self.branch(x)).relu(), 1).flatten(1))


def quantized_by_the_runtime(folder, form):
    source, path, data = folder / "float.onnx", folder / "theirs.onnx", images()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 17}
    torch.onnx.export(Net().eval(), (data[0],), source, dynamo=False, **options)
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
        return path, data
    pending = ({"x": x.numpy()} for x in data)
    reader = type("Reader", (), {"get_next": lambda _: next(pending, None)})()
    kind = quantization.QuantType.QInt8 if form == "QDQ" else quantization.QuantType.QUInt8
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": kind}
    quantization.quantize_static(source, path, reader, per_channel=True, **options)
    return path, data


def literally(path, x):
    """With no integer kernel, whose sums of 8-bit weights may saturate."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return torch.from_numpy(ort.InferenceSession(path, options).run(None, {"x": x.numpy()})[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantized_file_gives_its_real_weights(form, tmp_path):
    path, data = quantized_by_the_runtime(tmp_path, form)
    model = bt.from_onnx(path)
    assert sqnr(literally(tmp_path / "float.onnx", data[0]), model(data[0])) > 33
    assert len([p for p in model.parameters() if p.dim() > 1]) == 3


@pytest.mark.filterwarnings("ignore")
def test_a_qdq_file_keeps_its_scales_in_a_litert_file(tmp_path):
    flatbuffer = pytest.importorskip("bittrue.backends.litert.flatbuffer")
    path, data = quantized_by_the_runtime(tmp_path, "QDQ")
    qmodel = bt.quantize(bt.from_onnx(path), [x / 2 for x in data], target="litert")
    file = bt.export(qmodel, tmp_path / "q.tflite")
    assert bt.verify(qmodel, file, data).exact
    assert sqnr(literally(path, data[0]), qmodel(data[0])) > 40
    tensors = flatbuffer.unpacked(file).subgraphs[0].tensors
    ours = np.concatenate([t.quantization.scale for t in tensors if t.quantization])
    stored = {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    for name in "x_scale", "stem.0.weight_scale", "branch.weight_scale", "fc.weight_scale":
        assert all(np.isclose(ours, scale, 1e-5, 0).any() for scale in stored[name].flat), name
