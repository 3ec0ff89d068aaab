"""The calls of AIMET's quick start, with its imports changed: calibrate, fine-tune, export."""

import digits

import bittrue as bt
from bittrue.compat import aimet
from bittrue.compat.aimet import QuantScheme, batch_norm_fold, model_preparer, quantsim

model = model_preparer.prepare_model(digits.pretrained())
assert aimet.ModelValidator.validate_model(model, model_input=digits.EXAMPLE)
batch_norm_fold.fold_all_batch_norms(model, input_shapes=digits.EXAMPLE.shape)

sim = quantsim.QuantizationSimModel(
    model,
    dummy_input=digits.EXAMPLE,
    quant_scheme=QuantScheme.training_range_learning_with_tf_init,
    default_param_bw=4,
)
sim.model[8].param_quantizers["weight"].bitwidth = 8
with aimet.nn.compute_encodings(sim.model):
    digits.accuracy(sim.model, digits.TRAIN[:4])
digits.train(sim.model, 1, 1e-4)
sim.export("out", "digits", digits.EXAMPLE, onnx_export_args={"input_names": ["image"]})

print(bt.verify(sim.model, "out/digits.onnx", digits.TEST))
print("accuracy", digits.accuracy(sim.model))
