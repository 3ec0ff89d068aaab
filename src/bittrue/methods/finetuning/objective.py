"""What `finetune` makes least: the distance from a teacher, the user's own loss, or their sum."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.capture.calls import Call
from bittrue.capture.packing import packed
from bittrue.capture.structure import flatten, rebuild, unflatten
from bittrue.errors import QuantizationError, first_line
from bittrue.graph.float_run import FloatRun, Tap, detached
from bittrue.graph.nodes import Graph, Node
from bittrue.methods.blocks import blocks_of, distance
from bittrue.methods.measures import Measures
from bittrue.methods.samples import Sample, judged, logits_alone
from bittrue.model.quantized_model import QuantizedModel
from bittrue.planning import regions

Loss = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Batch:
    given: Any  # as the user's data has it
    call: Call
    whole: Graph  # with the outputs that the model's caller gets
    sample: Sample  # whose graph has the outputs that the objective reads


class Hints:
    """Two taps, which find how far the results of the inner blocks are from float's.

    Outputs alone say too little about a large model if the data is scarce, as boxes do.
    """

    def __init__(self, names: set[str], tokens: Tensor | None) -> None:
        self._names, self._tokens, self._exact = names, tokens, dict[str, Tensor]()
        self.losses: list[Tensor] = []

    def teach(self, node: Node, value: Any) -> Any:
        if node.name in self._names:
            self._exact[node.name] = value
        return detached(node, value)

    def compare(self, node: Node, value: Any) -> Any:
        if node.name in self._exact:
            self.losses += distance(self._exact.pop(node.name), value, self._tokens)
        return detached(node, value)


class Objective:
    def __init__(
        self, qmodel: QuantizedModel, loss: Loss | None, teacher: nn.Module | None
    ) -> None:
        self._simulation, self._loss, self._teacher = qmodel.simulation, loss, teacher
        self.only_distils, self._distils = loss is None, loss is None or teacher is not None
        self.is_own_teacher = loss is None and teacher is None
        self._hinted: dict[int, set[str]] = {}
        self._graphs: dict[int, tuple[Graph, Graph]] = {}
        self.measures = Measures()  # which say what kind each output is, and how large

    def batches(self, data: Iterable[Any], label: str) -> Iterator[Batch]:
        given, again = itertools.tee(data)
        return map(self._batch, given, self._simulation.calls(again, label))

    def _batch(self, given: Any, call: Call) -> Batch:
        whole = self._simulation.graph_for(call)
        if id(whole) not in self._graphs:
            graph = whole if self._loss else logits_alone(whole)
            self._graphs[id(whole)] = whole, judged(graph) if self.is_own_teacher else graph
        rows = len(call.tensors[0]) if call.tensors[0].dim() else 1
        return Batch(given, call, whole, Sample(self._graphs[id(whole)][1], call.tensors, rows))

    def hints(self, batch: Batch) -> Hints:
        if id(graph := batch.sample.graph) not in self._hinted:
            blocks = blocks_of(self._simulation.plan, graph) if self.is_own_teacher else []
            inner = {name for block in blocks[:-1] for name in block.results}
            self._hinted[id(graph)] = inner & regions.before_layers(graph)
        return Hints(self._hinted[id(graph)], batch.sample.tokens)

    @torch.no_grad()
    def expected(self, batch: Batch, tap: Tap = detached) -> list[Any]:
        graph = batch.sample.graph
        if self.is_own_teacher:
            return FloatRun(graph, self._simulation.model, batch.sample.inputs, True, tap).run()
        if self._teacher is None:
            return []
        floats = (p for p in self._teacher.parameters() if p.is_floating_point())
        like = next(floats, self._simulation.quantizers.ranges)
        call = batch.call.fresh().to(like.device, like.dtype)
        try:
            found = flatten(call.run(self._teacher))[0]
        except Exception as error:
            raise QuantizationError(
                f"The teacher fails on the training data ({first_line(error)}). Pass a model that "
                "takes the same inputs as the quantized one."
            ) from error
        places = [batch.whole.outputs.index(name) for name in graph.outputs]
        if max(places) >= len(found):
            raise _unlike(f"{len(found)} outputs, and the model has {len(batch.whole.outputs)}")
        wanted = (found[place].to(self._simulation.device) for place in places)
        return [y.float() if y.is_floating_point() else y for y in wanted]

    def note(
        self, measures: Measures, batch: Batch, expected: list[Any], actual: list[Any]
    ) -> None:
        s = batch.sample
        for name, f, y in zip(s.graph.output_names, expected, actual, strict=False):
            if self._teacher and isinstance(y, Tensor) and f.shape != y.shape:
                raise _unlike(f"{tuple(f.shape)} for {name!r}, and the model {tuple(y.shape)}")
        if self._distils:
            measures.add(s.graph, s.inputs, s.tokens, s.rows, expected, actual)

    def __call__(self, batch: Batch, expected: list[Any], actual: list[Any]) -> Tensor:
        s, terms = batch.sample, []
        if self._distils:
            terms = self.measures.losses(s.graph, s.inputs, s.tokens, expected, actual)
        if self._loss:
            terms.append(self._own(self._loss, batch, actual))
        if not terms:
            raise QuantizationError(
                "No output of the float model has values that could be imitated: they are all "
                "zero, or whole numbers. Check the data, or pass a loss."
            )
        return torch.stack(terms).sum()

    def _own(self, loss: Loss, batch: Batch, actual: list[Any]) -> Tensor:
        output = unflatten(batch.whole.result, actual)
        output = packed(output[""] if batch.call.state else output)
        given = rebuild(batch.given, Tensor, lambda x, _: x.to(self._simulation.device))
        try:
            value = loss(output, given)
        except Exception as error:
            raise QuantizationError(
                f"loss(output, batch) fails ({type(error).__name__}: {first_line(error)}). The "
                "model is unchanged. It gets the model's output and the whole batch, labels "
                "included, as in: lambda output, batch: cross_entropy(output, batch[1])."
            ) from error
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()):
            what = type(value).__name__
            if isinstance(value, Tensor):
                what = f"{value.dtype} of shape {tuple(value.shape)}"
            raise QuantizationError(
                f"loss(output, batch) gives {what}. The model is unchanged. Return one number as a "
                "float tensor, such as the mean over the batch."
            )
        if (
            any(isinstance(y, Tensor) and y.requires_grad for y in actual)
            and not value.requires_grad
        ):
            raise QuantizationError(
                "loss(output, batch) has no gradient. The model is unchanged. Compute it from the "
                "output with no argmax, detach() or item(), and pass such a score as metric."
            )
        return value.float().reshape(())


def _unlike(what: str) -> QuantizationError:
    return QuantizationError(
        f"The teacher gives {what}. Pass one with the same outputs, or compare them in a loss."
    )
