"""Data, models, peers and clocks that several benchmarks share."""
