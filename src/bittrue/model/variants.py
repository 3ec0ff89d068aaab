"""The graphs of one model: the example's, and one for each other mode, flag or fixed size."""

from dataclasses import replace

import torch
from torch import nn

from bittrue import exclusion
from bittrue.capture.calls import Call
from bittrue.capture.checking import Capture, capture
from bittrue.capture.gradients import check_custom_backward
from bittrue.capture.language import capture_step
from bittrue.capture.naming import align
from bittrue.capture.seq2seq import capture_parts
from bittrue.capture.tracing import eval_copy
from bittrue.errors import QuantizationError
from bittrue.graph.nodes import Graph


def float_type(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


class Variants:
    outputs: tuple[str, ...] = ()

    def __init__(self, main: Capture, outputs: tuple[str, ...] = ()) -> None:
        """With `outputs`, each graph returns only those."""
        self.outputs = outputs
        self.main = self._narrowed(main)
        self._others: dict[object, list[Capture]] = {}
        self._updated: dict[int, Graph] = {}

    def __getstate__(self) -> dict[str, object]:
        return {"main": self.main, "_others": {}, "_updated": {}}

    def __deepcopy__(self, memo: object) -> "Variants":
        return self  # graphs hold no state, so copies of a model can share them

    def for_eval(self, model: nn.Module, call: Call) -> Graph:
        if not call.taps and self.main.accepts(call):
            return self.main.graph
        if found := self._find(key := ("eval", call.taps), call):
            return found
        return self._add(key, eval_copy(model), call)

    def for_decoding(self, model: nn.Module, device: torch.device) -> Capture:
        """That of a language model's new tokens, after those in its cache."""
        with exclusion.tracing():
            if "decoding" not in self._others:
                self._others["decoding"] = [self._like_main(capture_step(eval_copy(model), device))]
            return self._others["decoding"][0]

    def for_parts(self, model: nn.Module, example: Call) -> list[Capture]:
        """Those of an encoder and of a decoder's step."""
        with exclusion.tracing():
            if "parts" not in self._others:
                found = capture_parts(eval_copy(model), example, self.main.axes)
                self._others["parts"] = list(map(self._like_main, found))
            return self._others["parts"]

    def take_parts(self, other: "Variants") -> None:
        """Those that it has captured already, of the same model."""
        if parts := other._others.get("parts"):
            plain = (replace(each, graph=each.graph.captured) for each in parts)
            self._others["parts"] = [each.rewritten(self.main.graph.rewrites) for each in plain]

    def updated(self, graph: Graph) -> Graph:
        """Any earlier graph of the model, with the rewrites that the main one has now."""
        main = self.main.graph
        if graph.captured is main.captured:
            return main
        if graph.rewrites == main.rewrites:
            return graph
        if (key := id(graph.captured)) not in self._updated:
            self._updated[key] = graph.rewritten(main.rewrites)
        return self._updated[key]

    def _like_main(self, found: Capture) -> Capture:
        main = self.main.graph
        graph = align(found.graph, main.captured).rewritten(main.rewrites)
        return self._narrowed(replace(found, graph=graph))

    def _narrowed(self, found: Capture) -> Capture:
        nodes = dict(zip(found.graph.output_names, found.graph.outputs, strict=True))
        kept = {name: nodes[name] for name in self.outputs if name in nodes}
        return replace(found, graph=found.graph.returning(kept)) if kept else found

    def for_training(self, model: nn.Module, call: Call) -> Graph:
        dtype = float_type(model)
        key = tuple((type(m), m.training) for m in model.modules()), dtype, call.taps
        if found := self._find(key, call):
            return found
        for path, module in model.named_modules():
            if (
                isinstance(module, nn.SyncBatchNorm)
                and module.training
                and torch.distributed.is_initialized()
            ):
                raise QuantizationError(
                    f"{path!r} is a SyncBatchNorm, whose exchange between ranks cannot be "
                    "captured. "
                    "Use plain batch norm, or qmodel.configure_training(freeze_batch_norm=True)."
                )
        call = call.to(call.tensors[0].device, dtype)
        # The caller's own hooks, such as those of checkpointing, must not see these trial runs.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            if key not in self._others:
                check_custom_backward(model, replace(call, taps=()))
            return self._add(key, model, call)

    def _find(self, key: object, call: Call) -> Graph | None:
        return next((c.graph for c in self._others.get(key, ()) if c.accepts(call)), None)

    def _add(self, key: object, model: nn.Module, call: Call) -> Graph:
        with exclusion.tracing():
            if known := self._find(key, call):  # another thread was first
                return known
            found = capture(model, call, self._axes(call, key in self._others), thorough=False)
            self._others.setdefault(key, []).append(found := self._like_main(found))
            return found.graph

    def _axes(self, call: Call, sizes_vary: bool) -> list[dict[int, str]]:
        """The example's dynamic axes, and for a new input, such as labels, those of equal size.

        From the second variant on, every axis that differs from the example's is dynamic too,
        so that batches of many sizes do not each need a capture.
        """
        graph = self.main.graph
        known = dict(zip(graph.inputs, self.main.axes, strict=True))
        axes = []
        for name, tensor in zip(call.names, call.tensors, strict=True):
            comparable = name in known and graph[name].rank == tensor.dim()
            axes.append(dict(known[name]) if comparable else {})
            for axis, size in enumerate(graph[name].sizes if comparable and sizes_vary else ()):
                if isinstance(size, int) and size != tensor.shape[axis] and tensor.shape[axis] > 1:
                    axes[-1][axis] = f"axis{axis}"
        sizes = call.sizes(axes)
        by_size = {(axis, sizes[name]): name for dynamic in axes for axis, name in dynamic.items()}
        for name, tensor, dynamic in zip(call.names, call.tensors, axes, strict=True):
            if name not in known:
                dynamic |= {
                    a: by_size[a, n] for a, n in enumerate(tensor.shape) if (a, n) in by_size
                }
        return axes
