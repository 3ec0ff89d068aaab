"""Making the command's folder one that Optimum, sentence-transformers and transformers.js load."""

import importlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bittrue.cli import notices
from bittrue.cli.models import Source
from bittrue.errors import WriteError
from bittrue.exporting.client_files import holds_float_model, write_client_files
from bittrue.files import staged, temporary_folder

LINKED = "onnx"  # the folder in which transformers.js looks
_MODULES = "modules.json"
_OF_SENTENCES = _MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"
_OF_A_MODULE = "config.json", "model.safetensors", "pytorch_model.bin"


def write_beside(source: Source, out: Path) -> None:
    """The configuration and the processors. A file of the user's own stays as it is."""
    model: Any = source.model
    if not source.hub_name or holds_float_model(out):
        return
    with temporary_folder() as made:
        notes = write_client_files(model, source.tokenizer or source.extractor, made)
        found = {Path(file.name): file for file in made.iterdir()}
        contents = {
            name: file.read_bytes() for name, file in (found | _sentence_files(source)).items()
        }
    for name, content in contents.items():
        try:
            with staged(out / name) as scratch:
                scratch.write_bytes(content)
        except WriteError as error:
            if not (out / name).exists():
                raise error
            notes.append(f"{str(out / name)!r} is not bittrue's, and is left as it is.")
    for note in notes:
        notices.warn(note.removesuffix(" Pass tokenizer= to export."))


def _sentence_files(source: Source) -> dict[Path, Path]:
    """They say how sentence-transformers pools the model's outputs."""

    def fetched(names: Iterable[str]) -> dict[Path, Path]:
        found = {}
        for name in names:
            with suppress(OSError):  # the model has no such file
                found[Path(name)] = importlib.import_module("transformers").utils.cached_file(
                    source.hub_name, name
                )
        return {name: Path(file) for name, file in found.items() if file}

    if source.tokenizer is None or not (files := fetched([_MODULES])):
        return {}
    try:
        paths = [str(module["path"]) for module in json.loads(files[Path(_MODULES)].read_bytes())]
    except (ValueError, LookupError, TypeError, RecursionError):
        notices.warn(f"The {_MODULES} of {source.hub_name!r} is damaged, so it is not copied.")
        return {}
    inner = (path for path in paths if re.fullmatch(r"\w+", path))
    return fetched([*_OF_SENTENCES, *(f"{path}/{name}" for path in inner for name in _OF_A_MODULE)])


def link_for_browsers(folder: Path, files: Iterable[Path]) -> None:
    """Optimum and the other tools read the files where they are, so these are links to them."""
    inner = folder / LINKED
    for link in inner.glob("*.onnx*") if inner.is_dir() else ():
        if link.is_symlink() and link.readlink().parts[:1] == ("..",) and not link.exists():
            link.unlink()  # an earlier run's
    for file in files:
        link, target = inner / file.name, Path("..", file.relative_to(folder))
        try:
            inner.mkdir(exist_ok=True)
            if not (link.is_symlink() and link.readlink() == target):
                link.symlink_to(target)
        except OSError as error:
            notices.warn(
                f"{str(link)!r} cannot be made a link to the model ({error.strerror}). For "
                f"transformers.js, copy {file.name} there."
            )
    with suppress(OSError):
        inner.rmdir()  # if it is empty
