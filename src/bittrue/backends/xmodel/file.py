"""From a program to an xmodel file."""

import json
from dataclasses import replace
from pathlib import Path

from bittrue.backends.protocol import Request, Written, result_name
from bittrue.backends.xmodel import schema
from bittrue.backends.xmodel.operations import written
from bittrue.backends.xmodel.writer import Held, Writer
from bittrue.errors import QuantizationError, Unwritable
from bittrue.files.ownership import TARGET_KEY
from bittrue.ir.layout import NHWC, plain
from bittrue.ir.program import Program


def write(program: Program, path: Path, request: Request) -> Written:
    e, place = Writer(), ""
    try:
        for value in program.inputs:
            place = repr(value.name)
            e.values[value.name] = e.data(value)
        for stage in program.stages:
            e.scope = stage.name
            for op in stage.ops:
                place = op.aten.place if op.aten else repr(stage.name)
                e.values[op.output.name] = written(e, op)
        outputs = _outputs(e, program)
    except Unwritable as error:
        raise QuantizationError(
            f"An xmodel cannot hold {error}, at {place}, so {request.place} is not written. Take "
            "that layer out of the model and run it in your application, or export .onnx."
        ) from None
    inputs = {value.name: e.values[value.name] for value in program.inputs}
    needed = _read_by(e, [*inputs.values(), *outputs.values()])
    inner = {
        stage.output.name if stage.output.type else result_name(stage.name): held
        for stage in program.stages
        if (held := e.values[stage.output.name]).op in needed
    }
    index: dict[str, dict] = {
        key: {name: [x.op, x.shape, x.order] for name, x in group.items()}
        for key, group in (("inputs", inputs), ("outputs", outputs), ("inner", inner))
    }
    index["layers"] = {name: node.layer for name, node in e.nodes.items() if name in needed}
    graph = schema.Graph(name=program.name)
    for name, node in e.nodes.items():
        if name in needed:
            added = graph.ops.add(name=name, type=node.kind)
            schema.set_attributes(added, node.attributes)
            for key, sources in node.arguments.items():
                added.arguments.add(name=key, ops=sources)
            whole = node.attributes.get("data_type") == "INT32"
            added.result.name, added.result.bits = name, 32
            added.result.data_type = schema.INT if whole else schema.FLOAT
            added.result.shape.extend(node.shape)
    graph.root.name = "root"
    graph.root.ops.extend(op.name for op in graph.ops)
    entries = {schema.INDEX_KEY: json.dumps(index), TARGET_KEY: request.target.name}
    schema.set_attributes(graph, {**request.metadata, **entries})
    path.write_bytes(graph.SerializeToString())
    return Written()


def _outputs(e: Writer, program: Program) -> dict[str, Held]:
    """XIR's outputs are the operators that nothing reads. They take the outputs' names."""
    found = {}
    for label, value in program.outputs.items():
        e.scope, x = label, e.read(value)
        found[label] = x if x.order == NHWC else e.arranged(x, plain(len(x.shape)))
    needed = _read_by(e, list(found.values()))
    taken = {op for name in needed for ops in e.nodes[name].arguments.values() for op in ops}
    for label, x in found.items():
        if x.op in taken or e.nodes[x.op].kind == "data":
            e.scope = label
            x = e.recut(x, x.shape, x.order, anew=True)
        taken.add(x.op)
        name = e.unused(label)
        e.nodes[name] = e.nodes[x.op]  # the original is left with no reader, and is dropped
        found[label] = replace(x, op=name)
        e.values |= {key: replace(y, op=name) for key, y in e.values.items() if y.op == x.op}
    return found


def _read_by(e: Writer, results: list[Held]) -> set[str]:
    needed = {x.op for x in results}
    for name, node in reversed(e.nodes.items()):
        if name in needed:
            needed.update(*node.arguments.values())
    return needed
