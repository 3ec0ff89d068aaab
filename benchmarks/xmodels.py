"""Whole models as xmodels, in AMD's XIR library and in the tests' independent reader.

python benchmarks/xmodels.py IMAGES FACE_WEIGHTS
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from cases import MODELS, load_case

import bittrue as bt

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import xir
import xmodel_reference


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds calibration/ and evaluation/")
    parser.add_argument("face", type=Path, help="the face detector's weights")
    parser.add_argument("--count", type=int, default=5, help="images to read each file on")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The target .* approximates")
    for name in MODELS:
        model, calibration, images, _ = load_case(name, args.images, args.face, args.count)
        qmodel = bt.quantize(model, calibration.split(16), target="vitis-dpu", effort="fast")
        with tempfile.TemporaryDirectory() as folder:
            path = bt.export(qmodel, Path(folder) / "model.xmodel")
            shapes = {op.name: op.shape for op in xmodel_reference.load(path)}
            equal = []
            for x in images.split(1):
                ours = qmodel(x)
                theirs = xmodel_reference.run(path, x.permute(0, 2, 3, 1).numpy())[1]
                ours = ours if isinstance(ours, tuple) else [ours]
                equal += [np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True)]
            agrees = xir.shapes(path) == shapes
        print(
            f"{name}: XIR agrees: {agrees}; {sum(equal)} of {len(equal)} outputs equal", flush=True
        )


if __name__ == "__main__":
    main()
