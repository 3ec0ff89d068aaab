"""AIMET's and Brevitas's QAT of ResNet-20, with the widths, data and steps that bittrue gets.

python benchmarks/training_peers.py DATA [--weight-bits 4 2] [--rates 3e-4 2e-3]

Both distil from the float model with Adam on a cosine schedule, and their simulations are scored.
The image, the first and the last layer have 8 bits. Sums that only an add reads stay float.
"""

import argparse
import copy
from pathlib import Path

import cifar
import peers
import torch
from imagenet import run_module, top1
from torch import nn

ENDS = "conv1", "linear"


def aimet(model, calibration, bits):
    """Batch norm is folded first, as its guide to QAT has it, and the ranges are learned."""
    from aimet_torch import QuantizationSimModel

    example = calibration[0][:2]
    simulation = QuantizationSimModel(
        peers.aimet_folded(model, example),
        example,
        quant_scheme="tf_enhanced",
        default_param_bw=bits,
        default_output_bw=4,
        config_file=peers.aimet_config(True),
    )
    for name, module in simulation.model.named_modules():
        if name.endswith("conv2"):
            module.output_quantizers[0] = None
        if name in (*ENDS, "pool", "layer3.2.relu2"):
            held = *module.input_quantizers, *module.output_quantizers
            for quantizer in filter(None, (*held, *module.param_quantizers.values())):
                quantizer.bitwidth = 8
    peers.calibrate_aimet(simulation, calibration)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--weight-bits", type=int, nargs="+", default=[4, 2])
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 2e-3])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tools", nargs="+", default=["aimet", "brevitas"])
    args = parser.parse_args()
    model, train, test = (
        cifar.resnet20(args.data),
        *(cifar.read(args.data, part) for part in ("train", "test")),
    )
    for bits in args.weight_bits:
        for tool in args.tools:
            for rate in args.rates:
                torch.manual_seed(0)
                prepare = {"aimet": aimet, "brevitas": brevitas}[tool]
                student, marker = prepare(model, train[0][:1024].split(cifar.BATCH), bits)
                before = top1(run_module(student.eval(), test[0], 200), test[1])
                distilled(student, marker, model, cifar.Augmented(*train), args.steps, rate)
                after = top1(run_module(student, test[0], 200), test[1])
                print(f"{tool}, {bits}-bit weights, rate {rate:g}: {before:.2f}, then {after:.2f}")


if __name__ == "__main__":
    main()
