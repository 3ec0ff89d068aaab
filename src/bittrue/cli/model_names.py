"""How the command line names a model. It is checked before PyTorch is imported."""

from pathlib import Path

from bittrue.errors import QuantizationError
from bittrue.files.keras import refuse_keras


def parse(spec: str) -> tuple[str, str]:
    """A library and its name for the model; a format and a file; or "py" and file.py:factory."""
    library, _, name = spec.partition(":")
    if library in ("timm", "torchvision", "hf") and name:
        return library, name
    refuse_keras(Path(spec))
    kind, file = spec.lower().rpartition(".")[2], spec
    if kind not in ("onnx", "tflite"):
        kind, file = "py", spec.rpartition(":")[0]
    if kind == "py" and not file.endswith(".py"):
        raise QuantizationError(
            f"The model {spec!r} is not understood. Write timm:NAME, torchvision:NAME, hf:NAME, "
            "file.py:factory, file.onnx or file.tflite."
        )
    if not Path(file).exists():
        raise QuantizationError(f"The model file {file!r} does not exist. Check the path.")
    return kind, spec
