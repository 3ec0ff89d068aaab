"""Feeding a language model's file, and reading a process's memory. No bittrue code is involved."""

import re
from pathlib import Path

import numpy as np


def memory(field, process="self"):
    """In GB."""
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 / 1e9 if found else 0.0


def feed(session, tokens, past=None):
    """For any file with Optimum's names."""
    kept = [x for x in session.get_inputs() if x.name.startswith("past")]
    types = {"tensor(int8)": np.int8, "tensor(int16)": np.int16, "tensor(float)": np.float32}
    past = past or [np.zeros((1, x.shape[1], 0, x.shape[3]), types[x.type]) for x in kept]
    start, count = past[0].shape[2], tokens.shape[1]
    return {
        "input_ids": tokens,
        "attention_mask": np.ones((1, start + count), np.int64),
        "position_ids": np.arange(start, start + count)[None],
    } | {x.name: y for x, y in zip(kept, past, strict=True)}
