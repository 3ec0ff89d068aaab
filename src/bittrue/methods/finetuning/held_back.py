"""Parting the user's data into batches to train on, and a few that only judge."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from bittrue.calibration.data_pass import is_function
from bittrue.errors import QuantizationError, advice
from bittrue.model import batches

_LONE_ROWS = 32  # in each batch that is cut from one tensor
_ONE_IN, _MOST_HELD = 8, 16  # batches
_STEPS_EACH = 25  # for a held-back batch, so that the checks take less time than the steps

# The held-back batches, and a function that gives the others for the pass with that number.
_Parts = tuple[list[Any], Callable[[int], Iterable[Any]]]


class _Without:
    """A loader's batches of indices, as large as before, less some samples."""

    def __init__(self, sampler: Iterable[list[int]], held: set[int], size: int | None) -> None:
        self._sampler, self._held, self._size = sampler, held, size

    def __iter__(self) -> Iterator[list[int]]:
        kept = ([i for i in batch if i not in self._held] for batch in self._sampler)
        if self._size is None:
            yield from filter(None, kept)
            return
        stream, count = itertools.chain.from_iterable(kept), 0
        while len(batch := list(itertools.islice(stream, self._size))) == self._size or (
            batch and not count
        ):
            yield batch
            count += 1


def _like(loader: DataLoader, sampler: Any) -> DataLoader:
    keys = "num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context"
    return DataLoader(
        loader.dataset, batch_sampler=sampler, **{k: getattr(loader, k) for k in keys}
    )


def as_batches(data: Any) -> Any:
    if is_function(data):
        raise QuantizationError(
            "The training data is a function. Pass an iterable of batches, such as a DataLoader."
        )
    if isinstance(data, Tensor | np.ndarray) and data.ndim:
        size = min(max(len(data) // _ONE_IN, 1), _LONE_ROWS)
        return [data[start : start + size] for start in range(0, len(data), size)]
    if batches.count(data) == 1 or isinstance(data, str | bytes) or not isinstance(data, Iterable):
        return list(batches.iterate(data, "training"))
    return data


def _spread(length: int, count: int, turn: int) -> list[int]:
    middles = ((2 * i + 1) * length // (2 * count) for i in range(count))
    return sorted({(index + turn) % length for index in middles if length})


def _of_list(data: Sequence[Any], count: int, turn: int) -> _Parts:
    picks = _spread(len(data), count, turn)
    rest = [index for index in range(len(data)) if index not in picks]

    def shuffled(epoch: int) -> Iterable[Any]:
        return (data[index] for index in random.Random(epoch).sample(rest, len(rest)))

    return [data[index] for index in picks], shuffled


def _of_loader(loader: DataLoader, count: int, turn: int) -> _Parts:
    """One that shuffles would otherwise bring the held-back samples back in its next pass."""
    sampler: Any = loader.batch_sampler
    every = list(sampler)
    picks = [every[index] for index in _spread(len(every), count, turn)]
    rest = _like(loader, _Without(sampler, set(itertools.chain(*picks)), loader.batch_size))

    def one_pass(epoch: int) -> Iterable[Any]:
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        return rest

    return list(_like(loader, picks)), one_pass


def _of_stream(data: Iterable[Any], count: int, turn: int) -> _Parts:
    begun = [iter(data)]
    start = 0 if begun[0] is data else turn * count

    def one_pass(_: int) -> Iterable[Any]:
        return begun.pop() if begun else itertools.islice(data, start + count, None)

    return list(itertools.islice(begun[0], start, start + count)), one_pass


class Split:
    """`held` are the batches that judge. `stream` gives the others, pass after pass."""

    def __init__(self, data: Any, steps: int, turn: int) -> None:
        """Each `turn` holds back other batches."""
        length, self._steps = batches.count(data), steps
        count = max(min((length or steps) // _ONE_IN, steps // _STEPS_EACH, _MOST_HELD), 1)
        is_loader = type(data) is DataLoader and not isinstance(data.dataset, IterableDataset)
        if isinstance(data, Sequence):
            self.held, self._one_pass = _of_list(data, count, turn)
        elif is_loader and data.batch_sampler is not None:
            self.held, self._one_pass = _of_loader(data, count, turn)
        else:
            self.held, self._one_pass = _of_stream(data, count, turn)
        if not (self.held or turn):
            raise batches.no_data("training")
        if length == 1:
            raise QuantizationError(
                "The training data is one batch, and one must be held back to judge by. "
                + advice("Pass several batches.", "Give more data, or a smaller --batch-size.")
            )

    def stream(self, first_step: int) -> Iterator[Any]:
        """It ends only if the data cannot be read again."""
        for epoch in itertools.count(first_step):
            is_empty = True
            for batch in self._one_pass(epoch):
                is_empty = False
                yield batch
            if is_empty:
                return

    def ran_out(self, taken: int) -> QuantizationError:
        return QuantizationError(
            f"The training data ran out after {taken} of {self._steps} steps, beside the "
            f"{len(self.held)} batches that were held back, and gives nothing when it is read "
            "again. The model is unchanged. Pass a list or a DataLoader, or fewer steps."
        )
