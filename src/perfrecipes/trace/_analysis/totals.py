"""Totals of a trace."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from perfrecipes._report.label import Label
from perfrecipes._report.result import Result
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import duration
from perfrecipes._step.intervals import Array, busy, durations, span, totals
from perfrecipes.trace._data.columns import KERNEL, Columns
from perfrecipes.trace._data.names import is_graph_launch, short_names
from perfrecipes.trace._data.nesting import NONE
from perfrecipes.trace._data.recording import Recording

Totals = dict[str, dict[str, Any]]
_TIMES = ("time", "host", "GPU busy", "GPU span")


@dataclass(frozen=True, repr=False)
class Summary(Result):
    """Exact totals in nanoseconds. Nothing is clipped to the profiler's steps."""

    kernels: int
    """The number of kernels."""
    kernel_ns: int
    """The sum of their durations."""
    devices: Totals
    """For each device: ``busy_ns``, the union of its events, and ``span_ns``, first to last."""
    graph_launches: int
    """The number of CUDA or HIP graph launches."""
    graph_kernels: int
    """The kernels that they replayed."""
    kernels_without_launch: int
    """Kernels with no launch in the file, as when that came before recording began."""
    host_calls: Totals
    """``count`` and ``total_ns`` of each runtime or driver call, longest first."""
    kernel_totals: Totals
    """The same for each kernel name."""
    operators: Totals
    """The same for each operator, in host time that leaves out the operators nested in it."""
    collectives: Totals
    """The same for each collective, under the trace's own name for it if it gives one. ``kind`` is
    as in :attr:`GpuEvent.collective_kind`, but also goes by a label such as ``nccl:all_to_all``
    around the launch. ``nbytes`` counts the sizes that the trace gives."""
    steps: list[dict[str, Any]]
    """Each step's ``name``, ``host_ns``, and the ``kernels``, ``busy_ns`` and ``span_ns`` of the
    work that it launched."""
    graphs: list[dict[str, Any]]
    """The same for each graph launch."""
    label: Label
    """Where the figures come from."""
    not_understood: dict[str, int] = field(default_factory=dict)
    """The number of events in each category that could not be read. No figure includes them."""

    def tables(self, top: int = 6) -> dict[str, Table]:
        """The first rows of each part that has any: ``overview``, ``kernels``, ``host_calls``,
        ``operators``, ``collectives``, ``steps`` and ``graphs``.

        :param top: How many rows each table shows.
        """

        def table(title: str, columns: list[str], rows: list[list[Any]]) -> Table:
            formats = {name: duration for name in columns if name in _TIMES}
            return Table(columns, rows, title, self.label, formats=formats)._first(top)

        def timed(title: str, what: str, entries: Totals) -> Table:
            short = short_names(list(entries)[:top]) if what == "kernel" else {}
            rows = [[short.get(n, n[:60]), t["count"], t["total_ns"]] for n, t in entries.items()]
            return table(title, [what, "count", "time"], rows)

        def launched(title: str, entries: list[dict[str, Any]]) -> Table:
            times = ("host_ns", "busy_ns", "span_ns")
            rows = [[e["name"], e["kernels"], *(e[t] for t in times)] for e in entries]
            if not self.devices:
                return table(title, ["name", "host"], [[row[0], row[2]] for row in rows])
            return table(title, ["name", "kernels", "host", "GPU busy", "GPU span"], rows)

        collectives = [
            [t["kind"], t["count"], t["nbytes"] or None, t["total_ns"]]
            for t in self.collectives.values()
        ]
        parts = {
            "overview": self._overview(),
            "kernels": timed("Kernels", "kernel", self.kernel_totals),
            "host_calls": timed("Host calls", "call", self.host_calls),
            "operators": timed("Operators, by their own host time", "operator", self.operators),
            "collectives": table("Collectives", ["name", "count", "bytes", "time"], collectives),
            "steps": launched("Steps", self.steps),
            "graphs": launched("Graph launches", self.graphs),
        }
        return {name: part for name, part in parts.items() if part.rows}

    def _overview(self) -> Table:
        figures: dict[str, tuple[float, Format]] = {
            "steps": (len(self.steps), "{:,}"),
            "kernels": (self.kernels, "{:,}"),
        }
        if self.graph_launches:
            name = f"of which in {self.graph_launches:,} graph launches"
            figures[name] = self.graph_kernels, "{:,}"
        for device, times in self.devices.items():
            idle = times["span_ns"] - times["busy_ns"]
            figures[f"GPU {device} busy"] = times["busy_ns"], duration
            figures[f"GPU {device} idle"] = idle, duration
            figures[f"GPU {device} idle share"] = idle / max(times["span_ns"], 1), "{:.0%}"
        if not self.devices:
            total = sum(operator["total_ns"] for operator in self.operators.values())
            figures["host time in operators and labels"] = total, duration
        for category, count in self.not_understood.items():
            figures[f"events not understood: {category[:40]}"] = count, "{:,}"
        rows = [[name, value] for name, (value, _) in figures.items()]
        title = "Totals, between a GPU's first event and its last" if self.devices else ""
        formats = {name: how for name, (_, how) in figures.items()}
        return Table(["figure", "value"], rows, title, self.label, _row_formats=formats)

    def _parts(self) -> list[Table]:
        """The tables, with the label only under the last."""
        *first, last = self.tables().values()
        return [*(replace(table, label=None) for table in first), last]


def summarize(trace: Recording) -> Summary:
    columns = trace._columns()
    gpu, calls = columns.gpu, columns.calls
    is_kernel = gpu["kind"] == KERNEL
    kernels = gpu[is_kernel]
    graph_launches = np.flatnonzero(columns.named(calls, is_graph_launch))
    return Summary(
        kernels=len(kernels),
        kernel_ns=int(durations(kernels).sum()),
        devices={
            device: {"busy_ns": busy(gpu[rows]), "span_ns": span(gpu[rows])}
            for device, rows in columns.devices.items()
        },
        graph_launches=len(graph_launches),
        graph_kernels=int(columns.in_graph[is_kernel].sum()),
        kernels_without_launch=int((kernels["launch"] == NONE).sum()),
        host_calls=by_name(columns, calls, durations(calls)),
        kernel_totals=by_name(columns, kernels, durations(kernels)),
        operators=by_name(columns, columns.operators, self_times(columns)),
        collectives=_collectives(columns),
        steps=_launched(columns, columns.steps, np.arange(len(columns.steps)), columns.gpu_step),
        graphs=_launched(columns, calls[graph_launches], graph_launches, gpu["launch"]),
        label=trace.label,
        not_understood=dict(trace._unread),
    )


def by_name(columns: Columns, events: Array, ns: Array) -> Totals:
    """Longest first, and then in order of first appearance."""
    names, first, group = np.unique(events["name"], return_index=True, return_inverse=True)
    sums, counts = totals(group, ns, len(names)), np.bincount(group, minlength=len(names))
    rows = np.stack([names, counts, sums], axis=1)[np.lexsort((first, -sums))].tolist()
    return {columns.names[name]: {"count": count, "total_ns": total} for name, count, total in rows}


def self_times(columns: Columns) -> Array:
    """Each operator's duration, less those of the operators directly inside it."""
    operators, parent = columns.operators, columns.parent
    inside = np.minimum(operators["end"], operators["end"][parent]) - operators["start"]
    return np.asarray(durations(operators) - totals(parent, inside, len(operators)))


def _collectives(columns: Columns) -> Totals:
    found: Totals = {}
    for row in np.flatnonzero(columns.collective != "").tolist():
        event, kind = columns.gpu[row], columns.collective[row]
        details = columns.details[event["details"]]
        empty = {"count": 0, "total_ns": 0, "nbytes": 0, "kind": kind}
        entry = found.setdefault(details.collective or kind, empty)
        entry["count"] += 1
        entry["total_ns"] += int(event["end"] - event["start"])
        entry["nbytes"] += details.nbytes or 0
    return dict(sorted(found.items(), key=lambda item: -item[1]["total_ns"]))


def _launched(columns: Columns, hosts: Array, ids: Array, owner: Array) -> list[dict[str, Any]]:
    """What each host event launched, given its id and the id that owns each GPU event."""
    order = np.argsort(owner, kind="stable")
    firsts, lasts = (
        np.searchsorted(owner[order], ids, side).tolist() for side in ("left", "right")
    )
    entries = []
    for host, first, last in zip(hosts, firsts, lasts, strict=True):
        work = columns.gpu[order[first:last]]
        entries.append(
            {
                "name": columns.name_of(host),
                "host_ns": int(host["end"] - host["start"]),
                "kernels": int((work["kind"] == KERNEL).sum()),
                "busy_ns": busy(work),
                "span_ns": span(work),
            }
        )
    return entries
