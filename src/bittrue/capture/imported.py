"""What capture may ask of a model that was read from another format's file."""

from torch import nn

from bittrue.files import Identity


class Imported(nn.Module):
    """Its inputs are named by the signature of `forward`, like those of any model."""

    output_names: list[str]
    axes: dict[str, dict[int, str]]  # by input: those that can vary, and their names
    file_metadata: dict[str, str]  # such as class names, which its application may need
    source_files: frozenset[Identity]  # which no export may replace
