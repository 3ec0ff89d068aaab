"""The true boxes of photographs, from YOLO's text files or COCO's JSON file."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat

from bittrue.cli import images
from bittrue.errors import QuantizationError, and_more
from bittrue.schema import read_json, read_text, validated

MAX_JSON_BYTES = 500_000_000
_SLACK = 0.05  # by which a labelling tool may let a box pass the edge


class Box(NamedTuple):
    """Its corners are shares of the photograph's width and height."""

    kind: int
    corners: tuple[float, float, float, float]
    is_crowd: bool = False


def beside(root: Path) -> Path | None:
    """YOLO keeps a folder `labels` in place of the innermost one called `images`."""
    parts = list(root.absolute().parts)
    for index in reversed(range(len(parts))):
        if parts[index].casefold() == "images":
            found = (Path(*parts[:index], n, *parts[index + 1 :]) for n in ("labels", "Labels"))
            return next((folder for folder in found if folder.is_dir()), None)
    return None


def _key(name: str) -> str:
    return str(PurePosixPath(name.replace("\\", "/")).with_suffix("")).casefold()


def _box(line: str, place: str) -> Box:
    # A comma parts the numbers, unless something else does: then it is a decimal one.
    parted = re.split(r"\s*;\s*|,?\s+", line) if re.search(r"[;\s]", line) else line.split(",")
    try:
        kind, *numbers = (float(cell.replace(",", ".")) for cell in parted if cell)
    except ValueError:
        kind, numbers = -1.0, []
    is_outline = len(numbers) >= 6 and len(numbers) % 2 == 0
    if not (kind >= 0 and kind.is_integer() and (len(numbers) == 4 or is_outline)):
        raise QuantizationError(
            f"{place} is {line!r:.80}. Give a class's number, then its box's centre and size."
        )
    if not all(-_SLACK <= number <= 1 + _SLACK for number in numbers):
        raise QuantizationError(
            f"{place} has numbers outside 0 to 1. Give shares of the image's width and height."
        )
    if is_outline:
        xs, ys = numbers[::2], numbers[1::2]
        return Box(int(kind), (min(xs), min(ys), max(xs), max(ys)))
    x, y, w, h = numbers
    return Box(int(kind), (x - w / 2, y - h / 2, x + w / 2, y + h / 2))


def yolo_boxes(folder: Path, names: Sequence[str]) -> list[list[Box]]:
    """A photograph with no file has no object, as in YOLO's own tools."""
    files = {_key(f.relative_to(folder).as_posix()): f for f in images.find(folder, {".txt"})}
    if not files.keys() & set(map(_key, names)):
        raise QuantizationError(
            f"The folder {str(folder)!r} has no .txt file named after an image, such as "
            f"{names[0]!r}. Give the labels of this data."
        )
    found = []
    for file in (files.get(_key(name)) for name in names):
        place = f"The label file {str(file)!r}"
        lines = [line.strip() for line in read_text(file, place).split("\n")] if file else []
        rows = [(n, line) for n, line in enumerate(lines, 1) if line.strip(",;") and line[0] != "#"]
        while rows and not re.search(r"\d\W+\d", rows[0][1]):  # a title, or a header
            rows.pop(0)
        found.append([_box(line, f"{place}, line {n},") for n, line in rows])
    return found


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: Annotated[FiniteFloat, Field(gt=0)]
    height: Annotated[FiniteFloat, Field(gt=0)]


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _Category(BaseModel):
    id: int


class _Coco(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def coco_boxes(file: Path, names: Sequence[str]) -> list[list[Box]]:
    """The model's classes are the file's categories, in the order of their ids."""
    place = f"--labels {str(file)!r}"
    data = read_json(file, place, MAX_JSON_BYTES)
    coco = validated(_Coco, data, place, "Give a file in COCO's format for detection.")
    kinds = {key: index for index, key in enumerate(sorted({x.id for x in coco.categories}))}
    counts = Counter(PurePosixPath(_key(x.file_name)).name for x in coco.images)
    known = {n: x for x in coco.images if counts[n := PurePosixPath(_key(x.file_name)).name] == 1}
    known |= {_key(x.file_name): x for x in coco.images}
    own = {
        name: known.get(_key(name)) or known.get(PurePosixPath(_key(name)).name) for name in names
    }
    if missing := [name for name, image in own.items() if image is None]:
        raise QuantizationError(f"{place} does not list {and_more(missing)}. Label every image.")
    by_image = defaultdict(list)
    for each in coco.annotations:
        if each.category_id not in kinds:
            raise QuantizationError(
                f"{place} has a box of the category {each.category_id}, which it does not list. "
                "Add it to 'categories'."
            )
        by_image[each.image_id].append(each)

    def box(each: _Annotation, image: _Image) -> Box:
        (x, y, w, h), width, height = each.bbox, image.width, image.height
        corners = x / width, y / height, (x + w) / width, (y + h) / height
        return Box(kinds[each.category_id], corners, each.iscrowd)

    return [[box(x, image) for x in by_image[image.id]] for image in own.values() if image]
