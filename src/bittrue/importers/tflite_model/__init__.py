"""`from_tflite`: a LiteRT file as a PyTorch module."""

from torch import nn

from bittrue.files import PathLike, as_path, identities
from bittrue.importers.tflite_model.model import TfliteModel
from bittrue.importers.tflite_model.reading import read


def from_tflite(path: PathLike) -> nn.Module:
    """A trainable module, in eval mode, that computes what a `.tflite` file does.

    Its arguments are the file's inputs, in order or by name, and in the file's layout. A first axis
    of one sample takes any batch. It returns one tensor, or a tuple of several. Each operator is a
    submodule that is named by its kind and its position, such as `conv_2d_0`.

    A quantized file gives a float module, which takes and returns real values. `quantize` keeps
    the file's scales wherever the target can.
    """
    file = as_path(path)
    place = f"The LiteRT file {str(file)!r}"
    model = TfliteModel(read(file, place), place).eval()
    model.source_files = identities([file])
    model.try_out(place)
    return model
