"""A trace's events as NumPy tables, which is how every analysis reads them.

Each table is in order of start. A name, a thread, a device and a stream are each an index into
``Columns.names``. A link is a row of another table, or ``NONE``.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from perfrecipes._costs import collectives
from perfrecipes._step.intervals import Array, Intervals, busy, distinct_pairs
from perfrecipes.trace._data import names as spelled
from perfrecipes.trace._data.inputs import Inputs
from perfrecipes.trace._data.nesting import NONE, at, innermost, nearest, parents

_TIMED = [("start", "i8"), ("end", "i8"), ("name", "i4")]
SPAN = np.dtype([*_TIMED, ("thread", "i4")])
OPERATOR = np.dtype([*SPAN.descr, ("inputs", "i4"), ("forward", "i4"), ("annotation", "i8")])
GPU_EVENT = np.dtype(
    [*_TIMED, *((name, "i4") for name in ("kind", "device", "stream", "launch", "details"))]
)
GPU_KINDS = ("kernel", "memcpy", "memset")
KERNEL, MEMCPY, MEMSET = range(3)
Group = tuple[str, str]  # a process group's name, and its ranks as the file abridges them


class Details(NamedTuple):
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    collective: str | None = None
    nbytes: int | None = None
    group: Group | None = None


class Pool(dict[Any, int]):
    """Gives each distinct value a number, in the order of first sight."""

    def __missing__(self, value: Hashable) -> int:
        self[value] = len(self)
        return len(self) - 1


def table(dtype: np.dtype[Any], **columns: Any) -> Array:
    rows = np.zeros(len(columns["start"]), dtype)
    for name, values in columns.items():
        rows[name] = values
    return rows


def each_name(names: list[str], ids: Array, function: Callable[[str], Any], dtype: Any) -> Array:
    """A function of each row's name, called once for each name that differs."""
    used = np.flatnonzero(np.bincount(ids, minlength=len(names)))
    results = np.zeros(len(names), dtype)
    results[used] = [function(names[index]) for index in used.tolist()]
    return np.asarray(results[ids])


@dataclass(frozen=True, eq=False)
class Columns:
    gpu: Array
    calls: Array
    operators: Array
    steps: Array
    names: list[str]
    details: list[Details]
    inputs: list[Inputs]

    def is_optimizer_step(self) -> Array:
        """For each operator."""
        return self.named(self.operators, lambda name: name.startswith("Optimizer.step#"))

    def named(self, events: Array, test: Callable[[str], Any]) -> Array:
        """Which rows have a name that passes a test."""
        return each_name(self.names, events["name"], lambda name: bool(test(name)), bool)

    def name_of(self, event: Any) -> str:
        return self.names[int(event["name"])]

    def step_at(self, moments: Array) -> Array:
        latest = np.searchsorted(self.steps["start"], moments, "right") - 1
        return np.where(moments < at(self.steps["end"], latest, 0), latest, NONE)

    @cached_property
    def parent(self) -> Array:
        """The operator around each operator."""
        return parents(self.operators)

    @cached_property
    def call_operator(self) -> Array:
        """The innermost operator around each call."""
        return innermost(self.operators, self.parent, self.calls["thread"], self.calls["start"])

    @cached_property
    def gpu_step(self) -> Array:
        """A GPU event belongs to the step that launched it, however much later it ran."""
        return at(self.step_at(self.calls["start"]), self.gpu["launch"])

    @cached_property
    def in_graph(self) -> Array:
        """Which GPU events a graph replayed."""
        return at(self.named(self.calls, spelled.is_graph_launch), self.gpu["launch"], False)

    @cached_property
    def collective_label(self) -> Array:
        """The label around each GPU event's launch, where only that has a collective's kind and
        size. Older traces say neither on the kernel."""
        labels = nearest(self.parent, self.named(self.operators, spelled.is_collective_label))
        around = at(labels, at(self.call_operator, self.gpu["launch"]))
        said = np.array([bool(each.collective) for each in self.details], bool)
        return np.where(said[self.gpu["details"]], NONE, around)

    @cached_property
    def collective(self) -> Array:
        """Each GPU event's kind of collective, or an empty string."""
        rows, inverse = distinct_pairs(self.gpu["name"], self.gpu["details"])
        kinds = [
            collectives.of_kernel(self.names[name], self.details[details].collective) or ""
            for name, details in self.gpu[["name", "details"]][rows].tolist()
        ]
        found = np.where(self.gpu["kind"] == KERNEL, np.array(kinds, object)[inverse], "")
        for row in np.flatnonzero(found != "").tolist():
            if (label := self.collective_label[row]) != NONE:
                found[row] = (
                    spelled.labelled_kind(self.name_of(self.operators[label])) or found[row]
                )
        return found

    @cached_property
    def devices(self) -> dict[str, Array]:
        """The rows of each GPU, by its name."""
        ids = sorted(set(self.gpu["device"].tolist()), key=self.names.__getitem__)
        return {self.names[each]: np.flatnonzero(self.gpu["device"] == each) for each in ids}

    @cached_property
    def busiest_device(self) -> str | None:
        return max(self.devices, key=lambda name: busy(self.gpu[self.devices[name]]), default=None)

    @cached_property
    def launches(self) -> Array:
        """Which calls queued something that the GPU was seen to run."""
        return np.bincount(self.gpu["launch"] + 1, minlength=len(self.calls) + 1)[1:] > 0

    @cached_property
    def blocking(self) -> Array:
        """Which calls wait for the GPU. A copy to pageable memory does, whatever its name says."""
        waits = self.named(self.calls, spelled.is_blocking)
        copies = self.gpu["launch"][self.named(self.gpu, lambda name: "Device -> Pageable" in name)]
        waits[copies[copies != NONE]] = True
        return waits

    @cached_property
    def lost(self) -> Array:
        """Which calls launched a kernel or a graph of which the profiler recorded nothing."""
        calls = self.calls
        begins = calls["start"][self.named(calls, lambda name: "StreamBeginCapture" in name)]
        ends = calls["end"][self.named(calls, lambda name: "StreamEndCapture" in name)]
        # A launch that a graph captures runs nothing.
        capturing = Intervals(begins, np.append(ends, 2**62)[np.searchsorted(ends, begins)])
        # The runtime's launch may be recorded around the driver's, with the kernel under either.
        parent = parents(calls)
        seen = self.launches | at(self.launches, parent, False)
        seen[parent[self.launches & (parent != NONE)]] = True
        launching = self.named(calls, spelled.is_launch)
        return np.asarray(launching & ~seen & ~capturing.holds(calls["start"]))
