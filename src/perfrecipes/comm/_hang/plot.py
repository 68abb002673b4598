"""The chains of waits: a row for each kind of call, with the culprits at the top."""

from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from perfrecipes import style
from perfrecipes._report.label import Label
from perfrecipes.comm._hang.wait import Wait

_NUMBERED = 24  # the most ranks whose numbers fit in their dots
_MOST_ARROWS = 8  # from one call


def draw(
    waits: list[Wait], reasons: dict[int, str], size: int, title: str, label: Label, ax: Axes | None
) -> Axes:
    rows: dict[str, list[int]] = defaultdict(list)
    for rank, reason in reasons.items():
        rows[reason].append(rank)
    waiting = {rank for wait in waits for rank in wait.ranks}
    if others := {rank for wait in waits for rank in wait.waits_for} - waiting - reasons.keys():
        rows["too little\nevidence"] = sorted(others)
    for wait in waits:
        if innocent := [rank for rank in wait.ranks if rank not in reasons]:
            name = f"{style.literal(wait.operation)}\n{style.literal(wait.group, 30)}"
            rows[f"{wait.distance} {name}"] += innocent
    row_of = {rank: row for row, ranks in enumerate(rows.values()) for rank in ranks}
    area = 300 if size <= _NUMBERED else max(7000 / size, 4)
    with style.styled_axes(ax, min(1.7 + 0.7 * len(rows), 12), label) as ax:
        for wait in waits:
            _arrows(ax, wait, row_of, area**0.5 / 2 + 1)
        colours = [
            style.RED if rank in reasons else style.GREY if rank in others else style.BLUE
            for rank in row_of
        ]
        ax.scatter(list(row_of), list(row_of.values()), area, colours, zorder=3)
        for rank, row in row_of.items() if size <= _NUMBERED else ():
            ax.text(rank, row, str(rank), color="white", ha="center", va="center", fontsize=8)
        ax.set_yticks(range(len(rows)), [name.lstrip("0123456789 ") for name in rows], fontsize=8)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlim=(-0.7, size - 0.3), ylim=(max(len(rows), 1) - 0.5, -0.6), xlabel="rank")
        ax.set_title(title)
        ax.grid(axis="x", visible=False)
    return ax


def _arrows(ax: Axes, wait: Wait, row_of: dict[int, int], radius: float) -> None:
    """A line joins the ranks of one call. Each arrow leaves from the nearest of them."""
    ax.plot(wait.ranks, [row_of[rank] for rank in wait.ranks], color=style.SKY, linewidth=4)
    for target in wait.waits_for[:_MOST_ARROWS]:
        start = min(wait.ranks, key=lambda rank: abs(rank - target))
        low, high = float(row_of[start]), float(row_of[target])
        arrow = {"arrowstyle": "-|>", "color": style.GREY, "shrinkA": 0, "shrinkB": radius}
        if low == high:
            arrow |= {"connectionstyle": "arc3,rad=0.4", "shrinkA": radius}
        elif abs(low - high) == 1 and abs(start - target) <= 2:
            arrow["shrinkA"] = radius
        else:
            # A column holds one rank, so a line that changes column between rows meets no other.
            side = 1 if low > high else -1
            turns = [low, high + 0.65 * side, high + 0.35 * side]
            ax.plot([start, start, target], turns, color=style.GREY, linewidth=1)
            start, low = target, turns[-1]
        ax.annotate("", (target, high), (start, low), arrowprops=arrow, zorder=2)
