"""What `fully_shard` leaves whole, and when."""

import sys
from typing import Any

from torch import nn

from bittrue import torch_private
from bittrue.errors import QuantizationError


def require_whole(qmodel: nn.Module) -> None:
    """Gathering the shards here would hang whenever only one rank exports or saves."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    for path, module in qmodel.named_modules():
        if path and isinstance(module, fsdp.FSDPModule):
            raise QuantizationError(
                f"{path.removeprefix('model.')!r} is sharded by itself, and a quantized model runs "
                "its layers as one graph. Prepare an unsharded model, and call fully_shard only "
                "on the result."
            )
    if isinstance(qmodel, fsdp.FSDPModule) and hasattr(next(qmodel.parameters()), "placements"):
        raise QuantizationError(
            "The model's parameters are sharded, and this needs them whole. Call qmodel.unshard() "
            "on every rank first, and qmodel.reshard() before you train on."
        )


def whole_state(qmodel: nn.Module) -> dict[str, Any]:
    """`state_dict()`, which would shard an unsharded model again."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(qmodel, fsdp.FSDPModule):
        return qmodel.state_dict()
    state: dict[str, Any] = {}
    for path, module in qmodel.named_modules(remove_duplicate=False):
        torch_private.save_own_state(module, state, f"{path}." if path else "")
    return state
