"""The manual's page of figures: each benchmark's docstring, and then its stored table."""

import ast
import json
from pathlib import Path

from benchmarks.results import FOLDER

HERE = Path(__file__).parent
FILE = HERE.parent / "docs" / "benchmarks.md"
NAMES = (
    "accuracy.scorecard",
    "accuracy.devices",
    "accuracy.microcontrollers",
    "accuracy.makers",
    "accuracy.language",
    "accuracy.diagnosis",
    "exactness.runtimes",
    "exactness.architectures",
    "speed.files",
    "speed.language",
    "speed.quantizing",
    "speed.waiting",
    "speed.scaling",
    "speed.steps",
    "speed.gpu",
    "training.low_bits",
    "training.peers",
    "training.from_scratch",
    "training.recurrent",
)


def table(rows):
    header, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _docstring(file):
    return ast.get_docstring(ast.parse(file.read_text("utf-8")))


def _section(name):
    title, text = _docstring(HERE / f"{name.replace('.', '/')}.py").split("\n\n", 1)
    found = f"*`{name}` has not been run.*"
    if (file := FOLDER / f"{name}.json").exists():
        result = json.loads(file.read_text("utf-8"))
        versions = ", ".join(map(" ".join, result["versions"].items()))
        source = f"`{name}` at {result['commit']}, on {result['cpu']}, with {versions}"
        found = f"{table(result['rows'])}\n\n*{source}.*"
    return f"### {title}\n\n{text}\n\n{found}"


def page():
    opening, closing = (HERE / "page.md").read_text("utf-8").split("\n{results}\n")
    parts, topics = [opening.strip()], dict.fromkeys(name.split(".")[0] for name in NAMES)
    for topic in topics:
        parts.append(f"## {_docstring(HERE / topic / '__init__.py')}")
        parts += [_section(name) for name in NAMES if name.startswith(topic)]
    return "\n\n".join([*parts, closing.strip()]) + "\n"
