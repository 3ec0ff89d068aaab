"""Other quantizers, each driven as its own documentation suggests."""

import copy
import logging
import math
import tempfile
import warnings
from functools import partial
from unittest import mock

import onnx
import torch

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)

EXPORT = {
    "input_names": ["x"],
    "output_names": ["y"],
    "dynamic_axes": {"x": {0: "batch"}},
    "dynamo": False,
}


def aimet_config(per_channel):
    from aimet_torch.common.quantsim_config import __path__ as configs

    return f"{configs[0]}/default_config{'_per_channel' * per_channel}.json"


def aimet_folded(model, example, equalize=False):
    from aimet_torch.batch_norm_fold import fold_all_batch_norms
    from aimet_torch.cross_layer_equalization import equalize_model
    from aimet_torch.model_preparer import prepare_model

    model = prepare_model(copy.deepcopy(model).eval())
    if equalize:
        equalize_model(model, dummy_input=example)
    else:
        fold_all_batch_norms(model, None, dummy_input=example)
    return model


def aimet(model, batches, *, bits=(8, 8), per_channel=True, equalize=False, scheme="tf_enhanced"):
    """A calibrated AIMET simulation with batch norm folded away. `bits`: weights, activations."""
    from aimet_torch import QuantizationSimModel

    example = batches[0][:2]
    simulation = QuantizationSimModel(
        aimet_folded(model, example, equalize),
        example,
        quant_scheme=scheme,
        default_param_bw=bits[0],
        default_output_bw=bits[1],
        config_file=aimet_config(per_channel),
    )
    calibrate_aimet(simulation, batches)
    return simulation


def calibrate_aimet(simulation, batches):
    with torch.no_grad():
        simulation.compute_encodings(lambda model: [model(x) for x in batches] and None)


def sequential_mse(model, batches):
    from aimet_torch.seq_mse import apply_seq_mse

    simulation, samples = aimet(model, batches, bits=(4, 8), scheme="tf"), torch.cat(batches)
    apply_seq_mse(simulation, list(samples.split(math.gcd(len(samples), 25))))  # of one size
    calibrate_aimet(simulation, batches)
    return simulation


def adaround(model, batches, steps=750, images=4):
    """AIMET's AdaRound at 4 bits, shortened. Its own 15,000 steps of 32 images for each layer
    take days on a CPU. Adam's rate rises as the steps fall, so a weight can move as far."""
    from aimet_torch import QuantizationSimModel
    from aimet_torch._base.adaround import adaround_optimizer
    from aimet_torch.adaround.adaround_weight import Adaround, AdaroundParameters

    example, loader = batches[0][:2], list(torch.cat(batches).split(5))
    options = {"default_param_bw": 4, "default_quant_scheme": "tf_enhanced"}
    config, adam = aimet_config(True), partial(torch.optim.Adam, lr=1e-3 * 15_000 / steps)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(adaround_optimizer, "BATCH_SIZE", images),
        mock.patch.object(torch.optim, "Adam", adam),
    ):
        settings = AdaroundParameters(loader, len(loader), steps)
        model = aimet_folded(model, example)
        model = Adaround.apply_adaround(
            model, example, settings, folder, "weights", default_config_file=config, **options
        )
        simulation = QuantizationSimModel(
            model, example, quant_scheme="tf_enhanced", default_param_bw=4, config_file=config
        )
        simulation.load_encodings(f"{folder}/weights.encodings", allow_overwrite=False)
    calibrate_aimet(simulation, batches)
    return simulation


def export_aimet(simulation, example, path):
    import aimet_torch

    aimet_torch.onnx.export(simulation.model.eval(), example, str(path), opset_version=21, **EXPORT)
    return path


def export_float(model, example, path):
    torch.onnx.export(model, example, str(path), opset_version=17, **EXPORT)
    return path


def nncf_file(model, batches, path):
    import nncf

    graph = onnx.load(export_float(model, batches[0], path))
    samples = [{"x": x.numpy()} for x in torch.cat(batches).split(1)]
    onnx.save(nncf.quantize(graph, nncf.Dataset(samples), subset_size=len(samples)), path)
    return path


def onnxruntime_file(model, batches, path, signed=False, reduce_range=False):
    """By default with uint8 weights, which do not saturate on CPUs without VNNI."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        pending = iter(batches)

        def get_next(self):
            return next(({"x": x.numpy()} for x in self.pending), None)

    source = export_float(model, batches[0], path.with_suffix(".float.onnx"))
    quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source,
        path,
        Reader(),
        per_channel=True,
        activation_type=unsigned,
        weight_type=quantization.QuantType.QInt8 if signed else unsigned,
        reduce_range=reduce_range,
        extra_options={"WeightSymmetric": True},
    )
    return path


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


def eager_qat(name):
    """torchvision's twin of a model, rewritten for `torch.ao`."""
    import torchvision

    model = getattr(torchvision.models.quantization, name)(quantize=False).train()
    model.fuse_model(is_qat=True)
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


def aimet_unprepared(model, example):
    """For a model that AIMET's preparer cannot trace: only its modules are quantized."""
    from aimet_torch import QuantizationSimModel

    simulation = QuantizationSimModel(copy.deepcopy(model).eval(), example[:2])
    calibrate_aimet(simulation, [example])
    return simulation.model
