"""A few kernels that take most of a busy GPU's time, and that no formula can judge."""

from collections.abc import Iterator

import numpy as np

from perfrecipes._costs import operators
from perfrecipes._report.findings import Finding
from perfrecipes._report.units import duration
from perfrecipes._step.intervals import among, totals
from perfrecipes.trace._advice import codes
from perfrecipes.trace._advice.cause import share
from perfrecipes.trace._analysis.attribution import Work
from perfrecipes.trace._analysis.sites import users_line_of
from perfrecipes.trace._data.columns import KERNEL
from perfrecipes.trace._data.names import short_name
from perfrecipes.trace._data.nesting import NONE, at

_FEWEST_NAMES, _SHARE = 10, 0.6


def dominant(work: Work) -> Iterator[Finding]:
    scope, columns, events = work.scope, work.scope.columns, work.events
    is_priced = at(columns.named(columns.operators, operators.kind_of), work.operator, False)
    chosen = (events["kind"] == KERNEL) & ~work.of_kind("communication") & ~is_priced
    times = totals(events["name"][chosen], work.ns[chosen], len(columns.names))
    names = np.argsort(-times)[:2]
    if (
        np.count_nonzero(times) < _FEWEST_NAMES
        or (ns := int(times[names].sum())) < _SHARE * scope.total_ns
    ):
        return
    launches = events["launch"][among(events["name"], names) & (events["launch"] != NONE)]
    first, second = (f"{short_name(columns.names[n])} ({duration(times[n])})" for n in names)
    yield codes.DOMINANT_KERNELS(
        f"Two kernels take {share(scope, ns)}: {first} and {second}. The trace has no shapes to "
        "judge them by. Profile them with Nsight Compute or rocprof, or try another backend or "
        "tuning for them.",
        ns / 1000,
        source=users_line_of(scope, columns.calls[launches]),
    )
