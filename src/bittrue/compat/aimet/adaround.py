"""`Adaround` and `correct_bias`, which fit a float model's layers to their quantized selves."""

import copy
import glob
import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn

import bittrue as bt
from bittrue.compat.aimet.baking import Baker
from bittrue.compat.aimet.configurations import prepared
from bittrue.compat.aimet.definitions import QuantParams, QuantScheme
from bittrue.compat.facade import Facade
from bittrue.compat.recording import Recording
from bittrue.compat.refusals import refuse
from bittrue.compat.unknown_names import Foreign, checked, lacking
from bittrue.errors import and_more
from bittrue.exporting.encodings import module_document
from bittrue.files import PathLike, as_path, write_json
from bittrue.methods.isolation import Errors

__getattr__ = lacking(__name__)


class AdaroundParameters(Foreign):
    """The iterations count for each block of layers. The penalty follows the loss by itself."""

    def __init__(
        self,
        data_loader: Iterable[Any],
        num_batches: int,
        default_num_iterations: int | None = None,
        default_reg_param: float = 0.01,
        default_beta_range: Any = (20, 2),
        default_warm_start: float = 0.2,
        forward_fn: Callable[[nn.Module, Any], Any] | None = None,
    ) -> None:
        if type(num_batches) is not int or num_batches < 1:
            raise refuse("AdaroundParameters", "num_batches", num_batches, "Give 1 or more")
        descent = default_reg_param, tuple(default_beta_range), default_warm_start
        if (steps := default_num_iterations) is not None and (type(steps) is not int or steps < 1):
            raise refuse("AdaroundParameters", "default_num_iterations", steps, "Give 1 or more")
        if descent != (0.01, (20, 2), 0.2):
            warnings.warn(
                "The rounding's penalty is set from each block's own gradients, so the "
                "regularization and its schedule have no effect. Leave them out.",
                bt.QuantizationWarning,
                stacklevel=3,
            )
        self.data_loader, self.num_batches, self.forward_fn = data_loader, num_batches, forward_fn
        self.num_iterations = steps

    def _data(self, qmodel: bt.QuantizedModel) -> Any:
        batches = list(islice(self.data_loader, self.num_batches))
        if len(batches) < self.num_batches:
            remedy = f"The data_loader has {len(batches)}"
            raise refuse("apply_adaround", "num_batches", self.num_batches, remedy)
        if self.forward_fn is None:
            return batches
        model = Facade(qmodel, recording := Recording())
        for batch in batches:
            self.forward_fn(model, batch)
        return recording


def overrides_for(
    caller: str, model: nn.Module, changes: Iterable[tuple[nn.Module, Any]]
) -> dict[str, Any]:
    paths, found = {id(module): path for path, module in model.named_modules()}, {}
    for module, change in changes:
        if id(module) not in paths:
            raise refuse(caller, "a module", module, "Give modules of the model that is passed")
        found[glob.escape(paths[id(module)]) or "*"] = change
    return found


def _note_left(caller: str, what: str, done: Mapping[str, bool]) -> None:
    if left := [name for name, written in done.items() if not written]:
        warnings.warn(
            f"{caller} cannot change the {what} of {and_more(left)}, which the model computes or "
            f"shares. Call bittrue.{caller.removeprefix('apply_')} on sim.model to include them.",
            bt.QuantizationWarning,
            stacklevel=4,
        )


class Adaround(Foreign):
    @staticmethod
    @checked
    def apply_adaround(
        model: nn.Module,
        dummy_input: Any,
        params: AdaroundParameters,
        path: PathLike,
        filename_prefix: str,
        default_param_bw: int = 4,
        param_bw_override_list: Iterable[tuple[nn.Module, int]] | None = None,
        ignore_quant_ops_list: Iterable[nn.Module] | None = None,
        default_quant_scheme: QuantScheme | str = "tf_enhanced",
        default_config_file: Any = None,
    ) -> nn.Module:
        """A copy with its weights on their grids, whose encodings go to PREFIX.encodings."""
        name = "apply_adaround"
        if not isinstance(params, AdaroundParameters):
            raise refuse(name, "params", params, "Give an AdaroundParameters")
        changes: list[Any] = [(m, {"weight_bits": n}) for m, n in param_bw_override_list or ()]
        changes += [(module, "float") for module in ignore_quant_ops_list or ()]
        overrides = overrides_for(name, model, changes)
        qmodel = prepared(
            name, model, dummy_input, default_config_file, default_param_bw, 8, overrides
        )
        data = params._data(qmodel)
        bt.calibrate(qmodel, data, method=QuantScheme.of(default_quant_scheme).method)
        bt.adaround(qmodel, data, steps=params.num_iterations)
        baker, errors, done = Baker(qmodel, copy.deepcopy(model)), Errors(qmodel), {}
        with torch.no_grad():
            for layer in baker.layers:
                if layer.operator.weight(layer.node):
                    written = baker.set_weight(layer, layer.raw + errors.of_weight(layer))
                    done[layer.step.name] = written
                    if written:  # the correction suits that rounding alone
                        baker.keep_correction(layer)
        _note_left(name, "weights", done)
        document = module_document(qmodel)
        document.update(activation_encodings={}, function_encodings={})
        write_json(as_path(path) / f"{filename_prefix}.encodings", document)
        return baker.model


@checked
def correct_bias(
    model: nn.Module,
    quant_params: QuantParams,
    num_quant_samples: int,
    data_loader: Iterable[Any],
    num_bias_correct_samples: int,
    conv_bn_dict: Any = None,
    perform_only_empirical_bias_corr: bool = True,
    layers_to_ignore: Iterable[nn.Module] | None = None,
) -> None:
    """Correct the biases in place, from the data. Each batch is an input and its label."""
    name, wanted = "correct_bias", max(num_quant_samples, num_bias_correct_samples)
    if not perform_only_empirical_bias_corr:
        option = "perform_only_empirical_bias_corr"
        raise refuse(name, option, False, "Every bias is corrected from the data")
    inputs, ends = [], [0]
    for batch in data_loader:
        inputs.append(batch[0] if isinstance(batch, list | tuple) else batch)
        ends.append(ends[-1] + len(inputs[-1]))
        if ends[-1] >= wanted:
            break
    if not inputs:
        raise refuse(name, "data_loader", data_loader, "It has no batches")

    def first(samples: int) -> list[Any]:
        return [x for x, before in zip(inputs, ends, strict=False) if before < max(samples, 1)]

    settings = quant_params.config_file, quant_params.weight_bw, quant_params.act_bw
    qmodel = prepared(name, model, inputs[0], *settings)
    method = QuantScheme.of(quant_params.quant_scheme).method
    bt.calibrate(qmodel, first(num_quant_samples), method=method)
    bt.correct_bias(qmodel, first(num_bias_correct_samples))
    baker, ignored = Baker(qmodel, model), list(layers_to_ignore or ())
    layers = [each for each in baker.layers if model.get_submodule(each.node.module) not in ignored]
    _note_left(name, "biases", {layer.step.name: baker.keep_correction(layer) for layer in layers})
