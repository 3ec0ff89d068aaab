"""`from_onnx`: an ONNX file as a PyTorch module."""

from torch import nn

from bittrue.files import PathLike, as_path, identities
from bittrue.importers.onnx_model.batch import free_batch
from bittrue.importers.onnx_model.building import Builder
from bittrue.importers.onnx_model.reading import read


def from_onnx(path: PathLike) -> nn.Module:
    """A trainable module, in eval mode, that computes what a float ONNX file does.

    Its arguments are the file's inputs, in order or by name. It returns one tensor, or a tuple of
    several. Each node is a submodule of the same name, and a quantized model's file keeps the
    names, the dynamic axes and the metadata.
    """
    file = as_path(path)
    place = f"The ONNX file {str(file)!r}"
    graph, sources = read(file, place)
    model = Builder(graph, place).model().eval()
    model.file_metadata, model.source_files = dict(graph.metadata_props), identities(sources)
    free_batch(model)
    return model
