"""Forecast a step's memory and time on a GPU."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from perfrecipes._costs.gpus import Gpu
from perfrecipes._costs.operators import COMPUTE_KINDS
from perfrecipes._costs.timing.kernel_times import arithmetic_peak
from perfrecipes._costs.timing.kernels import Kernel
from perfrecipes._costs.timing.machine import HOP_SECONDS, Machine, bind
from perfrecipes._report.findings import Finding, Findings
from perfrecipes._report.label import Label
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import counted, elapsed, size
from perfrecipes._step import kineto, playing
from perfrecipes._step.allocator import Settings
from perfrecipes._step.memory import Replay, at_the_peak
from perfrecipes._step.tape import COMPILED, Call, Collective, Entry, Tape
from perfrecipes._step.timeline import Timeline
from perfrecipes.plan import _accuracy_quote, _baseline, _time
from perfrecipes.plan._advice import Evidence, advise
from perfrecipes.plan._baseline import Check
from perfrecipes.plan._memory import history, usage
from perfrecipes.plan._memory.usage import Memory
from perfrecipes.plan._stages import Pipeline
from perfrecipes.plan._time import Time
from perfrecipes.trace import Trace, load

if TYPE_CHECKING:
    import torch
    from matplotlib.axes import Axes

    from perfrecipes.comm import Log
    from perfrecipes.memory import Snapshot


@dataclass(frozen=True, repr=False, eq=False)
class Forecast(Result):
    """One rank's step on a GPU. Every figure is modelled."""

    gpu: Gpu
    """The specification that was used."""
    world_size: int
    """The number of GPUs."""
    fits: bool
    """Whether the allocator meets every request out of ``usable_bytes``."""
    peak_allocated: int
    """The most bytes in tensors at once, each rounded up to 512."""
    peak_reserved: int
    """The most bytes that the allocator holds, or would need if the step does not fit."""
    usable_bytes: int
    """The GPU's memory, less an allowance for the driver, CUDA and NCCL."""
    step_seconds: float
    """From the end of one step to the end of the next."""
    gpu_seconds: float
    """The kernels alone, without collectives or waiting for the host."""
    mfu: float
    """The FLOPs of products, attention and convolution, over what the GPU could do in the step.
    Recomputation does not count. Each kernel is held against the peak of its own dtype, so this
    can fall when a narrower dtype makes the step faster."""
    tokens_per_gpu_second: float | None
    """``tokens`` over the step's seconds and the number of GPUs, if ``tokens`` was given."""
    memory: Memory
    """The peak by cause, module and line."""
    time: Time
    """The step by kind, module and line."""
    unpriced: dict[str, int]
    """Calls of each operator with no formula. Each is charged a launch and one pass over its
    tensors: too little if it computes much, and too much if it touches a part of them."""
    calibrated: bool
    """Whether whole runs on this GPU were in the fit of the constants."""
    notes: list[str]
    """What was assumed or not seen, and our error on published runs like this one."""
    label: Label
    """Where the figures come from."""
    pipeline: Pipeline | None = None
    """The bubble, and each stage's memory and time. With one, the other figures of memory are
    those of the fullest stage, and those of time of the busiest."""
    _flops: float = field(kw_only=True)  # those that the MFU counts, for a mean GPU
    _evidence: Evidence = field(kw_only=True)
    _advise: Callable[[], Iterable[Finding]] = field(kw_only=True)
    _collectives: Callable[[], list[Entry]] = field(kw_only=True)
    _log_label: Label | None = field(default=None, kw_only=True)  # if no code issued them

    def findings(self) -> Findings:
        """What to change: first for memory and then for time, each with the costliest first."""
        return Findings(self._advise(), self.label)

    def trace(self) -> Trace:
        """The step as a profiler would record it, with shapes, modules and lines.

        It is an ordinary trace, labelled as modelled. Draw it, save it for Perfetto, or give it to
        :func:`perfrecipes.trace.diff` with a trace of the real run. A pipeline's has a GPU for each
        stage.
        """
        return self.pipeline._trace() if self.pipeline else self.time._trace()

    def snapshot(self) -> Snapshot:
        """Every allocation of every step, as a memory snapshot that is labelled as modelled.

        Replay it under another setting, compare it with a real one, or save it for torch's viewer.
        If the step does not fit, its history goes on as on a card with no limit.
        """
        return self._evidence.snapshot

    def log(self) -> Log:
        """The step's collectives, as :func:`perfrecipes.comm.record` gives them."""
        from perfrecipes.comm import Log

        tape = self._evidence.tape
        label = self._log_label or Label.measured(
            f"rank {tape.rank} of {tape.world_size} fake ranks"
        )
        return Log._of(replace(tape, before=[], steps=[self._collectives()], after=[]), label)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the memory over one step. ``time.plot()`` draws the time.

        :param ax: The axes to draw on. By default, new ones.
        """
        return self.memory.plot(ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write its figures, each by line, for :meth:`against`.

        :param path: A JSON file. It replaces an earlier one of this kind, and no other file.
        :raises FileExistsError: If another kind of file has that name.
        """
        _baseline.write(path, self._as_a_baseline())

    def against(self, path: str | os.PathLike[str], fail_above: float = 0.02) -> Check:
        """Compare its peak memory, step time, kernels and collectives with a saved forecast's.

        :param path: What :meth:`save` wrote.
        :param fail_above: The share by which each may grow.
        :raises ValueError: If the file is no saved forecast, or is for other GPUs.
        """
        pair = _baseline.read(path), self._as_a_baseline()
        return _baseline.check(*pair, self._leaks, fail_above, self.label)

    @functools.cached_property
    def _leaks(self) -> list[Finding]:
        return [each for each in self.findings() if each.code == "growing"]

    def _as_a_baseline(self) -> _baseline.Baseline:
        timeline, figure = self.time._timeline, _baseline.figure
        sent = [each for each in self._collectives() if isinstance(each, Collective)]
        sizes = [(each.place, each.event.nbytes) for each in sent]
        figures = [
            figure(self.peak_allocated, ((b.place, b.nbytes) for b in self.memory._blocks)),
            figure(self.step_seconds, ((e.place, n) for e, n in timeline.shares.items())),
            figure(len(timeline.kernels), ((each.place, 1) for each in timeline.kernels)),
            figure(len(sent), ((each.place, 1) for each in sent)),
            figure(sum(nbytes for _, nbytes in sizes), sizes),
        ]
        return _baseline.of(self.gpu.name, self.world_size, self.fits, bool(self._leaks), figures)

    def _data(self) -> dict[str, Any]:
        return super()._data() | {"findings": list(self.findings())}

    def _parts(self) -> list[Result]:
        figures: list[tuple[str, object, Format]] = [
            ("peak allocated", self.peak_allocated, size),
            ("peak reserved", self.peak_reserved, size),
            ("usable", self.usable_bytes, size),
            ("step", self.step_seconds, elapsed),
            ("kernels alone", self.gpu_seconds, elapsed),
            ("exposed communication", self.time["communication"] or None, elapsed),
            ("pipeline bubble", self.pipeline and self.pipeline.bubble, "{:.1%}"),
            ("MFU", self.mfu, "{:.1%}"),
            ("tokens a second a GPU", self.tokens_per_gpu_second, "{:,.0f}"),
        ]
        rows = [[name, value] for name, value, _ in figures if value is not None]
        how = ", compiled" if COMPILED in self.notes else ""
        verdict = "fits" if self.fits else "does not fit"
        if self.fits and self._leaks:
            verdict = "fits at first, and grows with each step"
        title = f"{self.world_size:,} × {self.gpu.name}{how}: {verdict}"
        formats = {name: how for name, _, how in figures}
        table = Table(["figure", "a GPU"], rows, title, self.label, _row_formats=formats)
        return [table, *filter(None, [self.pipeline]), Text(self.notes)]


def forecast(
    step: Callable[[], object],
    model: torch.nn.Module,
    gpu: str | Gpu = "H100",
    *,
    tokens: int | None = None,
    expandable_segments: bool = False,
    network_bandwidth: float | None = None,
    network_latency: float = HOP_SECONDS,
    gpus_per_node: int | None = None,
    steps: int = 2,
) -> Forecast:
    """Forecast the memory and the time of a step, by running it on fake tensors.

    Call it inside :func:`perfrecipes.comm.fake_tensors`, and for several GPUs also inside
    :func:`perfrecipes.comm.fake_mesh`. It leaves every module, optimizer and scheduler as it was,
    so one forecast does not bear on the next.

    :param step: Takes no argument and runs one whole step, of training or of inference.
    :param model: The model, whose parameters are counted and whose modules give the names.
    :param gpu: A name, or a specification from :func:`perfrecipes.hardware.gpu`.
    :param tokens: The tokens, or samples, of one step on all GPUs together. It gives a throughput.
    :param expandable_segments: Whether the job will set that option of the allocator.
    :param network_bandwidth: Bytes a second between nodes, for each GPU, in one direction. The
        default is the GPU's usual card: ``50e9``, or 400 Gb/s, for an H100, and half for an A100.
    :param network_latency: Seconds for each hop from node to node.
    :param gpus_per_node: Consecutive ranks share a node: by default 8, or the 72 that a GB200's
        NVLink joins.
    :param steps: How often to call ``step``. The first call creates an optimizer's state. The peaks
        are over all the calls, and the time is that of the last.
    :returns: The peaks of memory, the step's time, and their causes.
    :raises RuntimeError: Outside ``fake_tensors``, or if the step reads a value that fake tensors
        lack. It then names the line.
    :raises NotImplementedError: If the step has sparse tensors or a recurrent layer, or is a stage
        of a pipeline, which :func:`forecast_pipeline` takes.
    :raises TypeError: If ``step``, ``model`` or ``gpu`` is of another type.
    :raises ValueError: If the GPU is unknown, a number is out of range, a parameter is not fake, or
        the step runs no kernel.

    >>> model = torch.nn.Linear(1024, 1024, bias=False, device="meta")
    >>> with comm.fake_tensors(model):
    ...     x = torch.ones(8, 1024)
    ...     result = plan.forecast(lambda: model(x), model, "H100")
    >>> result.fits, result.memory["parameters"]
    (True, 4194304)
    """
    import torch  # a script's forecast needs it only in the script's own process

    from perfrecipes._instrument.on_gpu import record

    if not callable(step) or isinstance(step, torch.nn.Module):
        raise TypeError("step must be a function that takes no argument; the model comes second")
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    check_counts(steps=steps, tokens=1 if tokens is None else tokens)
    machine = bind(gpu, network_bandwidth, network_latency, gpus_per_node)
    tape = record(step, model, machine.gpu, steps)
    if not any(isinstance(entry, Call) and entry.kernel for entry in tape.steps[-1]):
        raise ValueError("the step ran no kernel: it must call the model")
    return play(tape, machine, tokens, expandable_segments, network_bandwidth is None)


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")


def play(
    tape: Tape, machine: Machine, tokens: int | None, expandable_segments: bool, assumed: bool
) -> Forecast:
    """``assumed`` tells that the reader has not given the network's bandwidth."""
    replayed, timeline = playing.play(tape, machine, expandable_segments)
    notes = list(notes_on(tape, timeline, machine, assumed))
    return assemble(tape, replayed, timeline, machine, tokens, expandable_segments, notes)


def assemble(
    tape: Tape,
    replayed: Replay,
    timeline: Timeline,
    machine: Machine,
    tokens: int | None,
    expandable_segments: bool,
    notes: list[str],
) -> Forecast:
    label, world_size = machine.label, tape.world_size
    usable, entries = machine.usable_bytes(world_size > 1), tape.entries
    over_time = history.follow(tape, replayed, timeline, usable)
    memory = usage.summarize(at_the_peak(entries), over_time, label)
    time = _time.summarize(timeline, functools.partial(_as_a_trace, tape, timeline, machine), label)
    settings = Settings(expandable_segments)
    evidence = Evidence(tape, replayed, memory, timeline, time, machine, usable, settings)
    useful = _useful_kernels(timeline)
    return Forecast(
        gpu=machine.gpu,
        world_size=world_size,
        fits=replayed.fits,
        peak_allocated=sum(memory.values()),
        peak_reserved=replayed.peak_reserved,
        usable_bytes=usable,
        step_seconds=timeline.seconds,
        gpu_seconds=sum(timeline.kernels.values()),
        mfu=sum(k.flops / arithmetic_peak(k, machine.gpu) for k in useful) / timeline.seconds,
        tokens_per_gpu_second=tokens / timeline.seconds / world_size if tokens else None,
        memory=memory,
        time=time,
        unpriced=dict(_unpriced(timeline).most_common()),
        calibrated=machine.is_calibrated,
        notes=notes,
        label=label,
        _flops=sum(kernel.flops for kernel in useful),
        _evidence=evidence,
        _advise=functools.partial(advise, evidence),
        _collectives=tape.steps[-1].copy,
    )


def _unpriced(timeline: Timeline) -> Counter[str]:
    return Counter(c.place.operator for c in timeline.kernels if c.kernel and c.kernel.guessed)


def _as_a_trace(tape: Tape, timeline: Timeline, machine: Machine) -> Trace:
    basis = machine.label.detail.removeprefix("from ")
    steps, begin = [timeline.alone()], timeline.begin
    loaded = load(kineto.write(steps, basis, gpu=machine.gpu, tape=tape, busy_until=begin))
    assert isinstance(loaded, Trace)
    return loaded


def _useful_kernels(timeline: Timeline) -> list[Kernel]:
    return [
        call.kernel
        for call in timeline.kernels
        if call.kernel and call.kernel.kind in COMPUTE_KINDS and call.place.phase != "recompute"
    ]


def notes_on(tape: Tape, timeline: Timeline, machine: Machine, assumed: bool) -> Iterator[str]:
    network, unpriced = machine.network, _unpriced(timeline)
    yield from sorted(tape.notes)
    if unpriced:
        calls = ", ".join(f"{name} ({counted(n, 'call')})" for name, n in unpriced.most_common())
        yield (
            "These operators have no cost formula, so their time is estimated only from their "
            f"bytes: {calls}."
        )
    if assumed and any(
        len(network.nodes(each.event._on_gpus()[2])) > 1 for each in timeline.collectives
    ):
        yield (
            f"The forecast assumes {network.bandwidth / 1e9:g} GB/s a GPU between nodes. Give "
            "yours as network_bandwidth."
        )
    if not machine.is_calibrated:
        yield machine.caveat
    yield _accuracy_quote.quote(tape, timeline, machine.gpu.name)
