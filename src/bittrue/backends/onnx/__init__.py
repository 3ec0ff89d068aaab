"""ONNX: written with onnx-ir, and run by ONNX Runtime on the CPU or on Qualcomm's emulator."""

from collections.abc import Sequence
from pathlib import Path

from bittrue.backends.onnx import passed, per_token, scans  # noqa: F401 (they register their forms)
from bittrue.backends.onnx.file import add_metadata, files_and_tensors, write
from bittrue.backends.onnx.float_work import float_ops
from bittrue.backends.onnx.pair import Pair
from bittrue.backends.onnx.session import Session, metadata
from bittrue.backends.protocol import DECODER, ENCODER, PAIR_KEY, Mode, Run

__all__ = ["add_metadata", "files_and_tensors", "float_ops", "metadata", "run", "write"]


def run(path: Path, mode: Mode = "kernels", expose: Sequence[str] = (), blame: bool = False) -> Run:
    is_pair = path.name in (ENCODER, DECODER) and path.is_file() and PAIR_KEY in metadata(path)
    return Pair(path, mode, expose, blame) if is_pair else Session(path, mode, expose, blame)
