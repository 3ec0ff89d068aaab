"""What a command prints at its end, and its exit code."""

import dataclasses
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.analysis.verdict import Verdict
from bittrue.cli import notices
from bittrue.cli.folder import REPORT
from bittrue.cli.preprocessing_record import Record
from bittrue.model.curve import Curve
from bittrue.model.quantized_model import Improvement
from bittrue.reporting import text
from bittrue.terminal import table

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


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    record: Record
    files: dict[str, Path]  # by their roles
    improvements: tuple[Improvement, ...] = ()
    curve: Curve | None = None

    def tell(self, limits: Limits, as_json: bool) -> int:
        verdict, missed = self.verdict, limits.missed(self.verdict)
        if as_json:
            more = {"files": self.files, "missed": missed, "preprocessing": self.record.fields}
            done = {"improvements": self.improvements, "curve": self.curve}
            print_json(fields(verdict) | more | done)
        else:
            steps = text.improvement_rows(self.improvements, self.curve)
            about = *self.files.items(), ("preprocessing", self.record)
            print(table([*about, *text.verdict_rows(verdict), *steps]))
        for line in missed:
            print(line, file=sys.stderr)
        if not (verdict.exact or verdict.rounding_only):
            return MISMATCH
        # A limit that the user has set takes the place of the judge's own.
        is_poor = limits == Limits() and not verdict.quality.good
        return BELOW_LIMIT if missed or is_poor else OK


def warn_if_far(v: Verdict) -> None:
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


def fields(verdict: Verdict) -> dict[str, Any]:
    quality = vars(verdict.quality) | {"good": verdict.quality.good}
    return {k: v for k, v in vars(verdict).items() if k != "examples"} | {"quality": quality}


def print_json(record: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:
        return vars(value) if dataclasses.is_dataclass(value) else str(value)

    written = json.dumps(record | {"warnings": notices.so_far()}, default=plain)
    # JSON has no infinity, which stands for outputs of different shapes.
    print(json.dumps(json.loads(written, parse_constant=lambda _: None), indent=2))
