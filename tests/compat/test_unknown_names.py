import importlib

import pytest
from support import Net, images

import bittrue as bt
from bittrue.compat import aimet, edgeai, vitis


def test_every_other_name_gives_the_native_way():
    x = images()[0]
    sim = aimet.QuantizationSimModel(Net(), x)
    owners = [aimet, aimet.quantsim, aimet.nn, vitis, vitis.nn, edgeai, edgeai.quantize, sim]
    owners += [
        sim.model,
        sim.onnx,
        sim.model.fc.output_quantizer,
        edgeai.QuantTrainModule(Net(), x),
    ]
    owners += [vitis.torch_quantizer("calib", Net(), x), vitis.QatProcessor(Net(), x)]
    for owner in owners:
        assert not hasattr(owner, "AutoQuant")
        with pytest.raises(bt.QuantizationError, match=r'\'AutoQuant\'.*effort="best"'):
            owner.AutoQuant  # noqa: B018
    with pytest.raises(bt.QuantizationError, match="mix_precision"):
        from bittrue.compat.aimet import choose_mixed_precision  # noqa: F401
    with pytest.raises(bt.QuantizationError, match="reestimate_batch_norm"):
        from bittrue.compat.aimet.bn_reestimation import reestimate_bn_stats  # noqa: F401
    with pytest.raises(bt.QuantizationError, match="It takes percentile_value"):
        sim.set_percentile_value(99, layers=[])


@pytest.mark.parametrize(
    "path",
    [
        "aimet.common.defs.QuantScheme",
        "aimet.common.quantsim_config.utils.get_path_for_per_channel_config",
        "aimet.v1.quantsim.QuantParams",
        "aimet.v2.quantsim.QuantizationSimModel",
        "aimet.v1.adaround.adaround_weight.Adaround",
        "aimet.adaround.adaround_weight.AdaroundParameters",
        "aimet.model_validator.model_validator.ModelValidator",
        "aimet.qc_quantize_op.QcPostTrainingWrapper",
        "aimet.libpymo.TfEncoding",
        "vitis.apis.torch_quantizer",
    ],
)
def test_the_tools_own_paths(path):
    module, _, name = path.rpartition(".")
    found = getattr(importlib.import_module(f"bittrue.compat.{module}"), name)
    assert found is getattr({"aimet": aimet, "vitis": vitis}[path.partition(".")[0]], name)
