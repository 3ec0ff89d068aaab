"""A Vitis AI script with its import changed. Run it with `calib`, and then with `test`."""

import sys

import digits
import torch

from bittrue.compat.vitis import Inspector, torch_quantizer

mode, model = sys.argv[1], digits.network().eval()
if mode == "calib":
    torch.save(digits.pretrained().state_dict(), "float.pt")
model.load_state_dict(torch.load("float.pt", weights_only=True))

if mode == "calib":
    Inspector("DPUCZDX8G_ISA1_B4096").inspect(model, digits.EXAMPLE)
    quantizer = torch_quantizer(mode, model, digits.EXAMPLE, target="DPUCZDX8G_ISA1_B4096")
    quantizer.fast_finetune(digits.accuracy, (quantizer.quant_model, digits.TRAIN[:4]))
    quantizer.export_quant_config()
else:
    quantizer = torch_quantizer(mode, model, digits.EXAMPLE)  # the calibration knows its target
    quantizer.load_ft_param()
    quantizer.quant_model(digits.EXAMPLE)
    quantizer.export_torch_script()
    quantizer.export_onnx_model()
    quantizer.export_xmodel(deploy_check=True)
print("accuracy", digits.accuracy(quantizer.quant_model))
