"""Finding a target's file, and merging it with the files that it extends."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from bittrue.errors import QuantizationError, suggest
from bittrue.files import PathLike, as_path
from bittrue.schema import BACKSLASHES, read_toml
from bittrue.targets.aimet_config import read_config

_DEEPEST = 100


@cache
def built_in() -> dict[str, Path]:
    files = sorted((Path(__file__).parent / "data").glob("*.toml"))
    return {
        name: file
        for file in files
        for name in (file.stem, *read_toml(file, file.name).get("aliases", ()))
    }


def read(source: PathLike) -> tuple[dict[str, Any], str]:
    """The target's keys, and what to call the file in an error."""
    path = _locate(source, Path())
    return _read(path, ()), _place(path)


def _place(path: Path) -> str:
    return f"The target file {str(path)!r}"


def _locate(source: PathLike, folder: Path) -> Path:
    if isinstance(source, str) and source in built_in():
        return built_in()[source]
    path = folder / as_path(source)
    try:
        if path.is_file():
            return path
    except (OSError, ValueError):  # too long for a file name, for instance
        pass
    if isinstance(source, str) and (name := _spellings().get(_plain(source))):
        return built_in()[name]
    remedy = _remedy(str(source)) if str(source).isprintable() else BACKSLASHES
    raise QuantizationError(
        f"{str(source)!r:.200} is neither a built-in target nor a file. {remedy}"
    )


def _remedy(name: str) -> str:
    """Chips a digit apart have other limits, and so do DPUs a letter apart.

    TI's AM62 is no short name of the AM62A, but a chip without an accelerator.
    """
    digits = re.findall(r"\d", name)
    alike = [known for known in built_in() if re.findall(r"\d", known) == digits]
    if not _plain(name).startswith(("dpu", "tidlam62", "snapdragon")) and (
        not digits or any(_plain(known).startswith(_plain(name)) for known in alike)
    ):
        return suggest(name, alike)
    return (
        "Check the spelling against bittrue.Target.names(). A chip that is not among them needs a "
        "target file of its own: see docs/targets.md."
    )


def earlier_keys(name: str) -> list[dict[str, Any]]:
    """What turns a built-in target back into the one that an earlier release planned with."""
    files = sorted((Path(__file__).parent / "data/earlier").glob("*.toml"))
    return [read_toml(file, file.name) for file in files if name.startswith(file.stem)]


def _plain(name: str) -> str:
    """As in "Snapdragon 8+ Gen1", which people write in many ways."""
    return re.sub(r"[\s_-]+", "", name.casefold().replace("+", "plus"))


def _spellings() -> dict[str, str]:
    return {_plain(name): name for name in built_in()}


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    place = _place(path)
    if path.resolve() in children:
        raise QuantizationError(f"{place} extends itself. Break the circle of 'extends' keys.")
    if len(children) > _DEEPEST:
        raise QuantizationError(
            f"{place} is over {_DEEPEST} 'extends' keys away. Merge some files."
        )
    data = read_config(path, place) if path.suffix.lower() == ".json" else read_toml(path, place)
    data.setdefault("name", path.stem)
    if (parent := data.pop("extends", None)) is None:
        return data
    if not isinstance(parent, str):
        raise QuantizationError(f"{place} has a wrong value at 'extends'. Give one name or path.")
    try:
        found = _locate(parent, path.parent)
    except QuantizationError as error:
        raise QuantizationError(f"{place} has a wrong value at 'extends': {error}") from None
    return merged(_read(found, (*children, path.resolve())), data)


def merged(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged, and what they hold is replaced."""
    tables = {
        key: _replaced(parent[key], value)
        for key, value in child.items()
        if isinstance(value, dict) and isinstance(parent.get(key), dict)
    }
    return _replaced({key: parent[key] for key in parent if key != "aliases"}, child | tables)


def _replaced(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Passes are for an arithmetic or a form, and do not outlive it."""
    stale = any(key in child and child[key] != parent.get(key) for key in ("arithmetic", "form"))
    return {key: value for key, value in parent.items() if not (stale and key == "passes")} | child


def with_usual_passes(data: dict[str, Any]) -> dict[str, Any]:
    """A target with Hexagon's arithmetic or QNN's form that names no passes gets the HTP's."""
    file = data.get("file")
    is_qnn = isinstance(file, dict) and file.get("form") == "qnn"
    is_hexagon = str(data.get("arithmetic")).startswith("hexagon")
    if not (is_qnn or is_hexagon):
        return data
    htp = read("qualcomm-htp")[0]
    data = {"passes": htp["passes"] * is_hexagon} | data
    return data | {"file": {"passes": htp["file"]["passes"]} | data["file"]} if is_qnn else data
