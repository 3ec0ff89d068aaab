"""A .tflite with integer ends on Arm's TOSA reference model, against LiteRT's reference kernels.

python benchmarks/tosa.py FILE IMAGES TOOLS [--model NAME]

FILE is one that mobile.py wrote for an Ethos-U. TOOLS is the bin folder of an environment with
tosa-tools and tosa-converter-for-tflite, which pin other versions than bittrue's.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from imagenet import load_images, load_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("file", "images", "tools"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="efficientnet_lite0")
    parser.add_argument("--count", type=int, default=3)
    args = parser.parse_args()
    images, _ = load_images(args.images / "evaluation", load_model(args.model)[1])
    runtime = Interpreter(str(args.file), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    runtime.allocate_tensors()
    (source,), (result,) = runtime.get_input_details(), runtime.get_output_details()
    scale, zero = source["quantization"]
    with tempfile.TemporaryDirectory() as folder:

        def tool(name, *arguments):
            subprocess.run([args.tools / name, *arguments], cwd=folder, check=True)

        tool("tosa-converter-for-tflite", args.file.absolute(), "--bytecode", "-o", "m.mlirbc")
        tool("tosa-translate", "--serialize", "m.mlirbc", "-o", "m.tosa")
        run = {"ifm_name": ["TosaInput_0"], "ofm_name": ["TosaOutput_0"], "tosa_file": "m.tosa"}
        run |= {"ifm_file": ["x.npy"], "ofm_file": ["y.npy"]}
        Path(folder, "run.json").write_text(json.dumps(run))
        equal = []
        for x in images[: args.count].permute(0, 2, 3, 1).split(1):
            codes = (x / scale + zero).round().clamp(-128, 127).char().contiguous().numpy()
            np.save(Path(folder, "x.npy"), codes)
            tool("tosa_reference_model", "--test_desc", Path(folder, "run.json"))
            runtime.set_tensor(source["index"], codes)
            runtime.invoke()
            equal.append(np.load(Path(folder, "y.npy")) == runtime.get_tensor(result["index"]))
    print(f"{np.sum(equal):,} of {np.size(equal):,} outputs are equal")


if __name__ == "__main__":
    main()
