"""Choose which causes become findings, and give each its gain."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from perfrecipes._report.findings import Finding, Findings, by_gain
from perfrecipes._report.units import duration
from perfrecipes._step.intervals import busy
from perfrecipes.trace._advice import (
    alignment,
    communication,
    compiling,
    fusion,
    host,
    kernels,
    transfers,
)
from perfrecipes.trace._advice.cause import NOTICEABLE, Cause
from perfrecipes.trace._advice.faults import faults
from perfrecipes.trace._analysis.attribution import Work, attribute
from perfrecipes.trace._analysis.edits import Bound
from perfrecipes.trace._analysis.scope import Scope, scope_of
from perfrecipes.trace._analysis.sites import Sites
from perfrecipes.trace._analysis.taping import Replay
from perfrecipes.trace._data.recording import Recording

_NOTHING = 0.01  # of its cost


def findings(
    trace: Recording, step: int | None = None, device: int | str | None = None, alone: bool = True
) -> Findings:
    """``alone`` is false where the other ranks' traces are being read too."""
    main = scope_of(trace, step, device)
    others = [name for name in main.columns.devices if name != main.device and device is None]
    scopes = [main]
    for name in others:
        scope = scope_of(trace, step, name, columns=main.columns)
        # A GPU that ran a stray copy or two is not one that the program tries to keep busy.
        if busy(scope.work) >= NOTICEABLE * busy(main.work):
            scopes.append(scope)
    causes = [(main, each) for each in (*host.slow_calls(main), *compiling.late(main))]
    found = [*faults(main)]
    # Where the profiler has lost most of the work, the rest says little.
    for scope in (each for each in scopes if len(each.work) and each.unseen.total < each.total_ns):
        work = attribute(scope)
        causes += ((scope, each) for each in _of_device(work, alone))
        found += kernels.dominant(work)
    replay = functools.cache(Replay)
    found += (_with_its_gain(*each, replay) for each in _worth_naming(causes, main.total_ns))
    return by_gain(found, trace.label)


def _of_device(work: Work, alone: bool) -> list[Cause]:
    sites = Sites(work)
    return [
        *host.idle_time(work.scope),
        *communication.exposed(work, sites, alone),
        *transfers.exposed(work),
        *fusion.unfused(work, sites),
        *alignment.misaligned(work, sites),
    ]


def _worth_naming(causes: list[tuple[Scope, Cause]], total_ns: int) -> list[tuple[Scope, Cause]]:
    """Those past their thresholds, and any noticeable one that is larger than one of those."""
    past = [cause.ns for _, cause in causes if cause.ns >= max(cause.threshold_ns, 1)]
    least = max(min(past, default=math.inf), NOTICEABLE * total_ns)
    return [each for each in causes if each[1].ns >= max(min(each[1].threshold_ns, least), 1)]


def _with_its_gain(scope: Scope, cause: Cause, replay_of: Callable[[Scope], Replay]) -> Finding:
    finding = cause.finding()
    if not (cause.fix and len(scope.work)):
        return finding
    fix, replay = cause.fix(), replay_of(scope)
    gain = replay.as_traced - replay.period(fix.edit)
    gain = gain if gain > _NOTHING * cause.ns else 0
    costs = f"The problem costs {duration(cause.ns / replay.steps)} a step"
    if gain:
        said = f"{costs}; fixing it saves about {duration(gain / replay.steps)} (modelled)"
        said += ", since the fix removes other waits too." if gain > 1.01 * cause.ns else "."
    else:
        said = f"{costs}, off the critical path: fixing it alone saves nothing (modelled)."
    bound = Bound(fix, scope.step, scope.device, replay.steps, Bound.identity_of(scope))
    return replace(finding, message=f"{finding.message} {said}", gain=gain / 1000, _fix=bound)
