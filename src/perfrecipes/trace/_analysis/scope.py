"""The stretch of one GPU's time that an analysis covers, and the work in it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perfrecipes._report.label import Label
from perfrecipes._report.units import counted
from perfrecipes._step.intervals import Array, Intervals, among, durations, extent
from perfrecipes.trace._data.columns import KERNEL, Columns
from perfrecipes.trace._data.nesting import NONE, at
from perfrecipes.trace._data.recording import Recording

LONG_NS = 1_000_000  # longer than any one operator takes to dispatch


@dataclass(frozen=True, eq=False)
class Scope:
    """From the start of the first step until its last step, and all that they launched, ends."""

    recording: Recording
    columns: Columns
    device: str | None
    step: int | None
    steps: Array  # those covered; none if the trace marks none, and then all of it is covered
    rows: Array  # of the GPU events that they launched
    step_of: Array  # each of those
    start: int
    end: int

    @property
    def label(self) -> Label:
        return self.recording.label

    @property
    def on_host(self) -> bool:
        """Whether nothing was launched on any GPU, so that the host's time is what counts."""
        return self.device is None and not self.columns.lost.any()

    @cached_property
    def work(self) -> Array:
        return np.asarray(self.columns.gpu[self.rows])

    @cached_property
    def window(self) -> Intervals:
        return Intervals([self.start], [self.end])

    def covers(self, events: Array) -> Array:
        """Which host events began in the steps."""
        if not len(self.steps):
            return np.ones(len(events), bool)
        return Intervals.of(self.steps).holds(events["start"])

    @cached_property
    def foreign(self) -> Intervals:
        """When the GPU was on work that was launched before recording, or outside the steps."""
        on_device = self.columns.gpu[self.columns.devices.get(self.device or "", self.rows)]
        recorded = (Intervals.of(on_device) & self.window) - Intervals.of(self.work)
        if not len(self.work) or (launch := self.work["launch"][0]) == NONE:
            return recorded
        # While the first work waits in the queue, the GPU is on earlier work, recorded or not.
        launched, began = self.columns.calls["end"][launch], self.work["start"][0]
        if began - launched < LONG_NS:
            return recorded
        is_brief = launched - self.start < began - launched  # or else it may well have been idle
        return recorded | Intervals([self.start if is_brief else launched], [began])

    @cached_property
    def own(self) -> Array:
        """Which calls are not those of a thread that drives only other GPUs."""
        threads = self.columns.calls["thread"]
        return ~among(threads, self.threads_of_others)

    @cached_property
    def threads_of_others(self) -> Array:
        columns = self.columns
        threads = at(columns.calls["thread"], columns.gpu["launch"])
        own = threads[columns.devices.get(self.device or "", self.rows)]
        return np.setdiff1d(threads, own) if len(columns.devices) > 1 else threads[:0]

    @cached_property
    def unseen(self) -> Intervals:
        """When nothing is recorded, but a kernel that the profiler lost may have run."""
        empty = self.window - Intervals.of(self.work) - self.foreign
        return _where_lost_kernels_ran(self) & empty

    @cached_property
    def idle(self) -> Intervals:
        return self.window - Intervals.of(self.work) - self.foreign - self.unseen

    @cached_property
    def total_ns(self) -> int:
        """The window, less what is set apart."""
        return self.end - self.start - self.foreign.total - self.unseen.total

    @cached_property
    def exposed_communication(self) -> Intervals:
        """When a collective's kernel runs, and no other kernel does."""
        communicates = self.columns.collective[self.rows] != ""
        computes = (self.work["kind"] == KERNEL) & ~communicates
        return Intervals.of(self.work[communicates]) - Intervals.of(self.work[computes])

    @cached_property
    def step_ends(self) -> Array:
        """A step ends with the last work that it has launched, or on the host if that is later."""
        ends = np.array(self.columns.steps["end"])
        if len(self.steps):
            np.maximum.at(ends, self.step_of, self.work["end"])
        return ends

    @cached_property
    def iterations(self) -> Array:
        """When each pass of the program's loop began, by the profiler's or optimizer's steps."""
        columns = self.columns
        if len(columns.steps):
            return np.asarray(columns.steps["start"])
        updates = columns.operators[columns.is_optimizer_step()]
        first_kind = updates[updates["name"] == updates["name"][:1]] if len(updates) else updates
        return np.append(self.start, Intervals.of(first_kind).ends[:-1])

    def described(self) -> str:
        if self.step is not None:
            return f"step {self.step}"
        return counted(len(self.steps), "step") if len(self.steps) else "the whole trace"


def scope_of(
    recording: Recording,
    step: int | None = None,
    device: int | str | None = None,
    *,
    name: str = "the trace",
    columns: Columns | None = None,
) -> Scope:
    if not isinstance(recording, Recording):
        raise TypeError(f"{name} must be one Trace, not {type(recording).__name__}")
    columns = columns or recording._columns()
    count = len(columns.steps)
    if step is not None and not -count <= step < count:
        numbered = f", numbered from 0 to {count - 1}" if count else ""
        raise ValueError(f"no step {step}: this trace has {counted(count, 'step')}{numbered}")
    if device is not None and str(device) not in columns.devices:
        known = ", ".join(columns.devices) or "none"
        raise ValueError(f"this trace has no work on GPU {device}; its GPUs are: {known}")
    chosen = columns.busiest_device if device is None else str(device)
    rows = columns.devices.get(chosen or "", np.zeros(0, int))
    rows = rows[~launched_earlier(columns)[rows]]

    step = None if step is None else step % count
    steps = columns.steps if step is None else columns.steps[step : step + 1]
    # An event whose launch the profiler missed belongs with the one before it.
    linked = np.where(columns.gpu["launch"][rows] != NONE, np.arange(len(rows)), NONE)
    of_step = at(columns.gpu_step[rows], np.maximum.accumulate(linked))
    if not len(columns.calls):
        of_step = columns.step_at(columns.gpu["start"][rows])
    in_steps = of_step != NONE if step is None else of_step == step
    if step is None and not (in_steps.any() if len(rows) else count):
        steps, (start, end) = steps[:0], extent(columns.gpu[rows], columns.calls, columns.operators)
    else:
        rows, of_step = rows[in_steps], of_step[in_steps]
        start, end = extent(steps, columns.gpu[rows])
    return Scope(recording, columns, chosen, step, steps, rows, of_step, start, end)


def launched_earlier(columns: Columns) -> Array:
    """Which GPU events were queued before recording began.

    They have no launch in the file. But a stream runs in order, so one that follows a recorded
    launch's kernel was itself launched later, by a call that the profiler does not see.
    """
    gpu = columns.gpu
    earlier = (gpu["launch"] == NONE) & bool(len(columns.calls))
    for rows in columns.devices.values() if earlier.any() else ():
        linked = rows[gpu["launch"][rows] != NONE]
        for stream in set(gpu["stream"][rows].tolist()):
            in_stream = rows[gpu["stream"][rows] == stream]
            own = in_stream[gpu["launch"][in_stream] != NONE]
            if len(first := own[:1] if len(own) else linked[:1]):
                earlier[in_stream[in_stream > first[0]]] = False
    return np.asarray(earlier)


def _where_lost_kernels_ran(scope: Scope) -> Intervals:
    """Between the work launched just before and just after, for as long as any launch's took."""
    columns, gpu = scope.columns, scope.columns.gpu
    lost = np.flatnonzero(columns.lost)
    if not len(lost):
        return Intervals()
    linked = gpu[gpu["launch"] != NONE]
    linked = linked[np.argsort(linked["launch"], kind="stable")]
    place = np.searchsorted(linked["launch"], lost)
    ended = at(np.maximum.accumulate(linked["end"]), place - 1, scope.start)
    begins = np.maximum(columns.calls["start"][lost], ended)
    ends = np.append(linked["start"], scope.end)[place]
    if len(linked):
        longest = int(np.bincount(linked["launch"], durations(linked)).max())
        in_a_row = np.bincount(place)[place]
        ends = np.minimum(ends, np.maximum(begins, columns.calls["end"][lost]) + in_a_row * longest)
    return Intervals(begins, ends)
