"""What packages may know of each other."""

import ast
from pathlib import Path

from support import calibrated
from torch import nn

import bittrue as bt

SOURCE = Path(bt.__file__).parent


def test_only_its_own_package_touches_a_quantized_models_private_parts():
    private = {key for key in set(dir(calibrated())) - set(dir(nn.Module())) if key[0] == "_"}
    assert private
    uses = [
        f"{path.name}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if SOURCE / "model" not in path.parents
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in private
        if ast.unparse(node.value) != "self"
    ]
    assert uses == []
