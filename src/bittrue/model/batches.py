"""Telling a model's inputs from the labels in whatever a data loader yields."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from bittrue.capture.calls import Call, is_several
from bittrue.capture.checking import isolated
from bittrue.capture.packing import Padded, padded
from bittrue.capture.structure import Slot, flatten
from bittrue.capture.tracing import copy_module
from bittrue.errors import QuantizationError, advice

_ONE_BATCH = Tensor, np.ndarray, Mapping, PackedSequence
_FLAGS = bool, int, float, str
LABELS = {
    "label",
    "labels",
    "label_ids",
    "target",
    "targets",
    "y",
    "start_positions",
    "end_positions",
}


def iterate(data: Any, purpose: str) -> Iterator[Any]:
    """The batches of `data`. A lone tensor or mapping is one batch, not a sequence of rows."""
    if isinstance(data, _ONE_BATCH):
        return iter([data])
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        raise QuantizationError(
            f"The {purpose} data is a Dataset of single samples. Wrap it in a DataLoader."
        )
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise QuantizationError(
            f"The {purpose} data is a {type(data).__name__}. Pass an iterable of batches, such as "
            "a DataLoader or a list of tensors."
        )
    return iter(data)


def count(data: Any) -> int | None:
    try:
        return 1 if isinstance(data, _ONE_BATCH) else len(data)
    except TypeError:
        return None


def no_data(purpose: str) -> QuantizationError:
    return QuantizationError(
        f"The {purpose} data is empty: it gave no batch. Check the loader; a generator can be "
        "read only once, and drop_last=True drops a short only batch."
    )


def as_tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    if type(value) in (list, tuple):
        return type(value)(map(as_tensors, value))
    return {k: as_tensors(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def call_for(example: Call, batch: Any, place: str) -> Call:
    """Put a batch's items in the places of the example's inputs. Flags keep their values."""
    if isinstance(batch, Call):
        return batch
    example = example.with_state((), [])
    batch, template = as_tensors(batch), dict(example.template)
    needed = [name for name, value in template.items() if _has_slot(value)]
    spread = next((name[1:] for name in example.positional if name.startswith("*")), None)
    while (
        isinstance(batch, list | tuple)
        and batch
        and isinstance(batch[0], Mapping)
        and not isinstance(template[needed[0]], Mapping)
    ):
        batch = batch[0]  # (inputs by keyword, labels)
    given: dict[str, Any] = {}
    if isinstance(batch, Mapping):
        given = {name: batch[name] for name in template if name in batch}
        if not given and len(needed) == 1:
            tensors = [v for k, v in batch.items() if isinstance(v, Tensor) and k not in LABELS]
            if isinstance(template[needed[0]], Mapping):
                given = {needed[0]: batch}
            elif len(tensors) == 1:
                given = {needed[0]: tensors[0]}
    else:
        items = list(batch) if is_several(batch) else [batch]
        if (
            items
            and is_several(items[0])
            and (
                not isinstance(template[needed[0]], list | tuple)
                or isinstance(template[needed[0]], Padded)
            )
        ):
            items = list(items[0])  # (positional inputs, labels)
        for name, value in template.items():
            if name == spread:
                nested = (
                    items
                    and isinstance(items[0], list | tuple)
                    and not isinstance(value[0], list | tuple)
                )
                items = list(items[0]) if nested else items
                given[name], items = tuple(items[: len(value)]), items[len(value) :]
                continue
            while name in needed and len(items) > 1 and items[0] is None:
                items.pop(0)  # it stands for an argument that the example left out
            if items and (name in needed or type(items[0]) is type(value)):
                given[name] = items.pop(0)
            elif items and value is None and _fills(example, name, items):
                raise QuantizationError(
                    f"{place} has a tensor for {name!r}, which is None in the example, and a file "
                    "has one set of inputs. Give it in every batch, or in none."
                )
    tensors, names, new = flatten(template | padded(given))
    missing = [name for name in example.names if name not in names]
    if missing or len(names) != len(example.names):
        holds = (
            f"the keys {', '.join(map(str, batch))}"
            if isinstance(batch, Mapping)
            else f"a {type(batch).__name__}"
        )
        lacks = (
            f"no tensor for the input {missing[0]!r}"
            if missing
            else "more tensors than the example"
        )
        raise QuantizationError(
            f"{place} has {lacks}: it holds {holds}. Give each batch the model's inputs "
            f"({', '.join(example.names)})"
            + advice(", or pass a function that runs the model itself.", ".")
        )
    for name, tensor in zip(names, tensors, strict=True):
        expected = example.tensors[example.names.index(name)]
        if (
            tensor.dim() != expected.dim()
            or tensor.is_floating_point() != expected.is_floating_point()
        ):
            raise QuantizationError(
                f"{place} gives {name!r} as {tensor.dtype} of shape {tuple(tensor.shape)}, and the "
                f"example was {expected.dtype} of shape {tuple(expected.shape)}. Batch and "
                "preprocess the data as for the float model."
            )
    same_form = repr(_listed(new)) == repr(_listed(template))
    return Call(tensors, names, template if same_form else new, example.positional, example.cut)


def _fills(example: Call, name: str, items: list[Any]) -> bool:
    """Whether the first item is for `name`, since the second is like the input after that."""
    later = list(example.template.values())[list(example.template).index(name) + 1 :]
    slots = flatten(later, Slot)[0]
    if not (slots and len(items) > 1 and all(isinstance(item, Tensor) for item in items[:2])):
        return False
    following = example.tensors[slots[0].index]
    return (items[1].shape[1:], items[1].dtype) == (following.shape[1:], following.dtype)


def _listed(value: Any) -> Any:
    """Loaders turn tuples into lists, which should not count as another kind of call."""
    if isinstance(value, list | tuple):
        return [_listed(item) for item in value]
    return {key: _listed(item) for key, item in value.items()} if isinstance(value, dict) else value


def _has_slot(value: Any) -> bool:
    return bool(flatten(value, Slot)[0])


def example_from(model: nn.Module, batch: Any) -> Any:
    """The model's inputs in a first batch, judged by the signature of `forward`."""
    batch = as_tensors(batch)
    parameters = list(inspect.signature(model.forward).parameters.values())
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    if (
        isinstance(batch, list | tuple)
        and batch
        and isinstance(batch[0], Mapping)
        and any(p.name in batch[0] for p in named)
    ):
        batch = batch[0]
    if isinstance(batch, Mapping):
        open_ended = any(p.kind == p.VAR_KEYWORD for p in parameters) and not named
        keys = [
            k
            for k in batch
            if k in required or (k not in LABELS and (open_ended or k in [p.name for p in named]))
        ]
        if keys:
            return {key: batch[key] for key in keys}
        tensors = [v for k, v in batch.items() if isinstance(v, Tensor) and k not in LABELS]
        alone = len(tensors) == 1 and _outputs(model, tensors) is not None
        return (tensors[0],) if alone else (batch,)
    items = list(batch) if is_several(batch) else [batch]
    images = all(isinstance(x, Tensor) and x.dim() == 3 and x.is_floating_point() for x in items)
    if images and is_several(batch) and len(required) == 1 and _outputs(model, items[:1]) is None:
        return (items,) if _outputs(model, [items]) is not None else tuple(items[:1])
    nested = items and is_several(items[0]) and len(required) != 1
    if nested and _outputs(model, items[:1]) is None and _outputs(model, items[0]) is not None:
        return tuple(items[0])
    fewest = max(len(required), 1)
    variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    most = fewest
    for index, item in enumerate(items[fewest : None if variadic else len(named)], fewest):
        parameter = named[index] if index < len(named) else None
        if item is None or (parameter and type(item) is type(parameter.default) in _FLAGS):
            continue  # it counts if an input follows it
        if not _is_input(item, parameter):
            break
        most = index + 1
    if not variadic:
        _refuse_if_labels_matter(model, items, most, named)
    if most == fewest and not variadic:
        return tuple(items[:fewest])
    trials = {
        n: y
        for n in range(fewest, len(items) + 1 if variadic else most + 1)
        if (y := _outputs(model, items[:n])) is not None
    }
    best = max((n for n in trials if n <= most), default=min(trials, default=fewest))
    # `*inputs` swallows labels without complaint, so keep only the items that matter.
    while variadic and best - 1 in trials and _same(trials[best - 1], trials[best]):
        best -= 1
    return tuple(items[:best])


def _is_label(parameter: inspect.Parameter) -> bool:
    return parameter.name in LABELS - {"y"} or isinstance(parameter.default, _FLAGS)


def _is_input(item: Any, parameter: inspect.Parameter | None) -> bool:
    if parameter and _is_label(parameter):
        return False
    if not isinstance(item, Tensor):
        return is_several(item) and bool(flatten(item)[0])
    classes = item.dim() <= 1 and not item.is_floating_point()
    return not classes or (parameter is not None and "len" in parameter.name)


def _refuse_if_labels_matter(
    model: nn.Module, items: list[Any], count: int, named: list[inspect.Parameter]
) -> None:
    """Whole numbers after the inputs are taken for classes, but may be an optional input."""
    pairs = list(zip(items, named, strict=False))
    index = next((i for i in range(count, len(pairs)) if items[i] is not None), None)
    if index is None or _is_label(named[index]) or not isinstance(items[index], Tensor):
        return
    without, given = _outputs(model, items[:count]), _outputs(model, items[: index + 1])
    if without and given and len(without) == len(given) and not _same(without, given):
        raise QuantizationError(
            f"Item {index} of each batch may be labels, or the input {named[index].name!r}, with "
            "which the model computes something else. Say which by passing example_inputs: the "
            f"first {index + 1} items of a batch if it is that input, or else the first {count}."
        )


def _same(a: list[Tensor], b: list[Tensor]) -> bool:
    return len(a) == len(b) and all(map(torch.equal, a, b))


def _outputs(model: nn.Module, items: Any) -> list[Tensor] | None:
    try:
        call = Call.of(model, items, {})
        call = call.to(next(iter([*model.parameters(), *call.tensors])).device)
        scratch = copy_module(model, share_parameters=True, watchers=True)
        for module in scratch.modules():
            module.training = False
        with isolated(call.tensors[0].device):
            return flatten(call.fresh().run(scratch))[0]
    except Exception:
        return None
