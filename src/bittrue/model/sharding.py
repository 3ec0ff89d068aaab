"""What `fully_shard` leaves whole, and when."""

import sys
from typing import Any

import torch.distributed as dist
from torch import nn

from bittrue import torch_private
from bittrue.errors import QuantizationError


def _is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def require_whole(qmodel: nn.Module) -> None:
    """Gathering the shards here would hang whenever only one rank exports or saves."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    for path, module in qmodel.named_modules():
        if path and _is_sharded(module):
            raise QuantizationError(
                f"{path.removeprefix('model.')!r} is sharded by itself, and a quantized model runs "
                "its layers as one graph. Prepare an unsharded model, and call fully_shard only "
                "on the result."
            )
    if _is_sharded(qmodel) and hasattr(next(qmodel.parameters()), "placements"):
        raise QuantizationError(
            "The model's parameters are sharded, and this needs them whole. Call qmodel.unshard() "
            "on every rank first, and qmodel.reshard() before you train on."
        )


def whole_state(qmodel: nn.Module) -> dict[str, Any]:
    """`state_dict()`, which would shard an unsharded model again."""
    if not _is_sharded(qmodel):
        return qmodel.state_dict()
    state: dict[str, Any] = {}
    for path, module in torch_private.every_module(qmodel):
        torch_private.save_own_state(module, state, f"{path}." if path else "")
    return state
