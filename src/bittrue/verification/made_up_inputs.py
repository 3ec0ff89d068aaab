"""Seeded inputs for a model whose example is known by its shapes and types alone."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bittrue.capture.calls import BATCH, Call, stand_in
from bittrue.graph.nodes import Graph
from bittrue.model.quantized_model import QuantizedModel
from bittrue.operators import Role, operator_for

Sizes = dict[str, int]


def size_trials(example: Sizes, tried: list[Sizes]) -> Iterator[list[Sizes]]:
    """For each run, sizes in order of preference. The caller adds to `tried` those that it ran."""

    def changed(names: list[str], change: Callable[[int], int], batch: int) -> Sizes:
        sizes = {n: max(change(size), 1) if n in names else size for n, size in example.items()}
        return sizes | ({BATCH: batch} if BATCH in example else {})

    # A capture sees a batch of 2.
    others = [name for name in example if name != BATCH]
    yield [changed([], int, 3), example]
    changes = (lambda n: 2 * n), (lambda n: n // 2), (lambda n: n - 1)
    if example:
        yield [changed(others, change, batch) for batch in (1, 2) for change in changes]
    # A size such as 32 * n is declared to take multiples only.
    if free := [name for name in others if "*" not in name]:
        yield [changed(free, lambda n: n + 1, 1)]
    for name in others:
        if tried and len({sizes[name] for sizes in tried}) < 2:
            yield [changed([name], change, 1) for change in changes]


def made_up(qmodel: QuantizedModel, sizes: Sizes, seed: int) -> Iterator[Call]:
    """A varied input, and then plainer ones in case that is not valid."""
    example, axes, graph = (
        qmodel.simulation.example,
        qmodel.simulation.axes,
        qmodel.simulation.graph,
    )
    generator, deployment = torch.Generator().manual_seed(seed), qmodel.simulation.deployment()

    def tensor(name: str, like: Tensor, dynamic: dict[int, str], plainness: int) -> Tensor:
        shape = [sizes[dynamic[a]] if a in dynamic else n for a, n in enumerate(like.shape)]
        uniform = torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32)
        if name in qmodel.plan.producers:
            grid = deployment.grid_of(name)
            low = grid.low if plainness < 2 else grid.high / 8
            return (low + uniform * (grid.high - low)) * grid.scale
        if "mask" in name and not plainness:  # the last row is padded
            mask = torch.ones(shape)
            if len(shape) > 1:
                mask[-1, ..., shape[-1] - shape[-1] // 4 :] = 0
            return mask
        if like.is_floating_point():
            return (uniform * 4 - 2, uniform, uniform + 1)[plainness]
        if like.is_complex():
            return torch.complex(uniform, uniform.flip(-1))
        if plainness == 2 or (plainness and not _choices(graph, name, like)):
            return stand_in(name, shape, like.dtype)
        if "len" in name:
            longest = [size for axis, size in sizes.items() if axis != BATCH]
            return min(longest, default=1) * (1 - uniform / 2).flatten().sort()[0].flip(0).view(
                shape
            )
        return (uniform * (_choices(graph, name, like) or 2)).floor()

    for plainness in range(3):
        tensors = [
            tensor(name, like, dynamic, plainness).to(
                like.dtype if not like.is_floating_point() else torch.float32
            )
            for name, like, dynamic in zip(graph.inputs, example.tensors, axes, strict=True)
        ]
        yield example.with_tensors(tensors).with_fixed_values().to(qmodel.simulation.device)


def _choices(graph: Graph, name: str, like: Tensor) -> int | None:
    """How many values an integer input can take, where the graph or its type tells."""
    names, rows = [name], []
    for source in names:  # grows as it goes
        for user in graph.users[source]:
            if user.op == "embedding":
                rows.append(graph[user.args["weight"]].example[0])
            elif (operator_for(user).role is Role.MOVE or user.op == "to") and not user.is_float:
                names += [user.name] * (user.name not in names)
    return min(rows, default=256 if like.dtype == torch.uint8 else None)
