"""`from_tflite`, against LiteRT's own interpreter. tests/keras_files.py wrote the files."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, Lambda, Net, images, sqnr
from torch import nn

import bittrue as bt
from bittrue.importers.tflite_model.values import Batched, Known, combined, joined

litert = pytest.importorskip("ai_edge_litert.interpreter")
from bittrue.backends.litert import flatbuffer  # noqa: E402
from bittrue.backends.litert.flatbuffer import schema  # noqa: E402

KERAS = TESTS / "data/keras"
# LiteRT rounds the activations of these, and the module does not.
ROUNDED = {"mobile-dynamic": 45, "mobile-int8": 30, "mobile-uint8": 30, "lstm-fused-dynamic": 30}
NAMES = sorted(path.stem for path in KERAS.glob("*.tflite"))


def by_litert(path, x):
    """Real values, a sample at a time."""
    kernels = litert.OpResolverType.BUILTIN_REF
    runtime, rows = litert.Interpreter(str(path), experimental_op_resolver_type=kernels), []
    (source,) = runtime.get_input_details()
    runtime.resize_tensor_input(source["index"], [1, *x.shape[1:]])
    runtime.allocate_tensors()
    for row in x.split(1):
        scale, zero = source["quantization"]
        row = (row / scale).round() + zero if scale else row
        runtime.reset_all_variables()
        runtime.set_tensor(source["index"], row.numpy().astype(source["dtype"]))
        runtime.invoke()
        ends = [
            (runtime.get_tensor(y["index"]), *y["quantization"])
            for y in runtime.get_output_details()
        ]
        rows.append([(y.astype("float32") - zero) * (scale or 1) for y, scale, zero in ends])
    return [torch.tensor(np.concatenate(column)) for column in zip(*rows, strict=True)]


def batch_for(model, rows=4, length=21):
    first = model.inputs[0]
    shape = rows, *(length if n == "any" else n for n in first.shape[1:])
    return (
        0.98 * torch.rand(shape) + 0.01
        if first.dtype.is_floating_point
        else torch.randint(20, shape).int()
    )


def outputs(y):
    return [x.detach() for x in (y if isinstance(y, tuple) else [y])]


def kinds(path):
    model = flatbuffer.unpacked(path)
    return [flatbuffer.kind_of(model, op) for op in model.subgraphs[0].operators]


def edited(name, folder, edit):
    edit(model := schema.ModelT.InitFromPackedBuf((KERAS / f"{name}.tflite").read_bytes(), 0))
    (path := folder / "edited.tflite").write_bytes(flatbuffer.packed(model))
    return path


def operator_in(model, kind):
    return next(op for op in model.subgraphs[0].operators if flatbuffer.kind_of(model, op) == kind)


def assert_as_litert(path, x, least=100):
    pairs = zip(by_litert(path, x), outputs(bt.from_tflite(path)(x)), strict=True)
    assert all(a.shape == b.shape and sqnr(a, b) > least for a, b in pairs)


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_gives_what_litert_gives_for_each_sample(name):
    path = KERAS / f"{name}.tflite"
    assert_as_litert(path, batch_for(bt.from_tflite(path)), ROUNDED.get(name, 100))


@pytest.mark.parametrize("name", ["text", "text-keras-2"])
def test_a_layer_norm_is_told_from_its_pieces(name):
    model = bt.from_tflite(KERAS / f"{name}.tflite")
    (norm,) = (m for path, m in model.named_children() if path.startswith("layer_norm"))
    assert norm.options["epsilon"] == pytest.approx(1e-3) and "RSQRT" not in str(model)


def test_a_length_that_the_file_leaves_open_is_free():
    for length in (9, 30):
        assert_as_litert(KERAS / "sound-any-length.tflite", torch.rand(2, length, 4))


def test_an_lstms_cell_is_clipped_as_the_file_says(tmp_path):
    def clip(model):
        operator_in(model, "UNIDIRECTIONAL_SEQUENCE_LSTM").builtinOptions.cellClip = 0.25

    path, x = edited("lstm-fused", tmp_path, clip), 4 * torch.randn(3, 6, 3)
    assert_as_litert(path, x)
    assert sqnr(by_litert(KERAS / "lstm-fused.tflite", x)[0], by_litert(path, x)[0]) < 60


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("centres", [False, True])
@pytest.mark.parametrize("kind", ["Bilinear", "NearestNeighbor"])
def test_each_way_of_resizing(kind, corners, centres, tmp_path):
    def resize(model):
        op = operator_in(model, "RESIZE_BILINEAR")
        code = model.operatorCodes[op.opcodeIndex]
        name = "RESIZE_BILINEAR" if kind == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
        op.builtinOptionsType = getattr(schema.BuiltinOptions, f"Resize{kind}Options")
        op.builtinOptions = options = getattr(schema, f"Resize{kind}OptionsT")()
        options.alignCorners, options.halfPixelCenters = corners, centres and not corners

    assert_as_litert(edited("decoder", tmp_path, resize), torch.rand(2, 10, 9, 2))


FUNCTIONS = {
    "shuffles": lambda y: F.pixel_unshuffle(F.pixel_shuffle(y, 2).flip(3), 2),
    "reductions": lambda y: y.amin(2) * y.sum(3) + y.log_softmax(1).mean(2),
    "curves": lambda y: (y.sin() * y.cos().abs().sqrt()).maximum((-y).exp() / (y.floor() + 9.5)),
    "pads": lambda y: F.pad(F.pad(y, (1, 2, 0, 1), value=2.0), (2, 1, 1, 1), "reflect")[..., ::2],
    "norms": lambda y: F.group_norm(y, 2) + F.layer_norm(y, [6]) @ y.mT,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_files_that_came_from_pytorch(name, tmp_path):
    model, data = Lambda(lambda m, x: FUNCTIONS[name](m.conv(x)), conv=nn.Conv2d(3, 8, 3)), images()
    options = {"target": "litert", "overrides": {"*": "float"}, "transformers": "float"}
    path = bt.export(bt.quantize(model, data, **options), tmp_path / "float.tflite")
    assert sqnr(model(data[0]), bt.from_tflite(path)(data[0])) > 100


def test_packed_weights_of_4_bits_are_read(tmp_path):
    options = {"target": "litert-micro", "weight_bits": 4, "narrow_all": True}
    qmodel = bt.quantize(Net().eval(), data := images(), **options)
    model = bt.from_tflite(bt.export(qmodel, tmp_path / "m.tflite"))
    assert sqnr(qmodel(data[0]), model(data[0])) > 30


@pytest.mark.sweep(2)
@pytest.mark.parametrize("target", ["litert-micro", "onnxruntime"])
@pytest.mark.parametrize("name", ["mobile", "decoder", "sound", "text", "lstm-fused", "gru-loop"])
def test_it_is_quantized_exported_and_trained(name, target, tmp_path):
    model = bt.from_tflite(KERAS / f"{name}.tflite")
    data = [batch_for(model) for _ in range(6)]
    qmodel = bt.quantize(model, data[1:], target=target)
    path = bt.export(qmodel, tmp_path / f"model{qmodel.target.abilities.suffix}")
    result = bt.verify(qmodel, path, data[:1])
    assert result.exact or (
        target == "onnxruntime" and result.rounding_only and result.max_steps <= 1
    )
    pairs = zip(outputs(model(data[0])), outputs(qmodel(data[0])), strict=True)
    assert all(sqnr(a, b) > 20 for a, b in pairs)
    bt.save(qmodel, tmp_path / "saved")
    loaded = bt.load(tmp_path / "saved", copy.deepcopy(model)).train()
    y = loaded(data[0])
    sum(x.square().sum() for x in (y if isinstance(y, tuple) else [y])).backward()
    assert all(p.grad.any() for p in loaded.model.parameters() if p.dim() > 1)


@pytest.mark.parametrize("name", ["mobile", "decoder", "sound"])
@pytest.mark.parametrize("options", [{}, {"io": "integer", "channels_last": True}], ids=str)
def test_channels_that_came_last_go_out_with_no_transpose(name, options, tmp_path):
    model = bt.from_tflite(KERAS / f"{name}.tflite")
    qmodel = bt.quantize(model, [x := batch_for(model)], target="litert-micro", effort="fast")
    path = bt.export(qmodel, tmp_path / "model.tflite", **options)
    assert "TRANSPOSE" not in kinds(path)
    assert kinds(path).count("PAD") == kinds(KERAS / f"{name}.tflite").count("PAD")
    (source,) = litert.Interpreter(str(path)).get_input_details()
    assert (source["name"], *source["shape"]) == ("x", 1, *x.shape[1:])


@pytest.mark.parametrize("name", ["mobile-int8", "mobile-uint8"])
def test_a_quantized_file_keeps_its_scales_and_its_codes(name, tmp_path):
    def layers(path):
        model = flatbuffer.unpacked(path)
        tensors, found = model.subgraphs[0].tensors, {}
        for op in model.subgraphs[0].operators:
            if "CONV" in flatbuffer.kind_of(model, op):
                x, weight = (tensors[index] for index in op.inputs[:2])
                scales = (
                    *x.quantization.scale,
                    *x.quantization.zeroPoint,
                    *weight.quantization.scale,
                )
                found[bytes(model.buffers[weight.buffer].data)] = scales
        return found

    model = bt.from_tflite(source := KERAS / f"{name}.tflite")
    data = [batch_for(model) / 2 for _ in range(4)]  # which would calibrate other ranges
    path = bt.export(bt.quantize(model, data, target="litert-micro"), tmp_path / "m.tflite")
    ours, theirs = layers(path), layers(source)
    assert len(theirs) == 6
    for codes, scales in theirs.items():
        assert ours[codes] == pytest.approx(scales, rel=1e-6)
    assert bt.quantize(model, data, target="vitis-dpu", effort="fast").quality.good


def test_codes_can_stand_for_a_quantized_files_input():
    model, x = bt.from_tflite(KERAS / "mobile-uint8.tflite"), torch.randint(256, (2, 18, 15, 3))
    assert sqnr(model(x / 255), model(x.byte())) > 50


def test_a_relu_that_only_the_range_implies(tmp_path):
    def unfuse(model):
        operator_in(model, "CONV_2D").builtinOptions.fusedActivationFunction = 0

    assert_as_litert(edited("mobile-int8", tmp_path, unfuse), torch.rand(4, 18, 15, 3) * 0.99, 30)


def test_unknown_operators_are_listed_in_one_error(tmp_path):
    def rename(model):
        first, second = model.operatorCodes[:2]
        first.builtinCode = first.deprecatedBuiltinCode = schema.BuiltinOperator.SVDF
        second.builtinCode = second.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        second.customCode = "Flex\x1bErf"

    with pytest.raises(bt.QuantizationError, match=r"read: Flex\\x1bErf \(3 times\), SVDF \(4"):
        bt.from_tflite(edited("mobile", tmp_path, rename))


def test_a_loop_that_calls_itself_or_never_ends_is_refused(tmp_path):
    def recur(model):
        operator_in(model, "WHILE").builtinOptions.bodySubgraphIndex = 0

    def go_on(model):
        model.subgraphs[2].outputs = model.subgraphs[2].inputs

    for edit, cause in (recur, "whole model"), (go_on, "once unrolled"):
        with pytest.raises(bt.QuantizationError, match=cause):
            bt.from_tflite(edited("gru-loop", tmp_path, edit))


@pytest.mark.parametrize("name", ["model.keras", "model.H5", "saved"])
def test_a_keras_model_is_told_how_to_convert(name, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/saved_model.pb").touch()
    with pytest.raises(bt.QuantizationError, match="TFLiteConverter"):
        bt.from_tflite(tmp_path / name)


def test_another_shape_gets_the_files_own():
    with pytest.raises(bt.QuantizationError, match=r"\('batch', 18, 15, 3\).*channels last"):
        bt.from_tflite(KERAS / "mobile.tflite")(torch.rand(2, 3, 18, 15))


@pytest.mark.parametrize("name", ["mobile-int8", "lstm-fused", "gru-loop", "text"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_file_is_read_or_refused_and_never_crashes(name, tmp_path):
    whole, random = (KERAS / f"{name}.tflite").read_bytes(), np.random.default_rng(0)
    path = tmp_path / "damaged.tflite"
    for size in (0, 7, 100, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        with pytest.raises(bt.QuantizationError, match="truncated"):
            bt.from_tflite(path)
    refused = 0
    for start in random.integers(len(whole), size=60):
        path.write_bytes(whole[:start] + random.bytes(2) + whole[start + 2 :])
        try:
            bt.from_tflite(path)
        except bt.QuantizationError:
            refused += 1
    assert 0 < refused < 60


@settings(max_examples=150)
@given(st.data())
def test_a_batch_moves_as_numpy_moves_each_sample(data):
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    whole = torch.randn(2, *shape)
    x, samples = Batched.of(whole, range(len(shape)), len(shape)), [Known(r) for r in whole.numpy()]
    for _ in range(5):
        every = range(len(x.shape))
        axis, order = data.draw(st.sampled_from(every)), data.draw(st.permutations(every))
        kept = range(x.shape[axis])[data.draw(st.slices(x.shape[axis]))] or range(1)
        sizes = [x.shape[a] for a in order if x.shape[a] > 1]
        sizes.insert(data.draw(st.integers(0, len(sizes))), 1)

        def spread(v, axis=axis):
            first = v.sliced(axis, range(1))
            return (
                Known(first.array - v.array)
                if isinstance(v, Known)
                else combined(torch.sub, [first, v], True)
            )

        moves = [
            lambda v, order=order: v.transposed(order),
            lambda v, sizes=sizes: v.reshaped(sizes),
            lambda v, axis=axis, kept=kept: v.sliced(axis, kept),
            lambda v, axis=axis: joined([v, v.sliced(axis, range(1))], axis),
            spread,
        ]
        move = data.draw(st.sampled_from(moves))
        x, samples = move(x), list(map(move, samples))
        assert np.array_equal(x.held(range(len(x.shape))), [each.array for each in samples])
