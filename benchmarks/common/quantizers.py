"""NNCF and ONNX Runtime's quantizers, with the settings that their documentation offers."""

import logging
import shutil
from functools import partial

import onnx
import torch

logging.disable(logging.WARNING)
TOOLS = "nncf", "onnxruntime"
_LAYERS = ["Conv", "MatMul", "Gemm"]


class _FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _named(batch, task):
    return batch if isinstance(batch, dict) else {next(iter(task.shapes or ["x"])): batch}


def float_file(task, path):
    if task.file:
        return shutil.copyfile(task.file, path)
    batch = _named(task.calibration[0], task)
    model = _FirstOutput(task.model, list(batch)).eval() if task.shapes else task.model
    axes = {name: {0: "batch"} | ({1: "length"} if task.shapes else {}) for name in batch}
    options = {"input_names": list(batch), "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(model, tuple(batch.values()), str(path), dynamo=False, **options)
    return path


def _samples(task, source):
    names = [x.name for x in onnx.load(source).graph.input]
    for batch in task.calibration:
        tensors = [batch[name] for name in names] if isinstance(batch, dict) else [batch]
        for rows in zip(*(x.split(1) for x in tensors), strict=True):
            yield {name: x.numpy() for name, x in zip(names, rows, strict=False)}


def _after_last_layers(graph):
    """A detector's decoding, which both tools' examples leave in float."""
    feeding = set()
    for node in reversed(graph.node):
        if node.op_type in _LAYERS or feeding.intersection(node.output):
            feeding.update([*node.input, *node.output])
    return [node.name for node in graph.node if not feeding.intersection(node.output)]


def _nncf(task, source, path, preset, smooths=False):
    import nncf

    nncf.set_log_level(logging.ERROR)
    model, samples = onnx.load(source), list(_samples(task, source))
    options = {"preset": nncf.QuantizationPreset(preset), "subset_size": len(samples)}
    options |= {"model_type": nncf.ModelType.TRANSFORMER} if smooths else {}
    options["ignored_scope"] = nncf.IgnoredScope(_after_last_layers(model.graph), validate=False)
    onnx.save(nncf.quantize(model, nncf.Dataset(samples), **options), path)


def _static(task, source, path, layers_only, reduce_range=False):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        pending = _samples(task, source)

        def get_next(self):
            return next(self.pending, None)

    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path,
        path,
        Reader(),
        per_channel=True,
        reduce_range=reduce_range,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=_LAYERS if layers_only else None,
        nodes_to_exclude=_after_last_layers(onnx.load(path).graph),
        extra_options={"CalibMovingAverage": layers_only},
    )


def dynamic(source, path, kinds=("MatMul", "Gemm", "Gather"), **options):
    from onnxruntime.quantization import quantize_dynamic

    options = {"per_channel": True, "extra_options": {"EnableSubgraph": True}} | options
    quantize_dynamic(source, path, list(kinds), **options)
    return path


def with_7_bits(task, source, path):
    """Its weights are signed, and cannot saturate."""
    if task.is_transformer:
        return dynamic(source, path, reduce_range=True)
    return _static(task, source, path, layers_only=False, reduce_range=True)


def settings(tool, task):
    """By name, functions from the float file to a quantized one."""
    if tool == "nncf" and task.is_transformer:
        found = {"transformer": partial(_nncf, preset="mixed", smooths=True)}
    elif tool == "nncf":
        found = {preset: partial(_nncf, preset=preset) for preset in ("mixed", "performance")}
    elif task.is_transformer:
        found = {"dynamic": lambda _, *files: dynamic(*files)}
    else:
        found = {
            "static": partial(_static, layers_only=False),
            "layers with averaged ranges": partial(_static, layers_only=True),
        }
    return {name: partial(quantize, task) for name, quantize in found.items()}
