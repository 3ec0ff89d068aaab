"""Architectures

These have random weights, and go through `prepare`, one training step, `export` and `verify` for
`onnxruntime`. RetinaNet and SSDlite are their backbone and heads.
"""

from collections import defaultdict

import torch

import bittrue as bt
from benchmarks.exactness.zoo import ZOO
from bittrue.capture.structure import flatten


def outputs_of(model, batch):
    outputs = model(**batch) if isinstance(batch, dict) else model(*batch)
    return [y for y in flatten(outputs)[0] if y.is_floating_point()]


def measured(run, name):
    build, make_batch, dynamic_shapes = ZOO[name]
    model, data = build(), [make_batch() for _ in range(3)]
    with torch.no_grad():  # random weights need batch-norm statistics that suit them
        norms = [m for m in model.modules() if hasattr(m, "momentum")]
        for norm in norms:
            norm.momentum = 0.5
        for batch in data * 3 if norms else ():
            outputs_of(model, batch)
    qmodel = bt.prepare(model, data[0], dynamic_shapes=dynamic_shapes)
    bt.calibrate(qmodel, data)
    optimizer = torch.optim.SGD(qmodel.parameters(), 1e-5)
    sum(y.square().mean() for y in outputs_of(qmodel.train(), data[0])).backward()
    assert all(p.grad.isfinite().all() for p in qmodel.parameters() if p.grad is not None)
    optimizer.step()
    path = bt.export(qmodel, run.folder("files", "architectures") / f"{name}.onnx")
    result = bt.verify(qmodel, path, [data[0], make_batch()])
    path.unlink()
    if not (result.exact or result.rounding_only):
        return f"Wrong from {result.first_difference}"
    return "Exact" if result.exact else "Float layers round differently"


def rows(run):
    names = defaultdict(list)
    for name, verdict in run.each(measured, ZOO).items():
        names[verdict].append(name)
    yield "Outputs", "Architectures"
    yield from ((verdict, ", ".join(found)) for verdict, found in names.items())
