"""What a late rank did for longer than a punctual one, on its way to the same collectives."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perfrecipes._report.units import counted, duration
from perfrecipes._step.intervals import Array, Intervals, totals
from perfrecipes.trace._analysis.scope import scope_of
from perfrecipes.trace._data.columns import SPAN, each_name
from perfrecipes.trace._data.frames import function_of, is_users
from perfrecipes.trace._data.names import short_name
from perfrecipes.trace._data.recording import Recording

_COMMUNICATION = ("gloo:", "nccl:", "c10d::", "_c10d_functional::", "record_param_comms")
_CANDIDATES = 60
_MOST = 0.75  # of the largest excess


@dataclass(frozen=True)
class Stretch:
    """Some of one rank's time, on the clock of its own trace."""

    trace: Recording
    when: Intervals

    @cached_property
    def work(self) -> Array:
        """The GPU's, without collectives."""
        scope = scope_of(self.trace)
        events = scope.work[scope.columns.collective[scope.rows] == ""]
        return np.asarray(events[self.when.within(events["start"], events["end"]) > 0])

    @property
    def busy_ns(self) -> int:
        return (Intervals.of(self.work) & self.when).total

    def kernels(self) -> Counter[str]:
        names, inside = (
            self.trace._columns().names,
            self.when.within(self.work["start"], self.work["end"]),
        )
        sums = totals(self.work["name"], inside, len(names))
        return Counter({names[each]: int(sums[each]) for each in np.flatnonzero(sums)})

    @property
    def computing_ns(self) -> int:
        """The host's time in torch's own operators."""
        columns = self.trace._columns()
        own = columns.named(columns.operators, lambda name: name.startswith("aten::"))
        return (Intervals.of(columns.operators[own]) & self.when).total

    def on_the_host(self, also: Collection[str] = ()) -> Counter[str]:
        """The time inside each operator, label and function of the user's, with what it calls."""
        columns, frames = self.trace._columns(), self.trace._frames
        operators = columns.operators[list(SPAN.names or ())]
        operators = operators[~columns.named(operators, lambda n: n.startswith(_COMMUNICATION))]
        functions = frames.rows[each_name(frames.names, frames.rows["name"], _is_telling, bool)]
        found = Counter[str]()
        for events, names in (operators, columns.names), (functions, frames.names):
            sums = totals(
                events["name"], self.when.within(events["start"], events["end"]), len(names)
            )
            longest = np.argsort(-sums)[: np.count_nonzero(sums)].tolist()
            for name in longest[:_CANDIDATES] + [n for n in longest if names[n] in also]:
                found[names[name]] = (
                    Intervals.of(events[events["name"] == name]) & self.when
                ).total
        return found


def _is_telling(frame: str) -> bool:
    return is_users(frame) or frame in ("<built-in function sleep>", "Python GC")


def explain(late: Stretch, punctual: Stretch, peer: int, ns: int) -> tuple[str, str | None]:
    """A few sentences, and the line where the trace gives one. ``ns`` is to be explained."""
    more = late.busy_ns - punctual.busy_ns
    if len(late.work) and 2 * more >= ns:
        return _on_the_gpu(late, punctual, peer, more), None
    lead = "Its GPU was idle for most of the delay. " if len(late.work) else ""
    mine = late.on_the_host()
    theirs = punctual.on_the_host(also=mine)
    excess = mine - theirs
    largest = max(excess.values(), default=0)
    more = late.computing_ns - punctual.computing_ns
    operators = [name for name, _ in excess.most_common() if name.startswith("aten::")]
    if not len(late.work) and operators and 2 * more >= ns:
        return (
            f"Before those collectives it computed for {duration(more)} longer than rank {peer}. "
            f"The largest part of that, {duration(excess[operators[0]])}, is in {operators[0]}. "
            "Either the late rank has more work, such as longer sequences, or its cores are "
            "slower or shared."
        ), None
    if 2 * largest < ns:
        hint = "" if len(late.trace._frames.rows) else " Record with with_stack=True to see where."
        return (
            f"{lead}No single operator or label accounts for the delay, so the time went to "
            f"Python, to waiting for input, or to other processes on its cores.{hint}"
        ), None
    # What holds the cause is as much in excess as the cause is, so take the innermost.
    holders = sorted((n for n in excess if excess[n] >= _MOST * largest), key=mine.__getitem__)
    function = next(filter(None, map(function_of, holders)), None)
    name = next((each for each in holders if not each.startswith("<")), holders[0])
    shown = own.name if (own := function_of(name)) else name
    asleep = ", asleep" if name != holders[0] else ""
    return (
        f"{lead}Before those collectives the rank spent {duration(mine[name])} in "
        f"{shown}{asleep}, where rank {peer} spent {duration(theirs[name])}."
    ), function.source if function else None


def _on_the_gpu(late: Stretch, punctual: Stretch, peer: int, more: int) -> str:
    name, ns = (late.kernels() - punctual.kernels()).most_common(1)[0]
    mine, theirs = len(late.work), len(punctual.work)
    cause = (
        f"The late rank ran about as many kernels as rank {peer}, so either its inputs are larger "
        "or its GPU is slower: compare shapes, then clocks and temperature."
        if abs(mine - theirs) <= 0.02 * theirs
        else (
            f"The late rank ran {counted(mine, 'kernel')}, and rank {peer} ran {theirs:,}: share "
            "the work evenly."
        )
    )
    return (
        f"Before those collectives its GPU computed for {duration(more)} longer than rank "
        f"{peer}'s. The kernel that added most, {duration(ns)}, is {short_name(name)}. {cause}"
    )
