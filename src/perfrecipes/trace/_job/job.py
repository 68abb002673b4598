"""All that is said of a job's ranks together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from perfrecipes._report.findings import Finding, Findings, by_gain
from perfrecipes._report.label import Label
from perfrecipes._report.table import Table
from perfrecipes._report.units import counted, duration, ranks_named
from perfrecipes._step.intervals import Intervals
from perfrecipes.trace._advice import codes
from perfrecipes.trace._data.recording import Recording
from perfrecipes.trace._job import clocks, lateness, matching, meanwhile
from perfrecipes.trace._job.arrivals import Arrivals, Collective
from perfrecipes.trace._job.digest import MESSAGES, Digest, moved
from perfrecipes.trace._job.lateness import Lateness

if TYPE_CHECKING:
    from perfrecipes.trace._explorer.explorer import Explorer

_MOST_EXPLORED = 16
_MUCH_WAITING, _UNEXPLAINED = 0.25, 0.05  # of the time
_MOST_EXPLAINED = 4  # each takes two traces to be read again


class Job:
    """``open_trace`` gives a rank's whole trace, which only a straggler's explanation needs."""

    def __init__(self, digests: dict[int, Digest], open_trace: Callable[[int], Recording]) -> None:
        self._open_trace = open_trace
        self._offsets = clocks.offsets(digests)
        zero = min(each.start - self._offsets[rank] for rank, each in digests.items())
        self._shifts = {rank: -zero - offset for rank, offset in self._offsets.items()}
        self._ranks = {rank: moved(each, self._shifts[rank]) for rank, each in digests.items()}
        self._matches = matching.match(self._ranks)
        labels = {each.label for each in digests.values()}
        several = Label("recorded", f"in {len(digests)} files, one a rank")
        self.label = labels.pop() if len(labels) == 1 else several

    @property
    def missing(self) -> list[int]:
        size = max(each.world_size or 0 for each in self._ranks.values())
        return [rank for rank in range(min(size, 2**20)) if rank not in self._ranks]

    def summary(self) -> Table:
        lasts = Counter(match.last for match in self._matches)
        columns = ["rank", "kernels", "GPU busy", "GPU span", "in collectives"]
        rows = [[rank, *each.totals] for rank, each in self._ranks.items()]
        formats = dict.fromkeys(columns[2:], duration)
        if self._matches:
            columns += ["waiting", "times last"]
            formats["waiting"] = duration
            for row in rows:
                row += [self._waits[row[0]].total, lasts[row[0]]]
        return Table(columns, rows, label=self.label, formats=formats)

    @cached_property
    def arrivals(self) -> Arrivals:
        calls = [call for each in self._ranks.values() for call in each.calls]
        unmatched = len(calls) - sum(len(match.calls) for match in self._matches)
        notes = self._notes(sum(call.kind in MESSAGES for call in calls), unmatched)
        collectives = list(map(Collective._of, self._matches))
        return Arrivals(
            collectives, self._offsets, unmatched, list(notes), self.label, _matches=self._matches
        )

    def explorer(self) -> "Explorer":
        from perfrecipes.trace._explorer.explorer import Explorer
        from perfrecipes.trace._explorer.lanes import Lanes

        lanes = Lanes.empty()
        latest = sorted(self._ranks, key=lambda rank: -self._by_rank[rank].ns)
        for rank in sorted(latest[:_MOST_EXPLORED]):
            trace = self._open_trace(rank)
            lanes.add(trace, (), rank, trace.origin_ns + self._shifts[rank])
        return Explorer._of(lanes, self.label)

    def verdict(self) -> list[str]:
        waits = f"A rank waits for the others for up to {self._waiting_share():.0%} of the time."
        return [f"These are {counted(len(self._ranks), 'rank')} of one job.", waits]

    def _notes(self, messages: int, unmatched: int) -> Iterator[str]:
        if self.missing:
            named = ranks_named(self.missing)
            yield f"No trace of {named}. Waiting for a missing rank is counted as moving data."
        if shifted := [rank for rank, offset in self._offsets.items() if offset]:
            most = duration(max(map(abs, self._offsets.values())))
            yield f"The clock of {ranks_named(shifted)} was corrected, by up to {most}."
        if any(map(clocks.is_ambiguous, self._ranks.values())):
            yield (
                "No collective names its process group, so each is assigned to the largest group "
                "that fits its timing."
            )
        if messages:
            yield f"Not matched: {counted(messages, 'send or receive', 'sends and receives')}."
        if unmatched > messages:
            yield f"Not matched: {counted(unmatched - messages, 'call')} with no counterpart."
        if (share := self._waiting_share()) >= _MUCH_WAITING and not (
            self._stragglers or self.missing
        ):
            yield (
                f"A rank waits for the others for {share:.0%} of the time, and no straggler "
                "stands out. The late rank may change from step to step, or most ranks may be "
                "slow."
            )
        if not self._matches:
            yield "No collective was matched across ranks, so no straggler can be named."

    @cached_property
    def _waits(self) -> dict[int, Intervals]:
        starts, ends = defaultdict(list), defaultdict(list)
        for match in self._matches:
            for rank, call in match.calls.items():
                starts[rank].append(call.start)
                ends[rank].append(call.start + match.waited(rank))
        return {rank: Intervals(starts[rank], ends[rank]) for rank in self._ranks}

    def _waiting_share(self) -> float:
        """Of the rank that waits the most while it computes nothing."""
        return max(
            (self._waits[rank] & each.exposed).total / max(each.end - each.start, 1)
            for rank, each in self._ranks.items()
        )

    @cached_property
    def _late(self) -> list[Lateness]:
        """Of the ranks that have a trace."""
        return lateness.stragglers(self._by_rank, self._ranks)

    @cached_property
    def _by_rank(self) -> dict[int, Lateness]:
        return lateness.by_rank(self._matches, self._ranks)

    @cached_property
    def _stragglers(self) -> list[Lateness]:
        least = max(self._unexplained_ns, lateness.of_missing_ranks(self._matches, self._ranks))
        return [each for each in self._late if each.certain_ns > least]

    @cached_property
    def _unexplained_ns(self) -> int:
        """The most that any rank can have waited for those that have no trace."""
        lacking = [match for match in self._matches if not match.is_complete]
        after = Intervals([match.begun for match in lacking], [match.ended for match in lacking])
        return max((after & each.exposed).total for each in self._ranks.values())

    def findings(self, by_rank: dict[int, Findings]) -> Findings:
        """Stragglers first, since the others' waiting is what many of the rest are made of."""
        return Findings([*self.stragglers(), *by_gain(_merged(by_rank))], self.label)

    def stragglers(self) -> list[Finding]:
        found = self._stragglers
        if len(found) > _MOST_EXPLAINED:
            return [self._straggler(found[0], [each.rank for each in found[1:]])]
        return [self._straggler(each, []) for each in found] or [
            *self._missing_ranks(),
            *self._turns(),
        ]

    def _turns(self) -> Iterator[Finding]:
        """No rank stands out, since each is late in its turn."""
        late, ns = lateness.in_turn(self._by_rank, self._ranks)
        if late and not self.missing:
            why, source = self._meanwhile(late[0])
            if "Python GC" in why:
                why += " Call gc.disable(), and gc.collect() on the same step on every rank."
            share = ns / max(each.end for each in self._ranks.values())
            found = codes.STRAGGLER(
                f"The late rank changes: {len(late)} ranks each keep the others waiting in turn, "
                f"for {duration(ns)} in all, {share:.0%} of the time. Rank {late[0].rank} cost the "
                f"most. {why}",
                ns / 1000,
                source=source,
                ranks=[late[0].rank, *sorted(each.rank for each in late[1:])],
            )
            yield replace(found, gain=found.cost)

    def _missing_ranks(self) -> Iterator[Finding]:
        share = self._unexplained_ns / max(max(each.end for each in self._ranks.values()), 1)
        if self.missing and (share >= _UNEXPLAINED or self._late):
            yield codes.MISSING_RANKS(
                f"There is no trace of {ranks_named(self.missing)}, so no straggler is named. "
                f"After every other rank had arrived, collectives went on for {share:.0%} of the "
                "time, either moving data or waiting for a missing rank. Add the missing traces.",
                self._unexplained_ns / 1000,
            )

    def _straggler(self, late: Lateness, others: list[int]) -> Finding:
        rank = late.rank
        own = [match for match in self._matches if rank in match.calls]
        span = max(each.end for each in self._ranks.values())
        message = (
            f"Rank {rank} came last to {sum(match.last == rank for match in own):,} of its "
            f"{counted(len(own), 'collective')}, and kept the median rank waiting for "
            f"{duration(late.ns)}, {late.ns / span:.0%} of the time. "
        )
        if others:
            message += (
                f"It is the worst of {len(others) + 1} late ranks: look at what they have in "
                "common. "
            )
        if (unrecorded := late.ns - late.recorded_ns) > 0.1 * late.ns:
            message += (
                f"For {duration(unrecorded)} of the wait, this rank's recording had not begun, so "
                "the trace cannot say why: the profiler's own start may be the cause. Record more "
                f"steps. The other {duration(late.recorded_ns)} is recorded. "
            )
        why, source = self._meanwhile(late)
        if self.missing:
            why += f" There is no trace of {ranks_named(self.missing)}, which may be late too."
        ranks = [rank, *sorted(others)]
        found = codes.STRAGGLER(message + why, late.ns / 1000, source=source, ranks=ranks)
        return replace(found, gain=found.cost)  # only what nothing hid was counted

    def _meanwhile(self, late: Lateness) -> tuple[str, str | None]:
        weights = Counter[int]()
        for delay in late.delays:
            weights[delay.match.median] += delay.ns - delay.unrecorded_ns
        peer = weights.most_common(1)[0][0]

        def stretch(rank: int) -> meanwhile.Stretch:
            trace, own = self._open_trace(rank), self._ranks[rank]
            starts = [own.start if d.since is None else d.since for d in late.delays]
            ends = [delay.match.calls[rank].start for delay in late.delays]
            when = Intervals(starts, ends) - own.exposed
            zero = trace.origin_ns + self._shifts[rank]
            return meanwhile.Stretch(trace, Intervals(when.starts - zero, when.ends - zero))

        return meanwhile.explain(stretch(late.rank), stretch(peer), peer, late.recorded_ns)


def _merged(by_rank: dict[int, Findings]) -> Iterator[Finding]:
    """One finding for all the ranks that have it, in the words and figures of the worst."""
    alike = defaultdict(list)
    for rank, findings in by_rank.items():
        for each in findings:
            alike[each.code, each._subject, each.source, each.module].append((rank, each))
    for found in alike.values():
        rank, worst = max(found, key=lambda pair: pair[1].cost or 0)
        ranks = tuple(dict.fromkeys(rank for rank, _ in found))
        whose = (
            f" These figures are from rank {rank}, where the cost is largest."
            if len(ranks) > 1
            else ""
        )
        yield replace(worst, message=worst.message + whose, rank=rank, ranks=ranks)
