"""Finding the line of the user's code behind a node or an exception."""

import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "torch", "<"
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def _is_users(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    inside = any(file.startswith((f"{root}/", f"{root}\\")) for root in _LIBRARIES)
    generated = file.startswith("<") and file not in ("<string>", "<stdin>")
    return not (standard or inside or generated or "sympy" in Path(file).parts)


def innermost(frames: Iterable[tuple[str, object]]) -> str:
    found = [f"{file}:{line}" for file, line in frames if _is_users(file)]
    return found[-1] if found else ""


def source_of_trace(stack_trace: str | None) -> str:
    return innermost(_FRAME.findall(stack_trace or ""))


def source_of_error(error: BaseException) -> str:
    return innermost((f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__))
