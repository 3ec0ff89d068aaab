import subprocess
import sys

import pytest

SCRIPT = """
import sys
from bittrue.cli import main
try:
    main()
finally:
    print("torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("targets", "vitis-dpu"),
        ("quantize timm:resnet18 --data . --efort fast", "--effort"),
        ("quantize timm:resnet18 --data . --target onxruntime", "onnxruntime"),
        ("quantize timm:resnet18 --data . --size large", "HEIGHTxWIDTH"),
        ("quantize timm:resnet18 --data nowhere", "does not exist"),
        ("verify nowhere.py:build --data .", "does not exist"),
        ("inspect resnet18", "is not understood"),
    ],
)
def test_listing_and_mistakes_do_not_wait_for_pytorch(tmp_path, arguments, said):
    command = [sys.executable, "-c", SCRIPT, *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert said in result.stdout + result.stderr and result.stdout.endswith("False\n")
