"""Moving an optimizer from the float model to its quantized copy, state and all (StatAssist)."""

from typing import Any

from torch import nn

from bittrue.errors import QuantizationError
from bittrue.model.quantized_model import QuantizedModel


def check_optimizer(optimizer: Any, model: nn.Module) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise QuantizationError(
            f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim optimizer."
        )
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if held.isdisjoint(map(id, model.parameters())):
        raise QuantizationError(
            "The optimizer holds none of the model's parameters. Pass one that was built on this "
            "model and that no earlier call of prepare has taken over."
        )


def move_optimizer(optimizer: Any, model: nn.Module, qmodel: QuantizedModel) -> None:
    copies = dict(qmodel.model.named_parameters())
    twins = {parameter: copies[name] for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        group["params"][:] = [twins.get(parameter, parameter) for parameter in group["params"]]
    for parameter, twin in twins.items():
        if parameter in optimizer.state:
            optimizer.state[twin] = optimizer.state.pop(parameter)
    # A scheduler counts the groups when it is made, so the ranges join one that exists.
    group = max(
        optimizer.param_groups, key=lambda g: (float(g.get("lr", 0)), -g.get("weight_decay", 0))
    )
    for name, parameter in qmodel.quantizers.named_parameters("quantizers"):
        group["params"].append(parameter)
        if "param_names" in group:
            group["param_names"].append(name)
