"""Other tools' QAT

AIMET and Brevitas distil ResNet-20 from float on the same batches, for as many steps, with Adam on
a cosine schedule. The image and the first and last layer have 8 bits, and their simulations' top-1
is scored. The rate is 3e-4, but for Brevitas's 2e-3 at 2 bits; AIMET collapses at that rate.
"""

import copy

import torch
from torch import nn

from benchmarks.common import cifar, simulators
from benchmarks.common.outputs import through_module, top1

ENDS = "conv1", "linear"


def aimet(model, calibration, bits):
    """Batch norm is folded first, as its guide to QAT has it, and the ranges are learned."""
    from aimet_torch import QuantizationSimModel

    example = calibration[0][:2]
    simulation = QuantizationSimModel(
        simulators.aimet_folded(model, example),
        example,
        quant_scheme="tf_enhanced",
        default_param_bw=bits,
        default_output_bw=4,
        config_file=simulators.aimet_config(),
    )
    for name, module in simulation.model.named_modules():
        if name.endswith("conv2"):
            module.output_quantizers[0] = None
        if name in (*ENDS, "pool", "layer3.2.relu2"):
            held = *module.input_quantizers, *module.output_quantizers
            for quantizer in filter(None, (*held, *module.param_quantizers.values())):
                quantizer.bitwidth = 8
    simulators.calibrate_aimet(simulation, calibration)
    return simulation.model, "quantizer"


def brevitas(model, calibration, bits):
    """Batch norm keeps training. Each scale is a parameter that starts at the least error."""
    import brevitas.nn as qnn
    from brevitas.graph.calibrate import calibration_mode
    from brevitas.quant import scaled_int

    weights = {
        "weight_quant": scaled_int.Int8WeightPerChannelFloatMSE,
        "weight_scaling_impl_type": "parameter_from_stats",
        "weight_narrow_range": False,
    }
    model = copy.deepcopy(model)
    for name, old in list(model.named_modules()):
        options = weights | {"weight_bit_width": 8 if name in ENDS else bits}
        options |= {"input_quant": scaled_int.Int8ActPerTensorFloat} if name in ENDS else {}
        if isinstance(old, nn.Conv2d):
            sizes = old.in_channels, old.out_channels, 3, old.stride, 1
            new = qnn.QuantConv2d(*sizes, bias=False, **options)
        elif isinstance(old, nn.Linear):
            new = qnn.QuantLinear(old.in_features, old.out_features, **options)
        elif isinstance(old, nn.ReLU) and name != "layer3.2.relu2":
            kind = scaled_int.Uint8ActPerTensorFloatMSE
            new = qnn.QuantReLU(kind, bit_width=4, restrict_scaling_type="log_fp")
        else:
            continue
        for key, parameter in old.named_parameters():
            getattr(new, key).data.copy_(parameter)
        model.set_submodule(name, new)
    with torch.no_grad(), calibration_mode(model.eval()):
        for x in calibration:
            model(x)
    return model, "scaling_impl"


def distilled(student, marker, teacher, batches, steps, rate):
    """`marker` is in the names of the ranges, which get a rate of their own."""
    ranges = {p for name, p in student.named_parameters() if marker in name}
    rest = [p for p in student.parameters() if p not in ranges]
    optimizer = torch.optim.Adam([{"params": rest}, {"params": [*ranges], "lr": 2e-3}], rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    student.train()
    for x, _ in batches.take(steps):
        with torch.no_grad():
            wanted = teacher(x)
        optimizer.zero_grad()
        nn.functional.mse_loss(student(x), wanted).backward()
        optimizer.step()
        schedule.step()
    return student.eval()


TOOLS = {"AIMET": aimet, "Brevitas": brevitas}


def measured(run, case):
    tool, bits = case.split()
    model, (images, labels) = cifar.resnet20(run.data), cifar.read(run.data, "train")
    student, marker = TOOLS[tool](model, images[:1024].split(cifar.BATCH), int(bits))
    rate = 2e-3 if case == "Brevitas 2" else 3e-4
    distilled(student, marker, model, cifar.Augmented(images, labels), 1000, rate)
    test, truth = cifar.read(run.data, "test")
    return f"{top1(torch.cat(through_module(student, test.split(200))), truth):.2f}"


def rows(run):
    found = run.each(measured, [f"{tool} {bits}" for tool in TOOLS for bits in (4, 2)])
    yield "Tool", "4-bit weights", "2-bit weights"
    yield from ((tool, *(found.get(f"{tool} {bits}", "") for bits in (4, 2))) for tool in TOOLS)
