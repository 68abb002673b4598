"""Work out what gloo does not record: who is in a group, and which calls went unanswered.

A call that timed out looks like one that succeeded. It failed if a member never made it, or made it
only after the timeout.
"""

import itertools
from collections import defaultdict

from perfrecipes.comm._hang.calls import DEFAULT_GROUP, Job, RankDump, RecordedCall

_PROMPTLY_NS = 60 * 10**9  # a file that is written later than this after a timeout may be a copy

_ByRank = dict[int, list[RecordedCall]]


def least_size(job: Job) -> int:
    """A mesh's groups of one description are of one size. A smaller one lacks some last ranks."""
    axes: dict[str, list[_ByRank]] = defaultdict(list)
    for group, by_rank in _by_group(job).items():
        if group not in job.members:
            axes[job.descriptions.get(group, "undefined")].append(by_rank)
    axes.pop("undefined", None)
    sizes = [
        len(axis) * max(map(len, axis))
        for axis in axes.values()
        if sum(map(len, axis)) == len(set().union(*axis)) == len(job.dumps)
    ]
    return max(sizes, default=0)


def complete(job: Job, size: int, size_is_known: bool) -> dict[str, list[int]]:
    """Fill in the groups, and mark the unanswered calls as pending.

    :returns: For each group that waits for a member whom no dump names, the ranks that it may be.
    """
    if not (groups := _by_group(job)):
        return {}
    inferred = groups.keys() - job.members.keys()
    note = "Gloo records no send or receive."
    if inferred:  # torch 2.16 writes the members
        note = "Gloo records no send or receive, and no group's members: a group is taken to hold "
        note += "the ranks that called it."
        if not size_is_known:
            note += f" The job is taken to have {size} ranks. If it had more, give its world size."
    job.notes.append(note)
    for group in inferred:
        is_default = job.descriptions.get(group) == DEFAULT_GROUP
        job.members[group] = tuple(range(size) if is_default else groups[group])
    if any(call.number > 1 for dump in job.dumps.values() for call in dump.calls):
        for dump in job.dumps.values():  # within the first step, any group may be unused
            dump.passes_messages |= dump.has_unused_group
    _stop_at_the_first_timeout(job, groups)

    groups, candidates = _by_group(job), {}
    # Calls that ended before their timeout, since their rank had gone on to the next by then.
    succeeded = {
        call
        for dump in job.dumps.values()
        for call, following in itertools.pairwise(dump.calls)
        if not call.pending and following.created_ns < call.created_ns + call.timeout_ns
    }
    missing = [rank for rank in range(size) if rank not in job.dumps]
    wrapped = [rank for rank, dump in job.dumps.items() if not dump.is_whole]
    for group, by_rank in groups.items():
        _mark_unanswered(by_rank, job.members[group], job.dumps, succeeded)
        last = {rank: calls[-1] for rank, calls in by_rank.items()}
        if len({c.number for c in last.values()}) > 1 or not succeeded.isdisjoint(last.values()):
            continue  # a member is known to be absent, or one went on before any timeout
        members = set(job.members[group])
        if members - last.keys() - set(missing):
            continue
        # Anyone may belong to a group that never got through a call.
        is_first = next(iter(last.values())).number == 1
        unheard = range(size) if is_first else [*missing, *wrapped]
        others = [rank for rank in unheard if rank not in members] if group in inferred else []
        is_late = all(_has_timed_out(call, job.dumps[rank]) for rank, call in last.items())
        # No member is lacking, or an earlier mismatch is fault enough without supposing one.
        is_whole = size_is_known or group not in inferred or _disagree(by_rank)
        if is_late and is_whole and not others and members == last.keys() and _all_met(last):
            job.notes.append(
                f"Every rank of {job.descriptions.get(group, group)} made its last call, so that "
                "call is taken to have ended. The dumps were written after the call's timeout, so "
                "they cannot rule out that it failed on the network."
            )
        elif is_late:
            for call in last.values():
                call.pending = True
            if others and members == last.keys():
                candidates[group] = others
        elif others or members != last.keys() or (group in inferred and not size_is_known):
            for rank, call in last.items():
                job.dumps[rank].may_have_failed = call
    for group, others in list(candidates.items()):
        if len(others) == 1 and (size_is_known or others[0] in job.dumps):
            job.members[group] = tuple(sorted([*job.members[group], *candidates.pop(group)]))
    return candidates


def _by_group(job: Job) -> dict[str, _ByRank]:
    found: dict[str, _ByRank] = defaultdict(dict)
    for rank, dump in job.dumps.items():
        for call in dump.calls:
            if call.on_gloo:
                found[call.group].setdefault(rank, []).append(call)
    return found


def _all_met(calls: dict[int, RecordedCall]) -> bool:
    """Then a late file proves no timeout: a process's first dump takes seconds to write."""
    is_alike = len({call.signature for call in calls.values()}) == 1
    return is_alike and not any(call.pending for call in calls.values())


def _disagree(by_rank: _ByRank) -> bool:
    made = {(call.number, call.signature) for calls in by_rank.values() for call in calls}
    return len(made) > len({number for number, _ in made})


def _has_timed_out(call: RecordedCall, dump: RankDump) -> bool:
    """Or is still running. Only the time of the file tells of a timeout."""
    late_by = dump.written_ns - call.created_ns - call.timeout_ns
    return call.pending or (call.timeout_ns > 0 and -(10**7) <= late_by <= _PROMPTLY_NS)


def _stop_at_the_first_timeout(job: Job, groups: dict[str, _ByRank]) -> None:
    """If a rank came after a timeout, forget what any rank did from then on."""
    deadlines = []
    for by_rank in groups.values():
        first: dict[
            int, tuple[RecordedCall, RecordedCall]
        ] = {}  # the earliest maker's call, and its last
        for calls in by_rank.values():
            for call in calls:
                if call.number not in first or call.created_ns < first[call.number][0].created_ns:
                    first[call.number] = call, calls[-1]
        for calls in by_rank.values():
            delays = [call.created_ns - first[call.number][0].created_ns for call in calls]
            skew = (
                delays[0] if len(calls) > 1 else 0
            )  # a clock that is ahead is late for every call
            for call, delay in zip(calls, delays, strict=True):
                earliest, its_last = first[call.number]
                deadline = earliest.created_ns + earliest.timeout_ns
                if 0 < earliest.timeout_ns <= delay - skew and its_last.created_ns < deadline:
                    deadlines.append(deadline)
                skew = min(skew, delay)
    if deadlines:
        deadline = min(deadlines)
        for dump in job.dumps.values():
            dump.too_late = next((c for c in dump.calls if c.created_ns >= deadline), None)
            dump.calls = [call for call in dump.calls if call.created_ns < deadline]


def _mark_unanswered(
    by_rank: _ByRank,
    members: tuple[int, ...],
    dumps: dict[int, RankDump],
    succeeded: set[RecordedCall],
) -> None:
    # A full buffer may have lost all that a rank did in a group which it seldom uses.
    reached = [
        by_rank[rank][-1].number if rank in by_rank else 0
        for rank in members
        if rank in by_rank or (rank in dumps and dumps[rank].is_whole)
    ]
    by_number = defaultdict(list)
    for calls in by_rank.values():
        for call in calls:
            by_number[call.number].append(call)
    by_all = min(reached, default=0)
    for number, same in by_number.items():
        # Gloo retires a call a moment after it returns, so a prompt dump can show it as running.
        has_ended = len(same) == len(members) and not all(call.pending for call in same)
        has_ended |= same[0].synchronizes and not succeeded.isdisjoint(same)
        for call in same:
            call.pending = number > by_all or (call.pending and not has_ended)
