"""The calls of AIMET's QuantAnalyzer, equalization and AdaRound examples."""

import digits
from bittrue.compat.aimet.adaround.adaround_weight import Adaround, AdaroundParameters

import bittrue as bt
from bittrue.compat.aimet import QuantScheme, bias_correction
from bittrue.compat.aimet.cross_layer_equalization import equalize_model
from bittrue.compat.aimet.quant_analyzer import CallbackFunc, QuantAnalyzer
from bittrue.compat.aimet.quantsim import QuantizationSimModel, QuantParams

model, calibration = digits.pretrained(), digits.TRAIN[:4]

callbacks = CallbackFunc(digits.accuracy, calibration), CallbackFunc(digits.accuracy, digits.TEST)
analyzer = QuantAnalyzer(model, digits.EXAMPLE, *callbacks)
analyzer.enable_per_layer_mse_loss([images for images, _ in calibration], num_batches=2)
analyzer.analyze(QuantScheme.post_training_tf_enhanced, default_param_bw=4, results_dir="analysis")

equalize_model(model, input_shapes=(1, 1, 8, 8))
bias_correction.correct_bias(model, QuantParams(weight_bw=8), 128, digits.TRAIN, 128)

params = AdaroundParameters(data_loader=digits.TRAIN, num_batches=4)
model = Adaround.apply_adaround(model, digits.EXAMPLE, params, "out", "rounded", default_param_bw=4)
sim = QuantizationSimModel(model, digits.EXAMPLE, default_param_bw=4)
sim.set_and_freeze_param_encodings(encoding_path="out/rounded.encodings")
sim.compute_encodings(digits.accuracy, calibration)
sim.onnx.export(digits.EXAMPLE, "out/digits.onnx")

print(bt.verify(sim.model, "out/digits.onnx", digits.TEST))
print("accuracy", digits.accuracy(sim.model))
