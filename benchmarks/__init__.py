"""What bittrue scores and what it costs. `python -m benchmarks --help` says how to run them."""
