"""ONNX: written with onnx-ir, and run by ONNX Runtime on the CPU or on Qualcomm's emulator."""

from bittrue.backends.onnx import per_token, scans  # noqa: F401 (they register their forms)
from bittrue.backends.onnx.file import tensors_read, write
from bittrue.backends.onnx.float_work import float_ops
from bittrue.backends.onnx.session import Session as run
from bittrue.backends.onnx.session import metadata

__all__ = ["float_ops", "metadata", "run", "tensors_read", "write"]
