"""What users may rely on, and what packages may know of each other.

Run this file to add today's public names to the list of released ones.
"""

import ast
import inspect
import json
import re
from importlib import import_module
from pathlib import Path

from support import TESTS, calibrated
from torch import nn

import bittrue as bt

RELEASED = TESTS / "data" / "released-names.json"
MODULES = "bittrue", "bittrue.compat.aimet", "bittrue.compat.edgeai", "bittrue.compat.vitis"
SOURCE = Path(bt.__file__).parent


def arguments(function):
    """Their names, with a star before those that must be given by keyword."""
    found = inspect.signature(function).parameters.values() if callable(function) else ()
    return " ".join("*" * (each.kind > each.POSITIONAL_OR_KEYWORD) + each.name for each in found)


def public_names():
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, place = getattr(module, name), f"{module.__name__}.{name}"
            ours = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("bittrue")]
            is_error = ours and issubclass(value, Exception)
            found[place] = "" if is_error else arguments(value)
            for member in {key for kind in ours for key in vars(kind) if key[0] != "_"}:
                found[f"{place}.{member}"] = arguments(getattr(value, member, None))
    return found


def test_every_released_name_and_argument_is_still_there():
    now = public_names()
    for name, released in json.loads(RELEASED.read_text()).items():
        assert name in now
        by_position = [each for each in released.split() if each[0] != "*"]
        assert now[name].split()[: len(by_position)] == by_position, name
        released = re.sub(r"\b_+\b", "", released)  # of a method that only raised, whatever it got
        assert set(re.findall(r"\w+", released)) <= set(re.findall(r"\w+", now[name])), name


def test_only_simulation_touches_a_quantized_models_private_parts():
    private = {key for key in set(dir(calibrated())) - set(dir(nn.Module())) if key[0] == "_"}
    assert private
    uses = [
        f"{path.name}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if SOURCE / "simulation" not in path.parents
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in private
        if ast.unparse(node.value) != "self"
    ]
    assert uses == []


if __name__ == "__main__":
    RELEASED.write_text(json.dumps(public_names(), indent=0, sort_keys=True) + "\n")
