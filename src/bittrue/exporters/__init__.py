"""The forms in which a quantized model is written: ONNX, its side files, and safetensors."""
