"""The quantized model: its state, its two ways of running, calibration and checkpoints."""
