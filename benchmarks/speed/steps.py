"""A training step

A QAT step takes these multiples of a float step in its faster memory layout, on two threads. The
models have random weights, and train by SGD on 16 images of 128x128 pixels. The bytes are those
that autograd keeps for the backward pass. In the ViT, AIMET quantizes modules only. Our first
512 samples cost more, while [batch norm's statistics move](training.md#your-own-loop).
"""

import copy

import torch
import torchvision

import bittrue as bt
from benchmarks.common import simulators
from benchmarks.common.running import ratios

MODELS = {"resnet18": "ResNet-18", "mobilenet_v2": "MobileNetV2", "vit": "A small ViT"}
TOOLS = "bittrue", "AIMET", "torchao PT2E"


def network(name, x):
    """With batch-norm statistics that suit its weights."""
    if name == "vit":
        model = torchvision.models.VisionTransformer(x.shape[-1], 16, 6, 3, 192, 768)
        torch.nn.init.normal_(model.heads.head.weight, std=0.02)
        return model.to(x.device)
    torch.optim.swa_utils.update_bn([x], model := torchvision.models.get_model(name).to(x.device))
    return model


def trainees(name, x):
    model = network(name, few := x[:16])
    aimet = (
        simulators.aimet_unprepared(model, few)
        if name == "vit"
        else simulators.aimet(model, [few], scheme="tf").model
    )
    return {
        "float": copy.deepcopy(model).train(),
        "channels last": copy.deepcopy(model).to(memory_format=torch.channels_last).train(),
        "bittrue": bt.quantize(model, [few], effort="fast").train(),
        "AIMET": aimet.train(),
        "torchao PT2E": simulators.torchao_qat(model, x).to(x.device),
    }


def stepper(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
    labels = torch.randint(1000, (len(x),), device=x.device)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def over_float(found):
    best = min(found["float"], found["channels last"])
    return [f"{found[tool] / best:.2f}" for tool in TOOLS]


def saved_bytes(model, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storages.values())


def measured(run, name):
    models = trainees(name, x := torch.randn(16, 3, 128, 128))
    steps = {tool: stepper(model, x) for tool, model in models.items()}
    early = over_float(ratios(steps, 3, 2))[0]
    for _ in range(512 // len(x)):
        steps["bittrue"]()
    times = ratios(steps, 9, 1)
    return [*over_float(times), early], over_float(
        {k: saved_bytes(m, x) for k, m in models.items()}
    )


def rows(run):
    yield "Model", *TOOLS, "Our first steps", "Bytes of the three"
    for name, (times, sizes) in run.each(measured, MODELS, threads=2).items():
        yield MODELS[name], *times, ", ".join(sizes)
