"""An AIMET script with its import changed: calibrate, fine-tune, export."""

import digits

import bittrue as bt
from bittrue.compat.aimet import QuantizationSimModel, QuantScheme

sim = QuantizationSimModel(
    digits.pretrained(),
    digits.EXAMPLE,
    quant_scheme=QuantScheme.training_range_learning_with_tf_init,
    default_param_bw=4,
)
sim.model[8].param_quantizers["weight"].bitwidth = 8
sim.compute_encodings(digits.accuracy, digits.TRAIN[:4])
digits.train(sim.model, 1, 1e-4)
sim.export("out", "digits", digits.EXAMPLE)

print(bt.verify(sim.model, "out/digits.onnx", digits.TEST))
print("accuracy", digits.accuracy(sim.model))
