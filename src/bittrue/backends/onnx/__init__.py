"""ONNX: written with onnx-ir, and run by ONNX Runtime on the CPU or on Qualcomm's emulator."""

from bittrue.backends.onnx import per_token, scans  # noqa: F401 (they register their forms)
from bittrue.backends.onnx.file import add_metadata, files_and_tensors, write
from bittrue.backends.onnx.float_work import float_ops
from bittrue.backends.onnx.session import Session as run
from bittrue.backends.onnx.session import metadata

__all__ = ["add_metadata", "files_and_tensors", "float_ops", "metadata", "run", "write"]
