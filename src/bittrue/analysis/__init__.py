"""Finding what a target cannot run, and where a model's accuracy went."""
