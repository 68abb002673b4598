"""The cache's inner loops, compiled by numba. Without numba they run as they are, slowly."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
Ints = NDArray[np.int64]

try:
    import numba
except ImportError:
    warnings.warn(
        "numba is missing, so the cache runs tens of times slower. Install it: pip install numba",
        stacklevel=2,
    )

    def compiled(function: F) -> F:
        # The hash is meant to wrap around.
        return cast(F, functools.wraps(function)(np.errstate(over="ignore")(function)))

else:

    def compiled(function: F) -> F:
        try:
            return cast(F, numba.njit(cache=True, error_model="numpy")(function))
        except RuntimeError:  # there is no folder that it may write its cache to
            return cast(F, numba.njit(error_model="numpy")(function))


@compiled
def set_of(id: int, sets: int) -> int:
    shift, h = np.uint64(33), np.uint64(id)
    h = (h ^ h >> shift) * np.uint64(0xFF51AFD7ED558CCD)
    h = (h ^ h >> shift) * np.uint64(0xC4CEB9FE1A85EC53)
    return np.int64((h ^ h >> shift) % np.uint64(sets))  # type: ignore[return-value]


@compiled
def place_of(keys: Ints, id: int) -> int:
    """Where an id's value is kept: at the id itself if there are no keys, or else by hashing."""
    if not len(keys):
        return id
    place = set_of(id, len(keys))
    while keys[place] != id and keys[place] >= 0:
        place = (place + 1) % len(keys)
    keys[place] = id
    return place


@compiled
def places_of(keys: Ints, ids: Ints) -> Ints:
    places = np.empty(len(ids), np.int64)
    for i, id in enumerate(ids):
        places[i] = place_of(keys, id)
    return places


@compiled
def give_homes(ids: Ints, homes: NDArray[np.int32], used: int) -> int:
    """Number each set from 1 as it is first touched. Returns how many have been."""
    for id in ids:
        index = set_of(id, len(homes))
        if not homes[index]:
            used += 1
            homes[index] = used
    return used


@compiled
def way_of(tags: Ints, id: int) -> int:
    """No early exit, so that it compiles to a few vector comparisons. At most one tag matches."""
    found = 0
    for way in range(len(tags)):
        found += (way + 1) * (tags[way] == id)
    return found - 1


@compiled
def lookup(tags: Ints, ids: Ints) -> Ints:
    sets, ways = tags.shape
    locations = np.empty(len(ids), np.int64)
    for i, id in enumerate(ids):
        index = set_of(id, sets)
        way = way_of(tags[index], id)
        locations[i] = -1 if way < 0 else index * ways + way
    return locations


@compiled
def sort_distinct(values: Ints, count: int) -> int:
    """Sort the first ``count`` values and drop repeats, in place. Returns how many are left."""
    if count > 48:
        values[:count].sort()
    else:
        for i in range(1, count):
            value, j = values[i], i
            while j > 0 and values[j - 1] > value:
                values[j] = values[j - 1]
                j -= 1
            values[j] = value
    kept = 1
    for i in range(1, count):
        if values[i] != values[kept - 1]:
            values[kept] = values[i]
            kept += 1
    return kept


@compiled
def rank_ways(packed: Ints, ways: int, network: NDArray[np.uint32]) -> None:
    """Sort ``key * ways + way`` by key alone, with no branch to mispredict."""
    for pair in range(len(network)):
        low, high = network[pair, 0], network[pair, 1]
        a, b = packed[low], packed[high]
        swap = a > (b | (ways - 1))
        packed[low], packed[high] = (b if swap else a), (a if swap else b)


@compiled
def prefetch(
    ids: Ints,
    sentinel: int,
    now: int,
    tags: Ints,
    stamps: Ints,
    locks: Ints,
    counts: Ints,
    keys: Ints,
    homes: NDArray[np.int32],
    heads: Ints,
    network: NDArray[np.uint32],
    locations: Ints,
    moves: Ints,
) -> tuple[int, int, int, int]:
    """Returns the distinct ids, those missed, those inserted, and the lookups left absent.

    ``locks`` and ``counts`` are empty unless the policy uses them. ``moves`` gets one row of
    (line, inserted, evicted) for each insertion. ``keys`` and ``homes`` are empty unless the state
    is sparse.
    """
    sets, ways = tags.shape
    locking, by_count = locks.size > 0, len(counts) > 0

    # Chain the batch's positions by set, so that each set is visited once, while it is in cache.
    following, touched = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    n_touched = distinct = missed = inserted = absent = 0
    for i in range(len(ids)):
        if ids[i] == sentinel:
            locations[i], distinct = -1, 1
            continue
        if by_count:
            counts[place_of(keys, ids[i])] += 1
        index = homes[set_of(ids[i], len(homes))] - 1 if len(homes) else set_of(ids[i], sets)
        touched[n_touched] = index
        n_touched += heads[index] < 0
        following[i], heads[index] = heads[index], i

    waiting, positions = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    packed = np.empty(ways, np.int64)
    for index in touched[:n_touched]:
        held, used = tags[index], stamps[index]
        n_waiting = n_unsure = 0
        i, heads[index] = heads[index], -1
        while i >= 0:
            way = way_of(held, ids[i])
            locations[i] = index * ways + way
            if way < 0:
                waiting[n_waiting] = ids[i]
                n_waiting += 1
            elif used[way] != now:
                used[way] = now
                distinct += 1
                if locking:
                    locks[index, way] += 1
            if way < 0 or by_count:  # LFU may evict this batch's own hits
                positions[n_unsure] = i
                n_unsure += 1
            i = following[i]
        if n_waiting == 0:
            continue

        n_waiting = sort_distinct(waiting, n_waiting)
        missed += n_waiting
        for way in range(ways):
            key = count_of(counts, keys, held[way]) if by_count else used[way]
            packed[way] = key * ways + way
        rank_ways(packed, ways, network)
        taken = 0
        for visit in range(min(n_waiting, ways)):
            way = packed[visit] & (ways - 1)
            if by_count:
                move_most_used_to(taken, waiting, n_waiting, counts, keys)
                if count_of(counts, keys, held[way]) > count_of(counts, keys, waiting[taken]):
                    break
            elif used[way] == now:
                break
            elif locking and locks[index, way] > 0:
                continue
            moves[inserted, 0] = index * ways + way
            moves[inserted, 1], moves[inserted, 2] = waiting[taken], held[way]
            held[way], used[way] = waiting[taken], now
            if locking:
                locks[index, way] += 1
            taken += 1
            inserted += 1
        for unsure in range(n_unsure):
            i = positions[unsure]
            way = way_of(held, ids[i])
            locations[i] = -1 if way < 0 else index * ways + way
            absent += way < 0
    return distinct + missed, missed, inserted, absent


@compiled
def count_of(counts: Ints, keys: Ints, id: int) -> int:
    return counts[place_of(keys, id)] if id >= 0 else 0


@compiled
def move_most_used_to(first: int, waiting: Ints, end: int, counts: Ints, keys: Ints) -> None:
    """One step of a selection sort by descending count, then ascending id."""
    best = first
    for i in range(first + 1, end):
        more = count_of(counts, keys, waiting[i]) - count_of(counts, keys, waiting[best])
        if more > 0 or (more == 0 and waiting[i] < waiting[best]):
            best = i
    waiting[first], waiting[best] = waiting[best], waiting[first]


@compiled
def recency_ranks(
    ids: Ints, places: Ints, slots: Ints, tree: Ints, owners: Ints, used: int, live: int
) -> Ints:
    """For distinct ids: how many ids were more recent when the batch began, or -1 if it is new.

    Each id holds a slot, counted from 1 and kept at its place in ``slots``. Later slots are more
    recent. ``tree`` is a Fenwick tree over the ``live`` occupied slots. The batch then takes the
    slots after ``used``.
    """
    ranks = np.full(len(ids), -1, np.int64)
    for i, place in enumerate(places):
        slot, older = slots[place], 0
        if slot:
            while slot:
                older += tree[slot]
                slot &= slot - 1
            ranks[i] = live - older
    for i, place in enumerate(places):
        owners[slots[place]] = -1
        for slot, change in ((slots[place], -1), (used + i + 1, 1)):
            while 0 < slot < len(tree):
                tree[slot] += change
                slot += slot & -slot
        slots[place], owners[used + i + 1] = used + i + 1, ids[i]
    return ranks
