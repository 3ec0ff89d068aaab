"""The calls of Vitis AI's training example, with its import changed."""

import digits

from bittrue.compat.vitis import QatProcessor

processor = QatProcessor(digits.pretrained(), digits.EXAMPLE, bitwidth=8)
trained = digits.train(processor.trainable_model(), 1, 1e-4)
processor.to_deployable(trained, "qat_result")

deployable = processor.deployable_model("qat_result", used_for_xmodel=True)
deployable(digits.EXAMPLE)
processor.export_xmodel("qat_result")
print("accuracy", digits.accuracy(deployable))
