"""`equalize_model`."""

import copy
import math
import warnings
from typing import Any

import torch
from torch import nn

import bittrue as bt
from bittrue.compat.aimet.baking import Baker, example_for, replace_module
from bittrue.compat.aimet.batch_norm_fold import bake, require_foldable
from bittrue.compat.unknown_names import checked, lacking
from bittrue.errors import and_more

__getattr__ = lacking(__name__)


@checked
def equalize_model(model: nn.Module, input_shapes: Any = None, dummy_input: Any = None) -> None:
    """Fold batch norm, equalize and absorb high biases, in place. ReLU6 modules become ReLU."""
    example = example_for("equalize_model", model, input_shapes, dummy_input)
    capped = _lift_ceilings(trial := copy.deepcopy(model))
    target = bt.Target.load("aimet").changed(weights={"per_channel": False})
    qmodel = bt.prepare(trial, example, target=target)
    require_foldable("equalize_model", qmodel, example)
    bt.equalize(qmodel)
    _drop_unbakeable(qmodel, Baker(qmodel, trial))
    if capped:
        warnings.warn(
            f"equalize_model turns the ReLU6 of {and_more(capped)} into ReLU, as AIMET does, so "
            "check the float model's accuracy. bittrue.equalize keeps the ceiling.",
            bt.QuantizationWarning,
            stacklevel=3,
        )
    _lift_ceilings(model)
    bake(qmodel, model)


def _lift_ceilings(model: nn.Module) -> list[str]:
    found = {path: module for path, module in model.named_modules() if type(module) is nn.ReLU6}
    for module in found.values():
        replace_module(model, module, nn.ReLU(module.inplace))
    return list(found)


@torch.no_grad()
def _drop_unbakeable(qmodel: bt.QuantizedModel, baker: Baker) -> None:
    """Keep the scalings that every layer around them can take into its own weight."""
    for layer in baker.layers:
        step, editable = layer.step, baker.module(layer) is not None
        plain = len(step.folded) == (baker.norm(layer) is not None)
        plain &= step.bounds[0] in (0, -math.inf) and step.bounds[1] == math.inf
        for key, fits in ((step.reads_scaled, editable), (step.writes_scaled, editable and plain)):
            if key and not fits:
                gain, shift = qmodel.quantizers.scaling[:, qmodel.quantizers.scaling_spans[key]]
                gain.fill_(1)
                shift.zero_()
