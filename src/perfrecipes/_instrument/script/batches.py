"""Choose which of a ``DataLoader``'s batches the few steps of a forecast get.

Where batches differ in size, the largest decides whether the run fits, and it may come hours in.
"""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from perfrecipes._instrument import internals
from perfrecipes._instrument.patching import Patch
from perfrecipes._instrument.private_api import require
from perfrecipes._instrument.recorder.gpu_work import GpuWork

_KEPT, _MOST_BATCHES = 32, 20_000
_GLANCE_SECONDS, _SEARCH_SECONDS = 1, 10
# An evaluation is ended after this many batches, once it has taken some seconds to record.
_FEWEST_BATCHES, _ENOUGH_BATCHES, _ENOUGH_ENTRIES = 4, 250, 30_000
_NEGLIGIBLE_BYTES = 64 * 2**20


class Batches:
    def __init__(self, work: GpuWork, whole_loaders: bool) -> None:
        self._work, self._notes, self._whole_loaders = work, work.tape.notes, whole_loaders
        self.passes_without_gradients = 0
        self.has_updated = False
        self.were_changed = False  # in an evaluation, which may count on all of them
        self._since_the_largest: dict[int, int] = {}  # by each loader whose batches differ
        self._training: int | None = None  # the loader that was last drawn from before an update
        self._latest: int | None = None

    def note_update(self) -> None:
        self.has_updated, self._training = True, self._training or self._latest

    @property
    def are_settled(self) -> bool:
        """Whether the largest has been through a step. A library may fetch one batch ahead."""
        return self._since_the_largest.get(self._training or 0, 2) >= 2

    def patches(self) -> Iterator[Patch]:
        def iterate(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def in_this_process(loader: Any) -> Any:
                plain = copy.copy(loader)
                changes = {"num_workers": 0, "pin_memory": False, "timeout": 0}
                vars(plain).update(changes, persistent_workers=False, prefetch_factor=None)
                _start_a_worker(loader)
                batches = original(plain)
                return _Drawn(batches, self._choose(batches, loader, lambda: original(plain)))

            return in_this_process

        yield DataLoader, "__iter__", iterate

    def _choose(
        self, batches: Iterator[Any], loader: Any, anew: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        key, idle, passes = id(loader), 0, self.passes_without_gradients
        is_repeatable = not isinstance(loader.dataset, IterableDataset)
        first, sizes, largest, is_whole = _look_ahead(batches, is_repeatable)
        count, differ = len(sizes) if is_whole else _length(loader), _differ(sizes)
        true = anew() if is_repeatable and len(sizes) > _KEPT else itertools.chain(first, batches)
        if differ:
            mean = sum(sizes) / len(sizes)
            usual = min(first, key=lambda batch: abs(_size(batch) - mean))
            self._since_the_largest.setdefault(key, -2)
            self._notes.add(
                "A loader's batches differ in size. The peak is for the largest of "
                f"{'all' if is_whole else 'the first'} {len(sizes):,} batches that this GPU gets."
            )
        if differ and not is_repeatable and len(sizes) > _KEPT:
            true = itertools.chain(itertools.repeat(usual, len(sizes)), batches)
        start, held = len(self._work.tape.steps[-1]), list[int]()
        for batch in true:
            idle = idle + 1 if self.passes_without_gradients > passes else 0
            passes, self._latest = self.passes_without_gradients, key
            held.append(self._work.storages.allocated if idle else 0)
            if key != self._training and self._is_enough(
                held[-idle:] if idle else [], start, count
            ):
                return
            if differ and (self.has_updated or not self._whole_loaders):
                self._since_the_largest[key] += self.has_updated
                is_due = idle == 1 or (self.has_updated and self._since_the_largest[key] <= 0)
                if not (self._whole_loaders and not torch.is_grad_enabled()):
                    batch = copy.deepcopy(largest if is_due else usual)
                self.were_changed |= idle > 0
            if loader.pin_memory:
                batch = require("torch.utils.data._utils.pin_memory", "pin_memory")(batch)
            yield batch

    def _is_enough(self, held: list[int], start: int, count: int | None) -> bool:
        """Of an evaluation. ``held`` is what was allocated after each of its batches."""
        is_long = len(held) >= _ENOUGH_BATCHES or (
            len(self._work.tape.steps[-1]) - start > _ENOUGH_ENTRIES
        )
        if self._whole_loaders or len(held) < _FEWEST_BATCHES or not is_long:
            return False
        growth = (held[-1] - held[2]) / (len(held) - 3)  # the second batch may be the largest
        if growth * (count or _MOST_BATCHES) > _NEGLIGIBLE_BYTES:
            return False  # its results stay on the GPU
        self.were_changed = True
        self._notes.add(
            f"A loader for evaluation or inference was ended after {len(held):,} batches. "
            "Anything that the script builds from their results is smaller than in a real run."
        )
        return True


class _Drawn:
    """An iterator that still has the attributes of torch's own."""

    def __init__(self, original: Any, chosen: Iterator[Any]) -> None:
        self._original, self._chosen = original, chosen

    def __iter__(self) -> "_Drawn":
        return self

    def __next__(self) -> Any:
        return next(self._chosen)

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _start_a_worker(loader: Any) -> None:
    """A data set may open its files there."""
    if loader.num_workers and loader.worker_init_fn:
        workers = require("torch.utils.data._utils", "worker")
        workers._worker_info = workers.WorkerInfo(
            id=0, num_workers=1, seed=0, dataset=loader.dataset
        )
        try:
            loader.worker_init_fn(0)
        finally:
            workers._worker_info = None


def _look_ahead(
    batches: Iterator[Any], is_repeatable: bool
) -> tuple[list[Any], list[int], Any, bool]:
    """The first batches, the sizes of those seen, the largest, and whether that was all."""
    first, sizes, largest, most, start = list[Any](), list[int](), None, -1, time.monotonic()
    differ = False
    for batch in batches:
        first += [batch] if len(sizes) < _KEPT else []
        sizes.append(_size(batch))
        if sizes[-1] > most:
            largest, most = batch, sizes[-1]
        differ = differ or most != sizes[0] or sizes[-1] != sizes[0]
        seconds = time.monotonic() - start
        # A stream's batches are gone once drawn, so it is searched only if they differ.
        if not sizes[0] or len(sizes) >= (_MOST_BATCHES if differ or is_repeatable else _KEPT):
            return first, sizes, largest, False
        if len(sizes) > 3 and seconds > (_SEARCH_SECONDS if differ else _GLANCE_SECONDS):
            return first, sizes, largest, False
    return first, sizes, largest, True


def _differ(sizes: list[int]) -> bool:
    """A short last batch is no difference."""
    return len(set(sizes[:-1])) > 1 or (bool(sizes) and sizes[-1] > sizes[0])


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _size(batch: Any) -> int:
    """Its number of elements. A batch that is on the GPU already counts as none."""
    if isinstance(batch, torch.Tensor):
        return 0 if internals.is_fake(batch) else batch.numel()
    if isinstance(batch, np.ndarray):
        return batch.size
    if isinstance(batch, Mapping):
        return sum(map(_size, batch.values()))
    return sum(map(_size, batch)) if isinstance(batch, list | tuple) else 0
