"""Methods that improve accuracy without training."""
