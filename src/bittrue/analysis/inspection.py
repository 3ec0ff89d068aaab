"""`inspect`: what will not run in integers on a target, found with no data."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from bittrue.errors import ApproximationWarning, QuantizationError, printable
from bittrue.exporting.footprint import Footprint, footprint_of
from bittrue.exporting.formats import device_ends, export
from bittrue.exporting.vela import Compilation, compiled
from bittrue.files import PathLike, temporary_folder
from bittrue.graph.nodes import Graph
from bittrue.model.preparation import only_planning, prepare
from bittrue.model.quantized_model import QuantizedModel
from bittrue.operators import Role
from bittrue.planning import Kind, Plan, Step
from bittrue.planning.plan import approximated
from bittrue.planning.reasons import Reason
from bittrue.targets import Target
from bittrue.terminal import table


@dataclass(frozen=True)
class Finding:
    layer: str
    reason: str
    fix: str


@dataclass(frozen=True, repr=False)
class Inspection:
    """What `inspect` returns.

    - `findings` has an entry for each float layer, with its `layer`, the `reason` and a `fix`.
    - `pieces` counts the integer parts that those layers cut the model into.
    - `approximations` names the layers that the device computes by another formula.
    - `vela` is the report of Arm's compiler, for an Ethos-U.
    - `memory` has the `flash` and the `ram` in bytes, for a microcontroller or an Ethos-U.
    """

    target: str
    findings: list[Finding]
    pieces: int
    approximations: dict[str, str] = field(default_factory=dict)  # by layer
    vela: Compilation | None = None  # for an Ethos-U, unless some layer stays float
    memory: Footprint | None = None  # likewise
    problem: str = ""  # why a microcontroller's memory is unknown

    def __repr__(self) -> str:
        count = f"{len(self.findings)} float layer{'s' * (len(self.findings) != 1)}"
        head = f"{self.target}: {count}, {self.pieces} integer piece{'s' * (self.pieces != 1)}"
        rows = [(f.layer, f.reason, f.fix) for f in self.findings]
        parts = [printable(head), *[table([("layer", "reason", "fix"), *rows])] * bool(rows)]
        if self.approximations:
            parts.append(table([("layer", "approximated with"), *self.approximations.items()]))
        figures = [row for part in (self.memory, self.vela) if part for row in part.rows()]
        figures += [("no file", self.problem)] * bool(self.problem)
        return "\n".join(parts + [table(figures)] * bool(figures))


def inspect(
    model: nn.Module,
    example_inputs: Any,
    *,
    target: Target | PathLike = "onnxruntime",
    **options: Any,
) -> Inspection:
    """List the layers that `target` would compute in float. It needs no data.

    `options` are those of `prepare`.
    """
    with warnings.catch_warnings(action="ignore", category=ApproximationWarning), only_planning():
        qmodel = prepare(model, example_inputs, target=target, **options)
    plan, graph = qmodel.plan, qmodel.simulation.graph
    findings = [
        Finding(step.name, step.rule, fix)
        for step in plan.steps
        if (fix := _fix(step, graph, qmodel.target))
    ]
    pieces = _pieces(plan, graph, findings)
    found = Inspection(qmodel.target.name, findings, pieces, approximated(plan, graph))
    if findings or not qmodel.target.abilities.integers_only:
        return found
    try:
        return _with_memory(found, qmodel)
    except QuantizationError as error:
        if qmodel.target.file.form == "ethos-u":
            raise
        return replace(found, problem=str(error))


def _with_memory(found: Inspection, qmodel: QuantizedModel) -> Inspection:
    """The sizes hardly depend on the ranges, so any will do."""
    qmodel.eval().quantizers.set_ranges([(-4.0, 4.0)] * len(qmodel.plan.grids))
    with temporary_folder() as folder:
        path = export(qmodel, folder / "model.tflite", check=False, **device_ends(qmodel))
        vela = compiled(path, qmodel.target)
        return replace(found, vela=vela, memory=footprint_of(path, qmodel.target, vela))


def _fix(step: Step, graph: Graph, target: Target) -> str | None:
    if step.name in graph.precomputed:
        return None
    if step.fix:
        return step.fix
    node, role = graph[step.output], step.operator(graph).role if step.covers else None
    if step.kind is Kind.EMULATED:
        return "Quantize its weights, inputs and result, each to at most 8 bits."
    if step.kind is Kind.INTEGER and role is Role.TABLE and target.functions is None:
        return "Nothing, if the device has a table for it. Otherwise use ReLU or ReLU6."
    if step.kind is not Kind.FLOAT or step.output in graph.probes:
        return None
    moves = role is Role.MOVE and not step.reason.is_the_targets
    if moves or node.op == "cat" or not (node.is_float or role is Role.RECURRENT):
        return None
    if not any(graph[name].dtype is None or graph[name].is_float for name in node.inputs):
        return None
    if all(graph[name].shape is None for name in node.inputs):  # it only makes a tensor of a size
        return None
    if step.index_bits:
        return "Nothing: it gives the same bits on every CPU."
    if step.reason is Reason.OVERRIDE:
        return "Remove that override."
    follows = step.reason in (Reason.FLOAT_INPUT, Reason.FLOAT_STRETCH)
    if follows and target.abilities.compiled:  # the chip could run it; the finding is its neighbour
        return None
    if step.reason in (Reason.FLOAT_INPUT, Reason.BESIDE_SENSITIVE):
        return "It follows the float layers beside it; change those."
    if step.reason.is_the_targets:
        return f"Replace {node.op} with an operation in the target's integer_ops."
    return "Replace it, move it out of the model, or let the CPU run it."


def _pieces(plan: Plan, graph: Graph, findings: list[Finding]) -> int:
    """Connected groups of integer steps. Moves and tables join what lies around them."""
    floats = {finding.layer for finding in findings}
    parent: dict[str, str] = {}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    working = set()
    for step in plan.steps:
        if step.kind in (Kind.FLOAT, Kind.EMULATED, Kind.QUANTIZE) or step.within:
            continue
        parent[step.output] = step.output
        if step.name not in floats and step.kind is not Kind.MOVE:
            working.add(step.output)
        for name in step.operands or graph[step.name].inputs[:1]:
            if name in parent or name in graph.inputs:
                parent.setdefault(name, name)
                parent[root(name)] = root(step.output)
    return len({root(name) for name in working})
