"""Reading ranges that another tool, or an earlier export, has written."""

from bittrue.importers.loading import load_encodings

__all__ = ["load_encodings"]
