"""Scoring a model by its task's own metric, and showing a few of its results."""
