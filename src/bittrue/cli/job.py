"""What the commands do, once their arguments are read."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import bittrue as bt
from bittrue.analysis.diagnosis import Analysis, diagnose
from bittrue.analysis.verdict import Verdict, judge_file
from bittrue.backends import FORMATS
from bittrue.backends.protocol import DECODER, ENCODER
from bittrue.cli import clients, finetuning, folder, language, notices
from bittrue.cli.data import Samples
from bittrue.cli.folder import CHECKPOINT, GENERATION, REPORT, model_in
from bittrue.cli.hugging_face import without_cache
from bittrue.cli.inputs import Inputs
from bittrue.cli.models import load_model
from bittrue.cli.outcome import OK, Limits, Outcome, fields, print_json, warn_if_far
from bittrue.cli.preprocessing_record import KEY, Record
from bittrue.cli.recipe import Recipe
from bittrue.cli.scoring import Scoring, labelled
from bittrue.cli.tasks.base import Tally
from bittrue.cli.tasks.generation import Generation
from bittrue.errors import WriteError, printable
from bittrue.exporting.formats import device_batch, device_ends, export_graph
from bittrue.exporting.seq2seq import export_pair
from bittrue.files import all_or_nothing, identities
from bittrue.files.staging import Writes
from bittrue.methods.budget import BudgetError, UncountedBudget
from bittrue.methods.samples import collect
from bittrue.model.batches import example_from
from bittrue.model.sources import source_files
from bittrue.model.storage.checkpoint import header_of, target_of, write_checkpoint
from bittrue.terminal import stage


class Job:
    def __init__(
        self, model: str, weights: Path | None, recipe: Recipe, out: Path, as_json: bool
    ) -> None:
        self.inputs = Inputs(source := load_model(model, weights), recipe)
        self._read = source_files(source.model) | identities(filter(None, [weights]))
        self.recipe, self.out, self.as_json = recipe, out, as_json
        self._is_whole = True  # unless an earlier release quantized a text model's two parts as one

    def quantize(
        self, data: Path, evaluation: Path | None, labels: Path | None, limits: Limits
    ) -> int:
        self.inputs.take_encoder_unless_cached(target := bt.Target.load(self.recipe.target))
        with self._replacing(target) as writes:
            target = self.inputs.for_new_file(data, evaluation, labels)
            calibration, scoring = self.inputs.parted(data, evaluation, labels)
            record = self.inputs.preprocessing(calibration, scoring.samples)
            budget: dict[str, Any] = {}
            if limits.max_drop is not None:
                budget = {"max_drop": limits.max_drop, "metric": scoring.metric}
                steered = ", which --max-drop has steered by" * bool(scoring.metric)
                scoring = replace(scoring, what=scoring.what + steered)
            qmodel = self._quantized(target, calibration, budget)
            outcome = self._hand_over(qmodel, scoring, record, writes)
        return outcome.tell(limits, self.as_json)

    def finetune(
        self,
        data: Path,
        evaluation: Path | None,
        labels: Path | None,
        limits: Limits,
        request: finetuning.Request,
    ) -> int:
        """Of what `quantize` wrote into the folder, or else of a model that is quantized first."""
        progress = finetuning.Progress(self.out, self.recipe, request.resume)
        if progress.base:
            target = self._follow(progress.base)
        else:
            self.inputs.take_encoder_unless_cached(bt.Target.load(self.recipe.target))
            target = self.inputs.for_new_file(data, evaluation, labels)
        folder.check_room(self._file(target), target, self._read)
        calibration, scoring = self.inputs.parted(data, evaluation, labels)
        record = self.inputs.preprocessing(calibration, scoring.samples)
        training, scoring = finetuning.parted(calibration, scoring, data, evaluation)
        teacher = load_model(request.teacher, None).model if request.teacher else None
        qmodel = progress.model(self.inputs.source.model, record)
        qmodel = qmodel or self._quantized(target, calibration, {})
        progress.train(qmodel, training, request, teacher)
        with self._replacing(qmodel.target) as writes:
            outcome = self._hand_over(qmodel, scoring, record, writes)
        return outcome.tell(limits, self.as_json)

    def _file(self, target: bt.Target) -> Path:
        return model_in(self.out, target, self.inputs.is_paired and self._is_whole)

    @contextmanager
    def _replacing(self, target: bt.Target) -> Iterator[Writes]:
        with folder.replacing(self._file(target), target, self._read) as writes:
            yield writes
        graphs = [file for file in writes.waiting if ".onnx" in file.suffixes]
        cached = [file for file in graphs if file.parent != self.out]
        linked = (cached or graphs) * bool(self.inputs.source.hub_name)
        clients.link_for_browsers(self.out, linked)

    def _follow(self, checkpoint: Path) -> bt.Target:
        """Take the model and prepare its samples as the checkpoint's run did."""
        header, target = header_of(checkpoint), target_of(checkpoint)
        if self.inputs.is_paired and not any("decoder" in name for name in header.operations):
            self.inputs.take_encoder()
        self._is_whole = header.options.seq2seq
        if self.inputs.is_paired and not self._is_whole:
            without_cache(self.inputs.source.model)
        self.inputs.follow_the_file(self._file(target))
        return target

    def _quantized(
        self, target: bt.Target, calibration: Samples, budget: dict[str, Any]
    ) -> bt.QuantizedModel:
        options: dict[str, Any] = self.inputs.options(next(iter(calibration))) | budget
        options |= self.recipe.model_dump(include={"effort", "method", "max_flash", "max_ram"})
        options["target"] = target
        try:
            return bt.quantize(self.inputs.source.model, calibration, **options)
        except BudgetError as error:  # it is written all the same, and the exit code tells
            return error.nearest
        except UncountedBudget:
            return self._quantized(target, calibration, {})

    def _hand_over(
        self, qmodel: bt.QuantizedModel, scoring: Scoring, record: Record, writes: Writes
    ) -> Outcome:
        with stage("Writing the files"):
            files = self._write(qmodel, record, writes)
        verdict = self._verdict(qmodel, writes.waiting[files["model"]], scoring)
        self._report(qmodel, scoring, verdict, 16, record, files)
        return Outcome(verdict, record, files, qmodel.improvements, qmodel.curve)

    def _write(self, qmodel: bt.QuantizedModel, record: Record, writes: Writes) -> dict[str, Path]:
        """All but the report. Returns the files by their roles."""
        files = {"model": (file := self._file(qmodel.target))}
        metadata = {KEY: json.dumps(record.fields)}
        if file.name == DECODER:
            source = self.inputs.source
            export_pair(qmodel, self.out, source.tokenizer or source.extractor, True, metadata)
            files = {"encoder": file.with_name(ENCODER)} | files
        else:
            files |= self._write_graph(qmodel, file, record, metadata)
        write_checkpoint(qmodel, self.out / CHECKPOINT, folder.record_of(self.out, writes))
        return files | {"checkpoint": self.out / CHECKPOINT, "report": self.out / REPORT}

    def _write_graph(
        self, qmodel: bt.QuantizedModel, file: Path, record: Record, metadata: dict[str, str]
    ) -> dict[str, Path]:
        details: dict[str, Any] = device_ends(qmodel) | {"metadata": metadata}
        details |= {"channels_last": True} if record.camera else {}
        details["c_source"] = folder.writes_c(qmodel.target)
        written = export_graph(qmodel, file, device_batch(qmodel), **details)
        written += _xmodel(qmodel, file.with_suffix(".xmodel"))
        clients.write_beside(source := self.inputs.source, self.out)
        cached = language.client_folder(qmodel, source, self.out / GENERATION, metadata)
        files = {_role(other): other for other in written if other != file}
        return files | {found.name: found for found in cached}

    def verify(self, data: Path, labels: Path | None, limits: Limits) -> int:
        qmodel, samples = self._load(), self.inputs.samples(data)
        scoring = labelled(samples, self.inputs.source, labels, "the given data")
        record, file = self.inputs.preprocessing(samples), self._file(qmodel.target)
        verdict = self._verdict(qmodel, file, scoring)
        return Outcome(verdict, record, {"model": file}).tell(limits, self.as_json)

    def analyze(self, data: Path, labels: Path | None) -> int:
        qmodel = self._load()
        samples = self.inputs.samples(data)
        scoring = labelled(
            samples.spread(self.inputs.most(samples)), self.inputs.source, labels, "the given data"
        )
        record, files = self.inputs.preprocessing(scoring.samples), {"report": self.out / REPORT}
        with all_or_nothing(self._read, self.out) as writes:
            writes.supersede(folder.unsealed_report(self.out))
            writes.rights.check(files["report"])
            verdict = self._verdict(qmodel, self._file(qmodel.target), scoring)
            result = self._report(qmodel, scoring, verdict, 32, record, files)
        if self.as_json:
            layers = [
                {k: v for k, v in vars(layer).items() if k != "profile"} for layer in result.layers
            ]
            more = {"files": files, "layers": layers, "overrides": result.overrides}
            print_json(
                fields(verdict) | {"trial": result.trial} | more | {"preprocessing": record.fields}
            )
        else:
            print(f"{result}\n\nReport: {printable(self.out / REPORT)}")
        return OK

    def inspect(self, data: Path | None) -> int:
        model, batch = self.inputs.source.model, self.inputs.example(data)
        result = bt.inspect(model, example_from(model, batch), **self.inputs.options(batch))
        print_json(dataclasses.asdict(result)) if self.as_json else print(result)
        return OK

    def _load(self) -> bt.QuantizedModel:
        if not (self.out / CHECKPOINT).is_file():
            raise bt.QuantizationError(
                f"-o {str(self.out)!r} has no {CHECKPOINT}. Give the folder that bittrue quantize "
                "wrote."
            )
        self._follow(self.out / CHECKPOINT)
        return bt.load(self.out / CHECKPOINT, self.inputs.source.model)

    def _verdict(self, qmodel: bt.QuantizedModel, file: Path, scoring: Scoring) -> Verdict:
        labels, runtime = scoring.labels, self.recipe.runtime
        task, writes_text = scoring.task, isinstance(scoring.task, Generation)
        tally = Tally(task, scoring.samples) if task and not writes_text else None
        verdict = judge_file(qmodel, file, scoring.samples, scoring.what, labels, runtime, tally)
        if tally:
            verdict = replace(verdict, metric=tally.score, examples=tuple(tally.examples))
        elif isinstance(task, Generation) and file.name == DECODER:
            metric, examples = task.compared(scoring.samples, self.inputs.source.model, file)
            verdict = replace(verdict, metric=metric, examples=examples)
        warn_if_far(verdict)
        if self.inputs.is_running_text(scoring.samples):
            verdict = replace(
                verdict, continuations=language.continuations(qmodel, self.inputs.source)
            )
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
