"""Try every layout, and rank those that fit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from perfrecipes._costs.timing.machine import Machine
from perfrecipes._report.findings import Findings
from perfrecipes._report.label import Label
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import counted, elapsed, size
from perfrecipes.plan import _accuracy_quote
from perfrecipes.plan import _codes as codes
from perfrecipes.plan._balance import balanced, evenly
from perfrecipes.plan._forecast import Forecast

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from perfrecipes.plan._job.layout import Layout
    from perfrecipes.plan._job.step import Steps

_SHOWN, _RIVALS, _DOUBLINGS = 10, 20, 10


class _Tried(NamedTuple):
    seconds: float
    reserved: int
    layout: Layout


@dataclass(frozen=True, repr=False, eq=False)
class Search(Result):
    """The layouts of a job that fit, the fastest first. Every figure is modelled."""

    best: dict[str, Any] | None
    """The keywords of :meth:`Job.forecast` for the fastest, or None if nothing fits."""
    layouts: list[dict[str, Any]]
    """Those of all that fit, in order."""
    table: Table
    """A row for each of those. ``8×2`` is eight microbatches of two sequences. A tie is slower
    than the best by less than our median error on one node."""
    tried: int
    """How many layouts divide the model."""
    gpus_needed: int | None
    """If nothing fits, the fewest GPUs on which something does, among this number's doublings."""
    mesh_code: str | None
    """Python that makes the best layout's ``DeviceMesh``."""
    torchtitan: str | None
    """The same layout, as sections of torchtitan's TOML file."""
    notes: list[str]
    """Why the runner-up loses, whether the network could change the order, and our error."""
    label: Label
    """Where the figures come from."""
    _usable: int = field(kw_only=True)
    _findings: Findings = field(kw_only=True)

    def findings(self) -> Findings:
        """Those of the best layout's forecast, or why nothing fits."""
        return self._findings

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the speed of each layout that fits against its memory.

        :param ax: The axes to draw on. By default, new ones.
        :raises ValueError: If nothing fits.
        """
        from perfrecipes.plan._job import plot

        if not self.best:
            raise ValueError("no layout fits, so there is nothing to draw")
        return plot.draw(self.layouts, self.table, self._usable, ax)

    def _data(self) -> dict[str, Any]:
        return super()._data() | {"findings": list(self._findings)}

    def _parts(self) -> list[Result]:
        return [self.table._first(_SHOWN), Text(self.notes)] if self.best else [self._findings]


def search(
    steps: Steps,
    on: Callable[[Machine], Steps],
    forecast: Callable[[Layout], Forecast],
    gpus: int,
    tokens: int,
    price: float | None,
    progress: bool | None,
    scaling: str | None,
) -> Search:
    from tqdm import tqdm

    from perfrecipes.plan._job import layout, settings
    from perfrecipes.plan._job.step import Step

    setting, machine = steps.setting, steps.setting.machine
    sequences, usable, label = (
        tokens // setting.length,
        machine.usable_bytes(gpus > 1),
        machine.label,
    )
    if not (every := list(layout.every(setting.decoder, setting.length, gpus, sequences))):
        raise ValueError(
            f"no layout of {gpus:,} GPUs divides both this model and "
            f"{counted(sequences, 'sequence')} a step. Give the step more tokens, or take a number "
            "of GPUs with more factors of two"
        )
    fitting, least = [], float("inf")
    for each in tqdm(
        every, "Layouts", leave=False, disable=None if progress is None else not progress
    ):
        reserved, shared = _memory(steps, each, usable)
        least = min(least, reserved)
        if reserved <= usable:
            fitting.append(_Tried(Step(steps, shared).seconds(), reserved, shared))
    fitting.sort(key=lambda each: (round(each.seconds, 9), each.reserved))
    error = _accuracy_quote.error_of_layouts()
    title = f"{gpus:,} × {machine.gpu.name}: {len(fitting):,} of {len(every):,} layouts fit"
    table = _table(fitting, tokens / gpus, price, error, title, label)
    if not fitting:
        needed = _gpus_needed(steps, gpus, sequences)
        cure = (
            f"If you keep doubling the number of GPUs, the job would first fit on {needed:,} GPUs."
            if needed
            else "More GPUs are no cure by themselves."
        )
        message = (
            f"None of {len(every):,} layouts fits. The smallest needs {size(least)}, and the GPU "
            f"has {size(usable)}. {cure}"
        )
        findings = Findings([codes.NO_LAYOUT(message)], label)
        return Search(
            None,
            [],
            table,
            len(every),
            needed,
            None,
            None,
            [],
            label,
            _usable=usable,
            _findings=findings,
        )
    best, first = fitting[0].layout, forecast(fitting[0].layout)
    notes = [_why(first, forecast(each.layout), each.layout) for each in fitting[1:2]]
    if sequences % gpus and sequences > gpus:
        notes.append(
            f"Data parallelism alone was not tried: {gpus:,} GPUs do not divide the "
            f"{sequences:,} sequences of a step."
        )
    if gpus > machine.network.gpus_per_node:
        notes += _networks(fitting, machine, on)
    return Search(
        best.keywords(),
        [each.layout.keywords() for each in fitting],
        table,
        len(every),
        None,
        settings.mesh_code(best),
        settings.torchtitan(best, setting.length, setting.compiled, scaling),
        notes + first.notes,
        label,
        _usable=usable,
        _findings=first.findings(),
    )


def _memory(steps: Steps, layout: Layout, usable: int) -> tuple[int, Layout]:
    """With the layers shared by their time, or else evenly, if only that fits."""
    from perfrecipes.plan._job.step import RESERVED, Step

    even = replace(layout, layers=evenly(steps.setting.decoder.depth, layout.parts))
    reserved = round(RESERVED * Step(steps, even).peak())
    if layout.pp > 1 and reserved < 1.5 * usable:
        moved = replace(layout, layers=balanced(even.layers, steps.costs(layout)))
        if moved != even and (its := round(RESERVED * Step(steps, moved).peak())) <= max(
            usable, reserved
        ):
            return its, moved
    return reserved, even


def _gpus_needed(steps: Steps, gpus: int, sequences: int) -> int | None:
    from perfrecipes.plan._job.layout import every

    setting = steps.setting
    usable = setting.machine.usable_bytes(True)
    for more in (gpus << n for n in range(1, _DOUBLINGS + 1)):
        layouts = every(setting.decoder, setting.length, more, sequences)
        lean = (each for each in layouts if each.checkpoint and each.microbatch == 1)
        if any(_memory(steps, each, usable)[0] <= usable for each in lean):
            return more
    return None


def _table(
    fitting: list[_Tried],
    tokens: float,
    price: float | None,
    error: float,
    title: str,
    label: Label,
) -> Table:
    formats: dict[str, Format] = {"reserved": size, "step": elapsed, "tokens/s a GPU": "{:,.0f}"}
    formats |= {"cost of 1B tokens": "{:,.2f}"} if price else {}
    rows = [
        [
            *(str(layout), reserved, seconds, tokens / seconds),
            *([price * 1e9 * seconds / tokens / 3600] if price else []),
            seconds <= (1 + error) * fitting[0].seconds,
        ]
        for seconds, reserved, layout in fitting
    ]
    return Table(["layout", *formats, "tie"], rows, title, label, formats=formats)


def _spent(found: Forecast) -> dict[str, float]:
    """Of a step on the busiest stage."""
    timeline, parts = found.time._timeline, defaultdict[str, float](float)
    for entry, seconds in timeline.shares.items():
        if axis := getattr(entry, "event", None):
            name = f"waiting for collectives on {axis.mesh_dim}"
        elif entry.place.phase == "recompute":
            name = "running checkpointed layers again"
        elif entry.place.module in ("data parallelism", "optimizer"):
            name = "copying and updating weights and gradients"
        else:
            name = "in its layers' kernels"
        parts[name] += seconds
    busy = (
        max(s.busy_seconds for s in found.pipeline.stages) if found.pipeline else found.step_seconds
    )
    parts["in the pipeline's bubble"] = found.step_seconds - busy
    parts["waiting for the host's launches"] = found.step_seconds - sum(parts.values())
    return parts


def _why(best: Forecast, second: Forecast, layout: Layout) -> str:
    if (loss := second.step_seconds / best.step_seconds - 1) < 0.0005:
        return f"The runner-up, {layout}, is as fast as the best."
    ours, theirs = _spent(best), _spent(second)
    most = max(theirs, key=lambda name: theirs[name] - ours[name])
    return (
        f"The runner-up, {layout}, takes {loss:.1%} longer. It spends {elapsed(theirs[most])} of a "
        f"step {most}, where the best spends {elapsed(ours[most]) if ours[most] else 'none'}."
    )


def _networks(
    fitting: list[_Tried], machine: Machine, on: Callable[[Machine], Steps]
) -> Iterator[str]:
    """Among the fastest layout of each of the best meshes."""
    from perfrecipes.plan._job.step import Step

    meshes: dict[tuple[int, ...], Layout] = {}
    for _, _, each in fitting:
        meshes.setdefault((each.dp, each.tp, each.pp, each.cp, each.ep), each)
    rivals = list(meshes.values())[:_RIVALS]
    for words, factor in ("half", 0.5), ("a quarter of", 0.25):
        network = machine.network
        slower = tuple(
            m._replace(rates=tuple(factor * r for r in m.rates)) for m in network.measured
        )
        steps = on(
            replace(
                machine,
                network=replace(network, bandwidth=factor * network.bandwidth, measured=slower),
            )
        )
        seconds = [Step(steps, each).seconds() for each in rivals]
        if (gain := seconds[0] / min(seconds) - 1) > 0.05:
            winner = rivals[seconds.index(min(seconds))]
            yield (
                f"This ranking depends on the network: at {words} its bandwidth, {winner} would "
                f"be {gain:.0%} faster than the layout ranked first."
            )
            return
    yield (
        f"At a quarter of the network's bandwidth, none of the best {_RIVALS} meshes would be 5% "
        "faster than the one ranked first."
    )
