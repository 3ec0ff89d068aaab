"""Checks that a change to the code changes no number and no file.

    python tests/zoo.py FOLDER [PATTERN]

Run it before the change, and again after it. The first run records each case in FOLDER, and later
runs list what differs. Both must be on one machine, because calibration computes in float.
"""

import hashlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import onnx
import safetensors.torch
import torch
import torch.nn.functional as F
from edge_models import Decoder, Mobile, block
from operators.test_against_runtime import FLOAT, INTEGER, TABLES, between
from operators.test_recurrent import KINDS
from support import Lambda
from targets.test_hexagon import EXACT, after_conv
from torch import nn
from torch.utils._pytree import tree_leaves

import bittrue as bt

CHIPS = "qualcomm-htp", "tidl-tda4vm", "tidl-am68a", "vitis-dpu"
TARGETS = "onnxruntime", "onnxruntime-vnni", "aimet", "fbgemm", "qnnpack", *CHIPS
WIDE, HTP, IMAGE = {"activation_bits": 16}, {"target": "qualcomm-htp"}, (3, 24, 24)
WIDTHS = {
    "4 bits": {"weight_bits": 4},
    "16 bits": WIDE,
    "mixed": {"overrides": {"[dus][eopw]*": WIDE}},
    "mixed, wide": WIDE | {"overrides": {"stem*": {"activation_bits": 8}}},
}
ON_CPU = {
    "3 and 5 bits": {"weight_bits": 3, "activation_bits": 5},
    "16-bit weights": {"weight_bits": 16},
    "wide outputs": {"wide_outputs": True},
    "float weights": {"overrides": {"s*": {"weight_bits": "float"}}},
    "float results": {"overrides": {"s*": {"activation_bits": "float"}}},
    "no activations": {"overrides": {"*": {"activation_bits": "float"}}},
    "float": {"overrides": {"*": "float"}},
    "like the dpu": {"target": bt.Target.load("vitis-dpu").changed(arithmetic="exact", file={
        "form": "onnxruntime", "opset": 21, "side_files": [], "static_shapes": False})},
}  # fmt: skip
MORE = {
    "join": lambda x: torch.cat([x, x.sigmoid()], 1).flatten(1),
    "scalars": lambda x: (x.relu() + 0.4) * -3,
    "means": lambda x: x.mean(1)[:, None] + x.mean((2, 3))[..., None, None],
    "pools": lambda x: F.avg_pool2d(F.max_pool2d(x, 2, 1, 1, ceil_mode=True), 4, 2, 1, True),
    "uneven": lambda x: F.adaptive_avg_pool2d(x, 4),
    "resize": lambda x: F.interpolate(F.interpolate(x, size=9), size=13, mode="bilinear"),
    "product": lambda x: (x @ x.sigmoid()).relu(),
    "sizes": lambda x: x.reshape(len(x) * 2, -1) * x.shape[0],
    **{function.__name__: function for function in TABLES},
}


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    return Lambda(
        lambda m, x: m.layer(m.table((x.abs() * 9).long())), table=nn.Embedding(64, 16), layer=layer
    )


def odd_layers():
    return nn.Sequential(
        nn.ConvTranspose1d(4, 6, 3, 3, 1, 2, groups=2, dilation=2),
        *(nn.PReLU(6), nn.BatchNorm1d(6), nn.Conv1d(6, 6, 1, groups=6), nn.Linear(17, 5)),
        *(nn.Flatten(), nn.ReLU(), nn.BatchNorm1d(30), nn.Linear(30, 8), nn.Softmax(1)),
    )


def cases():
    """By name: a function that makes the model, the shape of a sample, and the options."""
    found = {}
    for make, shape in ((Mobile, IMAGE), (Decoder, (3, 16, 16)), (odd_layers, (4, 5))):
        options = {target: {"target": target, "effort": "default"} for target in TARGETS}
        options |= {f"{name} on the HTP": given | HTP for name, given in WIDTHS.items()}
        options |= {f"{name} for AIMET": WIDTHS[name] | {"target": "aimet"} for name in WIDTHS}
        for name, given in (options | WIDTHS | ON_CPU).items():
            if make is not odd_layers or set(given.get("overrides", "*")) == {"*"}:
                found[f"{make.__name__}, {name}"] = make, shape, {"effort": "default"} | given
    ways = [{"target": target} for target in ("aimet", *CHIPS)] + [WIDE, WIDE | HTP]
    for index, (name, function) in enumerate((INTEGER | FLOAT | MORE).items()):
        for way in ({}, *(ways if name in MORE else [ways[index % 7], ways[(index + 3) % 7]])):
            found[f"{name} {list(way.values())}"] = lambda f=function: between(f), (4, 6, 6), way
    for name, make in EXACT.items():
        found[f"{name} on the HTP"] = make, IMAGE, HTP
    for name, kind in KINDS.items():
        for label, given in {"": {}, " at 16 bits": WIDE, " on TIDL": ways[2]}.items():
            make = lambda kind=kind: kind(4, 8, 2, bidirectional=True, batch_first=True)  # noqa: E731
            found[f"recurrent {name}{label}"] = make, (5, 4), {"effort": "default"} | given
    cell = {"overrides": {"*": {"cell_bits": 16}}, "weight_bits": 4}
    found["recurrent cell"] = lambda: nn.LSTM(4, 8, batch_first=True), (5, 4), cell
    for name, given in {"": {}, "aimet": ways[0], "htp": HTP, "4": {"weight_bits": 4}}.items():
        found[f"transformer {name}"] = transformer, (6,), {"effort": "default"} | given
    found["shared"] = lambda: after_conv(*[block(8, 8, 3, nn.ReLU())] * 2), IMAGE, {}
    return found


def digest(*parts):
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            part = (part.dtype, part.shape, part.detach().contiguous().numpy().tobytes())
        sha.update(repr(part).encode())
    return sha.hexdigest()[:12]


def computed(graph, known):
    """For each output, a digest of all that it is made from, whatever the names and the order."""
    known = known | {value.name: digest(i, value.type) for i, value in enumerate(graph.input)}
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        array = array + 0 if array.dtype.kind == "f" else array  # a weight of -0.0 is 0
        known[tensor.name] = digest(tensor.data_type, array.shape, array.tobytes())
    for node in graph.node:
        options = [
            (a.name, computed(a.g, known) if a.HasField("g") else a.SerializeToString())
            for a in node.attribute
        ]
        inputs = [known[name] for name in node.input if name]
        for index, name in enumerate(node.output):
            known[name] = digest(node.op_type, sorted(options), inputs, index)
    return [known[value.name] for value in graph.output]


def about_file(qmodel, path, **options):
    try:
        bt.export(qmodel, path, **options)
    except bt.QuantizationError as error:
        return {"error": str(error).replace(str(path.parent), "")}
    if path.suffix == ".safetensors":
        return {key: digest(value) for key, value in safetensors.torch.load_file(path).items()}
    files = [file for file in path.parent.iterdir() if file.suffix != ".onnx"]
    about = {file.name: digest(file.read_text()) for file in files}
    if path.suffix == ".onnx":
        model = onnx.load(path)
        graph = model.graph
        about["operators"] = dict(Counter(node.op_type for node in graph.node))
        about["computed"] = computed(graph, {})
        notes = sorted((entry.key, entry.value) for entry in model.metadata_props)
        about["ends"] = digest(graph.input, graph.output, model.opset_import, notes)
        about["nodes"] = sorted(node.name for node in graph.node)
        about["tensors"] = sorted(name for node in graph.node for name in node.output)
        about["constants"] = sorted(tensor.name for tensor in graph.initializer)
    return about


def outputs(qmodel, data):
    return [digest(*tree_leaves(qmodel(x))) for x in (data[0], data[1][:1] * 1.5)]


def measured(name, checkpoint):
    make, shape, options = cases()[name]
    torch.manual_seed(0)
    model, data = make().eval(), [torch.randn(4, *shape) + 0.2 for _ in range(6)]
    qmodel = bt.quantize(model, data, **{"effort": "fast"} | options)
    if not checkpoint.exists():
        bt.save(qmodel, checkpoint)
    state = qmodel.state_dict()
    about = {
        "plan": digest(qmodel.plan),
        "state": digest(*(x for item in state.items() if "_extra" not in item[0] for x in item)),
        "eval": outputs(qmodel, data),
        "loaded": outputs(bt.load(checkpoint, model), data),
    }
    files = {
        "model.onnx": {"encodings": "2.0.0"},
        "float.onnx": {"form": "float", "check": False},
        "clip.onnx": {"form": "clip", "check": False},
        "model.safetensors": {"inputs": data[0]},
        "modules.encodings": {},
    }
    for file, given in files.items():
        with tempfile.TemporaryDirectory() as folder:
            found = about_file(qmodel, path := Path(folder) / file, **given)
            if file == "model.onnx" and path.exists():
                found["verify"] = repr(bt.verify(qmodel, path, data[:2], runtime="onnxruntime"))
            about |= {f"{file}: {key}": value for key, value in found.items()}
    return about | {"train": outputs(qmodel.train(), data)}


def changes(name):
    torch.set_num_threads(1)
    record = Path(sys.argv[1]) / f"{digest(name)}.json"
    try:
        with warnings.catch_warnings(action="ignore"):
            now = json.loads(json.dumps(measured(name, record.with_suffix(".safetensors"))))
    except Exception as error:
        return [f"{name}: {error!r}"]
    if not record.exists():
        record.write_text(json.dumps(now))
    before, lines = json.loads(record.read_text()), []
    for key in sorted(before.keys() | now.keys()):
        if (old := before.get(key)) != (new := now.get(key)):
            if isinstance(old, list) and isinstance(new, list):
                old, new = ([x for x in a if x not in b] for a, b in ((old, new), (new, old)))
            lines.append(f"{name}: {key}: {old!s:.300} became {new!s:.300}")
    return lines


def main():
    Path(sys.argv[1]).mkdir(exist_ok=True)
    names, changed = [name for name in cases() if re.search("".join(sys.argv[2:]), name)], 0
    with multiprocessing.get_context("fork").Pool(
        int(os.getenv("WORKERS", os.cpu_count()))
    ) as pool:
        for lines in filter(None, pool.imap_unordered(changes, names)):
            print(*lines, sep="\n", flush=True)
            changed += 1
    print(f"{len(names)} cases, of which {changed} differ or fail")
    return int(changed > 0 or not names)


if __name__ == "__main__":
    sys.exit(main())
