"""Reading what another tool, or an earlier export, has written: ranges, and whole models."""

from bittrue.importers.loading import load_encodings

__all__ = ["load_encodings"]
