"""Runs benchmarks, stores their tables in results/, and makes docs/benchmarks.md from those."""

import argparse
import importlib
from pathlib import Path

from benchmarks import page
from benchmarks.results import Run, record

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("data", type=Path, help="the folder of data, which that page describes")
parser.add_argument("names", nargs="*", help=f"from: {', '.join(page.NAMES)}. None makes the page")
parser.add_argument("--cases", nargs="+", help="print only these cases, and store nothing")
parser.add_argument("--jobs", type=int, default=1, help="cases to run at once, where none is timed")
parser.add_argument("--out", type=Path, default=Path("out/benchmarks"), help="for finished cases")

if __name__ == "__main__":
    given = parser.parse_args()
    if unknown := set(given.names) - set(page.NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    run = Run(given.data, given.out, given.jobs, given.cases)
    for name in given.names:
        rows = list(importlib.import_module(f"benchmarks.{name}").rows(run))
        print(page.table(rows), flush=True)
        if not given.cases:
            record(name, rows)
    page.FILE.write_text(page.page(), "utf-8")
