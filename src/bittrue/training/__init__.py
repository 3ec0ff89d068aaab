"""Aids to quantization-aware training."""
