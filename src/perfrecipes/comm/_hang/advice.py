"""Say what each culprit did and where to look next, or what evidence is missing."""

from collections import defaultdict
from collections.abc import Iterator

from perfrecipes._report.findings import Finding
from perfrecipes._report.units import counted, duration, ranks_named
from perfrecipes.comm._hang import codes
from perfrecipes.comm._hang.blame import Blame, Cycle, Doubt, Waiting
from perfrecipes.comm._hang.calls import DEFAULT_GROUP, Job, RecordedCall
from perfrecipes.comm._hang.mismatches import Mismatch

_MOST_NAMED = 4
_DEPENDS = "Look for a branch or a shape that depends on the rank or on its data"
_DOUBTS = {
    Doubt.NO_DUMP: (
        "Calls wait for {}, of which there is no dump. A rank that dies leaves no dump, but a "
        "lost file looks the same. We cannot tell which happened, since too many dumps are "
        "missing or too much else is wrong. Read the end of the log of each rank with no dump."
    ),
    Doubt.UNREAD: "Calls wait for {}, whose dump could not be read.",
    Doubt.OUTDATED: (
        "The job may have run on after the dump of {}: a peer has finished a call that is not in "
        "it. Dump every rank once the job has stopped, with its finished calls."
    ),
    Doubt.NOT_SHOWN: (
        "Calls may wait for {}, but the dumps do not show which ranks issued those calls and "
        "which did not."
    ),
    Doubt.MOST_ABSENT: "Most of a group, {}, did not issue a call and have nothing pending.",
    Doubt.CALL_TOO_MANY: "Either they stopped early, or {} made a call too many.",
    Doubt.UNRECORDED: (
        "Calls wait for {}, with nothing pending. But a rank looks the same while it waits for "
        "another in a send or a receive. While the job hangs, py-spy dump shows whether the rank "
        "is in such a call."
    ),
    Doubt.MAY_HAVE_FAILED: (
        "Calls wait for {}, whose last call may itself have failed, for want of a rank that no "
        "dump names. Gloo does not record a failure, so read the log."
    ),
    Doubt.UNFINISHED: (
        "Others have finished a call that {} did not. The dumps do not show whether a GPU or a "
        "link stopped, or the sizes differed."
    ),
}


def group_name(job: Job, group: str) -> str:
    description = job.descriptions.get(group, "undefined")
    if description == DEFAULT_GROUP:
        return "the default group"
    return f"group {group}" if description == "undefined" else description


def what_is_missing(blame: Blame, job: Job) -> Iterator[str]:
    for doubt, text in _DOUBTS.items():
        if ranks := [rank for rank, each in blame.doubts.items() if each is doubt]:
            yield text.format(ranks_named(ranks))
    if ranks := [rank for rank, dump in job.dumps.items() if dump.lost_pending]:
        yield (
            f"The oldest unfinished calls of {ranks_named(ranks)} are not in the dumps: the buffer "
            "has wrapped. Raise TORCH_FR_BUFFER_SIZE to see them."
        )
    elif not any(dump.calls for dump in job.dumps.values()):
        yield "No dump holds a call. If the job hung, run it with TORCH_FR_BUFFER_SIZE=2000."


def advise(blame: Blame, job: Job) -> Iterator[Finding]:
    for mismatch in blame.mismatches:
        yield _mismatch(mismatch, job)
    by_call = defaultdict(list)
    for rank, waiting in sorted(blame.idle.items()):
        by_call[waiting].append(rank)
    for waiting, ranks in by_call.items():
        yield _never_arrived(waiting, ranks, job)
    for rank, waiting in blame.dead.items():
        yield codes.NO_DUMP(
            f"Rank {rank} left no dump, and {_waiting(waiting, job)}. Every chain of waits ends "
            f"at rank {rank}, so the cause is on that rank or in something that it waits for. A "
            "process that has died cannot write a dump: read the end of its log, and its host's "
            "log, for a crash or the out-of-memory killer."
            + " The line given is where the others wait."
            * bool(waiting.call.source),
            source=waiting.call.source,
            ranks=[rank],
        )
    for rank, (call, finished) in sorted(blame.stalled.items()):
        yield codes.STALLED(
            f"Rank {rank} issued {_named(call, job)} and never saw it end, though "
            f"{ranks_named(finished)} finished it. So it waits for nobody: its GPU or its "
            "watchdog stopped. Look for a CUDA error in its log, and an Xid error in its host's "
            "log.",
            source=call.source,
            ranks=[rank],
        )
    for cycle in blame.cycles:
        yield _cycle(cycle, job)
    for each in blame.stuck:
        yield codes.STUCK_COLLECTIVE(
            f"No rank is absent, yet {_waiting(each, job)}. So the dumps blame no rank. If the "
            "job was running, the call was only in flight. If it hung, check the network, and any "
            "size that the dumps lack, such as an all-to-all's splits.",
            source=each.call.source,
        )


def _named(call: RecordedCall, job: Job) -> str:
    place = "in" if call.is_message else f"call {call.number:,} of"
    return f"{call.operation} ({place} {group_name(job, call.group)})"


def _waiting(each: Waiting, job: Job) -> str:
    verb = "waits" if len(each.ranks) == 1 else "wait"
    return f"{ranks_named(each.ranks)} {verb} in {_named(each.call, job)}"


def _at(call: RecordedCall) -> str:
    return f" at {call.source}" if call.source else ""


def _listed(parts: list[str]) -> str:
    more = [f"and {len(parts) - _MOST_NAMED:,} more"] if len(parts) > _MOST_NAMED else []
    return "; ".join(parts[:_MOST_NAMED] + more)


def _never_arrived(waiting: Waiting, ranks: list[int], job: Job) -> Finding:
    dump, who = job.dumps[ranks[0]], ranks_named(ranks)
    message = f"{who.capitalize()} did not issue the call: {_waiting(waiting, job)}. "
    if dump.too_late:
        timeout = duration(waiting.call.timeout_ns)
        message += f"Rank {dump.rank} came only after the timeout of {timeout}. "
    if dump.calls:
        last = dump.calls[-1]
        where = f", at {last.source}" if last.source else ""
        message += f"Before that call, rank {dump.rank} last called {_named(last, job)}{where}. "
    message += (
        f"{who.capitalize()} had no call pending, so the "
        f"{'host was' if len(ranks) == 1 else 'hosts were'} busy or had left the loop. Look for a "
        "branch, a data loader or a file that differs by rank. While the job hangs, py-spy dump "
        "shows the line."
    )
    if waiting.call.on_gloo:
        message += " It also shows a send or a receive, which gloo does not record."
    return codes.NEVER_ARRIVED(message, source=waiting.call.source, ranks=ranks)


def _cycle(cycle: Cycle, job: Job) -> Finding:
    steps = [f"{_waiting(each, job)} for {ranks_named(each.waits_for)}" for each in cycle.calls]
    unnamed = "" if cycle.odd else "The dumps do not show which of them is out of step. "
    first = (cycle.odd or cycle.members)[0]
    return codes.WAIT_CYCLE(
        f"These ranks wait for each other: {_listed(steps)}. {unnamed}Make every rank use its "
        "groups in the same order, and pair each send with a receive, as batch_isend_irecv does.",
        source=next(each.call.source for each in cycle.calls if first in each.ranks),
        ranks=cycle.odd,
    )


def _mismatch(mismatch: Mismatch, job: Job) -> Finding:
    call, group = mismatch.call, group_name(job, mismatch.call.group)
    if call.is_message:
        ends = sorted(mismatch.calls.items(), key=lambda end: end[1].operation != "send")
        (sender, sent), (receiver, received) = ends
        message = (
            f"Rank {sender} sends {sent.size}{_at(sent)}, and rank {receiver} expects "
            f"{received.size}{_at(received)}, in {group}. "
        )
        if mismatch.is_certain:
            message += "The dumps do not show which size is right. "
        else:
            message += (
                "Either this send and this receive belong together, or one rank has not issued "
                "the matching call. The dumps hold too few of the earlier messages to tell. "
            )
        message += "Make both work out the shape alike, or send the shape first."
    elif len(mismatch.sides) == 1:
        surplus = sum(each.surplus or 0 for each in mismatch.calls.values())
        message = (
            f"The split sizes of {_named(call, job)} do not add up: the ranks send "
            f"{counted(abs(surplus), 'element')} {'more' if surplus > 0 else 'fewer'} than they "
            "expect. Exchange the counts first, in an all-to-all of their own."
        )
    else:
        issued = [(ranks, mismatch.calls[ranks[0]]) for ranks in mismatch.sides]
        said = [f"{ranks_named(ranks)} issued {c.signature}{_at(c)}" for ranks, c in issued]
        unnamed = "" if mismatch.odd else "No side is a majority, so no rank is named. "
        message = (
            f"The ranks disagree at call {call.number:,} of {group}: {_listed(said)}. {unnamed}"
            f"{_DEPENDS}, at this call or just before."
        )
    return codes.MISMATCHED_CALL(message, source=call.source, ranks=mismatch.odd)
