"""Integer formats and their arithmetic. Tensors only: nothing here knows about graphs."""
