"""`bittrue finetune`: its batches, and the file from which an interrupted run goes on."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

import bittrue as bt
from bittrue.cli import notices
from bittrue.cli.data import Samples
from bittrue.cli.folder import CHECKPOINT, PROGRESS, is_progress
from bittrue.cli.preprocessing_record import KEY, Record
from bittrue.cli.recipe import Recipe
from bittrue.cli.scoring import Scoring
from bittrue.files.ownership import tensor_metadata
from bittrue.model.storage.checkpoint import header_of

_SCORED_ONE_IN = 5
_OF_QUANTIZE = {
    "effort",
    "method",
    "transformers",
    "max_flash",
    "max_ram",
}  # which a checkpoint's options lack


@dataclass(frozen=True)
class Request:
    steps: int | None
    lr: float | None
    teacher: str | None
    resume: bool | None  # None: if there is a run to resume


class _Batches(Sequence[Any]):
    """Mixed once, and read when they are asked for."""

    def __init__(self, samples: Samples) -> None:
        self._read, self._size = samples.read, samples.batch_size
        self._rows = random.Random(0).sample(samples.rows, len(samples.rows))

    def __len__(self) -> int:
        return math.ceil(len(self._rows) / self._size)

    def __getitem__(self, index: Any) -> Any:
        start = range(0, len(self._rows), self._size)[index]
        return self._read(self._rows[start : start + self._size])


def parted(
    calibration: Samples, scoring: Scoring, data: Path, evaluation: Path | None
) -> tuple[Sequence[Any], Scoring]:
    """The batches to train on: all of the data, less a part that neither calibrates nor trains."""
    training = replace(calibration, rows=range(len(calibration.names)))
    if evaluation is None and set(scoring.samples.rows).isdisjoint(calibration.rows):
        held = scoring.samples.spread(max(len(training.rows) // _SCORED_ONE_IN, 1))
        training = training.without(held)
        scoring = replace(scoring, samples=held, what="data held back from training")
    elif evaluation is None or evaluation.samefile(data):
        scoring = replace(scoring, what="the training data")
    size = min(training.batch_size, max(len(training.rows) // 4, 1))
    return _Batches(replace(training, batch_size=size)), scoring


class Progress:
    """A checkpoint of the best state so far. The folder's other files change only at the end."""

    def __init__(self, out: Path, recipe: Recipe, resume: bool | None) -> None:
        self._file, self._recipe = out / PROGRESS, recipe
        self.base = out / CHECKPOINT if (out / CHECKPOINT).is_file() else None
        self._resumes = resume is not False and is_progress(self._file)
        self._metadata: dict[str, str] = {}
        if resume and not self._resumes:
            raise bt.QuantizationError(
                f"-o {str(out)!r} has no interrupted run, which would be in {PROGRESS}. Leave out "
                "--resume."
            )
        if self._file.exists() and not is_progress(self._file):
            raise bt.QuantizationError(
                f"{str(self._file)!r} is in the way, and bittrue finetune did not write it. Move "
                "it away, or give another -o."
            )
        if start := self._start:
            self._check_options(start)

    @property
    def _start(self) -> Path | None:
        return self._file if self._resumes else self.base

    def _refuse(self, start: Path, difference: str) -> bt.QuantizationError:
        other = "pass --no-resume" if start == self._file and not self.base else "give another -o"
        return bt.QuantizationError(
            f"Training would start from {str(start)!r}, which {difference}. Give the options that "
            f"it was made with, or {other} to quantize afresh."
        )

    def _check_options(self, start: Path) -> None:
        header, given = header_of(start), self._recipe.model_dump(exclude_unset=True)
        held = vars(header.options) | {"narrow_all": not header.options.spares}
        held["target"] = header.target["name"]
        given |= {"target": bt.Target.load(given["target"]).name} if "target" in given else {}
        for key in sorted(given.keys() & held.keys()):
            if given[key] != held[key]:
                raise self._refuse(start, f"has {key} {held[key]}, and not {given[key]}")
        for key in sorted(given.keys() & _OF_QUANTIZE) if self.base else ():
            notices.warn(f"{str(self.base)!r} is quantized already, so {key!r} is not used.")

    def model(self, architecture: nn.Module, record: Record) -> bt.QuantizedModel | None:
        """The one to start from, if the folder has any."""
        self._metadata = {PROGRESS: "", KEY: record.model_dump_json()}
        if self._resumes and (tensor_metadata(self._file) or {}).get(KEY) != self._metadata[KEY]:
            raise self._refuse(self._file, "was trained on samples that were prepared otherwise")
        return bt.load(self._start, architecture) if self._start else None

    def _save(self, qmodel: bt.QuantizedModel) -> None:
        bt.save(qmodel, self._file, metadata=self._metadata)

    def train(
        self,
        qmodel: bt.QuantizedModel,
        data: Sequence[Any],
        request: Request,
        teacher: nn.Module | None,
    ) -> None:
        if (past := qmodel.curve if self._resumes else None) is not None:
            notices.complain("Resuming", f"from step {past.best.step} of {past.steps}")
        given: dict[str, Any] = {"steps": request.steps, "lr": request.lr, "teacher": teacher}
        earlier = qmodel.curve
        try:
            bt.finetune(qmodel, data, **given, resume=past is not None, on_best=self._save)
        except KeyboardInterrupt:
            qmodel.curve = past if qmodel.curve is earlier else qmodel.curve
            self._save(qmodel)
            notices.complain(
                "Interrupted",
                f"the best state is in {str(self._file)!r}. The same command goes on from it.",
            )
            raise
