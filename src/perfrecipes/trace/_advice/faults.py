"""Faults of the recording, and not of the program."""

from collections.abc import Iterator

import numpy as np

from perfrecipes._report.findings import Finding
from perfrecipes._report.units import counted
from perfrecipes._step.intervals import durations
from perfrecipes.trace._advice import codes
from perfrecipes.trace._analysis.scope import Scope, launched_earlier
from perfrecipes.trace._data.columns import KERNEL
from perfrecipes.trace._data.names import is_graph_launch


def faults(scope: Scope) -> Iterator[Finding]:
    columns = scope.columns
    if not (len(columns.gpu) or len(columns.calls) or len(columns.operators) or len(columns.steps)):
        yield codes.EMPTY_TRACE(
            "The trace holds no operator, call or kernel. The profiler's schedule begins a new "
            "cycle after its last active step, and an export after that is empty: give the "
            "schedule repeat=1."
        )
    early = columns.gpu[launched_earlier(columns) & (columns.gpu["kind"] == KERNEL)]
    if len(early) and early["end"].max() > (scope.start if scope.step is not None else -1):
        message = (
            f"{counted(len(early), 'kernel')} ran with no recorded launch. Such kernels were "
            "queued before recording began. They inflate the summary's totals, and the breakdown "
            "counts them separately. Synchronize before the profiler's first active step."
        )
        yield codes.LAUNCHED_BEFORE_RECORDING(message, int(durations(early).sum()) / 1000)

    if "cuda_profiler_range" in scope.recording._unread and not len(columns.gpu):
        yield codes.RANGE_PROFILE(
            "This is a profile of hardware counters, which replays each kernel and keeps no time "
            "for it. To see where the time goes, record again without profiler_metrics."
        )
        return
    lost, graphs = (
        columns.lost & scope.covers(columns.calls),
        columns.named(columns.calls, is_graph_launch),
    )
    if empty := int((lost & graphs).sum()):
        message = (
            f"{counted(empty, 'graph launch', 'graph launches')} had no kernels. The "
            "profiler lost them, and the GPU was not idle. Run an empty profiler session before "
            "you capture the graph, and synchronize before the recording ends."
        )
        yield codes.EMPTY_GRAPH_LAUNCH(message)
    if len(rows := np.flatnonzero(lost & ~graphs)):
        seen = np.flatnonzero(columns.launches)
        if not len(seen):
            remedy = (
                "The profiler recorded no kernel at all: ask for the GPU's activity in every "
                "profiler session, the first too, and look for a CUPTI error in the program's "
                "output."
            )
        elif rows[0] > seen[-1]:
            remedy = "The missing kernels are the last ones: synchronize before the recording ends."
        else:
            remedy = "Record fewer steps, in a new process, and after a warm-up step."
        message = (
            f"The profiler has no kernel for {counted(len(rows), 'launch', 'launches')} of "
            f"{len(rows) + len(seen):,}. The time in which the missing kernels may have run is "
            f"not counted as idle. {remedy}"
        )
        yield codes.LOST_KERNELS(message, scope.unseen.total / 1000)
