"""A summary of one rank's trace: its collectives, and when it only communicated."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from perfrecipes._costs.tensors import tensors_in
from perfrecipes._report.label import Label
from perfrecipes._step import intervals
from perfrecipes._step.intervals import Intervals
from perfrecipes.trace._analysis.scope import Scope, scope_of
from perfrecipes.trace._data.columns import KERNEL, Columns, Group
from perfrecipes.trace._data.inputs import arguments
from perfrecipes.trace._data.names import labelled_kind
from perfrecipes.trace._data.nesting import NONE
from perfrecipes.trace._data.recording import ProcessGroup, Recording

MESSAGES = ("send", "recv", "send_recv")
_GATHERS = ("all_gather", "gather")


class Arrival(NamedTuple):
    """One rank's part in a collective. Its times are on the file's own clock."""

    start: int
    end: int
    kind: str
    nbytes: int | None
    is_a_share: bool  # the bytes are one rank's input to a gather
    group: Group | None
    step: str


@dataclass(frozen=True)
class Digest:
    calls: list[Arrival]  # in the order issued
    exposed: Intervals  # when it only communicated
    start: int
    end: int
    on_gpu: bool
    totals: tuple[int, int, int, int]  # kernels, and the time busy, spanned and in collectives
    groups: tuple[ProcessGroup, ...]
    host: str | None
    world_size: int | None
    label: Label


def digest(trace: Recording) -> Digest:
    scope = scope_of(trace)
    columns, origin = scope.columns, trace.origin_ns
    own = columns.devices.get(columns.busiest_device or "", np.zeros(0, int))
    gpu, on_gpu = columns.gpu[own], bool((columns.collective[scope.rows] != "").any())
    calls = _of_kernels(scope) if on_gpu else _of_gloo(scope)
    spans = Intervals([call.start for call in calls], [call.end for call in calls])
    exposed = scope.exposed_communication if on_gpu else spans - _computing(scope)
    in_kernels = intervals.busy(gpu[columns.collective[own] != ""])
    return Digest(
        [call._replace(start=call.start + origin, end=call.end + origin) for call in calls],
        Intervals(exposed.starts + origin, exposed.ends + origin),
        (scope.start if len(scope.steps) else trace._began_ns) + origin,
        scope.end + origin,
        on_gpu,
        (
            int((gpu["kind"] == KERNEL).sum()),
            intervals.busy(gpu),
            intervals.span(gpu),
            in_kernels or spans.total,
        ),
        trace._groups,
        trace._host,
        trace.world_size,
        trace.label,
    )


def _of_kernels(scope: Scope) -> list[Arrival]:
    columns = scope.columns
    rows = scope.rows[columns.collective[scope.rows] != ""]
    launch = columns.gpu["launch"][rows]
    order = np.argsort(launch if (launch != NONE).all() else rows, kind="stable")
    calls = []
    for row in rows[order].tolist():
        event, kind = columns.gpu[row], columns.collective[row]
        details, nbytes, is_a_share = columns.details[event["details"]], None, False
        if (label := columns.collective_label[row]) != NONE:
            nbytes, is_a_share = _bytes_of(columns, label), kind in _GATHERS
        step = _step_name(columns, int(columns.gpu_step[row]))
        times = int(event["start"]), int(event["end"])
        calls.append(
            Arrival(*times, kind, details.nbytes or nbytes, is_a_share, details.group, step)
        )
    return calls


def _of_gloo(scope: Scope) -> list[Arrival]:
    columns, operators = scope.columns, scope.columns.operators
    labelled = columns.named(operators, lambda name: name.startswith("gloo:"))
    rows = np.flatnonzero(labelled & scope.covers(operators))
    calls = []
    for row, step in zip(rows.tolist(), columns.step_at(operators["start"][rows]), strict=True):
        kind, nbytes = labelled_kind(columns.name_of(operators[row])), _bytes_of(columns, row)
        times = int(operators["start"][row]), int(operators["end"][row])
        is_a_share = kind in _GATHERS
        calls.append(
            Arrival(*times, kind or "unknown", nbytes, is_a_share, None, _step_name(columns, step))
        )
    return calls


def _bytes_of(columns: Columns, label: int) -> int | None:
    tensors = tensors_in(arguments(columns.inputs[columns.operators["inputs"][label]]))
    return sum(tensor.numel * tensor.itemsize for tensor in tensors if tensor.dtype) or None


def _step_name(columns: Columns, step: int) -> str:
    return "" if step == NONE else columns.name_of(columns.steps[step])


def _computing(scope: Scope) -> Intervals:
    """With gloo, when the host or a GPU ran an operator."""
    operators = scope.columns.operators
    works = scope.columns.named(operators, lambda name: name.startswith("aten::"))
    return Intervals.of(operators[works]) | Intervals.of(scope.work)


def moved(rank: Digest, ns: int) -> Digest:
    """On another clock."""
    return replace(
        rank,
        calls=[call._replace(start=call.start + ns, end=call.end + ns) for call in rank.calls],
        exposed=Intervals(rank.exposed.starts + ns, rank.exposed.ends + ns),
        start=rank.start + ns,
        end=rank.end + ns,
    )
