"""Reading and setting the grids of single tensors."""
