"""Pictures of a log."""

from collections import Counter, defaultdict

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from perfrecipes import style
from perfrecipes._report.label import Label
from perfrecipes._step.collective import PHASES, Event
from perfrecipes.comm._analysis.advice import family
from perfrecipes.comm._names import axis_name, module_name
from perfrecipes.style import literal, styled_axes

_COLOURS = dict(zip(PHASES, (style.BLUE, style.ORANGE, style.PINK, style.GREEN), strict=True))


def bytes_by_module(events: list[Event], label: Label, ax: Axes | None, top: int) -> Axes:
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}")
    name = family if len({event.module for event in events}) > top else module_name
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for event in events:
        totals[name(event.module)][event.phase] += event.nbytes
    bars = sorted(totals.items(), key=lambda bar: -bar[1].total())
    if len(bars) > top:
        rest = sum((phases for _, phases in bars[top:]), Counter[str]())
        bars = [*bars[:top], (f"{len(bars) - top} others", rest)]

    with styled_axes(ax, 1.6 + 0.26 * len(bars), label) as ax:
        left = [0] * len(bars)
        for phase, colour in _COLOURS.items():
            if any(widths := [phases[phase] for _, phases in bars]):
                ax.barh(range(len(bars)), widths, left=left, color=colour, label=phase)
                left = [start + width for start, width in zip(left, widths, strict=True)]
        ax.set_yticks(range(len(bars)), [literal(module) for module, _ in bars])
        ax.invert_yaxis()
        ax.grid(axis="y", visible=False)
        ax.xaxis.set_major_formatter(EngFormatter("B"))
        ax.set_title("Bytes by module" if events else "No collectives")
        if any(left):
            ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def timeline(events: list[Event], label: Label, ax: Axes | None) -> Axes:
    lanes = list(dict.fromkeys((event.mesh_dim, event.kind) for event in events))
    lanes.sort(key=lambda lane: axis_name(lane[0]))
    largest = max((event.nbytes for event in events), default=0) or 1

    with styled_axes(ax, 1.6 + 0.45 * len(lanes), label) as ax:
        for phase, colour in _COLOURS.items():
            chosen = [(n, e) for n, e in enumerate(events, start=1) if e.phase == phase]
            if not chosen:
                continue
            # The least height keeps a tiny message visible beside a huge one.
            heights = [max(0.8 * event.nbytes / largest, 0.06) for _, event in chosen]
            floors = [lanes.index((event.mesh_dim, event.kind)) + 0.4 for _, event in chosen]
            ax.bar(
                [number for number, _ in chosen],
                [-height for height in heights],
                bottom=floors,
                color=colour,
                edgecolor=colour,
                linewidth=0.9,
                label=phase,
            )
        names = [literal(f"{axis_name(axis)} {kind}") for axis, kind in lanes]
        ax.set_yticks([lane + 0.4 for lane in range(len(lanes))], names, va="bottom")
        ax.set_ylim(max(len(lanes), 1) - 0.5, -0.5)
        ax.grid(visible=False)
        ax.hlines([lane + 0.4 for lane in range(len(lanes))], 0.5, len(events) + 0.5, "#E5E7EB")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_xlabel(f"order of issue (the tallest bar is {EngFormatter('B', 1)(largest)})")
        ax.set_title(f"One step: {len(events):,} collectives")
        if events:
            ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax
