"""Running a benchmark's cases, and storing its table with the commit and the CPU."""

import json
import multiprocessing
import os
import re
import subprocess
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(__file__).with_name("results")


@cache
def commit():
    """The last one that changed the package."""
    source = Path(find_spec("bittrue").origin).parent

    def git(*arguments):
        return subprocess.check_output(["git", *arguments, "."], cwd=source, text=True).strip()

    return git("log", "-1", "--format=%h") + "+changes" * bool(git("status", "--porcelain"))


def cpu():
    about = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", about)
    parts = {"avx2": "AVX2", "avx512f": "AVX-512", "vnni": "VNNI", "amx_int8": "AMX"}
    found = [label for flag, label in parts.items() if flag in about]
    found += ["no VNNI"] * (found != [] and "vnni" not in about)
    return f"{name[1] if name else os.uname().machine} ({', '.join(found)})"


def record(name, rows):
    versions = {package: version(package).split("+")[0] for package in ("torch", "onnxruntime")}
    result = {"commit": commit(), "cpu": cpu(), "versions": versions, "rows": rows}
    (FOLDER / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n", "utf-8")


@dataclass(frozen=True)
class Run:
    data: Path
    out: Path
    jobs: int
    cases: list[str] | None

    def folder(self, *names):
        """For files that last as long as the package's commit."""
        (folder := self.out.joinpath(commit(), *names)).mkdir(parents=True, exist_ok=True)
        return folder

    def each(self, function, cases, threads=1, alone=False):
        """By case, `function(run, case)` from a fresh process. A finished case is not run again."""
        cases = [case for case in cases if not self.cases or case.split()[0] in self.cases]
        jobs = [(self, function, case, threads) for case in cases]
        context = multiprocessing.get_context("spawn")
        count = 1 if alone or threads > 1 else self.jobs
        with ProcessPoolExecutor(count, context, max_tasks_per_child=1) as pool:
            return dict(zip(cases, pool.map(_finished, jobs), strict=True))


def _finished(job):
    import torch

    run, function, case, threads = job
    file = run.folder(f"{function.__module__}.{function.__name__}") / f"{case}.json"
    if not file.exists():
        warnings.simplefilter("ignore")
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        file.write_text(json.dumps(function(run, case)))
    return json.loads(file.read_text())
