"""Telling a model's task from its data and its outputs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.capture.seq2seq import is_seq2seq
from bittrue.cli import images
from bittrue.cli.data import Samples
from bittrue.cli.models import Source
from bittrue.cli.tasks import box_labels
from bittrue.cli.tasks.base import Task, library, outputs_of
from bittrue.cli.tasks.detection import Detection
from bittrue.cli.tasks.generation import Generation
from bittrue.cli.tasks.heads import head_of
from bittrue.cli.tasks.restoration import Restoration
from bittrue.cli.tasks.transcription import Transcription
from bittrue.errors import QuantizationError, first_line
from bittrue.methods.output_kinds import is_picture


def holds_pictures(labels: Path | None) -> bool:
    """Whether these are the true results of a model that makes pictures."""
    if labels is None or not labels.is_dir():
        return False
    return bool(images.find(labels)) and not images.find(labels, {".txt"})


def holds_boxes(labels: Path | None) -> bool:
    if labels is None:
        return False
    return labels.suffix.lower() == ".json" or (labels.is_dir() and not holds_pictures(labels))


class Classification(Task):
    metric, is_labelled = "accuracy", True

    def __init__(self, classes: list[int]) -> None:
        self._classes = classes

    def result(self, row: int, outputs: list[Tensor]) -> bool:
        return int(outputs[0].argmax()) == self._classes[row]

    def value(self, results: dict[int, Any]) -> float:
        return 100 * sum(results.values()) / len(results)


@torch.no_grad()
def first_outputs(samples: Samples, source: Source) -> tuple[Any, list[Tensor]]:
    batch = samples.read(samples.rows[:1])
    try:
        return batch, outputs_of(source.model, batch)
    except Exception as error:
        raise QuantizationError(
            f"The model fails on the data ({first_line(error)}). Check its size and channels."
        ) from error


def _detection(
    samples: Samples, source: Source, outputs: list[Tensor], labels: Path | None
) -> Task | None:
    size = source.preprocessing.size
    if size is None or (head := head_of(outputs, size)) is None:
        return None
    assert samples.root
    if (labels := labels or box_labels.beside(samples.root)) is None:
        return Detection(samples, source.preprocessing, head, None)
    if not holds_boxes(labels):
        raise QuantizationError(
            f"The model is a detector, and --labels {str(labels)!r} holds no boxes. Give a folder "
            "of YOLO's .txt files, or COCO's .json file."
        )
    read = box_labels.yolo_boxes if labels.is_dir() else box_labels.coco_boxes
    return Detection(samples, source.preprocessing, head, read(labels, samples.names))


def task_of(samples: Samples, source: Source, labels: Path | None) -> Task | None:
    """None for a classifier, and for a model whose task is unknown."""
    task: Task | None = None
    if is_seq2seq(source.model):
        library("jiwer", "hf")
        tokenizer = source.tokenizer or _tokenizer(source, is_needed=labels is not None)
        return None if tokenizer is None else Generation(samples, tokenizer, labels)
    if samples.kind in ("images", "speech") and samples.root:
        batch, outputs = first_outputs(samples, source)
        y = outputs[0] if outputs else torch.zeros(())
        if samples.kind == "speech" and type(source.model).__name__.endswith("ForCTC"):
            tokenizer = _tokenizer(source, is_needed=labels is not None)
            task = None if tokenizer is None else Transcription(samples, tokenizer, labels)
        elif samples.kind == "images" and y.dim() == 4 and torch.is_tensor(batch):
            given = holds_pictures(labels) and source.preprocessing.channels in y.shape[1::2]
            if given or (
                labels is None and y.shape[1] == batch.shape[1] and is_picture(y, [batch])
            ):
                task = Restoration(samples, source.preprocessing, labels)
        elif samples.kind == "images" and y.dim() == 3:
            task = _detection(samples, source, outputs, labels)
    if task is None and (holds_boxes(labels) or holds_pictures(labels)):
        wanted = "boxes" if holds_boxes(labels) else "pictures"
        raise QuantizationError(
            f"--labels {str(labels)!r} is taken for {wanted}, and the model does not make such "
            "from this data in a form that the command knows. docs/command-line.md lists them. "
            "For classes, give a CSV file."
        )
    return task


def _tokenizer(source: Source, is_needed: bool) -> Any:
    name = source.model.config.name_or_path  # type: ignore[union-attr]
    try:
        return library("transformers", "hf").AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, TypeError) as error:
        if not is_needed:  # only the report's samples are lost
            return None
        raise QuantizationError(
            f"The tokenizer of {name!r} cannot be loaded ({first_line(error)}), so its letters "
            "cannot be read. Put its files beside the model's."
        ) from error
