"""`QuantizedModel`: how one is made, called, edited and stored."""
