"""`finetune`: quantization-aware training in one call."""
