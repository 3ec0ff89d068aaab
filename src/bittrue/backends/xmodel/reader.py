"""Running an xmodel's operators here. AMD has no runtime for a graph that is not compiled."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from bittrue.backends.protocol import Mode, RuntimeFailure, check_shapes, require_file
from bittrue.backends.xmodel import schema
from bittrue.backends.xmodel.kernels import KERNELS
from bittrue.errors import first_line
from bittrue.ir import ops
from bittrue.ir.program import Program
from bittrue.ir.values import last_reads

_NO_ARITHMETIC = "data", "const", "fix", "reshape", "transpose", "strided_slice", "concat"
_AGAIN = "Give the file that bittrue.export wrote; a compiled one runs only on the board."


class Reader:
    """It takes and gives tensors in the model's own layout."""

    runtime, emulated = "bittrue's xmodel reader", False
    not_run: str | None = (
        "AMD's compiler and a DPU; the reader follows XIR's definition of each operator"
    )

    def __init__(
        self, path: Path, mode: Mode = "literal", expose: Sequence[str] = (), blame: bool = False
    ) -> None:
        require_file(path)
        self.path, self.mode = path, mode
        try:
            self.graph = schema.Graph.FromString(path.read_bytes())
            self.metadata = schema.attributes_of(self.graph)
            index = json.loads(self.metadata.pop(schema.INDEX_KEY))
            self._inputs, self._inner = index["inputs"], index["inner"]
            self.layers: dict[str, str] = index["layers"]
            self._outputs = index["outputs"] | {
                n: self._inner[n] for n in expose if n in self._inner
            }
            self.shapes = [shape for _, shape, _ in self._inputs.values()]
        except (OSError, DecodeError, ValueError, LookupError, TypeError) as error:
            reason = f"({first_line(error)})"
            start = f"{str(path)!r} is damaged, or is not an xmodel of bittrue's"
            raise RuntimeFailure.of(start, reason, _AGAIN) from error
        self.inputs, self.outputs = list(self._inputs), list(self._outputs)

    def walk(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[Any, Tensor, int | None]]:
        """Each operator with its result in the file's layout, and its position if it is a `fix`."""
        check_shapes(self, inputs)
        values = {
            op: torch.from_numpy(x).float().permute(order).reshape([shape[a] for a in order] or 1)
            for (op, shape, order), x in zip(self._inputs.values(), inputs, strict=True)
        }
        reads = [[name for each in op.arguments for name in each.ops] for op in self.graph.ops]
        for op, dead in zip(self.graph.ops, last_reads(reads, ()), strict=True):
            options = schema.attributes_of(op)
            try:
                read = {each.name: [values[name] for name in each.ops] for each in op.arguments}
                given = read.pop("input", [])
                if op.type != "data":
                    others = {key: only for key, (only,) in read.items()}
                    values[op.name] = KERNELS[op.type](*given, **others, **options)
            except (RuntimeError, LookupError, TypeError, ValueError) as error:
                reason = f"at the operator {op.name!r} ({first_line(error)})"
                raise RuntimeFailure.of(f"{str(self.path)!r} fails", reason, _AGAIN) from error
            yield op, values[op.name], options.get("fix_point")
            for name in dead:
                del values[name]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        wanted = {op for op, *_ in self._outputs.values()}
        found = {op.name: (y, at) for op, y, at in self.walk(inputs) if op.name in wanted}
        results = []
        for name, (op, shape, order) in self._outputs.items():
            y, position = found[op]
            y = y.float().reshape([shape[a] for a in order]).permute(np.argsort(order).tolist())
            as_codes = position is not None and name in self._inner and name.endswith("/codes")
            results.append((y * 2.0 ** (position or 0) if as_codes else y).contiguous().numpy())
        return results


def float_ops(run: Reader, program: Program, inputs: Sequence[np.ndarray]) -> list[tuple[str, str]]:
    """A layer is float if it reads or returns a tensor that no `fix` has rounded.

    That cannot show a layer beyond the DPU's limits; the program does.
    """
    in_float = {s.name for s in program.stages if isinstance(s.ops[-1], ops.FloatOp)}
    layers = {op.name: run.layers.get(op.name, op.name) for op in run.graph.ops}
    kinds = {op.name: op.type for op in run.graph.ops}
    read = set()
    for op in run.graph.ops:
        for name in (name for each in op.arguments for name in each.ops):
            read.add(name)
            if kinds[name] not in ("fix", "data") and layers[name] != layers[op.name]:
                in_float |= {layers[name], *[layers[op.name]] * (op.type != "fix")}
    in_float |= {layers[name] for name in kinds.keys() - read if kinds[name] != "fix"}
    return [
        (kind, layers[name])
        for name, kind in kinds.items()
        if kind not in _NO_ARITHMETIC and layers[name] in in_float
    ]


def metadata(path: Path) -> dict[str, str]:
    return dict(Reader(path).metadata)
