"""A training step, its guard, and GradBoost."""
