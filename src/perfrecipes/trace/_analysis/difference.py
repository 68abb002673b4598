"""What changed between two traces of a step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from perfrecipes._costs.operators import COMPUTE_KINDS
from perfrecipes._report.groups import UNKNOWN
from perfrecipes._report.label import Label
from perfrecipes._report.plain import Data
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import duration, shape, signed_duration
from perfrecipes._step.intervals import Array, Intervals, durations
from perfrecipes.trace._analysis.attribution import Work, attribute
from perfrecipes.trace._analysis.breakdown import break_down, names_by
from perfrecipes.trace._analysis.comparison import compare, joint_label
from perfrecipes.trace._analysis.pricing import price
from perfrecipes.trace._analysis.scope import Scope, scope_of
from perfrecipes.trace._analysis.sites import idle_by_line
from perfrecipes.trace._analysis.steps import work_by_step
from perfrecipes.trace._analysis.totals import by_name, self_times
from perfrecipes.trace._data.columns import KERNEL
from perfrecipes.trace._data.names import short_name, short_names
from perfrecipes.trace._data.nesting import NONE
from perfrecipes.trace._data.recording import Recording

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Tally = dict[str, tuple[float, float | None]]  # a step's nanoseconds and calls, by name
_SAME_FLOPS = 0.01
_TITLES = {  # whose time each table has, and what its rows are
    "kinds": ("A step", "kind"),
    "operators": ("A step", "operator"),
    "lines": ("A step", "line"),
    "idle_lines": ("A step's idle time", "line"),
    "kernels": ("A step", "kernel"),
    "host_calls": ("A step", "host call"),
    "host_operators": ("A step's host time", "operator"),
}


@dataclass(frozen=True)
class Change(Data):
    """One name's time, and its number of calls, in a mean step of each trace."""

    name: str
    """The kind, operator, line, kernel or call."""
    before_ns: float
    """Its time in the first trace."""
    after_ns: float
    """Its time in the second."""
    before_calls: float | None
    """Its calls in the first trace, or None where calls are not counted."""
    after_calls: float | None
    """The same for the second."""

    _json_adds = ("change_ns",)

    @property
    def change_ns(self) -> float:
        """Positive if it takes longer."""
        return self.after_ns - self.before_ns


@dataclass(frozen=True, repr=False)
class Diff(Result):
    """Two traces, step for step. Each list holds :class:`Change`, the largest first."""

    before_ns: float
    """A mean step of the first trace, as :class:`Breakdown` counts it."""
    after_ns: float
    """The same for the second."""
    kinds: list[Change]
    """By kind. These changes add up to the step's."""
    operators: list[Change]
    """The time that is not idle, by operator."""
    lines: list[Change]
    """The same by line, if both traces have Python frames."""
    idle_lines: list[Change]
    """The idle time, by the function that the host was in. It needs frames too."""
    kernels: list[Change]
    """The durations of kernels, copies and fills."""
    host_calls: list[Change]
    """The host's time in calls of the runtime and driver."""
    host_operators: list[Change]
    """Beside a GPU, the host's time in operators and labels, less those nested in them."""
    differences: dict[str, str]
    """Why the two may not be alike, in sentences: under ``"gpu"``, ``"world_size"``, ``"work"``,
    ``"steps"``, ``"graph"``, ``"modelled"`` and ``"profiler"``. It is empty if nothing was seen to
    differ."""
    label: Label
    """Where the figures come from."""
    spread_ns: float | None = None
    """The largest difference that noise between steps could explain. It is the range of the
    steadier trace's steps, from the tenth percentile to the ninetieth, or two standard errors of
    the difference if that is more. None if neither trace marks several steps."""

    _json_adds = ("change_ns", "changed", "cause")

    @property
    def change_ns(self) -> float:
        """Positive if a step takes longer."""
        return self.after_ns - self.before_ns

    @property
    def changed(self) -> bool:
        """Whether the difference lies outside the spread."""
        return abs(self.change_ns) > (self.spread_ns or 0)

    @property
    def cause(self) -> str | None:
        """Where most of the change lies, in a sentence. None if nothing has changed."""
        if not self.changed or not (kind := self._leader(self.kinds)):
            return None
        what = 'work of the kind "other"' if kind.name == "other" else f"{kind.name} time"
        said = f"The largest part of the change is {what}, {signed_duration(kind.change_ns)}"
        if kind.name == "idle":
            hosts = sorted(self.host_calls + self.host_operators, key=lambda c: -abs(c.change_ns))
            lists = [self.idle_lines, hosts]
        else:
            lists = [self.operators, self.kernels, self.lines]
        leaders = [each for each in map(self._leader, lists) if each]
        large = [each for each in leaders if 3 * abs(each.change_ns) >= abs(kind.change_ns)]
        names = [short_name(c.name) if c in self.kernels else c.name for c in large]
        if not large:
            return f"{said}."
        on = (
            "On the host, the largest change is"
            if kind.name == "idle"
            else "The largest single change is"
        )
        also = f" (see also {'; '.join(names[1:])})" if names[1:] else ""
        return f"{said}. {on} {signed_duration(large[0].change_ns)} in {names[0]}{also}."

    def _leader(self, changes: list[Change]) -> Change | None:
        """The largest that goes the same way as the step."""
        alike = (c for c in changes if c.change_ns * self.change_ns > 0 and c.name != UNKNOWN)
        return next(alike, None)

    def _verdict(self) -> list[str]:
        if self.spread_ns is None:
            spread = "There are too few steps to tell a change from noise."
        else:
            spread = f"The spread between steps is {duration(self.spread_ns)}"
            spread += "." if self.changed else ", so the difference is within the noise."
        return [f"{self._headline()}.", *filter(None, [self.cause]), spread]

    def tables(self, top: int = 6) -> dict[str, Table]:
        """The largest changes of each list that has any, by the list's name.

        :param top: How many rows each table shows.
        """
        return {
            name: _table(whose, heading, entries, top, self.label)
            for name, (whose, heading) in _TITLES.items()
            if (entries := getattr(self, name))
        }

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each kind's time before and after.

        :param ax: The axes to draw on. By default, new ones.
        """
        from perfrecipes.trace._plots import changes

        pairs = {kind.name: (kind.before_ns, kind.after_ns) for kind in self.kinds}
        return changes.draw(pairs, self._headline(), self.label, ax)

    def _headline(self) -> str:
        ratio = f" ({self.change_ns / self.before_ns:+.1%})" if self.before_ns else ""
        return f"A step went from {duration(self.before_ns)} to {duration(self.after_ns)}{ratio}"

    def _opening(self) -> Text:
        return Text([*self._verdict(), *self.differences.values()])

    def _parts(self, top: int = 6) -> list[Result]:
        tables = list(self.tables(top).values())
        unlabelled = [replace(table, label=None) for table in tables[:-1]]
        return [
            self._opening(),
            *unlabelled,
            *tables[-1:],
        ]


def diff(
    before: Recording, after: Recording, *, step: int | None = None, device: int | str | None = None
) -> Diff:
    """Say what changed a step's time: by kind, operator, line, kernel and host call.

    Figures are means over the profiler's steps, or without those over the optimizer's, so the
    traces may differ in length. A trace with neither counts as one step, unless its kernels repeat
    and those of the other do too.

    :param before: The trace of the first run.
    :param after: That of the second.
    :param step: Compare only this step of each, counted from 0.
    :param device: Which of several GPUs to compare. By default, each trace's busiest.
    :returns: The changes, the largest first.
    :raises TypeError: If either is not one trace.
    :raises ValueError: If only one has GPU work, or one lacks that step or GPU.

    >>> before = trace.simulate([100, 100], host_us=10)
    >>> after = trace.simulate([100, 150], host_us=10)
    >>> change = trace.diff(before, after).kernels[0]
    >>> change.name, change.change_ns
    ('kernel_1', 50000.0)
    """
    scopes = (
        scope_of(before, step, device, name="before"),
        scope_of(after, step, device, name="after"),
    )
    if scopes[0].on_host != scopes[1].on_host:
        raise ValueError(
            "one trace has work on a GPU and the other has none, so their times are unlike"
        )
    old, new = (
        _Side(attribute(s), count) for s, count in zip(scopes, _step_counts(scopes), strict=True)
    )
    lists = {name: _changes(old.tally(name), new.tally(name)) for name in _TITLES}
    if not all(len(each._frames.rows) for each in (before, after)):
        lists["lines"], lists["idle_lines"] = [], []
    return Diff(
        old.scope.total_ns / old.steps,
        new.scope.total_ns / new.steps,
        **lists,
        differences=dict(_differences(old, new)),
        label=joint_label(before, after),
        spread_ns=_spread([_lengths(each) for each in scopes if len(each.steps) > 1]),
    )


def _spread(traces: list[Array]) -> float | None:
    """A slowdown that comes only in some steps must not hide in its own spread."""
    if not traces:
        return None
    steadier = min(float(np.ptp(np.percentile(each, [10, 90]))) for each in traces)
    return max(steadier, 2 * float(np.sqrt(sum(each.var(ddof=1) / len(each) for each in traces))))


def _lengths(scope: Scope) -> Array:
    edges = np.append(scope.start, np.maximum.accumulate(scope.step_ends))
    lengths = np.diff(edges - (scope.foreign | scope.unseen).before(edges))
    # The first has no step before it to overlap with.
    return np.asarray(lengths[len(lengths) > 2 :])


def _step_counts(scopes: tuple[Scope, Scope]) -> list[int]:
    marked = [len(s.steps) or (len(s.iterations) if len(s.iterations) > 1 else 0) for s in scopes]
    if all(marked) or not all(len(scope.rows) for scope in scopes):
        return [count or 1 for count in marked]
    found = [count or len(work_by_step(s)) for s, count in zip(scopes, marked, strict=True)]
    return found if any(marked) or min(found) > 1 else [1, 1]


@dataclass(frozen=True)
class _Side:
    work: Work
    steps: int

    @property
    def scope(self) -> Scope:
        return self.work.scope

    def tally(self, what: str) -> Tally:
        columns, scope, work = self.scope.columns, self.scope, self.work
        if what == "kinds":
            return {kind: (ns / self.steps, None) for kind, ns in break_down(work).items() if ns}
        if what == "operators":
            is_first = np.zeros(len(work.ns), bool)
            is_first[np.unique(work.operator, return_index=True)[1]] = True
            return self._grouped(names_by("operator", work), is_first & (work.operator != NONE))
        if what == "lines":
            return self._grouped(names_by("line", work), None)
        if what == "idle_lines":
            idle = scope.window - Intervals.of(work.events) if scope.on_host else scope.idle
            return {n: (ns / self.steps, None) for n, ns in idle_by_line(scope, idle).items()}
        if scope.on_host:
            return {}
        events, ns = {
            "kernels": (work.events, durations(work.events)),
            "host_calls": (columns.calls, durations(columns.calls)),
            "host_operators": (columns.operators, self_times(columns)),
        }[what]
        covered = slice(None) if what == "kernels" else scope.covers(events)
        totals = by_name(columns, events[covered], ns[covered])
        return {n: (t["total_ns"] / self.steps, t["count"] / self.steps) for n, t in totals.items()}

    def _grouped(self, names: Array, is_call: Array | None) -> Tally:
        times: Counter[str] = Counter()
        for name, ns in zip(names.tolist(), self.work.ns.tolist(), strict=True):
            times[name or UNKNOWN] += ns
        calls = None if is_call is None else Counter(names[is_call].tolist())
        return {
            name: (ns / self.steps, None if calls is None else calls[name] / self.steps)
            for name, ns in times.items()
        }

    def flops(self) -> Counter[str]:
        """A step's products, attention and convolutions, by kind and shapes."""
        found: Counter[str] = Counter()
        for row in price(self.work)[0]:
            if row.kind in COMPUTE_KINDS:
                shapes = ", ".join(shape(each) for each in row.shapes[:3] if len(each) > 1)
                found[f"{row.kind} of {shapes} in {row.dtype}"] += row.flops // self.steps
        return found


def _changes(before: Tally, after: Tally) -> list[Change]:
    found = []
    for name in before | after:
        absent = 0.0, None if (before.get(name) or after[name])[1] is None else 0.0
        (old, old_calls), (new, new_calls) = before.get(name, absent), after.get(name, absent)
        found.append(Change(name, old, new, old_calls, new_calls))
    return sorted(found, key=lambda change: -abs(change.change_ns))


def _differences(old: _Side, new: _Side) -> Iterator[tuple[str, str]]:
    first, second = old.scope.recording, new.scope.recording
    models = [each._gpu.name if each._gpu else each.gpu_name for each in (first, second)]
    modelled = [each.label.kind == "modelled" for each in (first, second)]
    if modelled[0] != modelled[1]:
        which = "first" if modelled[0] else "second"
        yield "modelled", f"The {which} trace is modelled, so a change may be the model's error."
    if all(models) and models[0] != models[1]:
        yield "gpu", f"The GPU differs: {first.gpu_name}, then {second.gpu_name}."
    if (sizes := (first.world_size or 1, second.world_size or 1))[0] != sizes[1]:
        yield "world_size", f"The world size differs: {sizes[0]}, then {sizes[1]}."
    graphed = [side.scope.columns.in_graph[side.scope.rows].any() for side in (old, new)]
    if graphed[0] != graphed[1]:
        yield "graph", f"Only the {'first' if graphed[0] else 'second'} trace replays a graph."
    eager, graph = (second, first) if graphed[0] else (first, second)
    is_replayed = graphed[0] != graphed[1] and all(len(side.scope.rows) for side in (old, new))
    is_the_same = is_replayed and compare(eager, graph).same_work
    if not is_the_same and (work := _work_difference(old, new, any(graphed))):
        yield "work", work
    if not (len(old.scope.steps) and len(new.scope.steps)):
        yield (
            "steps",
            "At least one trace marks no steps, so the numbers of steps were taken to be "
            f"{old.steps} and {new.steps}.",
        )
    if not any(modelled) and bool(len(first._frames.rows)) != bool(len(second._frames.rows)):
        yield "profiler", "Only one trace has Python frames, and recording those slows the host."


def _work_difference(old: _Side, new: _Side, graphed: bool) -> str | None:
    before, after = old.flops(), new.flops()
    if before and after and not graphed:
        moved = Counter({name: abs(after[name] - before[name]) for name in before | after})
        if moved.total() <= _SAME_FLOPS * before.total():
            return None
        return (
            f"The work differs: {before.total() / 1e9:,.4g} GFLOP a step, then "
            f"{after.total() / 1e9:,.4g}. The largest difference is in "
            f"{moved.most_common(1)[0][0]}."
        )
    if old.scope.on_host:
        what, counts = "operators", [len(side.work.ns) / side.steps for side in (old, new)]
    else:
        what = "kernels"
        counts = [(side.work.events["kind"] == KERNEL).sum() / side.steps for side in (old, new)]
    if abs(counts[1] - counts[0]) <= _SAME_FLOPS * counts[0]:
        return None
    return (
        f"The work may differ: {counts[0]:,.6g} {what} a step, then {counts[1]:,.6g}. A trace has "
        "no shapes to compare FLOPs by."
    )


def _table(whose: str, heading: str, entries: list[Change], top: int, label: Label) -> Table:
    short = short_names(each.name for each in entries[:top]) if heading == "kernel" else {}
    formats: dict[str, Format] = {"before": duration, "after": duration, "change": signed_duration}
    rows: list[list[Any]] = [
        [
            short.get(e.name, e.name),
            e.before_ns,
            e.after_ns,
            e.change_ns,
            e.before_calls,
            e.after_calls,
        ]
        for e in entries
    ]
    if entries[0].before_calls is not None:
        formats |= {"calls before": "{:,.6g}", "calls after": "{:,.6g}"}
    rows = [row[: 1 + len(formats)] for row in rows]
    table = Table([heading, *formats], rows, f"{whose}, by {heading}", label, formats=formats)
    return table if heading == "kind" else table._first(top)
