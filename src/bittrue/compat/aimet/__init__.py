"""The calls of Qualcomm's AIMET. Each can be imported from here, or by AIMET's own path."""

import sys

from bittrue.compat.aimet import adaround, nn, onnx
from bittrue.compat.aimet.adaround import Adaround, AdaroundParameters, correct_bias
from bittrue.compat.aimet.batch_norm_fold import fold_all_batch_norms
from bittrue.compat.aimet.configurations import (
    get_path_for_per_channel_config,
    get_path_for_per_tensor_config,
)
from bittrue.compat.aimet.cross_layer_equalization import equalize_model
from bittrue.compat.aimet.definitions import (
    MAP_QUANT_SCHEME_TO_PYMO,
    MAP_ROUND_MODE_TO_PYMO,
    QcQuantizeOpMode,
    QuantizationDataType,
    QuantParams,
    QuantScheme,
    TfEncoding,
)
from bittrue.compat.aimet.exports import OnnxExportApiArgs
from bittrue.compat.aimet.model_preparer import ModelValidator, prepare_model
from bittrue.compat.aimet.quant_analyzer import CallbackFunc, QuantAnalyzer
from bittrue.compat.aimet.quantsim import (
    QuantizationSimModel,
    load_checkpoint,
    load_encodings_to_sim,
    save_checkpoint,
)
from bittrue.compat.aimet.recurrent import QcQuantizeRecurrent
from bittrue.compat.aimet.tensor_quantizer import PostTrainingTensorQuantizer, QcPostTrainingWrapper
from bittrue.compat.unknown_names import lacking

StaticGridQuantWrapper = QcPostTrainingWrapper  # its later name

__all__ = [
    "MAP_QUANT_SCHEME_TO_PYMO",
    "MAP_ROUND_MODE_TO_PYMO",
    "Adaround",
    "AdaroundParameters",
    "CallbackFunc",
    "ModelValidator",
    "OnnxExportApiArgs",
    "PostTrainingTensorQuantizer",
    "QcPostTrainingWrapper",
    "QcQuantizeOpMode",
    "QcQuantizeRecurrent",
    "QuantAnalyzer",
    "QuantParams",
    "QuantScheme",
    "QuantizationDataType",
    "QuantizationSimModel",
    "StaticGridQuantWrapper",
    "TfEncoding",
    "correct_bias",
    "equalize_model",
    "fold_all_batch_norms",
    "get_path_for_per_channel_config",
    "get_path_for_per_tensor_config",
    "load_checkpoint",
    "load_encodings_to_sim",
    "nn",
    "onnx",
    "prepare_model",
    "save_checkpoint",
]
__getattr__ = lacking(__name__)

# AIMET's other modules, in any of its layouts, all stand for this one.
_MODULES = (
    "defs", "utils", "libpymo", "onnx_utils", "bias_correction", "qc_quantize_op",
    "qc_quantize_recurrent", "model_validator", "model_validator.model_validator",
    "adaround.adaround_weight", "quantsim_config", "quantsim_config.utils",
)  # fmt: skip
_OWN = "quantsim", "quant_analyzer", "tensor_quantizer", "batch_norm_fold", "adaround", "nn"
_LAYOUTS = "v1", "v2", "common"
_this = adaround.adaround_weight = sys.modules[__name__]
for _path in (*_MODULES, *_LAYOUTS, *(f"{a}.{b}" for a in _LAYOUTS for b in (*_MODULES, *_OWN))):
    _last = _path.rpartition(".")[2]
    sys.modules[f"{__name__}.{_path}"] = globals().setdefault(_last, _this)
