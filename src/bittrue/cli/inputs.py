"""A command's float model, and how samples are prepared for it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import bittrue as bt
from bittrue.capture.imported import Imported
from bittrue.capture.seq2seq import is_seq2seq
from bittrue.cli import camera, language, notices, speech
from bittrue.cli.data import Samples, load_samples
from bittrue.cli.images import Preprocessing
from bittrue.cli.models import Source
from bittrue.cli.preprocessing_record import Record
from bittrue.cli.recipe import Recipe
from bittrue.cli.scoring import Scoring, labelled, split
from bittrue.cli.tasks.box_labels import beside
from bittrue.cli.tasks.choice import holds_boxes, holds_pictures, task_of
from bittrue.cli.tasks.detection import Detection
from bittrue.model.batches import example_from

_MEASURED = 2000  # the samples among which the longest is sought


class Inputs:
    def __init__(self, source: Source, recipe: Recipe) -> None:
        self.source, self.recipe = source, recipe
        self._prepare_like(source.preprocessing)

    @property
    def is_paired(self) -> bool:
        """Whether the model is an encoder and a decoder, which get a file each."""
        return is_seq2seq(self.source.model)

    def take_encoder_unless_cached(self, target: bt.Target) -> None:
        """A decoder is of no use without a cache."""
        has_cache = target.abilities.per_token and target.transformers != "float"
        if self.is_paired and not (has_cache and self.recipe.transformers in (None, "per_token")):
            notices.warn(
                f"Only the model's encoder is quantized. Its decoder needs a cache, which the "
                f"target {target.name!r} does not have with these options."
            )
            self.take_encoder()

    def take_encoder(self) -> None:
        model: Any = self.source.model
        self.source = replace(self.source, model=model.get_encoder(), classes=(), hub_name="")

    def for_new_file(self, data: Path, evaluation: Path | None, labels: Path | None) -> bt.Target:
        """Prepare samples as suits the data and the target, which is returned."""
        target = bt.Target.load(self.recipe.target)
        self._suit(labels or self._boxes_beside(evaluation or data))
        if self.recipe.camera:
            target, self.source = camera.target_for_frames(target), camera.on_frames(self.source)
        self._fix_length(data)
        return target

    def parted(
        self, data: Path, evaluation: Path | None, labels: Path | None
    ) -> tuple[Samples, Scoring]:
        """The samples that calibrate, and those that score."""
        samples = self.samples(data)
        if evaluation is None:
            scored = language.SCORED if self._is_counted_in_tokens(samples) else None
            everything = labelled(samples, self.source, labels, "")
            calibration, scoring = split(everything, self.most(samples), scored)
        else:
            calibration = samples.spread(self.most(samples))
            what = "the calibration data" if evaluation.samefile(data) else "the evaluation data"
            scoring = labelled(self.samples(evaluation, "--eval-data"), self.source, labels, what)
        if self.recipe.camera and {calibration.kind, scoring.samples.kind} != {"images"}:
            raise bt.QuantizationError("--camera needs folders of images as its data. Give those.")
        return calibration, scoring

    def _prepare_like(self, base: Preprocessing) -> None:
        preprocessing = base.overridden(self.recipe.size, self.recipe.mean, self.recipe.std)
        if (box := self.recipe.letterbox) is not None:
            place: Any = "centre" if box is True else box or None
            preprocessing = replace(preprocessing, letterbox=place)
        preprocessing = replace(preprocessing, bgr=self.recipe.bgr or base.bgr)
        self.source = replace(self.source, preprocessing=preprocessing)

    def _boxes_beside(self, data: Path) -> Path | None:
        """Only for a detector: any other model may be calibrated on a detector's photographs."""
        found = beside(data)
        task = found and task_of(self.samples(data), self.source, None)
        return found if isinstance(task, Detection) else None

    def _suit(self, labels: Path | None) -> None:
        """A crop would lose labelled boxes, and scaling would blur what is to be restored."""
        own = self.source.preprocessing
        if holds_boxes(labels) and self.recipe.letterbox is None and own.keeps_aspect:
            own = replace(own, letterbox="centre")
        own = replace(own, own_size=own.size is None and holds_pictures(labels))
        self.source = replace(self.source, preprocessing=own)

    def follow_the_file(self, file: Path) -> None:
        """Prepare samples as they were prepared for the file, but for what the flags change."""
        if (record := Record.in_file(file)) is None:
            return
        self.source = replace(self.source, length=record.padded_to)
        if record.kind != "images":
            return
        stored = record.over(self.source.preprocessing)
        self._prepare_like(stored)
        own = self.source.preprocessing
        if stored.size and own.size != stored.size:
            raise bt.QuantizationError(
                f"{str(file)!r} takes images of {stored.size[0]}x{stored.size[1]}, and the size "
                f"{'x'.join(map(str, own.size or ()))} is given. Leave out --size, or quantize "
                "again for this one."
            )
        if record.camera and [*own.mean, *own.std] != [*stored.mean, *stored.std]:
            raise bt.QuantizationError(
                f"{str(file)!r} normalizes its frames itself. Leave out --mean and --std."
            )
        self.source = camera.on_frames(self.source) if record.camera else self.source
        for name in ("mean", "std"):
            given, made_for = getattr(own, name), getattr(stored, name)
            if not torch.allclose(torch.tensor(given), torch.tensor(made_for), 1e-3):
                notices.warn(
                    f"{str(file)!r} was calibrated with the {name} {list(made_for)}, and is run "
                    f"with {list(given)}. Leave out --{name} to use the file's own."
                )

    def samples(self, path: Path, flag: str = "--data") -> Samples:
        # Attention over 30 seconds of speech takes a gigabyte for each few recordings.
        # So do the logits of a few windows of text.
        large = self.source.extractor is not None or language.reads_running_text(self.source)
        few = large and "batch_size" not in self.recipe.model_fields_set
        size = 2 if few else self.recipe.batch_size
        if "batch_size" not in self.recipe.model_fields_set:
            size = self.source.batch_size or size
        size = 1 if self.source.preprocessing.own_size else size
        return load_samples(path, self.source, size, flag)

    def is_running_text(self, samples: Samples) -> bool:
        return samples.kind == "text" and language.reads_running_text(self.source)

    def _is_counted_in_tokens(self, samples: Samples) -> bool:
        return self.is_paired or self.is_running_text(samples)

    def most(self, samples: Samples) -> int:
        given = "samples" in self.recipe.model_fields_set or not self._is_counted_in_tokens(samples)
        return self.recipe.samples if given else language.CALIBRATED

    @property
    def _lengths_vary(self) -> bool:
        source = self.source
        heard = source.extractor is not None and not speech.has_one_length(source.extractor)
        return (heard or source.tokenizer is not None) and source.length is None

    def _fix_length(self, data: Path) -> None:
        """A target that takes one shape gets that of the longest sample."""
        fixes = self._lengths_vary and bt.Target.load(self.recipe.target).file.static_shapes
        if fixes and (samples := self.samples(data)).kind != "arrays":
            lengths = (next(iter(x.values())).shape[1] for x in samples.spread(_MEASURED))
            self.source = replace(self.source, length=max(lengths))

    def preprocessing(self, *data: Samples) -> Record:
        kinds = [samples.kind for samples in data]
        given = [
            key for key in ("size", "mean", "std", "letterbox", "bgr") if getattr(self.recipe, key)
        ]
        if "images" in kinds and self.source.preprocessing.guessed:
            raise bt.QuantizationError(
                "The model does not say how its images are normalized, and ranges that are "
                "calibrated on others would not fit your application's. Give --mean and --std: "
                "0 and 1 for pixels from 0 to 1, 0 and 0.00392157 for 0 to 255, or ImageNet's "
                "0.485,0.456,0.406 and 0.229,0.224,0.225."
            )
        if given and "images" not in kinds:
            notices.warn(
                f"The {given[0]} that is given applies to images only, so it is not used. Leave "
                "it out, or give a folder of images."
            )
        return Record.of(self.source, min(kinds, key=lambda kind: kind == "arrays"))

    def options(self, batch: Any) -> dict[str, Any]:
        options = self.recipe.prepare_options()
        if self._lengths_vary and not self.is_paired:
            example = example_from(self.source.model, batch)
            length = {1: torch.export.Dim("length")}
            options["dynamic_shapes"] = (
                dict.fromkeys(example, length) if isinstance(example, dict) else None
            )
        elif self.source.preprocessing.own_size and not isinstance(self.source.model, Imported):
            sides = {2: torch.export.Dim("height"), 3: torch.export.Dim("width")}
            options["dynamic_shapes"] = (sides,)
        return options

    def example(self, data: Path | None) -> Any:
        """One batch, which with no data is made up."""
        preprocessing, tokenizer = self.source.preprocessing, self.source.tokenizer
        if data is not None:
            batch = next(iter(self.samples(data)))
        elif tokenizer is not None:
            batch = dict(
                tokenizer(["An example.", "A longer example."], padding=True, return_tensors="pt")
            )
        elif (extractor := self.source.extractor) is not None:
            silence, rate = torch.zeros(2, 16_000).numpy(), extractor.sampling_rate
            batch = dict(extractor(list(silence), sampling_rate=rate, return_tensors="pt"))
        elif preprocessing.size is not None:
            rows = self.source.batch_size or 2
            batch = self.source.arrange(
                torch.zeros(rows, preprocessing.channels, *preprocessing.size)
            )
        else:
            raise bt.QuantizationError(
                "The model does not give its input's shape. Give --size or --data."
            )
        return batch
