"""`train()`: the differentiable run, and what keeps it finite."""
