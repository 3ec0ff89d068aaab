"""The quantizers of LiteRT and ExecuTorch, beside the files that mobile.py has left in OUT.

python benchmarks/mobile_peers.py {litert,executorch,compare} IMAGES OUT

`litert` needs litert-torch and ai-edge-quantizer, which hold LiteRT to an older release, so give it
an environment of its own. Each peer gets the same calibration images, and per-channel weights.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from imagenet import load_images, load_model, run_module, sqnr, top1

MODELS = "resnet18", "efficientnet_lite0"


def with_litert(model, images, stem):
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    litert_torch.convert(model, (images[:1],)).export(f"{stem}-float.tflite")
    tool = quantizer.Quantizer(f"{stem}-float.tflite")
    tool.load_quantization_recipe(recipe.static_wi8_ai8())
    ranges = tool.calibrate({"serving_default": [{"args_0": x.numpy()} for x in images.split(1)]})
    Path(f"{stem}-peer.tflite").write_bytes(tool.quantize(ranges).quantized_model)


def with_executorch(model, images, stem):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    settings = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    graph = torch.export.export(model, (images[:1],)).module()
    observed = prepare_pt2e(graph, xnnpack.XNNPACKQuantizer().set_global(settings))
    for x in images.split(1):
        observed(x)
    program = torch.export.export(convert_pt2e(observed), (images[:1],))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    Path(f"{stem}-peer.pte").write_bytes(lowered.to_executorch().buffer)


def opened(path):
    """Functions that prepare one float image, run the file on that, and read its logits."""
    if path.suffix == ".pte":
        from executorch.runtime import Runtime

        runtime = Runtime.get()
        import executorch.kernels.quantized  # noqa: F401

        method = runtime.load_program(path).load_method("forward")
        return lambda x: x, lambda x: method.execute([x])[0], torch.clone
    from ai_edge_litert.interpreter import Interpreter

    runtime = Interpreter(str(path), num_threads=1)
    runtime.allocate_tensors()
    (source,), (result,) = runtime.get_input_details(), runtime.get_output_details()

    def prepare(x):
        scale, zero = source["quantization"]
        return (x / scale + zero).round().clamp(-128, 127).char().numpy() if scale else x.numpy()

    def run(x):
        runtime.set_tensor(source["index"], x)
        runtime.invoke()
        return runtime.get_tensor(result["index"])

    scale, zero = result["quantization"]
    return prepare, run, lambda y: torch.from_numpy((y.astype(np.float32) - zero) * (scale or 1))


def compare(name, expected, images, labels, out):
    for ours, suffix in (("litert", ".tflite"), ("executorch", ".pte")):
        files = {who: opened(out / f"{name}-{who}{suffix}") for who in (ours, "peer")}
        logits, times = ({who: [] for who in files} for _ in range(2))
        for x in images.split(1):  # in turns, so that both meet the same state of the machine
            for who, (prepare, run, read) in files.items():
                given, start = prepare(x), time.perf_counter()
                y = run(given)
                times[who].append(1000 * (time.perf_counter() - start))
                logits[who].append(read(y))
        for who in files:
            y, ms = torch.cat(logits[who]), statistics.median(times[who])
            figures = f"{sqnr(expected, y):.1f} | {top1(y, labels):.1f} | {ms:.1f}"
            print(f"| {name} | {suffix} | {who} | {figures} |", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["litert", "executorch", "compare"])
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    for name in MODELS:
        model, normalization = load_model(name)
        if args.step == "compare":
            images, labels = load_images(args.images / "evaluation", normalization)
            compare(name, run_module(model, images), images, labels, args.out)
        else:
            images, _ = load_images(args.images / "calibration", normalization)
            (with_litert if args.step == "litert" else with_executorch)(
                model, images, args.out / name
            )


if __name__ == "__main__":
    main()
