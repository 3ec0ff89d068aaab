"""What the commands do, once their arguments are read."""

import dataclasses
import json
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import bittrue as bt
from bittrue.algorithms.samples import collect
from bittrue.analysis.diagnosis import Analysis, diagnose
from bittrue.analysis.verdict import Verdict, device_batch, judge_file
from bittrue.cli.data import Samples, load_samples
from bittrue.cli.models import load_model
from bittrue.cli.recipe import Recipe
from bittrue.cli.scoring import Scoring, labelled, split
from bittrue.reporting import text
from bittrue.simulation.batches import example_from
from bittrue.terminal import printable, table

MODEL, CHECKPOINT, REPORT = "model.onnx", "checkpoint.safetensors", "report.html"
OK, MISMATCH, BAD_INPUT, BELOW_LIMIT = range(4)


@dataclass(frozen=True)
class Limits:
    """In dB, percent and points."""

    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_drop: float | None = None

    def missed(self, v: Verdict) -> list[str]:
        agreement = None if v.agreement is None else 100 * v.agreement
        drop = None if v.accuracy is None else 100 * ((v.float_accuracy or 0) - v.accuracy)
        missed = []
        for flag, limit, value, sign in (
            ("--min-sqnr", self.min_sqnr, v.sqnr, 1),
            ("--min-agreement", self.min_agreement, agreement, 1),
            ("--max-drop", self.max_drop, drop, -1),
        ):
            if limit is not None and value is None:
                missed.append(
                    f"{flag} cannot be checked: it needs class scores, and a drop needs labels."
                )
            elif limit is not None and value is not None and not sign * (value - limit) >= -1e-9:
                missed.append(f"{flag} {limit:g} is missed: the file has {value:.2f}.")
        return missed


class Job:
    def __init__(
        self, model: str, weights: Path | None, recipe: Recipe, out: Path, as_json: bool
    ) -> None:
        if out.exists() and not out.is_dir():
            raise bt.QuantizationError(f"-o {str(out)!r} is a file. Give a folder for {MODEL}.")
        source = load_model(model, weights)
        preprocessing = source.preprocessing.overridden(recipe.size, recipe.mean, recipe.std)
        self.source = replace(source, preprocessing=preprocessing)
        self.recipe, self.out, self.as_json = recipe, out, as_json

    def _samples(self, path: Path, flag: str = "--data") -> Samples:
        return load_samples(path, self.source, self.recipe.batch_size, flag)

    def _options(self, batch: Any) -> dict[str, Any]:
        options = self.recipe.prepare_options()
        if self.source.tokenizer is not None:
            example = example_from(self.source.model, batch)
            length = {1: torch.export.Dim("length")}
            options["dynamic_shapes"] = (
                dict.fromkeys(example, length) if isinstance(example, dict) else None
            )
        return options

    def quantize(
        self, data: Path, evaluation: Path | None, labels: Path | None, limits: Limits
    ) -> int:
        if evaluation is None:
            everything = labelled(self._samples(data), self.source, labels, "")
            calibration, scoring = split(everything, self.recipe.samples)
        else:
            calibration = self._samples(data).spread(self.recipe.samples)
            what = "the calibration data" if evaluation.samefile(data) else "the evaluation data"
            scoring = labelled(self._samples(evaluation, "--eval-data"), self.source, labels, what)
        options = self._options(next(iter(calibration))) | self.recipe.model_dump(
            include={"effort", "method"}
        )
        qmodel = bt.quantize(self.source.model, calibration, **options)
        bt.export(qmodel, self.out / MODEL, batch_size=device_batch(qmodel))
        bt.save(qmodel, self.out / CHECKPOINT)
        verdict = self._verdict(qmodel, scoring)
        self._report(qmodel, scoring, verdict, 16)
        return self._finish(
            verdict, limits, {"model": MODEL, "checkpoint": CHECKPOINT, "report": REPORT}
        )

    def verify(self, data: Path, labels: Path | None, limits: Limits) -> int:
        scoring = labelled(self._samples(data), self.source, labels, "the given data")
        return self._finish(self._verdict(self._load(), scoring), limits, {"model": MODEL})

    def analyze(self, data: Path, labels: Path | None) -> int:
        qmodel = self._load()
        scoring = labelled(
            self._samples(data).spread(self.recipe.samples), self.source, labels, "the given data"
        )
        result = self._report(qmodel, scoring, self._verdict(qmodel, scoring), 32)
        if self.as_json:
            layers = [
                {k: v for k, v in vars(layer).items() if k != "profile"} for layer in result.layers
            ]
            files = {"report": str(self.out / REPORT)}
            _print_json(
                vars(result.verdict)
                | {"files": files, "layers": layers, "overrides": result.overrides}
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
        elif preprocessing.size is not None:
            batch = torch.zeros(2, preprocessing.channels, *preprocessing.size)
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
        return bt.load(self.out / CHECKPOINT, self.source.model)

    def _verdict(self, qmodel: bt.QuantizedModel, scoring: Scoring) -> Verdict:
        labels = scoring.labels
        verdict = judge_file(
            qmodel, self.out / MODEL, scoring.samples, scoring.what, labels, self.recipe.runtime
        )
        if labels is None or verdict.float_accuracy is None:
            return verdict
        guess = 1 / int(qmodel._graph[qmodel._graph.outputs[0]].example[1])
        if verdict.float_accuracy > min(2 * guess + 0.02, guess + 0.1):
            return verdict
        warnings.warn(
            f"The float model scores {verdict.float_accuracy:.1%}, about what guessing does, so "
            "the labels, the weights or the preprocessing do not match. No accuracy is given.",
            bt.QuantizationWarning,
            stacklevel=1,
        )
        return replace(verdict, accuracy=None, float_accuracy=None)

    def _report(
        self, qmodel: bt.QuantizedModel, scoring: Scoring, verdict: Verdict, rows: int
    ) -> Analysis:
        result = diagnose(qmodel, collect(qmodel, scoring.samples.spread(rows), None), verdict)
        result.to_html(self.out / REPORT)
        return result

    def _finish(self, verdict: Verdict, limits: Limits, names: dict[str, str]) -> int:
        files, missed = (
            {key: str(self.out / name) for key, name in names.items()},
            limits.missed(verdict),
        )
        if self.as_json:
            _print_json(vars(verdict) | {"files": files, "missed": missed})
        else:
            print(table([*files.items(), *text.verdict_rows(verdict)]))
        for line in missed:
            print(line, file=sys.stderr)
        if not (verdict.exact or verdict.rounding_only):
            return MISMATCH
        return BELOW_LIMIT if missed else OK


def _print_json(record: dict[str, Any]) -> None:
    # JSON has no infinity, which stands for outputs of different shapes.
    print(json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None), indent=2))
