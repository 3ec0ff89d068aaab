"""What the commands do, once their arguments are read."""

import dataclasses
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import bittrue as bt
from bittrue.analysis.diagnosis import Analysis, diagnose
from bittrue.analysis.verdict import Verdict, judge_file
from bittrue.backends import FORMATS
from bittrue.capture.imported import Imported
from bittrue.cli import camera, folder, language, notices, speech
from bittrue.cli.data import Samples, load_samples
from bittrue.cli.folder import CHECKPOINT, GENERATION, REPORT, model_in
from bittrue.cli.images import Preprocessing
from bittrue.cli.models import load_model
from bittrue.cli.preprocessing_record import KEY, Record
from bittrue.cli.recipe import Recipe
from bittrue.cli.scoring import Scoring, labelled, split
from bittrue.cli.tasks.base import Tally
from bittrue.cli.tasks.box_labels import beside
from bittrue.cli.tasks.choice import holds_boxes, holds_pictures, task_of
from bittrue.cli.tasks.detection import Detection
from bittrue.errors import WriteError, printable
from bittrue.exporting.formats import device_batch, device_ends, export_graph
from bittrue.files import all_or_nothing, identities
from bittrue.files.staging import Writes
from bittrue.methods.budget import BudgetError
from bittrue.methods.samples import collect
from bittrue.model.batches import example_from
from bittrue.model.quantized_model import Improvement
from bittrue.model.sources import source_files
from bittrue.model.storage.checkpoint import target_of, write_checkpoint
from bittrue.reporting import text
from bittrue.terminal import table

OK, MISMATCH, BAD_INPUT, BELOW_LIMIT = range(4)
_MEASURED = 2000  # the samples among which the longest is sought


@dataclass(frozen=True)
class Limits:
    """In dB, percent and points."""

    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_drop: float | None = None

    def missed(self, v: Verdict) -> list[str]:
        agreement = None if v.agreement is None else 100 * v.agreement
        drop = None if v.accuracy is None else 100 * ((v.float_accuracy or 0) - v.accuracy)
        lost = None if agreement is None else 100 - agreement
        drop = v.metric.drop if v.metric else lost if drop is None else drop
        missed = []
        for flag, limit, value, sign in (
            ("--min-sqnr", self.min_sqnr, v.sqnr, 1),
            ("--min-agreement", self.min_agreement, agreement, 1),
            ("--max-drop", self.max_drop, drop, -1),
        ):
            if limit is not None and value is None:
                missed.append(f"{flag} cannot be checked: it needs class scores, or labels.")
            elif limit is not None and value is not None and not sign * (value - limit) >= -1e-9:
                missed.append(f"{flag} {limit:g} is missed: the file has {value:.2f}.")
        return missed


class Job:
    def __init__(
        self, model: str, weights: Path | None, recipe: Recipe, out: Path, as_json: bool
    ) -> None:
        self.source = load_model(model, weights)
        self._inputs = source_files(self.source.model) | identities(filter(None, [weights]))
        self.recipe, self.out, self.as_json = recipe, out, as_json
        self._prepare_like(self.source.preprocessing)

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
        task = found and task_of(self._samples(data), self.source, None)
        return found if isinstance(task, Detection) else None

    def _suit(self, labels: Path | None) -> None:
        """A crop would lose labelled boxes, and scaling would blur what is to be restored."""
        own = self.source.preprocessing
        if holds_boxes(labels) and self.recipe.letterbox is None and own.keeps_aspect:
            own = replace(own, letterbox="centre")
        own = replace(own, own_size=own.size is None and holds_pictures(labels))
        self.source = replace(self.source, preprocessing=own)

    def _follow_the_file(self, file: Path) -> None:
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

    def _samples(self, path: Path, flag: str = "--data") -> Samples:
        # Attention over 30 seconds of speech takes a gigabyte for each few recordings.
        # So do the logits of a few windows of text.
        large = self.source.extractor is not None or language.reads_running_text(self.source)
        few = large and "batch_size" not in self.recipe.model_fields_set
        size = 2 if few else self.recipe.batch_size
        if "batch_size" not in self.recipe.model_fields_set:
            size = self.source.batch_size or size
        size = 1 if self.source.preprocessing.own_size else size
        return load_samples(path, self.source, size, flag)

    def _is_running_text(self, samples: Samples) -> bool:
        return samples.kind == "text" and language.reads_running_text(self.source)

    def _most(self, samples: Samples) -> int:
        given = "samples" in self.recipe.model_fields_set or not self._is_running_text(samples)
        return self.recipe.samples if given else language.CALIBRATED

    @property
    def _lengths_vary(self) -> bool:
        source = self.source
        heard = source.extractor is not None and not speech.has_one_length(source.extractor)
        return (heard or source.tokenizer is not None) and source.length is None

    def _fix_length(self, data: Path) -> None:
        """A target that takes one shape gets that of the longest sample."""
        fixes = self._lengths_vary and bt.Target.load(self.recipe.target).file.static_shapes
        if fixes and (samples := self._samples(data)).kind != "arrays":
            lengths = (next(iter(x.values())).shape[1] for x in samples.spread(_MEASURED))
            self.source = replace(self.source, length=max(lengths))

    def _preprocessing(self, *data: Samples) -> Record:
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

    def _options(self, batch: Any) -> dict[str, Any]:
        options = self.recipe.prepare_options()
        if self._lengths_vary:
            example = example_from(self.source.model, batch)
            length = {1: torch.export.Dim("length")}
            options["dynamic_shapes"] = (
                dict.fromkeys(example, length) if isinstance(example, dict) else None
            )
        elif self.source.preprocessing.own_size and not isinstance(self.source.model, Imported):
            sides = {2: torch.export.Dim("height"), 3: torch.export.Dim("width")}
            options["dynamic_shapes"] = (sides,)
        return options

    def quantize(
        self, data: Path, evaluation: Path | None, labels: Path | None, limits: Limits
    ) -> int:
        target = bt.Target.load(self.recipe.target)
        with folder.replacing(self.out, target, self._inputs) as writes:
            qmodel, scoring, record = self._quantized(
                target, data, evaluation, labels, limits.max_drop
            )
            files = self._write(qmodel, record, writes)
            verdict = self._verdict(qmodel, writes.waiting[files["model"]], scoring)
            self._report(qmodel, scoring, verdict, 16, record, files)
        return self._finish(verdict, limits, record, files, qmodel.improvements)

    def _quantized(
        self,
        target: bt.Target,
        data: Path,
        evaluation: Path | None,
        labels: Path | None,
        max_drop: float | None,
    ) -> tuple[bt.QuantizedModel, Scoring, Record]:
        self._suit(labels or self._boxes_beside(evaluation or data))
        if self.recipe.camera:
            target, self.source = camera.target_for_frames(target), camera.on_frames(self.source)
        self._fix_length(data)
        if evaluation is None:
            everything = labelled(self._samples(data), self.source, labels, "")
            scored = language.SCORED if self._is_running_text(everything.samples) else None
            calibration, scoring = split(everything, self._most(everything.samples), scored)
        else:
            calibration = (samples := self._samples(data)).spread(self._most(samples))
            what = "the calibration data" if evaluation.samefile(data) else "the evaluation data"
            scoring = labelled(self._samples(evaluation, "--eval-data"), self.source, labels, what)
        options = self._options(next(iter(calibration))) | self.recipe.model_dump(
            include={"effort", "method"}
        )
        record = self._preprocessing(calibration, scoring.samples)
        if self.recipe.camera and {calibration.kind, scoring.samples.kind} != {"images"}:
            raise bt.QuantizationError("--camera needs folders of images as its data. Give those.")
        options["target"] = target
        if max_drop is not None:
            options |= {"max_drop": max_drop, "metric": scoring.metric}
            steered = ", which --max-drop has steered by" * bool(scoring.metric)
            scoring = replace(scoring, what=scoring.what + steered)
        try:
            return bt.quantize(self.source.model, calibration, **options), scoring, record
        except BudgetError as error:  # it is written all the same, and the exit code tells
            return error.nearest, scoring, record

    def _write(self, qmodel: bt.QuantizedModel, record: Record, writes: Writes) -> dict[str, Path]:
        """All but the report. Returns the files by their roles."""
        files = {"model": (file := model_in(self.out, qmodel.target))}
        details = device_ends(qmodel)
        details |= {"channels_last": True} if record.camera else {}
        details["metadata"] = {KEY: json.dumps(record.fields)}
        details["c_source"] = folder.writes_c(qmodel.target)
        written = export_graph(qmodel, file, device_batch(qmodel), **details)
        written += _xmodel(qmodel, file.with_suffix(".xmodel"))
        files |= {_role(other): other for other in written if other != file}
        clients = qmodel, self.source, self.out / GENERATION, details["metadata"]
        files |= {found.name: found for found in language.client_folder(*clients)}
        write_checkpoint(qmodel, self.out / CHECKPOINT, folder.record_of(self.out, writes))
        return files | {"checkpoint": self.out / CHECKPOINT, "report": self.out / REPORT}

    def verify(self, data: Path, labels: Path | None, limits: Limits) -> int:
        qmodel = self._load()
        scoring = labelled(self._samples(data), self.source, labels, "the given data")
        record = self._preprocessing(scoring.samples)
        file = model_in(self.out, qmodel.target)
        return self._finish(self._verdict(qmodel, file, scoring), limits, record, {"model": file})

    def analyze(self, data: Path, labels: Path | None) -> int:
        qmodel = self._load()
        samples = self._samples(data)
        scoring = labelled(
            samples.spread(self._most(samples)), self.source, labels, "the given data"
        )
        record, files = self._preprocessing(scoring.samples), {"report": self.out / REPORT}
        with all_or_nothing(self._inputs, self.out) as writes:
            writes.supersede(folder.unsealed_report(self.out))
            writes.rights.check(files["report"])
            verdict = self._verdict(qmodel, model_in(self.out, qmodel.target), scoring)
            result = self._report(qmodel, scoring, verdict, 32, record, files)
        if self.as_json:
            layers = [
                {k: v for k, v in vars(layer).items() if k != "profile"} for layer in result.layers
            ]
            more = {"files": files, "layers": layers, "overrides": result.overrides}
            _print_json(
                _fields(verdict) | {"trial": result.trial} | more | {"preprocessing": record.fields}
            )
        else:
            print(f"{result}\n\nReport: {printable(self.out / REPORT)}")
        return OK

    def inspect(self, data: Path | None) -> int:
        preprocessing, tokenizer = self.source.preprocessing, self.source.tokenizer
        if data is not None:
            batch = next(iter(self._samples(data)))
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
        model = self.source.model
        result = bt.inspect(model, example_from(model, batch), **self._options(batch))
        _print_json(dataclasses.asdict(result)) if self.as_json else print(result)
        return OK

    def _load(self) -> bt.QuantizedModel:
        if not (self.out / CHECKPOINT).is_file():
            raise bt.QuantizationError(
                f"-o {str(self.out)!r} has no {CHECKPOINT}. Give the folder that bittrue quantize "
                "wrote."
            )
        self._follow_the_file(model_in(self.out, target_of(self.out / CHECKPOINT)))
        return bt.load(self.out / CHECKPOINT, self.source.model)

    def _verdict(self, qmodel: bt.QuantizedModel, file: Path, scoring: Scoring) -> Verdict:
        labels, runtime = scoring.labels, self.recipe.runtime
        tally = Tally(scoring.task, scoring.samples) if scoring.task else None
        verdict = judge_file(qmodel, file, scoring.samples, scoring.what, labels, runtime, tally)
        if tally:
            verdict = replace(verdict, metric=tally.score, examples=tuple(tally.examples))
        _warn_if_far(verdict)
        if self._is_running_text(scoring.samples):
            verdict = replace(verdict, continuations=language.continuations(qmodel, self.source))
        if labels is None or verdict.float_accuracy is None:
            return verdict
        guess = 1 / int(qmodel.simulation.graph[qmodel.simulation.graph.outputs[0]].example[1])
        if verdict.float_accuracy > min(2 * guess + 0.02, guess + 0.1):
            return verdict
        notices.warn(
            f"The float model scores {verdict.float_accuracy:.1%}, about what guessing does, so "
            "the labels, the weights or the preprocessing do not match. No accuracy is given."
        )
        return replace(verdict, accuracy=None, float_accuracy=None)

    def _report(
        self,
        qmodel: bt.QuantizedModel,
        scoring: Scoring,
        verdict: Verdict,
        rows: int,
        record: Record,
        files: dict[str, Path],
    ) -> Analysis:
        result = diagnose(qmodel, collect(qmodel, scoring.samples.spread(rows), None), verdict)
        names = ", ".join(file.name for file in files.values())
        about = ("preprocessing", str(record)), ("files", names)
        result = replace(result, about=about, warnings=tuple(notices.so_far()))
        result.to_html(self.out / REPORT)
        return result

    def _finish(
        self,
        verdict: Verdict,
        limits: Limits,
        record: Record,
        files: dict[str, Path],
        steps: tuple[Improvement, ...] = (),
    ) -> int:
        missed = limits.missed(verdict)
        if self.as_json:
            more = {"files": files, "missed": missed, "preprocessing": record.fields}
            _print_json(_fields(verdict) | more | {"improvements": steps})
        else:
            print(
                table(
                    [
                        *files.items(),
                        ("preprocessing", record),
                        *text.verdict_rows(verdict),
                        *text.improvement_rows(steps),
                    ]
                )
            )
        for line in missed:
            print(line, file=sys.stderr)
        if not (verdict.exact or verdict.rounding_only):
            return MISMATCH
        # A limit that the user has set takes the place of the judge's own.
        is_poor = limits == Limits() and not verdict.quality.good
        return BELOW_LIMIT if missed or is_poor else OK


def _xmodel(qmodel: bt.QuantizedModel, file: Path) -> list[Path]:
    """A DPU's other hand-off. The ONNX file stands without it."""
    try:
        if FORMATS[file.suffix].suits(qmodel.target):
            return [bt.export(qmodel, file)]
    except WriteError:
        raise
    except bt.QuantizationError as error:
        notices.warn(str(error))
    return []


def _role(side_file: Path) -> str:
    return side_file.name.removesuffix(".json").rpartition(".")[2]


def _warn_if_far(v: Verdict) -> None:
    """Being exact only says that the file is the quantized model, not that this is any good."""
    if v.quality.good:
        return
    cure = "Check that the calibration data and its preprocessing are like the real input"
    problem = v.quality.problem
    if v.perplexity is not None:
        problem = f"its perplexity is {v.perplexity:.4g} against {v.float_perplexity:.4g}"
        cure = "Give more bits or --block-size 32"
    notices.warn(
        f"The file is far from the float model: {problem}. {cure}, and see {REPORT} for the "
        "layers that do the harm."
    )


def _fields(verdict: Verdict) -> dict[str, Any]:
    quality = vars(verdict.quality) | {"good": verdict.quality.good}
    return {k: v for k, v in vars(verdict).items() if k != "examples"} | {"quality": quality}


def _print_json(record: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:
        return vars(value) if dataclasses.is_dataclass(value) else str(value)

    written = json.dumps(record | {"warnings": notices.so_far()}, default=plain)
    # JSON has no infinity, which stands for outputs of different shapes.
    print(json.dumps(json.loads(written, parse_constant=lambda _: None), indent=2))
