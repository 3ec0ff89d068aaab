"""On each runtime

Pretrained models are calibrated at the effort `fast`, and each cell gives the share of the file's
logits that equal those of `eval()`, on four images. The Arm64 and Haswell CPUs are qemu's. TI's and
AMD's files run on a CPU, which [rounds ties otherwise](vendors.md#what-has-been-run) than their
devices. On Hexagon, six values of one of EfficientNet-Lite0's layers are a step off, which spreads.
A transformer differs there in [its norms and softmax](vendors.md#qualcomm-hexagon), and on
ExecuTorch in [its float layers](cpus.md#litert-and-executorch).
"""

import sys
from pathlib import Path

import numpy as np

import bittrue as bt
from benchmarks.common.imagenet import load_model, photographs

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from other_cpus import ARM, run_on

MODELS = {"resnet18": "ResNet-18", "efficientnet_lite0": "EfficientNet-Lite0", "deit": "DeiT-Tiny"}
# By target: what runs its file, and the CPUs that are emulated too.
TARGETS = {
    "onnxruntime": ("ONNX Runtime on x86-64, Haswell and two Arm64 CPUs", ["Haswell", *ARM]),
    "litert": ("LiteRT on x86-64 and two Arm64 CPUs", ARM),
    "executorch": ("ExecuTorch", []),
    "litert-micro": ("tflite-micro", []),
    "ethos-u85": ("LiteRT's reference kernels", []),
    "qualcomm-htp": ("Qualcomm's emulator", []),
    "tidl-tda4vm": ("ONNX Runtime, node by node", []),
    "vitis-dpu": ("ONNX Runtime, node by node", []),
}


def measured(run, case):
    name, target = case.split()
    model, normalization = load_model(name)
    data = photographs(run.data, "calibration", normalization, 16)[0][0]
    images = photographs(run.data, "evaluation", normalization, 4)[0][0]
    qmodel = bt.quantize(model, [data], target=target, effort="fast")
    path = bt.export(qmodel, run.folder("files", case) / f"model{qmodel.target.abilities.suffix}")
    result = bt.verify(qmodel, path, [images])
    equal, count, x = result.equal, result.values, images[:1]
    for cpu in TARGETS[target][1]:
        same = np.equal(qmodel(x).detach().numpy(), run_on(cpu, path, x.numpy())[0])
        equal, count = equal + int(same.sum()), count + same.size
    return "All" if equal == count else f"{min(equal / count, 0.999):.1%}"


def rows(run):
    yield "Target", "Run by", *MODELS.values()
    found = run.each(measured, [f"{name} {target}" for target in TARGETS for name in MODELS])
    for target, (runtime, _) in TARGETS.items():
        yield f"`{target}`", runtime, *(found.get(f"{name} {target}", "") for name in MODELS)
