"""The numbers that quantization adds to a model, and the integers that they lead to."""
