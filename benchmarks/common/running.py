"""Sessions, clocks and intervals. It imports no PyTorch, which would count as a file's memory."""

import re
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort


def session(path, threads=1, unsigned=False):
    """`unsigned` has the runtime mend signed weights, which can saturate on x86 without VNNI."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if unsigned and "vnni" not in Path("/proc/cpuinfo").read_text():  # with VNNI it only costs time
        options.add_session_config_entry("session.x64quantprecision", "1")
    return ort.InferenceSession(path, options)


def feed(opened, batch):
    names = [x.name for x in opened.get_inputs()]
    return {n: (batch[n] if isinstance(batch, dict) else batch).numpy() for n in names}


def with_cache(opened, tokens, past=None):
    """The inputs of any language model's file with Optimum's names."""
    kept = [x for x in opened.get_inputs() if x.name.startswith("past")]
    types = {"tensor(int8)": np.int8, "tensor(int16)": np.int16, "tensor(float)": np.float32}
    past = past or [np.zeros((1, x.shape[1], 0, x.shape[3]), types[x.type]) for x in kept]
    start, count = past[0].shape[2], tokens.shape[1]
    return {
        "input_ids": tokens,
        "attention_mask": np.ones((1, start + count), np.int64),
        "position_ids": np.arange(start, start + count)[None],
    } | {x.name: y for x, y in zip(kept, past, strict=True)}


def resamples(count):
    """The rows of a paired bootstrap, which are the same for every model."""
    return np.random.default_rng(0).integers(count, size=(200, count))


def interval(changes, digits=1):
    return " to ".join(f"{x:+.{digits}f}" for x in np.quantile(changes, [0.025, 0.975]))


def timed(job):
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def ratios(jobs, rounds, warm_up=1):
    """Each job's time over the first job's, as the median of rounds in which they take turns."""
    times = [[timed(job)[1] for job in jobs.values()] for _ in range(warm_up + rounds)][warm_up:]
    return {name: statistics.median(t[i] / t[0] for t in times) for i, name in enumerate(jobs)}


def gigabytes(field="VmHWM"):
    """Linux's own count, because `getrusage` would start from the parent's peak."""
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e9
