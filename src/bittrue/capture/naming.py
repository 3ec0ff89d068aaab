"""Names made of module path, operation and ordinal, which are the same in every process."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from bittrue import torch_private
from bittrue.graph.nodes import Graph, Node
from bittrue.ir.values import Ref, map_refs


def unique(name: str, taken: set[str]) -> str:
    """Claim `name`, or the first free one of `name_1`, `name_2`, ..."""
    candidate, ordinal = name, 0
    while candidate in taken:
        ordinal += 1
        candidate = f"{name}_{ordinal}"
    taken.add(candidate)
    return candidate


def renamed(graph: Graph, names: dict[str, str]) -> Graph:
    nodes = {
        names[node.name]: replace(
            node, name=names[node.name], args=map_refs(node.args, lambda ref: Ref(names[ref.name]))
        )
        for node in graph
    }
    inputs, outputs = ([names[name] for name in group] for group in (graph.inputs, graph.outputs))
    return replace(graph, nodes=nodes, inputs=inputs, outputs=outputs)


def name_nodes(graph: Graph, model: nn.Module, input_names: list[str]) -> Graph:
    """A layer's main operation takes the layer's name; any other is `module.op`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    taken: set[str] = set()
    names = {old: unique(new, taken) for old, new in zip(graph.inputs, input_names, strict=True)}
    names |= {node.name: unique(node.args["path"], taken) for node in graph if node.op == "state"}
    kinds: dict[str, list[str]] = defaultdict(list)
    for node in graph:
        if node.shape is not None and node.name not in graph.constants and not node.label:
            kinds[node.module].append(node.op)
    layers = {path for path, module in modules.items() if path and _is_layer(module)}
    main = {path: _main_op(ops) for path, ops in kinds.items() if path in layers}
    reserved = taken | set(modules)
    repeats: Counter[str] = Counter()
    for node in graph:
        if node.name in names:
            continue
        if node.label:
            name = f"{node.module}.{node.label}".lstrip(".")
            free = name not in reserved
        elif main.get(node.module) == node.op and node.name not in graph.constants:
            name = node.module
            free = name not in taken
        else:
            name = f"{node.module}.{node.op.rpartition('.')[2].strip('_')}".lstrip(".")
            free = name not in reserved
        while not free:  # counting from the last ordinal keeps long loops linear
            repeats[name] += 1
            if f"{name}_{repeats[name]}" not in reserved:
                name, free = f"{name}_{repeats[name]}", True
        names[node.name] = name
        taken.add(name)
        reserved.add(name)
    return renamed(graph, names)


def _is_layer(module: nn.Module) -> bool:
    own = any(True for _ in module.parameters(recurse=False)) or hasattr(module, "parametrizations")
    weighted = own and isinstance(module, torch_private.Conv | nn.Linear | torch_private.Norm)
    recurrent = isinstance(module, nn.RNNBase | nn.RNNCellBase)
    return weighted or not (recurrent or any(True for _ in module.children()))


def _main_op(ops: list[str]) -> str:
    heavy = [
        op for op in ops if op.startswith("conv") or op in ("linear", "embedding", "batch_norm")
    ]
    return heavy[0] if heavy else ops[-1]


def align(variant: Graph, main: Graph) -> Graph:
    """Give the nodes of another capture of the same model the names of their twins in `main`."""

    def grouped(nodes: Iterable[Node], by_line: bool) -> dict[object, list[Node]]:
        groups: dict[object, list[Node]] = defaultdict(list)
        for node in nodes:
            identity = node.name if node.op in ("input", "state") else node.module
            groups[identity, node.op, node.label, by_line and node.source].append(node)
        return groups

    names: dict[str, str] = {}
    ours = grouped(main, False)
    for key, nodes in grouped(variant, False).items():
        twins = ours.get(key, [])
        pairs = list(zip(nodes, twins, strict=False))
        lines = {node.source for node in nodes} & {twin.source for twin in twins}
        # Operations that only one capture has would shift the ordinals; their lines give them away.
        if lines or len(nodes) != len(twins):
            by_line = grouped(twins, True)
            pairs = [
                pair
                for line, group in grouped(nodes, True).items()
                for pair in zip(group, by_line.get(line, []), strict=False)
            ]
        names |= {node.name: twin.name for node, twin in pairs}
    taken = set(main.nodes)
    for node in variant:
        if node.name not in names:
            names[node.name] = unique(node.name, taken)
    return renamed(variant, names)


def module_aliases(model: nn.Module) -> dict[str, list[str]]:
    paths: dict[nn.Module, list[str]] = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        paths[module].append(path)
    return {path: group for group in paths.values() for path in group}
