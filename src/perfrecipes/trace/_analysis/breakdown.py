"""Where every nanosecond of a step went."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from perfrecipes._report.groups import UNKNOWN, Groups
from perfrecipes._report.label import Label
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import counted, duration
from perfrecipes._step.intervals import Array, busy, totals
from perfrecipes._step.kinds import KINDS, Kind
from perfrecipes.trace._analysis.attribution import Work
from perfrecipes.trace._analysis.sites import Sites
from perfrecipes.trace._data.nesting import NONE, at, nearest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS: dict[str, Format] = {"time": duration, "share": "{:.1%}"}


@dataclass(frozen=True, repr=False, eq=False)
class Breakdown(Mapping[str, int], Result):
    """Nanoseconds by kind, as in ``breakdown["matmul"]``. They add up to ``total_ns``."""

    kinds: dict[str, int]
    """The time of each of the nine kinds."""
    total_ns: int
    """From the start of the first step until the last, and all that they launched, has ended; less
    the two times that are set apart."""
    steps: int
    """How many of the profiler's steps that is. 0 if the trace marks none: then it is all of it."""
    device: str | None
    """The GPU. None means that this is the host's time, in a trace with no work on a GPU."""
    hidden_communication_ns: int
    """Time in collectives while another kernel computed, which is counted as that kernel's."""
    outside_ns: int
    """Set apart: the GPU ran only work launched before recording, or outside these steps."""
    lost_ns: int
    """Set apart: the GPU may have been running kernels that the profiler lost."""
    label: Label
    """Where the figures come from."""
    _work: Work = field(kw_only=True)

    def __getitem__(self, kind: str) -> int:
        return self.kinds[kind]

    def __iter__(self) -> Iterator[str]:
        return iter(self.kinds)

    def __len__(self) -> int:
        return len(self.kinds)

    def by(
        self, key: Literal["operator", "module", "line"], *, kind: Kind | None = None, top: int = 10
    ) -> Groups[int]:
        """The time that is not idle, by what asked for it, largest first.

        :param key: ``"module"`` and ``"line"`` need a trace recorded with ``with_stack=True``. A
            module is named by its class and its parent's. A line is the first of the innermost
            function that is not torch's own. Backward work counts with its forward operator's.
            By module, an optimizer's step is ``"(optimizer)"``.
        :param kind: Count only this kind, such as ``"elementwise"``.
        :param top: How many rows to show. The result holds them all.
        """
        if key not in ("operator", "module", "line"):
            raise ValueError(f"group by 'operator', 'module' or 'line', not {key!r}")
        if kind not in (None, *KINDS[:-1]):
            raise ValueError(f"the kinds of work are {', '.join(KINDS[:-1])}; not {kind!r}")
        work = self._work
        chosen = work.of_kind(kind) if kind else np.ones(len(work.ns), bool)
        times: dict[str, Counter[int]] = defaultdict(Counter)
        entries = (each[chosen].tolist() for each in (names_by(key, work), work.kind, work.ns))
        for name, number, ns in zip(*entries, strict=True):
            times[name or UNKNOWN][number] += ns
        ranked = sorted(times.items(), key=lambda item: -item[1].total())
        rows = [
            [
                name,
                each.total(),
                each.total() / max(self.total_ns, 1),
                KINDS[each.most_common(1)[0][0]],
            ]
            for name, each in ranked
        ]
        title = f"{self._whose()}{f' in {kind}' if kind else ''}, by {key}"
        whole = Table([key, "time", "share", "mostly"], rows, title, self.label, formats=_FORMATS)
        has_frames = len(work.scope.recording._frames.rows)
        notes = [] if key == "operator" or has_frames else [_NO_FRAMES]
        return Groups(whole, top, notes)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw a bar for each kind.

        :param ax: The axes to draw on. By default, new ones.
        """
        from perfrecipes.trace._plots import shares

        title = f"{self._whose()} in {self._work.scope.described()}: {duration(self.total_ns)}"
        return shares.draw(self.kinds, self.hidden_communication_ns, title, self.label, ax)

    def _whose(self) -> str:
        scope = self._work.scope
        several = len(scope.columns.devices) > 1
        return (
            "Host time" if scope.on_host else f"GPU {self.device}'s time" if several else "GPU time"
        )

    def _parts(self) -> list[Result]:
        scope, whole = self._work.scope, max(self.total_ns, 1)
        working = max(self.total_ns - self.kinds["idle"], 1)
        rows = [
            [kind, ns, ns / whole, None if kind == "idle" else ns / working]
            for kind, ns in sorted(self.kinds.items(), key=lambda item: -item[1])
            if ns
        ]
        title = f"{self._whose()} in {scope.described()}: {duration(self.total_ns)}"
        formats = _FORMATS | {"share of busy": "{:.1%}"}
        table = Table(["kind", *formats], rows, title, self.label, formats=formats)
        return [table, Text(notes)] if (notes := list(self._notes())) else [table]

    def _notes(self) -> Iterator[str]:
        scope = self._work.scope
        if scope.on_host:
            yield "Idle is the time outside any operator, spent in Python or waiting."
        if _PLAIN_ATTENTION in scope.columns.names:
            yield "Some attention ran unfused. Its parts count as matmul, reduction and so on."
        if self.hidden_communication_ns:
            yield (
                f"Another {duration(self.hidden_communication_ns)} of communication overlapped "
                "with computing."
            )
        if self.outside_ns:
            when = "before recording" if scope.step is None else "outside this step"
            yield f"Set apart: {duration(self.outside_ns)} of work launched {when}."
        if self.lost_ns:
            yield f"Set apart: {duration(self.lost_ns)} in which the profiler lost kernels."
        if (others := len(scope.columns.devices) - 1) > 0:
            yield f"Not shown: {counted(others, 'other GPU')}. Choose one with device= (--gpu)."


_PLAIN_ATTENTION = "aten::_scaled_dot_product_attention_math"
_NO_FRAMES = "This trace has no Python frames. Record it with with_stack=True."


def names_by(key: str, work: Work) -> Array:
    """For each piece of work, the name of its operator, module or line, or None."""
    if key == "module":
        columns = work.scope.columns
        is_update = at(nearest(columns.parent, columns.is_optimizer_step()), work.operator) != NONE
        modules = Sites(work).modules
        # A closure, as for L-BFGS, runs the model inside the optimizer's step.
        return np.where(is_update & ~modules.astype(bool), "(optimizer)", modules)
    if key == "line":
        return np.array([function and str(function) for function in Sites(work).functions], object)
    scope = work.scope
    names = np.array([*scope.columns.names, None], object)[work.operator_names()]
    if not scope.on_host:
        names[scope.columns.in_graph[scope.rows]] = "(a graph's replay)"
    return np.asarray(names)


def break_down(work: Work) -> Breakdown:
    scope = work.scope
    kinds = dict(zip(KINDS, totals(work.kind, work.ns, len(KINDS)).tolist(), strict=True))
    kinds["idle"] = scope.total_ns - sum(kinds.values())
    return Breakdown(
        {str(kind): ns for kind, ns in kinds.items()},
        scope.total_ns,
        len(scope.steps),
        scope.device,
        busy(work.events[work.of_kind("communication")]) - kinds["communication"],
        scope.foreign.total,
        scope.unseen.total,
        scope.label,
        _work=work,
    )
