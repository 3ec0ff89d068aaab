"""Comparing a file with `eval()`: `verify`, and the check of each export."""
