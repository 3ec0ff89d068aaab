"""Writing files so that nothing of the user's is lost. `ownership` has the rule."""

from bittrue.files.paths import Identity, PathLike, as_path, identities
from bittrue.files.staging import all_or_nothing, staged, temporary_folder, write_json

__all__ = [
    "Identity",
    "PathLike",
    "all_or_nothing",
    "as_path",
    "identities",
    "staged",
    "temporary_folder",
    "write_json",
]
