"""From a program to a .tflite file."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.backends.litert.flatbuffer import INDEX_KEY, packed, schema
from bittrue.backends.litert.loops import with_loops
from bittrue.backends.litert.micro_forms import by_bytes, for_every_kernel
from bittrue.backends.litert.operations import written
from bittrue.backends.litert.scheduling import order_for_least_arena
from bittrue.backends.litert.versions import version_of
from bittrue.backends.litert.writer import (
    Held,
    Loop,
    Operator,
    Subgraph,
    Tensor,
    Writer,
    needed_for,
)
from bittrue.backends.protocol import Request, Written, result_name
from bittrue.errors import QuantizationError, Unwritable
from bittrue.files.ownership import TARGET_KEY
from bittrue.ir.ends import Ends
from bittrue.ir.layout import NHWC, Order, plain
from bittrue.ir.program import Program
from bittrue.ir.values import Value
from bittrue.targets.arithmetic.litert import stored_offset

_OPTIONS = {
    "CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "MAX_POOL_2D": "Pool2D",
    "AVERAGE_POOL_2D": "Pool2D", "BATCH_MATMUL": "BatchMatMul", "CONV_3D": "Conv3D",
    "SELECT_V2": "SelectV2",
} | dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), "Reducer")  # fmt: skip


def write(program: Program, path: Path, request: Request) -> Written:
    e, ends, place = Writer(request.target), request.ends(program), ""

    def order(value: Value, last: bool) -> Order:
        return NHWC if last else plain(value.rank)

    try:
        for x, grid, last in zip(program.inputs, ends.inputs, ends.turned[0], strict=True):
            place, e.values[x.name] = repr(x.name), e.input(x, order(x, last), grid)
        for stage in program.stages:
            e.scope, start = stage.name, len(e.operators)
            for op in stage.ops:
                place = op.aten.place if op.aten else repr(stage.name)
                e.values[op.output.name] = written(e, op)
            _suit_microcontrollers(e, start)
        start, outputs = len(e.operators), dict[str, Held]()
        labels = request.output_names or program.outputs
        for name, value, last in zip(labels, ends.returned, ends.turned[1], strict=True):
            e.scope, y = name, e.read(value, order(value, last))
            is_taken = not y.tensor.maker or any(y.tensor is x.tensor for x in outputs.values())
            outputs[name] = e.recut(y, y.shape, y.order, anew=True) if is_taken else y
        _suit_microcontrollers(e, start)
    except Unwritable as error:
        raise QuantizationError(
            f"A LiteRT file cannot hold {error}, at {place}, so {request.place} is not written. "
            "Write that layer with other operations or bits, or run it in your application."
        ) from None
    names = request.input_names or [value.name for value in program.inputs]
    inputs = {name: e.values[x.name] for name, x in zip(names, program.inputs, strict=True)}
    inner = {
        stage.output.name if stage.output.type else result_name(stage.name): e.values[
            stage.output.name
        ]
        for stage in program.stages
    }
    shortened = _shorten_whole_numbers(e) if request.target.abilities.integers_only else []
    sides = [[x.tensor for x in held.values()] for held in (inputs, outputs)]
    main = Subgraph(needed_for(sides[1], e.operators), *sides)
    main = with_loops(main) if request.target.abilities.loops else main
    # Vela's messages name the weights. Firmware would only carry those names in its flash.
    model = _Model(main, inputs, outputs, request.target.file.form != "tflite-micro")
    model.describe(inner, {**request.metadata, TARGET_KEY: request.target.name}, ends, shortened)
    if request.target.abilities.integers_only:
        order_for_least_arena(model.whole)
    path.write_bytes(packed(model.whole))
    return Written()


def _shorten_whole_numbers(e: Writer) -> list[Tensor]:
    """Microcontrollers' kernels and Vela take token numbers and masks in 32 bits."""
    every = [x.tensor for x in e.values.values()] + [x for op in e.operators for x in op.inputs]
    found = [
        x
        for x in dict.fromkeys([*every, *(op.output for op in e.operators)])
        if x.type == "INT64" and not x.scales
    ]
    for tensor in found:
        tensor.type = "INT32"
        tensor.data = None if tensor.data is None else tensor.data.astype(np.int32)
    return [tensor for tensor in found if tensor.maker]


def _suit_microcontrollers(e: Writer, start: int) -> None:
    """For the operators from `start` on. What an Ethos-U cannot run falls to the same kernels."""
    if not e.target.abilities.integers_only:
        return
    # An Ethos-U85 gathers 16-bit codes itself.
    if "u85" not in str(e.target.file.compile_options.get("accelerator-config")):
        e.operators[start:] = [new for op in e.operators[start:] for new in by_bytes(op)]
    if any(
        op.kind == "RESIZE_BILINEAR" and op.output.type == "INT16" for op in e.operators[start:]
    ):
        raise Unwritable("a RESIZE_BILINEAR of 16 bits for a microcontroller")
    e.operators[start:] = [new for op in e.operators[start:] for new in for_every_kernel(op)]


def _made(kind: Any, **fields: Any) -> Any:
    made = kind()
    assert fields.keys() <= vars(made).keys(), fields
    vars(made).update(fields)
    return made


class _Model:
    """The schema's objects for a graph, and for the loops in it."""

    def __init__(
        self,
        main: Subgraph,
        inputs: dict[str, Held],
        outputs: dict[str, Held],
        names_constants: bool,
    ) -> None:
        self._names_constants = names_constants
        self.whole = _made(schema.ModelT, version=3, subgraphs=[], buffers=[schema.BufferT()])
        self.whole.description = f"bittrue {version('bittrue')}"
        self._buffers: dict[bytes, int] = {}
        self._codes: dict[tuple[str, int], int] = {}
        self._names = {x.tensor: name for name, x in (*inputs.items(), *outputs.items())}
        self._taken = dict.fromkeys(self._names.values(), 0)
        self._indices = self._add(main, "main")
        self.whole.operatorCodes = [_code(*pair) for pair in self._codes]
        sides = {
            side: [
                _made(schema.TensorMapT, name=n, tensorIndex=self._indices[x.tensor])
                for n, x in held.items()
            ]
            for side, held in (("inputs", inputs), ("outputs", outputs))
        }
        self.whole.signatureDefs = [
            _made(schema.SignatureDefT, signatureKey="serving_default", **sides)
        ]
        self._ends = [[x.shape for x in held.values()] for held in (inputs, outputs)]

    def _add(self, graph: Subgraph, name: str) -> dict[Tensor, int]:
        """Returns where its tensors are."""
        used = [x for op in graph.operators for x in (*op.inputs, *op.outputs)]
        indices = {x: at for at, x in enumerate(dict.fromkeys([*graph.inputs, *used]))}
        made = _made(schema.SubGraphT, name=name, tensors=list(map(self._tensor, indices)))
        self.whole.subgraphs.append(made)
        made.inputs, made.outputs = (
            [indices[x] for x in xs] for xs in (graph.inputs, graph.outputs)
        )
        made.operators = [self._operator(op, indices) for op in graph.operators]
        return indices

    def _buffer(self, data: bytes) -> int:
        if data not in self._buffers:
            self._buffers[data] = len(self.whole.buffers)
            self.whole.buffers.append(_made(schema.BufferT, data=np.frombuffer(data, np.uint8)))
        return self._buffers[data]

    def _name(self, tensor: Tensor) -> str:
        if tensor.data is not None and not (self._names_constants or tensor in self._names):
            return ""
        name = tensor.name or "constant"
        while tensor not in self._names and name in self._taken:
            self._taken[name] += 1
            name = f"{name};{self._taken[name]}"
        self._taken.setdefault(name, 0)
        return self._names.get(tensor, name)

    def _tensor(self, tensor: Tensor) -> Any:
        made = _made(schema.TensorT, name=self._name(tensor), hasRank=True)
        made.shape = np.array(tensor.shape, np.int32)
        made.type = getattr(schema.TensorType, tensor.stored_type)
        made.buffer = 0 if tensor.data is None else self._buffer(tensor.stored_bytes)
        if tensor.scales:
            made.quantization = _made(
                schema.QuantizationParametersT,
                scale=np.array(tensor.scales, np.float32),
                zeroPoint=np.full(len(tensor.scales), tensor.zero_point, np.int64),
                quantizedDimension=tensor.axis,
            )
        return made

    def _operator(self, op: Operator, indices: dict[Tensor, int]) -> Any:
        code = self._codes.setdefault((op.kind, version_of(op)), len(self._codes))
        made, options = _made(schema.OperatorT, opcodeIndex=code), dict(op.options)
        made.inputs, made.outputs = ([indices[x] for x in xs] for xs in (op.inputs, op.outputs))
        for part, graph in (("cond", op.test), ("body", op.body)) if isinstance(op, Loop) else ():
            options[f"{part}SubgraphIndex"] = len(self.whole.subgraphs)
            self._add(graph, part)
        name = _OPTIONS.get(op.kind, op.kind.title().replace("_", "")) + "Options"
        if op.kind not in ("RESHAPE", "CAST") and hasattr(schema.BuiltinOptions, name):
            made.builtinOptionsType = getattr(schema.BuiltinOptions, name)
            made.builtinOptions = _made(getattr(schema, f"{name}T"), **options)
        assert made.builtinOptions or not options, op.kind
        return made

    def describe(
        self, inner: dict[str, Held], entries: dict[str, str], ends: Ends, shortened: list[Tensor]
    ) -> None:
        """Add the metadata, from which `verify` finds each layer's result."""
        index = {
            name: [
                self._indices[x.tensor],
                x.shape,
                x.order,
                x.grid and x.grid.stored_zero - stored_offset(x.grid),
            ]
            for name, x in inner.items()
            if x.tensor in self._indices and x.tensor.data is None
        }
        entries = entries | ends.entries(
            lambda grid: (f"int{grid.storage_bits}", stored_offset(grid))
        )
        long = [self._indices[x] for x in shortened if x in self._indices]
        entries[INDEX_KEY] = json.dumps([*self._ends, index, *long], separators=(",", ":"))
        self.whole.metadata = [
            _made(schema.MetadataT, name=key, buffer=self._buffer(text.encode()))
            for key, text in entries.items()
        ]


def _code(kind: str, number: int) -> Any:
    code = getattr(schema.BuiltinOperator, kind)
    return _made(
        schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=number
    )
