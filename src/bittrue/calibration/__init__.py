"""Choosing ranges from data."""
