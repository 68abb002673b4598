"""From a log and a budget to a placement: curves first, and then exact replays."""

import decimal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from perfrecipes._report.units import size
from perfrecipes.embedding._directory.cache import sets_for
from perfrecipes.embedding._ids import Ints, Rows, joined, positive, table_sizes, tables_by_batch
from perfrecipes.embedding._place.allocation import Shape, allocate
from perfrecipes.embedding._place.placement import Group, Placement
from perfrecipes.embedding._replay.curve import MissCurve, Tally, no_ids
from perfrecipes.embedding._replay.simulation import Replayer, too_short

_BYTES = {"fp32": 4, "fp16": 2}
_OPTIMIZERS = {"sgd": ("EXACT_SGD", 0), "rowwise_adagrad": ("EXACT_ROWWISE_ADAGRAD", 4)}
_MANY_CONFLICTS = 0.001
_SMALLER = 0.85  # from one budget that is tried to the next


def place(
    batches: Iterable[Any],
    rows: Rows,
    dims: int | Sequence[int],
    budget_bytes: float,
    *,
    names: Sequence[str] | None = None,
    optimizer: Literal["sgd", "rowwise_adagrad"] = "sgd",
    precision: Literal["fp32", "fp16"] = "fp32",
    warmup: int = 0,
    ways: int = 32,
    progress: bool | None = None,
) -> Placement:
    """Say which tables to keep on the device and which to cache, and size a cache for each width.

    It seeks the fewest bytes fetched from the host. The choice comes from estimated curves, so it
    may not be the very best, and the figures that it reports come from exact replays.

    :param batches: As for :func:`simulate`. They are read twice, so give a list or a
        :func:`read_log`, and not an iterator.
    :param rows: Each table's height.
    :param dims: Each table's width, or one for all. FBGEMM needs multiples of 4.
    :param budget_bytes: The device memory for tables, caches and the optimizer's state.
    :param names: By default a log's own, or else numbers from 1.
    :param optimizer: Row-wise Adagrad keeps 4 bytes on the device for every row, cached or not.
    :param precision: Of the tables, and so of the caches.
    :param warmup: The first batches, which fill the caches and are not counted.
    :param ways: 32, or 64 on AMD's GPUs.
    :param progress: As for :func:`simulate`.
    :returns: Where each table goes, and what a batch then fetches.
    :raises ValueError: If the budget is below the least that these tables need, which it gives, if
        the log ends while a cache is still filling, or if an option or the log is invalid.

    >>> batches = [[torch.arange(8), torch.arange(8)]] * 4
    >>> advice = embedding.place(batches, [10, 20], 16, budget_bytes=1e6)
    >>> advice.groups[0].on_device
    {'1': 10, '2': 20}
    """
    heights = table_sizes(rows)
    widths = [
        positive("dims", d) for d in (dims if isinstance(dims, Iterable) else [dims] * len(heights))
    ]
    names = list(names or getattr(batches, "names", None) or map(str, range(1, len(heights) + 1)))
    if not len(heights) == len(widths) == len(names) == len(set(names)):
        raise ValueError(
            f"there are {len(heights)} heights, {len(widths)} widths and {len(set(names))} "
            "different names: give one of each for each table"
        )
    if odd := [width for width in widths if width % 4]:
        raise ValueError(
            f"FBGEMM needs widths that are multiples of 4: widen the tables of {odd[0]}"
        )
    if optimizer not in _OPTIMIZERS or precision not in _BYTES:
        raise ValueError("optimizer is 'sgd' or 'rowwise_adagrad', and precision 'fp32' or 'fp16'")
    if isinstance(batches, Iterator):
        raise ValueError("the batches are read twice: give a list, or a log from read_log")
    if warmup < 0:
        raise ValueError(f"warmup must be zero or more batches, not {warmup}")
    shapes = [Shape(n, width * _BYTES[precision]) for n, width in zip(heights, widths, strict=True)]
    kind, state_bytes = _OPTIMIZERS[optimizer]
    state = state_bytes * sum(heights)
    least = state + sum(min(s.cost(None), s.cost(positive("ways", ways))) for s in shapes)
    if not least <= budget_bytes < 2**63:
        raise ValueError(
            f"a budget of {budget_bytes:,.0f} bytes will not do: these tables need "
            f"{_exactly(least)} before any useful cache, since FBGEMM keeps {4 + state_bytes} "
            "bytes on the device for every row in host memory"
        )
    model = _Model(names, widths, shapes, ways, int(budget_bytes) - state, state_bytes)

    tallies = [Tally(height, ways, warmup) for height in heights]
    for tables in tables_by_batch(batches, rows, progress):
        for tally, ids in zip(tallies, tables, strict=True):
            tally.add(ids)
    if not any(any(tally.sizes) for tally in tallies):
        raise ValueError(no_ids(warmup))
    curves = [tally.curve() for tally in tallies]
    del tallies

    plans = [model.grown(allocate(shapes, curves, model.budget))]
    plans += filter(None, [model.uniform()])
    for tables in tables_by_batch(batches, rows, progress):
        for plan in plans:
            for cache in plan.values():
                cache.add(tables)
    settings = [f"optimizer=tbe.OptimType.{kind}"]
    if precision == "fp16":
        settings.append("weights_precision=tbe.SparseType.FP16")
    by_name, found = dict(zip(names, curves, strict=True)), []
    for plan in plans:
        groups, notes = model.results(plan, warmup)
        found.append(Placement(groups, int(budget_bytes), None, by_name, notes, settings))
    best = min(found, key=lambda each: each.fetched_bytes)
    for width, cache in plans[found.index(best)].items():
        if reason := too_short(cache.replayer.result()):
            whole = _exactly(state + sum(shape.cost(None) for shape in shapes))
            filled = model.filled_budget(curves, least - state)
            smaller = f"give {_exactly(state + filled)}, which this one fills, or " * bool(filled)
            raise ValueError(
                f"at width {width}, {reason}, so it cannot show how to spend this budget. Record a "
                f"longer log, or {smaller}give {whole}, which holds every table with no cache"
            )
    return replace(best, uniform=found[1] if found[1:] else None)


class _SharedCache:
    def __init__(self, heights: dict[int, int], load_factor: float, ways: int) -> None:
        self.heights, self.load_factor = heights, load_factor
        total = sum(heights.values())
        sets = sets_for(total, load_factor, ways)
        self.lines, self.replayer = sets * ways, Replayer(total, sets, ways, "lru")

    def add(self, tables: list[Ints]) -> None:
        self.replayer.add(joined([tables[i] for i in self.heights], list(self.heights.values())))


Plan = dict[int, _SharedCache]  # by width


@dataclass(frozen=True)
class _Model:
    names: list[str]
    widths: list[int]
    shapes: list[Shape]
    ways: int
    budget: int  # without the optimizer's state
    state_bytes: int

    def grown(self, lines: list[int | None]) -> Plan:
        """Spend what the knapsack left: on whole tables that fit, and then on all the caches."""
        spare = self.budget - sum(map(Shape.cost, self.shapes, lines))
        for i, shape in sorted(enumerate(self.shapes), key=lambda each: each[1].cost(None)):
            if (more := shape.cost(None) - shape.cost(lines[i])) <= spare:
                lines[i], spare = None, spare - more
        cached = {i: count for i, count in enumerate(lines) if count}
        in_lines = sum(self._line_bytes(i) * count for i, count in cached.items())
        plan = {}
        for width in sorted({self.widths[i] for i in cached}):
            own = {i: self.shapes[i].rows for i in cached if self.widths[i] == width}
            count = sum(cached[i] for i in own) * (in_lines + spare) // in_lines
            factor = _rounded_down((count - count % self.ways) / sum(own.values()))
            plan[width] = _SharedCache(own, factor, self.ways)
        return plan

    def filled_budget(self, curves: list[MissCurve], least: int) -> int:
        """A smaller budget whose caches have no more lines than the log has rows, or else 0."""
        budget = self.budget
        while (budget := int(_SMALLER * budget)) >= least:
            plan = replace(self, budget=budget).grown(allocate(self.shapes, curves, budget))
            if all(
                cache.lines <= sum(curves[i]._seen for i in cache.heights)
                for cache in plan.values()
            ):
                return budget
        return 0

    def uniform(self) -> Plan | None:
        line_bytes = {width: self._line_bytes(i) for i, width in enumerate(self.widths)}
        spare = self.budget - sum(shape.cost(0) for shape in self.shapes)
        spare -= self.ways * sum(line_bytes.values())  # each cache is rounded up to a whole set
        if spare <= 0:
            return None
        whole = sum(self._line_bytes(i) * shape.rows for i, shape in enumerate(self.shapes))
        return {
            width: _SharedCache(self._heights(width), _rounded_down(spare / whole), self.ways)
            for width in line_bytes
        }

    def results(self, plan: Plan, warmup: int) -> tuple[list[Group], list[str]]:
        groups, notes = [], []
        for width in sorted(set(self.widths)):
            heights, cache = self._heights(width), plan.get(width)
            row_bytes, cached = self.shapes[min(heights)].row_bytes, cache.heights if cache else {}
            whole = {i: rows for i, rows in heights.items() if i not in cached}
            nbytes = row_bytes * sum(whole.values()) + self.state_bytes * sum(heights.values())
            replay, fetched = None, 0.0
            if cache:
                replay = cache.replayer.result()
                if note := too_short(replay):
                    notes.append(f"at width {width}, {note}")
                replay = replace(replay, per_batch=replay.per_batch[warmup:])
                if replay.conflict_rate > _MANY_CONFLICTS:
                    notes.append(
                        f"at width {width}, the cache is too small for one batch, and "
                        f"{replay.conflict_rate:.1%} of its ids get no line"
                    )
                nbytes += Shape(replay.rows, row_bytes).cost(replay.sets * replay.ways)
                fetched = row_bytes * replay.totals[3] / len(replay.per_batch)
            named = [{self.names[i]: rows for i, rows in each.items()} for each in (whole, cached)]
            factor = cache.load_factor if cache else None
            groups.append(Group(width, named[0], named[1], factor, nbytes, fetched, replay))
        return groups, notes

    def _heights(self, width: int) -> dict[int, int]:
        return {i: shape.rows for i, shape in enumerate(self.shapes) if self.widths[i] == width}

    def _line_bytes(self, table: int) -> int:
        return self.shapes[table].cost(1) - self.shapes[table].cost(0)


def _exactly(nbytes: int) -> str:
    return f"{size(nbytes)} ({nbytes:,} bytes)"


def _rounded_down(load_factor: float) -> float:
    digits = decimal.Context(3, decimal.ROUND_DOWN)
    return float(digits.create_decimal_from_float(min(load_factor, 1.0)))
