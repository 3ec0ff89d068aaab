"""A .tflite file as C++ for tflite-micro: its bytes, and a header with all that firmware needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from bittrue.backends.litert import flatbuffer
from bittrue.backends.litert.arena import arena_size
from bittrue.backends.litert.flatbuffer import schema
from bittrue.backends.litert.session import Session
from bittrue.files.ownership import sealed

_PER_LINE = 16
_METHODS = {
    "CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "MAX_POOL_2D": "MaxPool2D",
    "AVERAGE_POOL_2D": "AveragePool2D", "BATCH_MATMUL": "BatchMatMul", "PADV2": "PadV2",
    "CUMSUM": "CumSum",
}  # fmt: skip
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_SPREADS = 1 / 2, 1 / 8, 1 / 32  # of made-up inputs, as shares of their range

# An input's position, that of the output which feeds it, and its first value as the file lays it.
State = tuple[int, int, np.ndarray]


@dataclass(frozen=True)
class _End:
    side: str
    index: int
    label: str  # its name, in characters that mean nothing to C
    shape: list[int]
    scale: np.float32
    zero_point: int
    test: np.ndarray

    @classmethod
    def of(cls, side: str, index: int, tensor: Any) -> "_End":
        shape, about = list(map(int, tensor.shape)), tensor.quantization
        scale, zero = (about.scale[0], int(about.zeroPoint[0])) if about else (np.float32(0), 0)
        label = re.sub(r"[^\w.:\-]", "_", tensor.name.decode(), flags=re.ASCII)
        return cls(side, index, label, shape, scale, zero, np.zeros(shape, _TYPES[tensor.type]))

    @property
    def key(self) -> str:
        return f"{self.side}_{self.index}"

    @property
    def type(self) -> str:
        return {"float32": "float", "bool": "bool"}.get(name := self.test.dtype.name, f"{name}_t")

    @property
    def limits(self) -> tuple[int, int]:
        return np.iinfo(self.test.dtype).min, np.iinfo(self.test.dtype).max

    def stored(self, real: np.ndarray) -> np.ndarray:
        if self.scale:
            steps = real.astype(np.float32) / self.scale
            codes = np.trunc(steps + np.copysign(0.5, steps, dtype=float)) + self.zero_point
            real = codes.clip(*self.limits)
        return real.astype(self.test.dtype).reshape(self.shape)

    def made_up(self, spread: float, random: np.random.Generator) -> np.ndarray:
        """Whole numbers without a scale may be tokens or masks, for which 0 and 1 will do."""
        noise = random.uniform(-spread, spread, self.shape)
        if self.scale:
            low, high = self.limits
            return ((low + high) / 2 + noise * (high - low)).astype(self.test.dtype)
        return (4 * noise if self.type == "float" else noise > -spread / 2).astype(self.test.dtype)


def _literal(value: np.generic) -> str:
    if value.dtype.kind != "f":
        return str(int(value))
    return f"{value!s}f" if np.isfinite(value) else f"{value!s}".upper().replace("INF", "INFINITY")


def _rows(array: np.ndarray) -> str:
    texts = list(map(_literal, array.flat))
    starts = range(0, len(texts), _PER_LINE)
    return "\n".join(f"  {', '.join(texts[start : start + _PER_LINE])}," for start in starts)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("bittrue.backends.litert", "templates")
    options: Any = {"trim_blocks": True, "keep_trailing_newline": True}
    environment = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)
    environment.filters |= {"literal": _literal, "rows": _rows}
    return environment


def _with_test(path: Path, inputs: list[_End], outputs: list[_End]) -> list[_End]:
    """Of a few inputs, the one whose results vary most: a saturated one would hide a fault."""
    session, random, trials = Session(path, "tflite-micro"), np.random.default_rng(0), []
    for spread in _SPREADS:
        given = [x.made_up(spread, random) for x in inputs]
        results = session.run([x.reshape(n) for x, n in zip(given, session.shapes, strict=True)])
        trials.append((sum(len(np.unique(y)) for y in results), [*given, *results]))
        if trials[-1][0] > min(sum(y.size for y in results) / 2, _PER_LINE):
            break
    arrays = max(trials, key=lambda trial: trial[0])[1]
    pairs = zip([*inputs, *outputs], arrays, strict=True)
    return [replace(end, test=x.astype(end.test.dtype)) for end, x in pairs]


def c_source(path: Path, states: Sequence[State]) -> dict[str, str]:
    """The texts, by the ending that takes the place of .tflite."""
    model, data, arena = flatbuffer.unpacked(path), path.read_bytes(), arena_size(path)
    name = re.sub(r"^(?![A-Za-z])", "model_", re.sub(r"[^A-Za-z0-9]+", "_", path.stem))
    graph = model.subgraphs[0]
    inputs, outputs = (
        [_End.of(side, index, graph.tensors[at]) for index, at in enumerate(places)]
        for side, places in (("input", graph.inputs), ("output", graph.outputs))
    )
    ends = _with_test(path, inputs, outputs)
    inputs, outputs = ends[: len(inputs)], ends[len(inputs) :]
    kinds = sorted(
        {flatbuffer.kind_of(model, op) for part in model.subgraphs for op in part.operators}
    )
    header = (
        _templates()
        .get_template("model.h")
        .render(
            name=name,
            NAME=name.upper(),
            arena=arena,
            operators=[_METHODS.get(kind, kind.title().replace("_", "")) for kind in kinds],
            inputs=inputs,
            outputs=outputs,
            states=[(inputs[i], outputs[o], inputs[i].stored(start)) for i, o, start in states],
        )
    )
    rows = (
        "  0x" + data[start : start + _PER_LINE].hex(",").replace(",", ", 0x") + ","
        for start in range(0, len(data), _PER_LINE)
    )
    source = (
        _templates()
        .get_template("model.cc")
        .render(name=name, rows="\n".join(rows), size=len(data))
    )
    return {".h": sealed(header, "// {}"), ".cc": sealed(source, "// {}")}
