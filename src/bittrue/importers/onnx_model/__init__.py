"""`from_onnx`: an ONNX file as a PyTorch module."""

from torch import nn

from bittrue.files import PathLike, as_path
from bittrue.importers.onnx_model.batch import free_batch
from bittrue.importers.onnx_model.building import Builder
from bittrue.importers.onnx_model.reading import read


def from_onnx(path: PathLike) -> nn.Module:
    """A trainable module, in eval mode, that computes what a float ONNX file does.

    Its arguments are the file's inputs, in order or by name. It returns one tensor, or a tuple of
    several. Each node is a submodule of the same name, and a quantized model's file keeps the
    names and the dynamic axes.
    """
    file = as_path(path)
    place = f"The ONNX file {str(file)!r}"
    model = Builder(read(file, place), place).model().eval()
    free_batch(model)
    return model
