"""Every supported operator, driven by PyTorch's own sample inputs (OpInfo and ModuleInfo).

    python tests/pytorch_samples.py [NAME ...]

A sample is right if `eval()` is near PyTorch and the file gives `eval()`'s values. It is refused
if bittrue raises its own error. Anything else is wrong: other values, another exception, or a
right file that the export check rejects. The comparisons here use no bittrue code.
"""

import multiprocessing
import os
import random
import sys
import tempfile
import warnings
import zlib
from collections import Counter
from functools import cache
from pathlib import Path

import onnxruntime as ort
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import bittrue as bt

MOST = 40  # samples of one operator; max pooling alone has thousands
FUNCTIONS = """
    abs add addmm amax amin bmm broadcast_to cat ceil chunk clamp clamp_max clamp_min clone
    constant_pad_nd cos div eq erf exp expand expand_as flatten flip floor full_like gather ge gt
    index_select le log log_softmax lt masked_fill matmul max mean min mm movedim mT mul narrow ne
    neg new_full new_ones new_zeros ones_like permute pow reciprocal repeat repeat_interleave
    reshape reshape_as roll round rsqrt rsub select select_scatter sigmoid sign sin slice
    slice_scatter softmax split split_with_sizes sqrt square squeeze stack sub sum t T tanh
    tensor_split tile to transpose true_divide unbind unflatten unfold unsqueeze view view_as where
    zeros_like __getitem__ __radd__ __rdiv__ __rmatmul__ __rmul__ __rpow__ __rsub__
    bool byte char double float half int long short
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm celu
    channel_shuffle conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d elu
    embedding gelu group_norm hardsigmoid hardswish hardtanh instance_norm interpolate layer_norm
    leaky_relu linear max_pool1d max_pool2d max_pool3d mish pad pixel_shuffle pixel_unshuffle prelu
    relu relu6 rms_norm scaled_dot_product_attention selu silu softplus upsample_bilinear
    upsample_nearest
""".split()  # noqa: SIM905
MODULES = """
    Adaptive AvgPool BatchNorm CELU Circular Constant Conv ELU Embedding GELU GRU GroupNorm
    Hardswish Hardtanh InstanceNorm LayerNorm LeakyReLU Linear LogSoftmax LSTM MaxPool Mish
    Multihead PReLU Reflection ReLU Replication RMSNorm RNN SELU Sigmoid SiLU Softmax Softplus Tanh
    TransformerEncoderLayer ZeroPad
""".split()  # noqa: SIM905
WITH_WEIGHTS = ("conv", "linear", "norm", "prelu", "addmm", "embedding")
# Each sample runs "static" and "dynamic" on the default target, and in one of these ways.
OTHERS = ("float", "qualcomm-htp", "float, dynamic", "tidl-am68a", "float", "vitis-dpu")


class Sample(nn.Module):
    """Returns the operands, which a multiplication has put on grids, and the results."""

    def __init__(self, function, arguments, varying):
        super().__init__()
        self.function, self.varying = function, varying
        self.leaves, self.spec = pytree.tree_flatten(arguments)
        self.inputs = [self.leaves[i].detach().contiguous() for i in varying]
        for index, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor):
                self.register_buffer(f"constant{index}", leaf.detach().clone())

    def results(self, operands):
        leaves = [getattr(self, f"constant{i}", leaf) for i, leaf in enumerate(self.leaves)]
        for index, operand in zip(self.varying, operands, strict=True):
            leaves[index] = operand
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        found = pytree.tree_leaves(self.function(*args, **kwargs))
        return [y for y in found if isinstance(y, torch.Tensor)]

    def forward(self, *inputs):
        operands = [x * 0.75 if x.is_floating_point() else x for x in inputs]
        return [*operands, *self.results(operands)]


def _tensors(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _sample(function, args, kwargs, inputs):
    leaves = pytree.tree_leaves((args, kwargs))
    varying = [i for i, leaf in enumerate(leaves) if any(leaf is x for x in inputs)]
    return Sample(function, (args, kwargs), varying).eval()


def _of_function(info):
    for given in info.sample_inputs("cpu", torch.float32):
        args, kwargs = (given.input, *given.args), given.kwargs
        if "dropout_p" in kwargs:  # a random result has nothing to be compared with
            kwargs["dropout_p"] = 0.0
        if info.name == "__rdiv__":  # beside the pole, quantization error has no bound
            args = (args[0] + args[0].sign(), *args[1:])
        inputs = [x for x in _tensors((args, kwargs)) if x.dtype in (torch.float32, torch.bool)]
        if any(word in info.name for word in WITH_WEIGHTS):
            inputs = [args["embedding" in info.name or "addmm" in info.name]]
        yield _sample(lambda *a, **k: info.op(*a, **k), args, kwargs, inputs)


def _of_module(info):
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": False}
    for given in info.module_inputs_func(info, **options):
        made, called = given.constructor_input, given.forward_input
        if not any(isinstance(x, nn.utils.rnn.PackedSequence) for x in called.args):
            module = info.module_cls(*made.args, **made.kwargs)
            yield _sample(module, called.args, called.kwargs, _tensors(called.args))


@cache
def catalogue():
    """By name, a function that makes an operator's samples."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    # The import forbids setting PyTorch's flags for good, which other tests do.
    vars(sys.modules["torch.backends"].m)["__allow_nonbracketed_mutation_flag"] = True

    found = {
        info.full_name: (_of_function, info)
        for info in op_db
        if info.name.removeprefix("nn.functional.") in FUNCTIONS
        and info.supports_dtype(torch.float32, "cpu")
        and info.full_name not in ("bmm.triton_optimized", "nn.functional.unfold")
    }
    return found | {
        info.name: (_of_module, info)
        for info in module_db
        if info.name.removeprefix("nn.").startswith(tuple(MODULES))
    }


def samples_of(name):
    torch.manual_seed(0)
    make, info = catalogue()[name]
    samples = [s for s in make(info) if s.inputs and _runs(s, s.inputs)]
    return random.Random(0).sample(samples, MOST) if len(samples) > MOST else samples


def _runs(sample, inputs):
    try:
        with torch.no_grad():
            counts = [len(sample(*map(torch.clone, each))) for each in (inputs, sample.inputs)]
            return counts[0] == counts[1] > len(inputs)
    except Exception:
        return False


def _drawn(inputs, axes, size):
    """The inputs' own values in a new order, with `size(n)` in place of each dynamic size n."""
    shapes = [
        [size(n) if (i, a) in axes else n for a, n in enumerate(x.shape)]
        for i, x in enumerate(inputs)
    ]
    return tuple(
        x.flatten()[torch.randint(x.numel(), shape)] if x.numel() else x.new_zeros(shape)
        for x, shape in zip(inputs, shapes, strict=True)
    )


def _free_axes(sample):
    """The axes that PyTorch lets grow: those of one size together, or else singly."""
    sizes = {(i, a): n for i, x in enumerate(sample.inputs) for a, n in enumerate(x.shape) if n > 1}
    groups = [{place for place in sizes if sizes[place] == n} for n in sorted(set(sizes.values()))]
    free = set()
    for group in [*groups, *({place} for place in sizes)]:
        if _runs(sample, _drawn(sample.inputs, free | group, lambda n: n + 3)):
            free |= group
    return free


def _apart(expected, actual, share):
    """What is wrong, if a value is off by more than a share of its output's largest."""
    for index, (ours, theirs) in enumerate(
        zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True)
    ):
        finite = torch.cat([y.flatten().double().nan_to_num(0, 0, 0) for y in ours])
        limit = share * float(finite.abs().max()) + 1e-5 if len(finite) else 0
        for a, b in zip(ours, theirs, strict=True):
            if a.shape != b.shape or (
                a.dtype != b.dtype and not (a.is_floating_point() and b.is_floating_point())
            ):
                return f"output {index}: {a.dtype} {tuple(a.shape)}, {b.dtype} {tuple(b.shape)}"
            slack = limit * a.is_floating_point()
            if not torch.allclose(a.double(), b.double(), 0, slack, equal_nan=True):
                return f"output {index} is {(a.double() - b.double()).abs().max():.3g} off"
    return None


def _file_fault(sample, qmodel, path, batches, simulated):
    options, ours = ort.SessionOptions(), qmodel.target.name == "onnxruntime"
    options.log_severity_level = 4
    if not ours:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        names = [value.name for value in session.get_inputs()]
        feeds = [dict(zip(names, map(torch.Tensor.numpy, x), strict=True)) for x in batches]
        results = [list(map(torch.from_numpy, session.run(None, feed))) for feed in feeds]
    except Exception as error:
        return f"the file fails: {error}"
    if not ours:  # the CPU rounds the operands otherwise, and a function may jump there
        count = len(sample.inputs)
        simulated = [
            [*y[:count], *sample.results([x.clone() for x in deployed[:count]])]
            for y, deployed in zip(simulated, results, strict=True)
        ]
        return _apart(simulated, results, _quantization_error(qmodel))
    # After a float layer, its rounding may flip a code.
    flips = any(row.rule.startswith("read by") for row in qmodel.plan)
    halves = any(y.dtype in (torch.float16, torch.bfloat16) for y in simulated[0])
    return _apart(simulated, results, 0.03 if flips else 1e-2 if halves else 1e-4)


def _quantization_error(qmodel):
    """As a share of the largest value. The DPU has 8-bit biases and power-of-two scales."""
    if not (qmodel.plan.grids or qmodel.plan.weights):
        return 1e-4
    return 0.12 if qmodel.target.name == "vitis-dpu" else 0.05


def _outcome(sample, way, path):
    axes = _free_axes(sample) if "dynamic" in way else set()
    if "dynamic" in way and not axes:
        return None
    sizes = [lambda n: n, lambda n: n + 3, lambda n: 3 * n + 1][: 3 if axes else 1]
    drawn = [_drawn(sample.inputs, axes, size) for size in sizes]
    batches = [tuple(sample.inputs), *(x for x in drawn if _runs(sample, x))]
    shapes = tuple(
        {a: Dim(f"n{n}") if (i, a) in axes else Dim.STATIC for a, n in enumerate(x.shape)}
        for i, x in enumerate(sample.inputs)
    )
    options = {"overrides": {"*": "float"}} if "float" in way else {}
    options |= {"target": way} if "-" in way else {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        qmodel = bt.prepare(sample, batches[0], dynamic_shapes={"inputs": shapes}, **options)
    if fixed := [str(w.message) for w in caught if "take only that size" in str(w.message)]:
        return "refused", fixed[0]
    bt.calibrate(qmodel, lambda model: [model(*x) for x in batches], method="minmax")
    simulated, count = [qmodel(*x) for x in batches], len(sample.inputs)
    expected = [sample.results([x.clone() for x in y[:count]]) for y in simulated]
    if fault := _apart(expected, [y[count:] for y in simulated], _quantization_error(qmodel)):
        return "wrong", f"eval() against PyTorch: {fault}"
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            bt.export(qmodel, path)
        except bt.QuantizationError as error:
            bt.export(qmodel, path, check=False)
            if not _file_fault(sample, qmodel, path, batches, simulated) and not axes:
                return "wrong", f"a right file is rejected: {error}"
            return "refused", f"by the check: {error}"
    fault = _file_fault(sample, qmodel, path, batches, simulated)
    unchecked = [str(w.message) for w in caught if "unchecked" in str(w.message)]
    if fault and fault.startswith("the file fails") and unchecked:
        return "refused", unchecked[0]
    return (
        ("wrong", f"the file against eval(): {fault}") if fault else ("right", "".join(unchecked))
    )


def outcome(sample, way):
    """("right", "refused" or "wrong", and why), or None for a sample with no axis to vary."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            with warnings.catch_warnings(action="ignore"):
                return _outcome(sample, way, Path(folder) / "model.onnx")
        except bt.QuantizationError as error:
            return "refused", str(error)
        except Exception as error:
            return "wrong", f"a raw {error!r}"


def ways(name, index):
    return "static", "dynamic", OTHERS[(zlib.crc32(name.encode()) + index) % len(OTHERS)]


def _report(name):
    torch.set_num_threads(1)
    counts = Counter()
    for index, sample in enumerate(samples_of(name)):
        for way in ways(name, index):
            if found := outcome(sample, way):
                counts[found[0]] += 1
            if found and found[1]:
                why = " ".join(found[1].split())[:400]
                print(f"{found[0]}\t{name}\t{index}\t{way}\t{why}", flush=True)
    print(f"done\t{name}\t{dict(counts)}", flush=True)
    return counts


def main():
    names = [name for name in catalogue() if name in sys.argv[1:] or not sys.argv[1:]]
    workers = int(os.environ.get("WORKERS", os.cpu_count()))
    with multiprocessing.get_context("fork").Pool(workers, maxtasksperchild=8) as pool:
        counts = sum(pool.imap_unordered(_report, names), Counter())
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("right", "refused", "wrong")))
    return int(counts["wrong"] > 0 or not counts["right"])


if __name__ == "__main__":
    sys.exit(main())
