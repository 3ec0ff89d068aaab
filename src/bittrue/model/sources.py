"""What a float model has brought from the files that it was read from."""

from pathlib import Path

from torch import nn

from bittrue.capture.imported import Imported
from bittrue.files import Identity, identities


def source_files(model: nn.Module) -> frozenset[Identity]:
    """The inputs of any job on this model: an imported file, or a Hugging Face model's folder."""
    found: set[Identity] = set()
    for module in model.modules():
        if isinstance(module, Imported):
            found |= module.source_files
        elif isinstance(name := vars(module).get("name_or_path"), str) and name:
            patterns = "config.json", "model*.safetensors", "pytorch_model*.bin"
            found |= identities(file for each in patterns for file in Path(name).glob(each))
    return frozenset(found)


def inherited_metadata(model: nn.Module) -> dict[str, str]:
    """The entries of an imported file, but for bittrue's own, which describe that file alone."""
    imported = (module for module in model.modules() if isinstance(module, Imported))
    entries = (entry for module in imported for entry in module.file_metadata.items())
    return {key: text for key, text in entries if not key.startswith("bittrue.")}
