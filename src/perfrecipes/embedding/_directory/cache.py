"""The directory of FBGEMM's cache: which id each line holds."""

import math
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from perfrecipes.embedding._directory import reference
from perfrecipes.embedding._ids import Ints, as_ids, positive

Policy = Literal["lru", "lfu", "lru_locked"]
POLICIES: tuple[Policy, ...] = get_args(Policy)
COUNTERS = (
    "calls",
    "requested",
    "unique",
    "unique_misses",
    "conflict_unique_misses",
    "conflict_misses",
)
_MAX_LINES = 2**31 - 1  # FBGEMM keeps locations in 32 bits


def sets_for(rows: int, load_factor: float, ways: int = 32) -> int:
    """The number of sets that FBGEMM gives a cache."""
    if not 0 < load_factor < math.inf:
        raise ValueError(f"load_factor must be a positive share of the rows, not {load_factor!r}")
    return max(1, -(-int(rows * load_factor) // positive("ways", ways)))


def check_size(sets: int, ways: int) -> None:
    if sets * ways > _MAX_LINES:
        raise ValueError(f"{sets * ways:,} lines are more than FBGEMM can address")


class Prefetch(NamedTuple):
    """What one batch did to the cache."""

    counters: Ints
    """The six of :data:`COUNTERS`."""
    locations: Ints
    """Each id's line, ``set * ways + way``, or -1 for a conflict miss or the sentinel."""
    lines: Ints
    """The lines that were filled."""
    inserted: Ints
    """The id that each of those now holds."""
    evicted: Ints
    """The id that each held before, or -1."""


class Cache:
    """FBGEMM's set-associative cache, one batch at a time.

    ``tags[set * ways + way]`` is the id in a line, or -1.

    :param rows: The table's height. Every id is below it.
    :param sets: The number of sets. A hash of an id picks its set.
    :param ways: The lines in a set, a power of two. FBGEMM has 32, or 64 on AMD's GPUs.
    :param policy: Which row a full set evicts: ``"lru"``, ``"lfu"``, or ``"lru_locked"`` for
        FBGEMM's ``prefetch_pipeline``.
    """

    _keys, _homes = np.empty(0, np.int64), np.empty(0, np.int32)  # only a sparse one has any

    def __init__(self, rows: int, sets: int, ways: int = 32, policy: Policy = "lru") -> None:
        self.rows, self.sets = positive("rows", rows), positive("sets", sets)
        self.ways, self.policy = positive("ways", ways), policy
        if self.ways & (self.ways - 1):
            raise ValueError(f"ways must be a power of two, not {ways}")
        if policy not in POLICIES:
            raise ValueError(f"policy is one of {', '.join(POLICIES)}; not {policy!r}")
        check_size(self.sets, self.ways)
        shape = self.sets, self.ways
        try:
            self.tags = np.full(self.sets * self.ways, -1, np.int64)
            self._stamps = np.zeros(shape, np.int64)
            self._locks = np.zeros(shape if policy == "lru_locked" else (0, 0), np.int64)
            self._counts = np.zeros(self.rows if policy == "lfu" else 0, np.int64)
        except MemoryError:
            raise ValueError(f"the state for {rows:,} rows does not fit in memory") from None
        self._heads = np.full(self.sets, -1, np.int64)
        self._network = np.array(list(reference.comparisons(self.ways)), np.uint32).reshape(-1, 2)
        self._now = 1

    def set_of(self, ids: Any) -> Ints:
        """The set that each id belongs to.

        :param ids: An integer array or tensor.
        """
        sets = [reference.set_of(id, self.sets) for id in as_ids(ids, self.rows).tolist()]
        return np.array(sets, np.int64)

    def prefetch(self, ids: Any) -> Prefetch:
        """Bring in what fits of a batch.

        :param ids: The batch, as an integer array or tensor.
        """

        from perfrecipes.embedding._directory import kernels  # numba is slow to import

        ids = as_ids(ids, self.rows)
        self._now += 1
        locations, moves = np.empty(len(ids), np.int64), np.empty((len(ids), 3), np.int64)
        distinct, missed, inserted, absent = kernels.prefetch(
            ids,
            self.rows,
            self._now,
            self.tags.reshape(-1, self.ways),
            self._stamps,
            self._locks,
            self._counts,
            self._keys,
            self._homes,
            self._heads,
            self._network,
            locations,
            moves,
        )
        counters = [len(ids) > 0, len(ids), distinct, missed, missed - inserted, absent]
        return Prefetch(np.array(counters, np.int64), locations, *moves[:inserted].T)

    def lookup(self, ids: Any) -> Ints:
        """Each id's line, or -1. It changes nothing.

        :param ids: An integer array or tensor.
        """
        from perfrecipes.embedding._directory import kernels

        return kernels.lookup(self.tags.reshape(self.sets, self.ways), as_ids(ids, self.rows))

    def release(self, locations: Ints) -> None:
        """Under ``"lru_locked"``, take one lock off each distinct line of an earlier prefetch.

        :param locations: Those that the prefetch returned.
        """
        if self.policy == "lru_locked":
            self._locks.reshape(-1)[locations[locations >= 0]] -= 1
