"""`prepare_model` and `ModelValidator`. Functions and reused modules need no rewriting here."""

import copy
import warnings
from typing import Any

from torch import nn

import bittrue as bt
from bittrue.compat.refusals import refuse
from bittrue.compat.unknown_names import Foreign, checked, lacking

__getattr__ = lacking(__name__)


@checked
def prepare_model(
    model: nn.Module,
    modules_to_exclude: Any = None,
    module_classes_to_exclude: Any = None,
    concrete_args: Any = None,
) -> nn.Module:
    """A copy. The other arguments keep AIMET's tracer out of some code, and none is run here."""
    if not isinstance(model, nn.Module):
        raise refuse("prepare_model", "model", model, "Give a torch.nn.Module")
    return copy.deepcopy(model)


class ModelValidator(Foreign):
    @staticmethod
    @checked
    def validate_model(model: nn.Module, model_input: Any) -> bool:
        """Whether the model can be quantized. If not, a warning says why."""
        try:
            bt.prepare(model, model_input, target="aimet")
        except bt.QuantizationError as error:
            warnings.warn(str(error), bt.QuantizationWarning, stacklevel=3)
            return False
        return True
