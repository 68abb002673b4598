"""One device's memory snapshot, and all that can be asked of it."""

from __future__ import annotations

import gzip
import math
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from perfrecipes._costs.gpus import Gpu
from perfrecipes._costs.timing.machine import bind
from perfrecipes._files.writing import write_bytes
from perfrecipes._report.findings import Findings
from perfrecipes._report.groups import Groups
from perfrecipes._report.label import Label
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import size
from perfrecipes._step import snapshots
from perfrecipes._step.allocator import MIB
from perfrecipes._step.snapshots import Extras
from perfrecipes.memory._advice import selection
from perfrecipes.memory._analysis import growth, phases, replaying
from perfrecipes.memory._analysis.owners import Owners
from perfrecipes.memory._data.history import ACTIONS, ALLOC, OTHER, Event, History
from perfrecipes.memory._data.reading import Reading, read

if TYPE_CHECKING:
    from matplotlib.axes import Axes

When = Literal["peak", "end", "failure"]
_FORMATS: dict[str, Format] = {"bytes": size, "share": "{:.1%}"}


@dataclass(frozen=True, repr=False, eq=False)
class Snapshot(Result):
    """The allocator of one GPU: its last state, and the history that led there."""

    peak_requested: int
    """The most bytes in tensors at once, before rounding. A block counts until its release is
    complete."""
    peak_reserved: int
    """The most bytes that the allocator held."""
    fits: bool
    """False if the history ends in a request that failed. If a replay or a forecast runs out
    earlier, its history goes on as on a card with no limit."""
    capacity: int | None
    """The bytes that the allocator can have, where a failure or a named GPU tells that."""
    settings: str
    """The allocator's options that a replay follows, as in ``PYTORCH_ALLOC_CONF``."""
    device: int
    """The GPU's number in its process."""
    label: Label
    """Where the figures come from."""
    _history: History = field(kw_only=True)
    _notes: list[str] = field(kw_only=True)
    _total: int | None = field(kw_only=True)
    _content: Callable[[], bytes] = field(kw_only=True)

    _json_adds = ("notes",)

    @property
    def notes(self) -> list[str]:
        """What the snapshot does not show, and what was assumed."""
        history, notes = self._history, list(self._notes)
        has_history = ALLOC in history.events.action
        if not has_history:
            notes.append(
                "The snapshot has no history, so its peaks are only those of its last state. To "
                "record a history, call torch.cuda.memory._record_memory_history() before the "
                "model is built."
            )
        elif not history.is_whole:
            notes.append(
                f"The history begins with {size(history.requested[0])} in tensors already. A "
                "higher peak may have come before it."
            )
        elif len(history.stacks) == 1:
            notes.append(
                "The snapshot was recorded without stack frames, so it names no line and no cause."
            )
        if self.fits and self.label.kind != "modelled" and has_history:
            share = f"{self.peak_requested / max(self.peak_reserved, 1):.0%}"
            notes.append(
                "The snapshot does not end in an out-of-memory error. At their peak, tensors fill "
                f"{share} of the peak reserved memory."
            )
        if self.peak_reserved > (self.capacity or math.inf) and not self.fits:
            notes.append(
                "After the request that failed, the history continues as if the GPU had no limit, "
                "so its peaks are what the whole run would need."
            )
        if len(self._step_ends) < 3 and has_history and not self._growth:
            notes.append(
                "Fewer than three steps were found in the snapshot, so it cannot show a leak."
            )
        elif (slow := self._growth) and not slow.is_notable:
            line = slow.lines.most_common(1)[0][0]
            notes.append(
                f"Each {slow.unit} keeps {size(slow.rate)}, too little to matter, from {line}."
            )
        return notes

    def by(
        self,
        key: Literal["line", "cause", "operator", "stream"],
        *,
        at: When = "peak",
        top: int = 10,
    ) -> Groups[int]:
        """The requested bytes by what allocated them, largest first.

        :param key: What to group by. A line is the innermost of your own, or of a model's
            ``forward``. The backward pass has none, and goes by its autograd node.
        :param at: ``"peak"``, the ``"end"`` of the history, or its ``"failure"``.
        :param top: How many rows to show. The result holds them all.
        """
        totals, counts = self._owners.at(self._moment(at), key)
        whole = max(totals.total(), 1)
        rows = [[name, n, n / whole, counts[name]] for name, n in totals.most_common()]
        title = f"{size(totals.total())} in tensors at the {at}, by {key}"
        columns = [key, "bytes", "share", "tensors"]
        return Groups(Table(columns, rows, title, self.label, formats=_FORMATS), top)

    def findings(self) -> Findings:
        """What to change, the main thing first. A healthy snapshot has none."""
        return Findings(self._findings, self.label)

    def replay(
        self,
        *,
        expandable_segments: bool | None = None,
        max_split_size_mb: int | None = None,
        gpu: str | Gpu | None = None,
        capacity: int | None = None,
    ) -> Snapshot:
        """Make the same requests of a model of the allocator, and give the snapshot of that.

        What is not given stays as it was recorded. A request that failed is tried again.

        :param expandable_segments: That option of the allocator.
        :param max_split_size_mb: Likewise. It must be over 20.
        :param gpu: Another card, by name or from :func:`perfrecipes.hardware.gpu`.
        :param capacity: Or else the bytes that the allocator can have.
        :raises ValueError: If the snapshot has no history, or an option is out of range.
        """
        history, settings = self._history, self._history.settings
        if ALLOC not in history.events.action:
            raise ValueError(
                "this snapshot has no history to replay: record one with memory.record"
            )
        if expandable_segments is not None:
            settings = replace(settings, expandable=bool(expandable_segments))
        if max_split_size_mb is not None:
            if not isinstance(max_split_size_mb, int) or max_split_size_mb <= 20:
                raise ValueError(f"max_split_size_mb must be over 20, not {max_split_size_mb!r}")
            settings = replace(settings, max_split=max_split_size_mb * MIB)
        other = capacity_of(gpu, capacity)
        limit, as_recorded = other or self.capacity, settings == history.settings and not other
        question = replaying.Question(settings, limit or math.inf)
        answer = replaying.ask(history, question, self._step_ends, as_recorded)
        card = [f"It is replayed on the {bind(gpu).gpu.name}."] if gpu is not None else []
        extras = Extras(
            Label.modelled(f"a replay of the requests {self._origin}"),
            limit,
            None if other else self._total,
            notes=card + self._caveats(answer, as_recorded),
            is_complete=history.is_complete,
        )
        return of_data(answer.as_data(extras), None, device=0)

    def events(self) -> list[Event]:
        """The history, in order."""
        own = self._history.events
        rows = zip(
            *(c.tolist() for c in (own.action, own.address, own.size, own.stream)), strict=True
        )
        found = [Event(ACTIONS[action], *rest) for action, *rest in rows if action != OTHER]
        asked = self._history.failure.asked if self._history.failure else 0
        return [each._replace(size=asked) if each.action == "oom" else each for each in found]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the requested bytes by cause over the history, under the bytes reserved.

        :param ax: The axes to draw on. By default, new ones.
        """
        from perfrecipes.memory import _plots

        return _plots.over_time(self._history, self._owners.causes, self.capacity, self.label, ax)

    def plot_segments(self, ax: Axes | None = None, *, at: When = "peak") -> Axes:
        """Draw each segment as a bar, with the blocks that are in use.

        :param ax: The axes to draw on. By default, new ones.
        :param at: As for :meth:`by`.
        """
        from perfrecipes.memory import _plots

        found = self._history.segments_at(self._moment(at))
        is_unlimited = self.peak_reserved > (self.capacity or math.inf)
        when = f"at the {at}{' on a card with no limit' if is_unlimited else ''}"
        return _plots.segments(found, when, self.label, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a pickle that torch's viewer opens. A modelled one keeps its label.

        :param path: A name that ends in ``.gz`` is compressed, which the viewer does not read.
        :raises ValueError: If it was loaded from a file that has changed since.
        """
        content = self._content()
        write_bytes(path, gzip.compress(content) if str(path).endswith(".gz") else content)

    @cached_property
    def _owners(self) -> Owners:
        return Owners(self._history)

    @cached_property
    def _step_ends(self) -> list[int]:
        return phases.step_ends(self._history)

    @cached_property
    def _growth(self) -> growth.Growth | None:
        history = self._history
        by_step = growth.find(history, self._step_ends)
        if by_step and by_step.is_notable:
            return by_step
        passes = phases.passes_before_the_failure(history, self._step_ends)
        return growth.find(history, passes, "pass") or by_step

    @cached_property
    def _findings(self) -> list[Any]:
        seen = self._history, self._owners, self._step_ends, self._growth
        return selection.findings(*seen, self.capacity, self._total)

    @property
    def _origin(self) -> str:
        if self.label.kind == "modelled":
            return self.label.detail.replace("from a replay of the requests ", "")
        return f"{self.label.kind} {self.label.detail}"

    def _moment(self, at: str) -> int:
        history = self._history
        if at == "failure" and not history.failure:
            raise ValueError("this snapshot ends in no failed request")
        moments = {"peak": history.peak, "end": len(history)}
        moments |= {"failure": history.failure.moment} if history.failure else {}
        if at not in moments:
            raise ValueError(f'at is "peak", "end" or "failure"; not {at!r}')
        return moments[at]

    def _caveats(self, answer: replaying.Answer, as_recorded: bool) -> list[str]:
        history, found = self._history, []
        if as_recorded and self.fits and answer.peak_reserved != self.peak_reserved:
            found.append(
                f"The run itself reserved {size(self.peak_reserved)}. It had an allocator option "
                "or a pool that the replay does not model."
            )
        if not history.is_whole and answer.question.settings != history.settings:
            found.append("Tensors that are older than the history are taken to lie side by side.")
        if not history.is_complete and answer.replayed.fits:
            found.append("The run stopped at a failed request. The rest of its step may need more.")
        return found

    def _data(self) -> dict[str, Any]:
        tables = {f"by_{key}": self.by(key) for key in ("cause", "line")}
        return super()._data() | tables | {"findings": self._findings}

    def _parts(self) -> list[Result]:
        shortage = self._history.shortage()
        figures = {
            "peak requested": self.peak_requested,
            "peak reserved": self.peak_reserved,
            "the allocator can have": self.capacity,
            "the request that failed": shortage and shortage.asked,
        }
        rows = [[name, value] for name, value in figures.items() if value is not None]
        verdict = "runs out of memory" if not self.fits else "fits" if self.capacity else ""
        title = ": ".join(filter(None, [f"GPU {self.device}", verdict]))
        title += f", with {self.settings}" if self.settings else ""
        table = Table(["figure", "bytes"], rows, title, self.label, formats={"bytes": size})
        return [table, Text(self.notes)]


def capacity_of(gpu: str | Gpu | None, capacity: int | None = None) -> int | None:
    if gpu is not None and capacity is not None:
        raise ValueError("give either gpu or capacity")
    if capacity is not None and not (isinstance(capacity, int | float) and MIB <= capacity < 2**60):
        raise ValueError(f"capacity is in bytes, and must be at least 1 MiB; not {capacity!r}")
    return bind(gpu).usable_bytes(False) if gpu is not None else capacity and int(capacity)


def of_data(
    data: Any,
    label: Label | None,
    device: int | None = None,
    gpu: str | Gpu | None = None,
    content: Callable[[], bytes] | None = None,
) -> Snapshot:
    readings = read(data)
    if not readings:
        raise ValueError("the snapshot is empty: nothing was allocated on any GPU")
    if device is None:
        device = max(readings, key=lambda each: _severity(readings[each]))
    if device not in readings:
        raise ValueError(f"it has nothing of GPU {device}, only of {', '.join(map(str, readings))}")
    history, extras, notes = readings[device]
    others = [
        f"GPU {each} ({size(found.history.reserved.max())} reserved)"
        for each, found in readings.items()
        if each != device
    ]
    if others:
        notes.append(
            f"The snapshot also has {', '.join(others)}. Choose one with device= or --device."
        )
    total = extras.total
    if gpu is not None and not extras.shortage:
        total = bind(gpu).usable_bytes(False) + 3 * 2**28  # with what that allows for CUDA
    capacity = replaying.capacity_at_the_failure(history) or capacity_of(gpu) or extras.capacity
    if gpu is not None and history.reserved.max() > bind(gpu).gpu.memory_gb * 2**30:
        raise ValueError(
            f"it reserves {size(history.reserved.max())}, so it is not from that card. "
            "To ask whether it would fit there, replay it"
        )
    return Snapshot(
        int(history.requested.max()),
        int(history.reserved.max()),
        history.failure is None,
        capacity,
        snapshots.spelled(history.settings)["PYTORCH_CUDA_ALLOC_CONF"],
        device,
        extras.label or label or Label("recorded", "in a memory snapshot"),
        _history=history,
        _notes=notes,
        _total=total,
        _content=content or (lambda: pickle.dumps(data, protocol=4)),
    )


def _severity(reading: Reading) -> tuple[bool, int]:
    return reading.history.failure is not None, int(reading.history.reserved.max())
