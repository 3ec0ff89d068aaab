"""From graph, target and options to a plan. These are the rules.

- A convolution or linear layer runs in integers. Batch norm and constant scales and shifts after it
  are folded in, and clamps are fused. An operation that only moves values keeps its input's grid.
- Other operations with an integer kernel use it if an operand is on a grid, or a layer follows.
- `rewriting` lists the rewrites that a graph takes first, each of which keeps its function. They
  take a transformer apart, so that each tensor that takes a grid is a node. For a device of
  integers its constants become nodes too, and the rules above then cover all of it.
- Elsewhere softmax and layer norm stay float, with the elementwise operations around them. Linear
  layers there take a smoothed 8-bit input, and hand on their whole accumulator.
- Where a language model scales its tokens, only keys and values have grids. A step with a cache is
  another capture of the same model, to which the same plan applies.
- Whatever may hold a mask (`where`, `masked_fill`, a constant of -10,000 or less) stays float.
- In a concat that is only returned, each slice keeps its own scale where the file allows it.
- Above 8 bits ONNX Runtime computes in float, unless the model is a transformer or the closed loop
  has widened it. The layer then runs once for each byte, or on whole floats.
- A layer beyond one of the target's limits stays float.
- A recurrence is one node. Linear probes after it repeat its inner products for all time steps, so
  that calibration and rounding treat them as ordinary layers; a deployed model does not run them.
  For LiteRT and ExecuTorch it is unrolled during capture instead.
"""

from collections.abc import Mapping
from dataclasses import replace

from bittrue.errors import QuantizationError
from bittrue.graph.nodes import Graph, Node
from bittrue.ir import exact
from bittrue.ir.values import map_refs
from bittrue.operators import Role, operator_for
from bittrue.operators.convolution import CHANNEL_AFFINE
from bittrue.operators.weighted import Weighted
from bittrue.planning import blocks, support
from bittrue.planning.draft import Draft
from bittrue.planning.eligibility import as_depthwise, reads_bytes, why_float
from bittrue.planning.kernels import kernel_step
from bittrue.planning.options import WEIGHT_KEYS, Options
from bittrue.planning.partly_float import is_partly_float, partly_float_step
from bittrue.planning.per_token import per_token_step
from bittrue.planning.plan import GridPlan, Hardware, Kind, Plan, Step
from bittrue.planning.reasons import Reason
from bittrue.planning.refining import refine
from bittrue.planning.support import Obstacle
from bittrue.planning.transformers import EXACT
from bittrue.planning.weight_ranges import narrowed
from bittrue.targets import Target


def make_plan(
    graph: Graph, target: Target, options: Options, aliases: Mapping[str, list[str]]
) -> Plan:
    draft = Draft(graph, target, options, aliases)
    for node in graph:
        if (
            node.op != "input"
            and node.name not in graph.constants
            and node.name not in draft.covered
        ):
            draft.add(_decide(draft, node))
            draft.put_cell_on_grid(node)
    _check_overrides(draft, options)
    unlisted = tuple(step.name for step in draft.steps if not graph[step.output].is_float)
    facts = target.arithmetic, target.bias_bits, target.file.form, target.shifts
    hardware = Hardware(*facts, bias_overflow=target.bias_overflow, by_bytes=draft.by_bytes)
    if graph.is_transformer:
        hardware = replace(hardware, transformers=target.transformers)
    plan = Plan(tuple(draft.steps), draft.grids, draft.weights, unlisted, hardware=hardware)
    return narrowed(refine(plan, graph, target, draft.floating, options), target)


def _decide(draft: Draft, node: Node) -> Step:
    graph, operator = draft.graph, operator_for(node)
    if operator.role is Role.RECURRENT:
        return _recurrence(draft, node)
    if node.name in graph.probes and (within := graph.probes[node.name][0]) not in draft.loops:
        return Step(node.name, Kind.FLOAT, node.name, f"{within} is float")
    if per_token := per_token_step(draft, node):
        return per_token
    if reads_bytes(draft, node):
        fmt = draft.target.activations.format(8)
        draft.grids[node.name] = GridPlan(fmt, node.name, fixed=(0.0, 255.0))
        return Step(
            node.name, Kind.INTEGER, node.name, "the bytes are its integers", grid=node.name
        )
    operands = operator.operands(node, graph)
    if affine := as_depthwise(draft, node, operator):
        operator, operands = CHANNEL_AFFINE, [affine.operand]
    if obstacle := why_float(draft, node, operator, operands):
        if isinstance(operator, Weighted):
            draft.note_weight(node, operator, None)
        if not draft.choices[node.name].float_by and (bits := _index_bits(draft, node)):
            return Step(node.name, Kind.FLOAT, node.name, EXACT, index_bits=bits)
        return obstacle.step(node)
    if is_partly_float(draft, node, operator, operands):
        return partly_float_step(draft, node, operator, operands)
    if operator.role is Role.LOOKUP:
        assert isinstance(operator, Weighted)
        weight = draft.weight(node, operator, ())
        step = Step(node.name, Kind.LOOKUP, node.name, "rows of an integer table", weight=weight)
        if draft.transformer.integers_only:
            draft.add_grid(node.name, step)
            return replace(step, grid=node.name)
        return step
    if node.op == "cat" and node.name in draft.only_returned and not _joins(draft, operands):
        return _join(draft, node, operands)
    for name in operands:
        draft.put_on_grid(name, node)
    rescales = operator.role is Role.CLAMP and support.is_function(draft.target, node, graph)
    if operator.role in (Role.MOVE, Role.CLAMP) and not rescales:
        grid, bounds = draft.grid_of[operands[0]], operator.bounds(node)
        return Step(
            node.name,
            Kind.MOVE,
            node.name,
            "keeps its input's scale",
            tuple(operands),
            grid=grid,
            bounds=bounds,
        )
    return kernel_step(draft, node, operator, operands)


def _index_bits(draft: Draft, node: Node) -> int:
    if node.name in draft.pieces:
        return exact.FINE * exact.has_formula(node, map_refs(node.args, draft.graph.__getitem__))
    # A model that needs no rotation to reach its aim loses nothing by short tables either.
    is_fine = draft.options.rotates if draft.options.per_token else None
    return draft.transformer.index_bits(node, draft.format(node.name).bits, is_fine)


def _recurrence(draft: Draft, node: Node) -> Step:
    graph = draft.graph
    probes = [name for name, (within, _) in graph.probes.items() if within == node.name]
    globs = [glob for name in (node.name, *probes) if (glob := draft.choices[name].float_by)]
    weights = [node.args[key] for key in ("weight", "bias", "projection")]
    partly = [n for n in (node.name, *probes) if "float" in vars(draft.choices[n]).values()]
    if globs:
        obstacle = Obstacle(repr(globs[0]), reason=Reason.OVERRIDE)
    elif partly:
        obstacle = Obstacle(f"{partly[0]} is to stay float")
    elif "recurrent" not in draft.target.integer_ops or "linear" not in draft.target.integer_ops:
        obstacle = Obstacle("recurrent", reason=Reason.NO_KERNEL)
    elif not graph.is_constant(weights):
        obstacle = Obstacle("its weight depends on the input")
    else:
        draft.loops.add(node.name)
        return Step(node.name, Kind.RECURRENT, node.name, Role.RECURRENT.value)
    return obstacle.step(node)


def _joins(draft: Draft, operands: list[str]) -> bool:
    return draft.target.abilities.joins_outputs and all(map(draft.available, operands))


def _join(draft: Draft, node: Node, operands: list[str]) -> Step:
    axis = node.args["dim"]
    exact = draft.target.abilities.slice_scales and all(
        name in draft.grid_of
        and draft.available(name)
        and draft.grids[draft.grid_of[name]].format.bits <= 8
        and isinstance(draft.graph[name].sizes[axis], int)
        for name in operands
    )
    rule = "model output: each slice keeps its own scale"
    if exact:
        return Step(node.name, Kind.JOIN, node.name, rule, tuple(operands))
    return Step(node.name, Kind.FLOAT, node.name, rule)


def _check_overrides(draft: Draft, options: Options) -> None:
    layers = {step.name for step in draft.steps if step.weight}
    layers |= {n for n, c in draft.choices.items() if c.float_by or c.weight_bits == "float"}
    _check_blocks(draft, options)
    for glob, value in options.overrides.items():
        asked = [key for key in (*WEIGHT_KEYS, "wide_output") if value != "float" and key in value]
        parts = {draft.graph.probes.get(name, ("", ""))[1] for name in draft.matches[glob]}
        ops = {draft.graph[n].op for n in draft.matches[glob] if n not in draft.graph.probes}
        if value != "float" and "cell_bits" in value and "cell" not in parts:
            raise QuantizationError(
                f"The override {glob!r} sets cell_bits, but matches no LSTM. Name one."
            )
        for step in draft.steps if "per_channel" in asked and value["per_channel"] else ():
            if (
                step.weight
                and step.name in draft.matches[glob]
                and draft.choices[step.name].per_channel
                and not draft.weights[step.weight].format.per_channel
            ):
                raise QuantizationError(
                    f"The override {glob!r} sets per_channel, which the target "
                    f"{draft.target.name!r} cannot do for {step.name!r}. Leave that layer out."
                )
        if value != "float" and value.get("per_token") and "linear" not in ops:
            raise QuantizationError(
                f"The override {glob!r} sets per_token, but matches no linear layer outside a "
                "recurrence. Name one."
            )
        if asked and layers.isdisjoint(draft.matches[glob]):
            raise QuantizationError(
                f"The override {glob!r} sets {asked[0]}, but matches no deployed layer with "
                "weights. Name a convolution, linear layer or embedding."
            )


def _check_blocks(draft: Draft, options: Options) -> None:
    target, layers = draft.target, {step.name: step.weight for step in draft.steps if step.weight}
    kinds = f"on the target {target.name!r} they go with {', '.join(target.abilities.blocks)}"
    if options.block_size and not blocks.by_default(draft.graph, target):
        raise QuantizationError(
            f"prepare sets block_size, but no layer of this model takes blocks: {kinds}, and "
            "embeddings take them only from an override. Leave it out."
        )
    for glob, value in options.overrides.items():
        asked = draft.matches[glob] if value != "float" and value.get("block_size") else []
        weights = [layers[n] for n in asked if n in layers and draft.choices[n].block_size]
        if weights and not any(draft.weights[key].format.block for key in weights):
            raise QuantizationError(
                f"The override {glob!r} sets block_size, but matches no layer that takes blocks: "
                f"{kinds}. Name one of those."
            )
