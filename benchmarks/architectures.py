"""Each architecture through prepare, one training step, export and verify.

python benchmarks/architectures.py [NAME ...] [--target NAME] [--runtime qnn-htp]
"""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only
from zoo import ZOO

import bittrue as bt
from bittrue.capture.structure import flatten

# What a transformer's exact formulas are made of.
EXACT_STEPS = {
    "Add", "Sub", "Mul", "Div", "Sqrt", "Neg", "Abs", "Round", "Clip", "Relu", "Where", "Greater",
    "ReduceMax", "ReduceSum", "MatMul",
}  # fmt: skip


def run(model, batch):
    outputs = model(**batch) if isinstance(batch, dict) else model(*batch)
    return [y for y in flatten(outputs)[0] if y.is_floating_point()]


def trial(build, make_batch, dynamic_shapes, target, device, runtime):
    torch.manual_seed(0)
    model, data = build(), [make_batch() for _ in range(3)]
    with torch.no_grad():  # random weights need batch-norm statistics that suit them
        norms = [m for m in model.modules() if hasattr(m, "momentum")]
        for norm in norms:
            norm.momentum = 0.5
        for batch in data * 3 if norms else ():
            run(model, batch)
    qmodel = bt.prepare(model.to(device), data[0], dynamic_shapes=dynamic_shapes, target=target)
    data = tree_map_only(torch.Tensor, lambda x: x.to(device), data)
    bt.calibrate(qmodel, data)
    optimizer = torch.optim.SGD(qmodel.parameters(), 1e-5)
    sum(y.square().mean() for y in run(qmodel.train(), data[0])).backward()
    assert all(p.grad.isfinite().all() for p in qmodel.parameters() if p.grad is not None)
    optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        batches = [data[0]] if qmodel.target.file.static_shapes else [data[0], make_batch()]
        path = bt.export(qmodel, Path(folder) / "m.onnx")
        return bt.verify(qmodel, path, batches, runtime=runtime)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=ZOO)
    parser.add_argument("--target", default="onnxruntime")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runtime", default="onnxruntime")
    args, failed = parser.parse_args(), False
    print("| Architecture | Outputs | Computed in float |\n|---|---|---|")
    for name in args.names:
        try:
            result = trial(*ZOO[name], args.target, args.device, args.runtime)
        except Exception as error:
            traceback.print_exc()
            verdict, floats = f"FAILED: {error}", ""
        else:
            verdict = "exact" if result.exact else f"rounding, {result.max_steps:.2g} steps"
            if not (result.exact or result.rounding_only):
                verdict = f"FAILED: differs at {result.first_difference}"
            counts = Counter(result.float_ops)
            steps = counts.keys() & EXACT_STEPS if "Round" in counts else ()
            floats = [f"{n} {op}" for op, n in counts.most_common() if op not in steps]
            floats = ", ".join(["exact steps"] * bool(steps) + floats)
        failed |= verdict.startswith("FAILED")
        print(f"| {name} | {verdict} | {floats or 'nothing'} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
