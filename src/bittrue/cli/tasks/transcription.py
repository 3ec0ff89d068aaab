"""The word error rate of a speech model that gives a letter for each frame, as CTC models do."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from bittrue.cli.data import Samples
from bittrue.cli.labels import csv_labels
from bittrue.cli.tasks.base import Task, library


def _words(text: str) -> str:
    """Capitals and punctuation are no errors."""
    return " ".join(re.sub(r"[^\w']", " ", text.casefold().replace("\u2019", "'")).split())


def word_error_rate(truth: Any, said: Mapping[int, str]) -> float:
    """In percent. `truth` has a text for each row of `said`."""
    expected = [_words(truth[row]) for row in said]
    return 100 * library("jiwer", "hf").wer(expected, list(map(_words, said.values())))


class Transcription(Task):
    metric, sign, shows_pictures = "word error rate", -1, False

    def __init__(self, samples: Samples, tokenizer: Any, file: Path | None) -> None:
        self._tokenizer, self.is_labelled = tokenizer, file is not None
        if file is not None:
            library("jiwer", "hf")  # now, and not after all the work
            are_files = samples.root is not None
            self._truth = csv_labels(file, samples.names, are_files, samples.root, is_prose=True)

    def result(self, row: int, outputs: list[Tensor]) -> str:
        return self._tokenizer.decode(outputs[0].argmax(-1))

    shown = result

    def value(self, results: dict[int, Any]) -> float:
        return word_error_rate(self._truth, results)
