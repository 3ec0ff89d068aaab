"""AIMET's and PyTorch's own QAT, each driven as its documentation suggests."""

import copy
import logging

import torch

logging.disable(logging.WARNING)


def aimet_config():
    from aimet_torch.common.quantsim_config import __path__ as configs

    return f"{configs[0]}/default_config_per_channel.json"


def aimet_folded(model, example):
    from aimet_torch.batch_norm_fold import fold_all_batch_norms
    from aimet_torch.model_preparer import prepare_model

    model = prepare_model(copy.deepcopy(model).eval())
    fold_all_batch_norms(model, None, dummy_input=example)
    return model


def aimet(model, batches, scheme="tf_enhanced"):
    """A calibrated simulation, with batch norm folded away."""
    from aimet_torch import QuantizationSimModel

    example, options = batches[0][:2], {"quant_scheme": scheme, "config_file": aimet_config()}
    simulation = QuantizationSimModel(aimet_folded(model, example), example, **options)
    calibrate_aimet(simulation, batches)
    return simulation


def calibrate_aimet(simulation, batches):
    with torch.no_grad():
        simulation.compute_encodings(lambda model: [model(x) for x in batches] and None)


def torchao_qat(model, example):
    from torchao.quantization.pt2e import move_exported_model_to_train
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.testing.pt2e._xnnpack_quantizer import (
        XNNPACKQuantizer,
        get_symmetric_quantization_config,
    )

    config = get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    graph = torch.export.export(copy.deepcopy(model).train(), (example,)).module()
    return move_exported_model_to_train(
        prepare_qat_pt2e(graph, XNNPACKQuantizer().set_global(config))
    )


def aimet_unprepared(model, example):
    """For a model that AIMET's preparer cannot trace: only its modules are quantized."""
    from aimet_torch import QuantizationSimModel

    simulation = QuantizationSimModel(copy.deepcopy(model).eval(), example[:2])
    calibrate_aimet(simulation, [example])
    return simulation.model
