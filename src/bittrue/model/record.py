"""The plan as a `state_dict` carries it: compressed JSON, one byte to each float.

Averaging, and converting to half precision, leave such small whole numbers as they are.
"""

import hashlib
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter
from torch import Tensor

from bittrue.graph.nodes import Graph
from bittrue.planning import Options
from bittrue.planning.stored import StoredPlan
from bittrue.targets import Target

MAX_BYTES = 2**26


def mark_of(target: Target, graph: Graph) -> str:
    """Equal for two models that can take each other's plans."""
    both = target.model_dump_json(exclude={"portable"}), graph.operations
    return hashlib.sha256(repr(both).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Record:
    __pydantic_config__ = ConfigDict(ser_json_inf_nan="strings")

    options: Options
    plan: StoredPlan
    mark: str

    def packed(self) -> Tensor:
        data = bytearray(zlib.compress(_RECORD.dump_json(self)))
        return torch.frombuffer(data, dtype=torch.uint8).float()

    @staticmethod
    def unpacked(value: Any) -> "Record | None":
        """None if a tool has changed the numbers. The state's keys then have to do."""
        if not torch.is_tensor(value) or value.is_meta:
            return None
        try:
            data = value.detach().cpu().float().round().byte().numpy().tobytes()
            return _RECORD.validate_json(zlib.decompressobj().decompress(data, MAX_BYTES))
        except (zlib.error, ValueError):
            return None


_RECORD = TypeAdapter(Record)
