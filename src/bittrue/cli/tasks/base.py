"""What the tasks have in common."""

import base64
import importlib
import io
from collections.abc import Sequence
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor

from bittrue.analysis.verdict import Example, Score
from bittrue.capture.structure import flatten
from bittrue.cli.data import Samples
from bittrue.errors import QuantizationError

SHOWN = 4
_SIDE = 480


def library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise QuantizationError(
            f"{name} cannot be imported ({error}). Run: pip install 'bittrue[{extra}]'"
        ) from None


def outputs_of(model: Any, batch: Any) -> list[Tensor]:
    given = batch if isinstance(batch, tuple) else (batch,)
    return flatten(model(**batch) if isinstance(batch, dict) else model(*given))[0]


def picture(image: Image.Image) -> str:
    """As a page holds it."""
    image.thumbnail((_SIDE, _SIDE))
    image.convert("RGB").save(data := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"


class Task:
    """A *result* is what one sample's outputs come to, in a form that takes little memory."""

    metric: ClassVar[str]
    sign: ClassVar[int] = 1  # -1 if lower is better
    shows_pictures: ClassVar[bool] = True
    is_labelled = False

    def result(self, row: int, outputs: list[Tensor]) -> Any:
        raise NotImplementedError

    def value(self, results: dict[int, Any]) -> float:
        raise NotImplementedError

    def shown(self, row: int, outputs: list[Tensor]) -> str:
        raise NotImplementedError

    def of_model(self, samples: Samples, model: Any) -> float:
        """Higher is better."""
        rows, results = iter(samples.rows), {}
        for batch in samples:
            for outputs in _each(outputs_of(model, batch)):
                row = next(rows)
                results[row] = self.result(row, outputs)
        return self.sign * self.value(results)


def _each(outputs: Sequence[Tensor]) -> list[list[Tensor]]:
    """Each sample's part of the outputs that have a batch."""
    batched = [y for y in outputs if y.dim() and len(y) == len(outputs[0])]
    return [[y[index] for y in batched] for index in range(len(outputs[0]))]


class Tally:
    """Is shown the float model's and the file's outputs for each batch in turn."""

    def __init__(self, task: Task, samples: Samples) -> None:
        self._task, self._names, self._rows = task, samples.names, iter(samples.rows)
        self._results: tuple[dict[int, Any], ...] = {}, {}
        self._shown = set(samples.spread(SHOWN).rows)
        self.examples: list[Example] = []

    def __call__(self, expected: list[Tensor], actual: list[Tensor]) -> None:
        task = self._task
        for pair in zip(_each(expected), _each(actual), strict=True):
            row = next(self._rows)
            for results, outputs in zip(self._results, pair, strict=True):
                results[row] = task.result(row, outputs) if task.is_labelled else None
            if row in self._shown:
                theirs, ours = (task.shown(row, outputs) for outputs in pair)
                self.examples.append(Example(self._names[row], theirs, ours, task.shows_pictures))

    @property
    def score(self) -> Score | None:
        if not self._task.is_labelled:
            return None
        theirs, ours = map(self._task.value, self._results)
        return Score(self._task.metric, ours, theirs, self._task.sign * (theirs - ours))
