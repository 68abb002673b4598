"""Each operator's time against the least that its FLOPs and bytes allow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, overload

from perfrecipes._costs import gpus
from perfrecipes._costs.gpus import Gpu
from perfrecipes._costs.operators import COMPUTE_KINDS
from perfrecipes._report.label import Label
from perfrecipes._report.plain import Data
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import duration, shape
from perfrecipes._step.intervals import durations
from perfrecipes.trace._analysis.attribution import Work
from perfrecipes.trace._analysis.pricing import Priced, price

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SMALL_NS = 5_000  # a kernel takes a few microseconds, however little it does
_SHAPES_WIDTH = 36
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class RooflineRow(Data):
    """The calls of one operator on one set of shapes. Figures are summed over the calls."""

    operator: str
    """Its name, such as ``aten::mm``."""
    shapes: tuple[tuple[int, ...], ...]
    """Of the tensors among its inputs."""
    dtype: str
    """The dtype of its tensors."""
    kind: str
    """As in :class:`Breakdown`."""
    calls: int
    """The number of calls."""
    flops: int
    """Modelled from the shapes."""
    nbytes: int
    """Modelled: each input read once, and each output written once."""
    gpu_ns: int
    """The durations of the kernels and fills that the calls launched. 0 in a trace of a CPU."""
    host_ns: int
    """The calls' own durations. 0 for a replayed graph's."""
    roof_ns: float | None
    """The least time at the GPU's peaks, or None if those are unknown."""
    bound: Literal["compute", "memory", "latency"] | None
    """Which of the two peaks sets that. ``"latency"`` if a call needs under 5 µs at either."""

    _json_adds = ("above_roof_ns",)

    @property
    def above_roof_ns(self) -> float | None:
        """The time that a perfect kernel would save. Data that sit in a cache can beat the roof."""
        return None if self.roof_ns is None else max(self.gpu_ns - self.roof_ns, 0)


@dataclass(frozen=True, repr=False, eq=False)
class Roofline(Sequence[RooflineRow], Result):
    """A sequence of :class:`RooflineRow`, the longest first."""

    rows: list[RooflineRow]
    """The same rows, as a list."""
    gpu: Gpu | None
    """The specification that gives the roof, or None if it is unknown."""
    mfu: float | None
    """The FLOPs of products, attention and convolution, over what the GPU could have done in the
    whole of the steps. Recomputation counts. None if over a twentieth of the time in those kinds
    has no model, as when shapes were not recorded."""
    unmodelled: dict[str, int]
    """Nanoseconds by operator, or else by kernel, of the computing that has no row."""
    unmodelled_share: float
    """That, over all the time spent computing. Collectives and transfers are in neither."""
    label: Label
    """Where the times come from."""
    _on_host: bool = field(kw_only=True)
    _main_dtype: str = field(kw_only=True)
    _advice: list[str] = field(kw_only=True)

    @overload
    def __getitem__(self, index: int) -> RooflineRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[RooflineRow]: ...
    def __getitem__(self, index: int | slice) -> RooflineRow | list[RooflineRow]:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def table(self, top: int = 10) -> Table:
        """The rows that take the most time.

        :param top: How many to show.
        """
        formats: dict[str, Format] = {"time": duration}
        formats |= dict.fromkeys(
            ["GFLOP/s", "GB/s"] if self._on_host else ["TFLOP/s", "GB/s"], _rate
        )
        columns = ["operator", "shapes", "dtype", "calls", *formats]
        if self.gpu:
            columns += ["bound", "above roof"]
            formats["above roof"] = duration
        rows = []
        for row in self.rows:
            ns = max(row.host_ns if self._on_host else row.gpu_ns, 1)
            flops = row.flops / ns / (1 if self._on_host else 1000)
            name, computes = _short(row.operator), row.kind in COMPUTE_KINDS
            cells = [
                name,
                _shapes(row.shapes),
                row.dtype,
                row.calls,
                ns,
                flops if computes else None,
            ]
            rows.append([*cells, row.nbytes / ns, row.bound, row.above_roof_ns][: len(columns)])
        title = "Operators on the host" if self._on_host else "Operators"
        title += f" against the {self.gpu.name}'s roof" if self.gpu else ""
        return Table(columns, rows, title, self._label(), formats=formats)._first(top)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each row under the roof, as a disc whose area is its time.

        :param ax: The axes to draw on. By default, new ones.
        """
        from perfrecipes.trace._plots import roof

        if not self.rows:
            raise ValueError(" ".join(["there is nothing to draw.", *self._advice]))
        points = [
            roof.Point(
                r.kind, r.operator, r.flops, r.nbytes, r.host_ns if self._on_host else r.gpu_ns
            )
            for r in self.rows
        ]
        line = None
        if self.gpu:
            name = f"{self.gpu.name}, {self._main_dtype}"
            line = roof.Roof(name, gpus.peak_flops(self.gpu, self._main_dtype), self.gpu.bandwidth)
        return roof.draw(points, line, self._label(), ax)

    def _label(self) -> Label:
        return Label(self.label.kind, f"{self.label.detail}; FLOPs and bytes are modelled")

    def _data(self) -> dict[str, Any]:
        return super()._data() | {"gpu": self.gpu and self.gpu.name}

    def _parts(self) -> list[Result]:
        return [self.table(), self._remarks()] if self.rows else [self._remarks()]

    def _remarks(self) -> Text:
        return Text([*self._notes(), *self._advice])

    def _notes(self) -> Iterator[str]:
        if self.mfu is not None:
            yield f"MFU: {self.mfu:.1%} of the peak, over the whole time of the steps."
        if self.unmodelled:
            largest = next(iter(self.unmodelled))
            part = f"{self.unmodelled_share:.1%}" if self.unmodelled_share >= 1e-3 else "under 0.1%"
            yield (
                f"Work with no cost model is left out: {part} of the computing time, mostly "
                f"{largest}."
            )


def _short(operator: str) -> str:
    return operator.removeprefix("aten::").removeprefix("_scaled_dot_product_")


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _shapes(shapes: Sequence[Sequence[int]]) -> str:
    text = ", ".join(shape(each) for each in shapes if each)
    return text if len(text) <= _SHAPES_WIDTH else f"{text[: _SHAPES_WIDTH - 1]}…"


def roofline(work: Work, gpu: Gpu | str | None = None, eager: Work | None = None) -> Roofline:
    scope = work.scope
    spec = gpus.gpu(gpu) if isinstance(gpu, str) else gpu or scope.recording._gpu
    spec = None if scope.on_host else spec  # a GPU's roof says nothing of the host's time
    priced, unmodelled = price(work, eager)
    rows = sorted((_row(each, spec) for each in priced), key=lambda r: (-r.gpu_ns, -r.host_ns))
    at_peak = (
        [each.compute_ns(spec) for each in priced if each.kind in COMPUTE_KINDS] if spec else []
    )
    heavy = int(durations(work.events[work.of_kind(*COMPUTE_KINDS)]).sum())
    if sum(row.gpu_ns for row in rows if row.kind in COMPUTE_KINDS) < _NEARLY_ALL * heavy:
        at_peak = []
    modelled = sum(row.host_ns if scope.on_host else row.gpu_ns for row in rows)
    return Roofline(
        rows,
        spec,
        math.fsum(at_peak) / max(scope.total_ns, 1) if at_peak else None,
        dict(unmodelled.most_common()),
        unmodelled.total() / max(unmodelled.total() + modelled, 1),
        scope.label,
        _on_host=scope.on_host,
        _main_dtype=max(priced, key=lambda p: p.flops).arithmetic if priced else "float32",
        _advice=list(_advice(work, spec, eager, bool(rows))),
    )


def _row(priced: Priced, gpu: Gpu | None) -> RooflineRow:
    roof_ns = None
    bound: Literal["compute", "memory", "latency"] | None = None
    if gpu:
        compute, memory = priced.compute_ns(gpu), priced.nbytes / gpu.bandwidth * 1e9
        roof_ns = max(compute, memory)
        bound = "compute" if compute > memory else "memory"
        bound = "latency" if roof_ns < _SMALL_NS * priced.calls else bound
    return RooflineRow(
        priced.operator,
        priced.shapes,
        priced.dtype,
        priced.kind,
        priced.calls,
        priced.flops,
        priced.nbytes,
        priced.gpu_ns,
        priced.host_ns,
        roof_ns,
        bound,
    )


def _advice(work: Work, gpu: Gpu | None, eager: Work | None, has_rows: bool) -> Iterator[str]:
    scope = work.scope
    source = (eager or work).scope.columns
    if not eager and scope.columns.in_graph[scope.rows].any():
        yield "A graph's replay has no shapes. Give an eager trace of the same step too:"
        yield "as eager=, or as the command's other file."
    elif scope.recording._is_nsights:
        yield "Nsight Systems records no dtypes. For a roofline, record with torch's profiler."
    elif not any(inputs.dims for inputs in source.inputs):
        yield "The trace has no shapes. Record it with record_shapes=True."
    elif not has_rows:
        yield "No operator here has a cost model."
    if has_rows and not gpu and not scope.on_host:
        name = scope.recording.gpu_name or "this GPU"
        yield (
            f"The peak FLOP/s and bandwidth of {name} are unknown. Give gpu= (--gpu), or see "
            "hardware.gpu."
        )
