"""Running a model's own code, in float, around its quantized part."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from bittrue import torch_private
from bittrue.capture.calls import Call, is_several
from bittrue.capture.cuts import Cut, Stop
from bittrue.capture.structure import Slot, flatten, unflatten
from bittrue.errors import QuantizationError, first_line
from bittrue.model.batches import LABELS, as_tensors, example_from
from bittrue.model.hooks import unwatched


@contextmanager
def _redirected(model: nn.Module, paths: Sequence[str], call: Callable[..., Any]) -> Iterator[Any]:
    """A view of the model in which those modules run `call(path, ...)`. Other threads and captures
    see the model itself, which takes over whatever attributes the view's code sets."""
    chosen, views = {model.get_submodule(path): path for path in paths}, []

    def view(module: Any) -> Any:
        if module in chosen:
            leaf = copy.copy(module)
            vars(leaf).update(torch_private.no_hooks(), forward=partial(call, chosen[module]))
            return leaf
        children = torch_private.children_of(module)
        new = {name: child if child is None else view(child) for name, child in children.items()}
        if all(new[name] is child for name, child in children.items()):
            return module
        torch_private.set_children(parent := copy.copy(module), new)
        views.append((module, parent, dict(vars(parent))))
        return parent

    try:
        yield view(model)
    finally:
        for module, parent, before in views:
            vars(module).update(
                {k: v for k, v in vars(parent).items() if before.get(k, ...) is not v}
            )


def _part_call(model: nn.Module, example: Call, given: Any, first: Any) -> Call:
    """`given` are the model's arguments, and `first` those of the part's first call."""
    assert example.cut
    if example.cut.wiring:
        tensors, _, template = flatten((list(first[0]), first[1]))
        if repr(template) != repr(example.cut.wiring[0]):
            raise example.cut.differs("passes other kinds of arguments to", 0)
        return example.with_tensors(tensors)
    args, kwargs = given
    whole = Call.of(model, args, kwargs)
    named = unflatten(whole.template, whole.tensors)
    named = {k: v for k, v in named.items() if k in example.template or k not in LABELS}
    positional = [name for name in whole.positional if name.lstrip("*") in named]
    return Call(*flatten(named), positional, example.cut)


def run_around(
    model: nn.Module,
    example: Call,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    part: Callable[[Call], Any],
    training: bool,
) -> Any:
    """In training, `part` gives every call's result. Otherwise it gives only what the rest reads,
    and the other results, whose sizes the rest may ask for, come from the float layers."""
    cut = example.cut
    assert cut
    start = None if cut.wiring else _part_call(model, example, (args, kwargs), None)
    if start:  # the model's first lines may write into its inputs, and they run twice
        start = start.with_tensors([tensor.clone() for tensor in start.tensors])
    results: Any = None
    pool, count = list[Tensor](), 0

    def call(path: str, /, *own: Any, **named: Any) -> Any:
        nonlocal results, count
        module, index = model.get_submodule(path), count
        if (count := count + 1) > len(cut.calls):
            return module(*own, **named)
        cut.expect(index, path)
        if index == 0:
            entry = start or _part_call(model, example, None, (own, named))
            pool.extend(entry.tensors)
            results = part(replace(entry, cut=replace(cut, everything=training)))
        _check_wiring(cut, index, pool, flatten((own, named))[0])
        if training:
            result = results[index]
        else:
            tensors, _, template = flatten(unwatched(module)(*own, **named))
            ours = {i: results[name] for name, (c, i) in cut.outputs.items() if c == index}
            result = unflatten(template, [ours.get(i, x) for i, x in enumerate(tensors)])
        tensors, _, template = flatten(result)
        pool.extend(tensors := [x if cut.wiring else x.clone() for x in tensors])
        return unflatten(template, tensors)

    with _redirected(model, cut.calls, call) as view:
        result = view(*args, **kwargs)
    if count < len(cut.calls):
        cut.expect(count, None)
    return result


def _check_wiring(cut: Cut, index: int, pool: list[Tensor], given: list[Tensor]) -> None:
    if cut.wiring:
        slots = flatten(cut.wiring[index], Slot)[0]
        expected = [id(pool[slot.index]) for slot in slots if slot.index < len(pool)]
        if expected != list(map(id, given)):
            raise cut.differs("passes other tensors to", index)


def entry_of(model: nn.Module, example: Call, batch: Any, place: str) -> Call:
    """What the quantized part is given when the model is called on a batch."""
    cut = example.cut
    assert cut
    batch, found = as_tensors(batch), []
    images = cut.listed and is_several(batch) and all(isinstance(x, Tensor) for x in batch)
    inputs = (batch,) if images and batch and batch[0].dim() == 3 else example_from(model, batch)
    whole = Call.from_example(model, inputs)
    args, kwargs = whole.to(next(model.parameters()).device).arguments()

    def stop(path: str, /, *own: Any, **named: Any) -> None:
        cut.expect(0, path)
        found.append(_part_call(model, example, None, (own, named)))
        raise Stop

    modes = {module: module.training for module in model.modules()}
    try:
        with _redirected(model.eval(), cut.calls, stop) as view, suppress(Stop):
            view(*args, **kwargs)
    except QuantizationError:
        raise
    except Exception as error:
        holds = "a mapping" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise QuantizationError(
            f"{place}, {holds}, makes the model fail before {cut.calls[0]!r} "
            f"({first_line(error)}). Batch and preprocess the data as for the float model."
        ) from error
    finally:
        for module, mode in modes.items():
            module.training = mode
    if not found:
        cut.expect(0, None)
    return found[0]
