"""Rewrites the parts of the manual that come from the code: python docs/generate.py"""

import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import typer

import bittrue as bt
from bittrue.backends import FORMATS
from bittrue.backends.onnx.aten import TRANSLATIONS
from bittrue.cli import app
from bittrue.ir.composites import COMPOSITES
from bittrue.operators import REGISTRY, Operator, Role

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
        (
            bt.Encodings,
            "get set set_range set_bits freeze is_frozen format group owns_grid modules",
        ),
        (bt.Encoding, "from_range"),
        (bt.Quality, ""),
        (bt.Improvement, ""),
    ],
    "Improving it": [bt.equalize, bt.correct_bias, bt.adaround, bt.mix_precision],
    "Training it": [
        bt.finetune,
        (bt.Curve, ""),
        (bt.GradBoost, "__init__"),
        bt.reestimate_batch_norm,
        bt.oscillation_penalty,
    ],
    "Files": [bt.export, bt.verify, (bt.Verification, ""), bt.save, bt.load, bt.load_encodings],
    "Diagnosis": [bt.analyze, (bt.Analysis, "to_html"), bt.inspect, (bt.Inspection, "")],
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


def api():
    parts = []
    for title, items in SECTIONS.items():
        parts += [f"## {title}", *(text for item in items for text in paragraphs(item))]
    return "\n\n".join(parts)


def table(header, rows):
    lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines])


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def spans(bits):
    """Such as "2 to 16", or "4, 8"."""
    is_run = len(bits) > 2 and max(bits) - min(bits) == len(bits) - 1
    return f"{min(bits)} to {max(bits)}" if is_run else ", ".join(map(str, sorted(bits)))


def abilities(target):
    can, weights = target.abilities, target.weights
    scales = "Per channel" if weights.per_channel else "Per tensor"
    scales += ", powers of two" * weights.power_of_two + ", or blocks" * bool(target.block_bits)
    attention = "Integer" if can.transformers and target.transformers != "float" else "Float"
    recurrence = "Loop" if can.loops else "Unrolled" if can.unrolls else "Float"
    return (
        listed([can.suffix, *[".xmodel"] * FORMATS[".xmodel"].suits(target)]),
        spans(weights.bits),
        spans(target.activations.bits),
        scales,
        attention + ", with a cache" * (can.per_token and attention == "Integer"),
        "Loop" if "recurrent" in target.integer_ops and not can.compiled else recurrence,
        "Refused" if can.integers_only else "Allowed",
        "Fixed" if target.file.static_shapes else "Dynamic",
        "Yes" if target.wide_outputs else "No",
    )


def support():
    names = defaultdict(list)
    for target in dict.fromkeys(map(bt.Target.load, bt.Target.names())):
        names[abilities(target), target.arithmetic.split("-")[0]].append(target.name)
    header = "Targets", "File", "Weight bits", "Activation bits", "Weights' scales", "Attention"
    header += "Recurrence", "Float layers", "Shapes", "`wide_outputs`"
    rows = []
    for (cells, _), found in names.items():
        found.sort(key=lambda name: (not name.islower(), name))
        more = f" and {len(found) - 1} more" * (len(found) > 4)
        rows.append((listed(found[: 1 if more else None]) + more, *cells))
    return table(header, sorted(rows))


def operators():
    groups = defaultdict(list)
    for name, operator in (dict.fromkeys(TRANSLATIONS, Operator()) | REGISTRY).items():
        is_plain = "." not in name and name not in COMPOSITES and not name.startswith(("_", "sym_"))
        if is_plain and operator.role not in (Role.FLOAT, Role.SENSITIVE):
            groups[operator.role, operator.kernel].append(name.removeprefix("bittrue::"))
    keys = sorted(groups, key=lambda key: (list(Role).index(key[0]), key[1] or ""))
    rows = [(listed(sorted(groups[k])), k[0].value, listed(filter(None, k[1:]))) for k in keys]
    return table(("Operations", "How they run", "Kernel"), rows)


def flags():
    commands, found = typer.main.get_command(app).commands, {}
    for name in "quantize", "finetune", "verify", "analyze", "inspect":
        for flag in (x for x in commands[name].params if x.param_type_name == "option"):
            spelled = ", ".join(f"`{x}`" for x in (*flag.opts, *flag.secondary_opts))
            text = re.sub(r"\[default: (.*)\]", r"The default is \1.", flag.help)
            found.setdefault(spelled, [text, []])[1].append(name[0])
    rows = [(flag, " ".join(letters), text) for flag, (text, letters) in found.items()]
    return table(("Flag", "Of", "Meaning"), rows)


PARTS = {part.__name__: part for part in (api, support, operators, flags)}


def regenerated(text):
    marked = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda m: f"{m[1]}\n{PARTS[m[2]]()}\n\n{m[3]}", text, flags=re.S)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(regenerated(page.read_text("utf-8")), "utf-8")
