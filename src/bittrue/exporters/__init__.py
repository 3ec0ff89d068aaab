"""Writing a quantized model to a file."""

from pathlib import Path

from bittrue.errors import QuantizationError
from bittrue.exporters.onnx_file import write_onnx
from bittrue.exporters.onnx_graph import build_graph
from bittrue.exporters.tensors import write_tensors
from bittrue.files import PathLike, as_path
from bittrue.simulation.model import QuantizedModel, unwrap


def export(qmodel: QuantizedModel, path: PathLike) -> Path:
    """Write `.onnx`, a QDQ graph with float inputs and outputs, or `.safetensors`, its integers.

    Folders are created, and an earlier file survives any failure. Returns the path.
    """
    qmodel, file = unwrap(qmodel, "export"), as_path(path)
    if file.suffix.lower() not in (".onnx", ".safetensors"):
        raise QuantizationError(
            f"Cannot tell the format of {str(file)!r}. End the name in .onnx or .safetensors."
        )
    qmodel._require_calibration("Export")
    if file.suffix.lower() == ".onnx":
        write_onnx(build_graph(qmodel), file)
    else:
        write_tensors(qmodel, file)
    return file
