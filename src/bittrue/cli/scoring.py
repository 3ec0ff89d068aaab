"""Choosing the samples that calibrate and those that score, and finding the latter's labels."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.cli.classes import Classes
from bittrue.cli.data import Samples
from bittrue.cli.labels import csv_labels, folder_labels
from bittrue.cli.models import Source
from bittrue.cli.tasks.base import Task
from bittrue.cli.tasks.choice import Classification, first_outputs, task_of
from bittrue.errors import QuantizationError, QuantizationWarning

MAX_SCORED = 1000  # of the samples that calibration leaves over; --eval-data is used whole


@dataclass(frozen=True)
class Scoring:
    samples: Samples
    what: str
    classes: list[int] | None  # for all of `samples.names`
    task: Task | None = None  # if it is no classifier

    @property
    def metric(self) -> Callable[[Any], float] | None:
        task = self.task if self.classes is None else Classification(self.classes)
        return partial(task.of_model, self.samples) if task and task.is_labelled else None

    @property
    def labels(self) -> Tensor | None:
        return None if self.classes is None else torch.tensor(self.classes)[list(self.samples.rows)]


def labelled(samples: Samples, source: Source, file: Path | None, what: str) -> Scoring:
    """A CSV that does not fit is an error. Folders that are no classes only earn a warning."""
    if task := task_of(samples, source, file):
        return Scoring(samples, what, None, task)
    if file is not None:
        labels = csv_labels(file, samples.names, samples.root is not None, samples.root)
        classes = _classes(samples, source).indices(labels, f"--labels {str(file)!r}")
        return Scoring(samples, what, classes)
    folders = folder_labels(samples.names) if samples.root else None
    if not (found := samples.labels or folders):
        return Scoring(samples, what, None)
    try:
        place = "The data's folders" if folders else "The data's labels"
        return Scoring(
            samples, what, _classes(samples, source).indices(found, place, bool(folders))
        )
    except QuantizationError as error:
        warnings.warn(f"{error} No accuracy is given.", QuantizationWarning, stacklevel=1)
        return Scoring(samples, what, None)


def split(scoring: Scoring, most: int, scored: int | None = None) -> tuple[Samples, Scoring]:
    """At most `most` samples to calibrate on, and others to score if there are enough.

    With `scored`, some are always held back, and at most so many.
    """
    everything, total = scoring.samples, len(scoring.samples.rows)
    if (scored or scoring.metric) and total > 1:  # accuracy needs samples of its own
        most = min(most, max(total * 3 // 4, 1))
    elif total < most + 32:
        return everything.spread(most), replace(scoring, what="the calibration data", classes=None)
    calibration = everything.spread(most)
    rest = everything.without(calibration).spread(scored or MAX_SCORED)
    return calibration, replace(scoring, samples=rest, what="data held back from calibration")


def _classes(samples: Samples, source: Source) -> Classes:
    y = first_outputs(samples, source)[1][0]
    if y.dim() != 2 or y.shape[1] < 2:
        raise QuantizationError(
            f"The model returns the shape {tuple(y.shape)}, not a score for each class, so labels "
            "cannot be used."
        )
    return Classes(y.shape[1], source.classes if len(source.classes) == y.shape[1] else ())
