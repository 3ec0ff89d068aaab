"""Which tensors belong to each module, as AIMET counts them."""

from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from bittrue.graph.nodes import Graph, Node
from bittrue.operators import Role, operator_for
from bittrue.operators.weighted import Weighted


@dataclass(frozen=True)
class ModuleTensors:
    """Their names. `inputs` are its `reads`, with None where another module has rounded."""

    reads: tuple[str, ...]
    inputs: tuple[str | None, ...]
    output: str
    weights: dict[str, str]  # by the parameter's name within the module
    reused: bool = False  # it is called again, and these are the tensors of its first call


def weight_paths(graph: Graph) -> dict[str, str]:
    """For each parameter that is a layer's weight, the first such layer."""
    found: dict[str, str] = {}
    for node in graph:
        operator = operator_for(node)
        if (
            isinstance(operator, Weighted)
            and node.args.get("weight")
            and node.name not in graph.constants
        ):
            source = graph[node.args["weight"]]
            while source.op != "state" and len(source.inputs) == 1:
                source = graph[source.inputs[0]]
            if source.op == "state":
                found.setdefault(source.args["path"], node.name)
    return found


def data_inputs(node: Node, graph: Graph) -> tuple[str, ...]:
    return tuple(n for n in node.inputs if graph[n].is_float and n not in graph.constants)


def module_tensors(model: nn.Module, graph: Graph) -> dict[str, ModuleTensors]:
    """For each module without children that the graph runs; of several calls, the first."""
    leaves = {path for path, module in model.named_modules() if not any(module.children())}
    calls: dict[str, list[Node]] = defaultdict(list)
    previous, reused = None, set()
    for node in graph:
        if node.is_float and node.op != "input" and node.name not in graph.constants:
            repeats = any(node.op == earlier.op for earlier in calls[node.module][:1])
            if node.module in leaves and (
                not calls[node.module] or (previous is calls[node.module][-1] and not repeats)
            ):
                calls[node.module].append(node)
            else:
                reused.add(node.module)
            previous = node

    def is_bare(node: Node, *roles: Role) -> bool:
        """A function outside any such module, which AIMET cannot give a quantizer."""
        return node.op != "input" and node.module not in leaves and operator_for(node).role in roles

    def rounded_elsewhere(name: str) -> bool:
        if is_bare(node := graph[name], Role.MOVE, Role.CLAMP):
            return rounded_elsewhere(node.first.name)
        return node.op != "input" and node.module in leaves

    def output(node: Node) -> str:
        user = graph.only_user(node.name)
        return output(user) if user and is_bare(user, Role.CLAMP) else node.name

    weights: dict[str, dict[str, str]] = defaultdict(dict)
    for path, layer in weight_paths(graph).items():
        module, _, name = path.rpartition(".")
        weights[module][name] = f"{layer}.weight"
    return {
        path: ModuleTensors(
            data_inputs(nodes[0], graph),
            tuple(None if rounded_elsewhere(n) else n for n in data_inputs(nodes[0], graph)),
            output(nodes[-1]),
            weights[path],
            path in reused,
        )
        for path, nodes in calls.items()
        if nodes
    }
