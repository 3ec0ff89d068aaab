"""The digest by which a damaged checkpoint is noticed."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def digest_of(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of the header without its digest, and of the tensors in the order of their names."""
    names = sorted(tensors)
    about = {key: value for key, value in header.items() if key != "digest"}
    forms = [(name, str(tensors[name].dtype), list(tensors[name].shape)) for name in names]
    found = hashlib.sha256(json.dumps([about, forms], sort_keys=True).encode())
    for name in (name for name in names if tensors[name].numel()):
        found.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()
