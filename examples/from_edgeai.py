"""A TI edgeai script with its import changed, and one more line for the int8 file."""

import digits

from bittrue.compat.edgeai import QuantTrainModule

model = QuantTrainModule(digits.pretrained(), dummy_input=digits.EXAMPLE, total_epochs=4)
digits.train(model, 4, 1e-4)
model.export("out/digits.onnx")

print("accuracy", digits.accuracy(model))
