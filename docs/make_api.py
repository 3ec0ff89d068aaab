"""Write the API reference from the docstrings: python docs/make_api.py > docs/api.md"""

import inspect
import textwrap

import bittrue as bt
from bittrue.analysis.diagnosis import Analysis
from bittrue.analysis.inspection import Inspection
from bittrue.model.curve import Curve
from bittrue.model.encodings.editing import Encodings
from bittrue.model.quality import Quality
from bittrue.verification.result import Verification

INTRODUCTION = """\
# API

Everything public is an attribute of `bittrue`. Its submodules are internal, except for
[`bittrue.compat`](migration.md). This page is made from the docstrings.

Many functions take `data`, which is an iterable of batches. A batch is a tensor, a NumPy array, a
tuple, a list or a mapping. Items beyond the model's inputs, such as labels, are ignored, and `None`
holds the place of an argument that is left out. Except for `verify`, `finetune` and
`reestimate_batch_norm`, `data` can also be a function that is given `qmodel` and runs it.
`progress` turns the progress bar on or off; by default only a terminal shows one."""

# A class is listed with the members that are described under it.
SECTIONS = {
    "Making a quantized model": [
        bt.quantize,
        bt.prepare,
        bt.calibrate,
        bt.from_onnx,
        bt.from_tflite,
    ],
    "The quantized model": [
        (bt.QuantizedModel, "plan program cut calibrated encodings"),
        bt.QuantizedModel.configure_training,
        bt.QuantizedModel.float_state_dict,
        (Encodings, "get set set_range set_bits freeze is_frozen format group owns_grid modules"),
        (bt.Encoding, "from_range"),
        (Quality, ""),
    ],
    "Improving it": [bt.equalize, bt.correct_bias, bt.adaround, bt.mix_precision],
    "Training it": [
        bt.finetune,
        (Curve, ""),
        (bt.GradBoost, "__init__"),
        bt.reestimate_batch_norm,
        bt.oscillation_penalty,
    ],
    "Files": [bt.export, bt.verify, (Verification, ""), bt.save, bt.load, bt.load_encodings],
    "Diagnosis": [bt.analyze, (Analysis, "to_html"), bt.inspect, (Inspection, "")],
    "Targets and errors": [
        (bt.Target, "load names changed"),
        (bt.QuantizationError, ""),
        (bt.QuantizationWarning, ""),
    ],
}


def call(name, function):
    found = inspect.signature(function)
    given = [p.replace(annotation=p.empty) for n, p in found.parameters.items() if n != "self"]
    text = f"{name}{inspect.Signature(given)}".replace("'", '"')
    return textwrap.fill(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)


def paragraphs(item):
    value, members = item if isinstance(item, tuple) else (item, "")
    yield f"### `{getattr(value, 'fget', value).__qualname__}`"
    if inspect.isroutine(value) or members == "__init__":
        yield call(value.__name__, value)
    yield inspect.getdoc(value)
    for name in members.removeprefix("__init__").split():
        yield from paragraphs(getattr(value, name))


def page():
    parts = [INTRODUCTION]
    for title, items in SECTIONS.items():
        parts += [f"## {title}", *(text for item in items for text in paragraphs(item))]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
