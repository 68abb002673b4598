"""Time that the host costs the GPU."""

import re
import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np

from perfrecipes._costs.operators import COMPUTE_KINDS, kind_of
from perfrecipes._report.findings import Finding
from perfrecipes._report.units import counted, duration
from perfrecipes._step.codes import LAUNCH_BOUND_SHARE, LAUNCH_LESS
from perfrecipes._step.intervals import Array, Intervals, among, distinct, durations
from perfrecipes.trace._advice import codes
from perfrecipes.trace._advice.cause import (
    NOTICEABLE,
    Cause,
    commonest_call,
    is_start_up,
    share,
    the_gpu,
    under,
    without,
)
from perfrecipes.trace._analysis import gaps
from perfrecipes.trace._analysis.activities import Activity, activities
from perfrecipes.trace._analysis.edits import Edit, Fix
from perfrecipes.trace._analysis.scope import Scope
from perfrecipes.trace._analysis.sites import users_line_of
from perfrecipes.trace._data.columns import KERNEL

WORTH_NAMING_NS = 500_000

_WARM_UP = "warm up before you record"
_UNSEEN = (
    "The wait is for something that the trace does not show, such as another GPU, another process "
    "or work from before the recording. Record a later step, and see if the wait is still there."
)
_CALL_REMEDIES = {
    "GetDeviceProperties": "Ask once for each device and keep the answer, or read the one field "
    "with cudaDeviceGetAttribute.",
    "HostAlloc|HostMalloc|MallocHost": "Allocate pinned memory once and reuse it.",
    "Malloc": "The caching allocator is growing: keep shapes steady, and avoid empty_cache().",
    "Free": "Avoid empty_cache(), and leave room so that the allocator need not release memory.",
    "GraphLaunch": "A graph's first launch uploads it. The profiler slows every launch of a large "
    "one.",
    "Launch": "A slow launch on an idle GPU is usually loading its kernel.",
    "Memcpy": "Copy from pinned memory, with non_blocking=True.",
}
_SETTING_UP = re.compile(
    r"(Module|Library)Load|StreamCreate|StreamPriorityRange|GetDeviceCount|Ctx(Create|Retain)|cuInit"
)
_COMPILING = re.compile(r"dynamo_timed|_compile\.compile_inner|convert_frame\.py|triton/compiler/")
_IMPORTING = re.compile(r"frozen importlib|_lazy_init|_cuda_init")
_COLLECTING = re.compile(r"Python GC|built-in function collect")


def slow_calls(scope: Scope) -> Iterator[Cause]:
    calls = scope.columns.calls
    slow = np.flatnonzero(gaps.slow_calls(scope.columns) & scope.covers(calls) & scope.own)
    for name in distinct(calls["name"][slow]):
        rows = slow[calls["name"][slow] == name]
        when, threshold = Intervals.of(calls[rows]), NOTICEABLE * scope.total_ns
        yield Cause(
            int(durations(calls[rows]).sum()),
            threshold if _sets_up(scope, rows) else min(WORTH_NAMING_NS, threshold),
            partial(_slow_call, scope, rows),
            without(f"no slow {scope.columns.names[name]}", when, when & scope.idle),
        )


def _steps_with(scope: Scope, rows: Array) -> int:
    return len(distinct(scope.iterations.searchsorted(scope.columns.calls["start"][rows], "right")))


def _sets_up(scope: Scope, rows: Array) -> bool:
    columns, when = scope.columns, Intervals.of(scope.columns.calls[rows])
    first_kernel = columns.gpu["start"][columns.gpu["kind"] == KERNEL][:1]
    is_unmarked = len(scope.iterations) == 1 and not len(scope.steps)
    is_known = _SETTING_UP.search(columns.name_of(columns.calls[rows[0]]))
    return bool(
        is_start_up(scope, when)
        or (is_unmarked and when.before(first_kernel).sum() >= 0.8 * when.total)
        or (is_known and _steps_with(scope, rows) == 1)
    )


def _slow_call(scope: Scope, rows: Array) -> Finding:
    calls = scope.columns.calls[rows]
    name, total = scope.columns.name_of(calls[0]), int(durations(calls).sum())
    when, steps, count = Intervals.of(calls), _steps_with(scope, rows), len(scope.iterations)
    remedy = next((text for part, text in _CALL_REMEDIES.items() if re.search(part, name)), "")
    how_often = "a one-off" if len(calls) == 1 else "repeatedly"
    if _sets_up(scope, rows):
        how_often = "a one-off" if len(calls) == 1 else "early on"
        remedy = f"This is start-up: {_WARM_UP}."
    elif steps == count > 1:
        how_often, remedy = "on every step", remedy or "Make the call once, outside the loop."
    else:
        how_often = f"in {steps} of {count} steps" if count > 1 and len(calls) > 1 else how_often
        remedy = f"{remedy} If this is start-up, {_WARM_UP}."
    idle = (when & scope.idle).total
    hidden = ""
    if len(scope.work) and 2 * idle < total:
        hidden = f" The GPU was busy for {1 - idle / total:.0%} of that."
    message = (
        f"{name} held the host for {duration(total)} in {counted(len(calls), 'slow call')}"
        f"{under(scope, rows)}, {how_often}.{hidden} {remedy.strip()}"
    )
    source = users_line_of(scope, calls)
    return codes.EXPENSIVE_HOST_CALL(message, total / 1000, source=source, subject=name)


def idle_time(scope: Scope) -> Iterator[Cause]:
    shares, noticeable = gaps.share(scope), NOTICEABLE * scope.total_ns
    blocked, loading, held, short = shares.blocked, shares.loading, shares.held, shares.short
    unblocked = Edit(waits=blocked, unsynchronized=_blocking(scope, blocked))
    yield Cause(
        blocked.total,
        noticeable,
        partial(_blocked, scope, blocked),
        partial(Fix, "no blocking call", unblocked, blocked),
    )
    workers = without("no wait for the loader", gaps.loader_waits(scope), loading)
    yield Cause(loading.total, noticeable, partial(_loading, scope, loading), workers)
    stalled = partial(_stalled, scope, shares), partial(_unsynchronized, scope, shares)
    yield Cause(shares.stalled.total, noticeable, *stalled)
    unheld = partial(Fix, "no wait for what is unseen", Edit(waits=held), held)
    yield Cause(held.total, noticeable, partial(_held, scope, held), unheld)
    graphed = partial(Fix, "a CUDA graph", Edit(graphed=True), short)
    launch_bound = LAUNCH_BOUND_SHARE * scope.total_ns
    yield Cause(short.total, launch_bound, partial(_launch_bound, scope, short), graphed)
    for part in activities(scope, shares.long, noticeable) if len(shares.long) else ():
        moved = without(
            f"no wait for {part.name if part.context else 'the host'}", part.when, part.when
        )
        yield Cause(part.when.total, noticeable, partial(_busy, scope, part), moved)


def _unsynchronized(scope: Scope, shares: gaps.Gaps) -> Fix:
    """All the waits of those names, or the next one would take the place of each."""
    calls = scope.columns.calls
    alike = scope.columns.blocking & among(calls["name"], calls["name"][shares.waits])
    return Fix("no synchronization", Edit(unsynchronized=np.flatnonzero(alike)), shares.stalled)


def _blocking(scope: Scope, when: Intervals) -> Array:
    columns, calls = scope.columns, scope.columns.calls
    return np.flatnonzero(
        columns.blocking & scope.own & (when.within(calls["start"], calls["end"]) > 0)
    )


def _blocked(scope: Scope, when: Intervals) -> Finding:
    calls, rows = scope.columns.calls, _blocking(scope, when)
    call = commonest_call(scope, rows)
    if 2 * (gaps.held_up(scope) & when).total > when.total:
        remedy = f"Work that the host had already launched did not start either. {_UNSEEN}"
        if "Memcpy" in call:
            remedy += " A copy to pinned memory would not block the host."
    elif is_start_up(scope, when):
        remedy = f"This is start-up: {_WARM_UP}."
    elif "Memcpy" in call:
        remedy = (
            "Copy to and from pinned memory with non_blocking=True, so that the host can go on."
        )
    else:
        remedy = _UNSEEN
    message = (
        f"{the_gpu(scope)} shows no work for {share(scope, when.total)}, while the host was "
        f"blocked in {call} ({counted(len(rows), 'call')}). {remedy}"
    )
    return codes.SYNC_STALL(message, when.total / 1000, source=users_line_of(scope, calls[rows]))


def _held(scope: Scope, when: Intervals) -> Finding:
    message = (
        f"{the_gpu(scope)} shows no work for {share(scope, when.total)}, in "
        f"{counted(len(when), 'gap')}, although the next kernel had been launched. {_UNSEEN}"
    )
    return codes.STREAM_WAIT(message, when.total / 1000)


def _loading(scope: Scope, when: Intervals) -> Finding:
    columns = scope.columns
    in_this_process = columns.named(
        columns.operators, lambda n: "_SingleProcessDataLoaderIter" in n
    )
    if is_start_up(scope, when):
        remedy = "Most of that is the first batch, which is start-up"
        remedy += (
            f": {_WARM_UP}."
            if in_this_process.any()
            else ": with persistent_workers=True it is paid once, and not in every epoch."
        )
    elif in_this_process.any():
        remedy = "It loads in this process: give it workers (num_workers) and pin_memory=True."
    else:
        remedy = "Give it more workers (num_workers), or make a sample cheaper to load."
    message = (
        f"{the_gpu(scope)} had no work for {share(scope, when.total)}, while the host waited "
        f"for the DataLoader. {remedy}"
    )
    return codes.HOST_BUSY(message, when.total / 1000, subject="DataLoader")


def _stalled(scope: Scope, shares: gaps.Gaps) -> Finding:
    rows, ns = shares.waits, shares.stalled.total
    message = (
        f"The host waited {counted(len(rows), 'time')} for the GPU to finish its queued work, in "
        f"{commonest_call(scope, rows)}. {the_gpu(scope)} then sat idle for {share(scope, ns)}. "
        "Keep values on the GPU: call .item(), .cpu() and print less often, and copy from pinned "
        "memory."
    )
    source = users_line_of(scope, scope.columns.calls[rows])
    return codes.SYNC_STALL(message, ns / 1000, source=source)


def _launch_bound(scope: Scope, when: Intervals) -> Finding:
    typical = duration(statistics.median(durations(scope.work).tolist()))
    remedy = (
        "Capture more of the step in the graph."
        if scope.columns.in_graph[scope.rows].any()
        else LAUNCH_LESS
    )
    message = (
        f"{the_gpu(scope)} spent {share(scope, when.total)} waiting for the next launch, in "
        f"{counted(len(when), 'short gap')}; its median kernel takes {typical}. {remedy}"
    )
    return codes.LAUNCH_BOUND(message, when.total / 1000)


def _busy(scope: Scope, activity: Activity) -> Finding:
    when, context = activity.when, activity.context
    if _COMPILING.search(context):
        remedy = (
            f"The host was compiling: {_WARM_UP}, and if it recurs, run with TORCH_LOGS=recompiles."
        )
    elif _IMPORTING.search(context) or is_start_up(scope, when):
        remedy = f"This is start-up: {_WARM_UP}."
    elif _COLLECTING.search(context):
        remedy = "That is Python's garbage collector: call gc.freeze() once the model is built."
    elif activity.launches and kind_of(activity.name or "") in COMPUTE_KINDS:
        remedy = (
            "A product that is this slow to launch is usually choosing or loading its kernel for a "
            f"new shape: {_WARM_UP}, and keep shapes steady."
        )
    elif activity.launches:
        remedy = (
            "That code spends this time between its kernel launches: make it do less on the host, "
            "or compile it."
        )
    else:
        remedy = (
            "Take that work out of the step, or do it while the GPU is busy; a CUDA graph will "
            "not remove it."
        )
        if len(scope.iterations) == 1 and not (len(scope.steps) and activity.name):
            remedy += f" If this is start-up, {_WARM_UP}."
    if not (activity.source or len(scope.recording._frames.rows) or scope.recording._is_nsights):
        remedy += " Record with with_stack=True to see the line."
    doing = f"in {activity.name}" if activity.name else "in no single operator"
    message = (
        f"{the_gpu(scope)} had no work for {share(scope, when.total)}, while the host was "
        f"{doing}. {_longest(when)} {remedy}"
    )
    subject = activity.name if activity.context else None
    return codes.HOST_BUSY(
        message, when.total / 1000, source=activity.source, subject=subject or ""
    )


def _longest(when: Intervals) -> str:
    """So that the reader can find it on a timeline."""
    index = int(np.argmax(when.ends - when.starts))
    start, end = int(when.starts[index]), int(when.ends[index])
    return f"The longest such gap is {duration(end - start)}, {duration(start)} into the trace."
