"""Operators under a GPU's roof."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from perfrecipes import style
from perfrecipes._report.label import Label
from perfrecipes._step.intervals import Array
from perfrecipes.trace._plots.palette import COLOURS

_LARGEST_AREA = 700
_NAMED = 5
_LEAST_SHARE = 0.001  # of the time, for a row to be drawn


class Point(NamedTuple):
    kind: str
    name: str
    flops: int
    nbytes: int
    ns: int


class Roof(NamedTuple):
    name: str
    flops: float
    bandwidth: float


def draw(points: Sequence[Point], roof: Roof | None, label: Label, ax: Axes | None) -> Axes:
    """The points are in order of time, the longest first."""
    total = max(sum(point.ns for point in points), 1)
    drawn = [p for p in points if p.flops and p.nbytes and p.ns >= max(_LEAST_SHARE * total, 1)]
    x = np.array([p.flops / p.nbytes for p in drawn])
    y = np.array([p.flops / p.ns / 1000 for p in drawn])
    with style.styled_axes(ax, 4.4, label) as ax:
        areas = [max(_LARGEST_AREA * p.ns / drawn[0].ns, 6) for p in drawn]
        ax.scatter(
            x, y, areas, [COLOURS[p.kind] for p in drawn], alpha=0.7, edgecolors="white", zorder=3
        )
        ax.set(xscale="log", yscale="log", xlabel="FLOPs for each byte", ylabel="TFLOP/s")
        left, right = min([0.1, *x]) / 2, max([10, *x]) * 4
        if roof:
            ridge = roof.flops / roof.bandwidth
            right = max(right, 4 * ridge)
            corners = np.array([left, ridge, right])
            ax.plot(
                corners,
                np.minimum(roof.flops, corners * roof.bandwidth) / 1e12,
                color="black",
                linewidth=1.2,
            )
            peaks = (
                f"{roof.name}: {roof.flops / 1e12:,.0f} TFLOP/s, {roof.bandwidth / 1e9:,.0f} GB/s"
            )
            ax.annotate(
                peaks,
                (right, roof.flops / 1e12),
                (0, 12),
                textcoords="offset points",
                ha="right",
                fontsize=8,
            )
        ax.set_xlim(left, right)
        ax.set_ylim(min([1, *y]) / 3, max([roof.flops / 1e12 if roof else 0.01, *y]) * 4)
        _name_the_largest(ax, drawn, x, y)
        kinds = dict.fromkeys(p.kind for p in drawn)
        handles = [
            Line2D([], [], marker="o", linestyle="", color=COLOURS[kind], label=kind)
            for kind in kinds
        ]
        left_out = 1 - sum(p.ns for p in drawn) / total
        note = f"Not drawn: {left_out:.0%} of the time,\nin casts, copies and small rows"
        note = note if left_out >= 0.005 else ""
        ax.legend(
            handles=handles,
            loc="lower right",
            fontsize=8,
            title=note,
            title_fontsize=8,
            alignment="left",
        )
        ax.set_title("Each disc is an operator and shape; its area is its time")
    return ax


def _name_the_largest(ax: Axes, drawn: Sequence[Point], x: Array, y: Array) -> None:
    """Each operator is named once, at its longest row. Discs overlap, so a line leads to each."""
    longest: dict[str, int] = {}
    for index, point in enumerate(drawn):
        longest.setdefault(point.name, index)
    named = sorted(list(longest.values())[:_NAMED], key=lambda index: (-x[index], -y[index]))
    to_axes = ax.transScale + ax.transLimits
    placed: list[tuple[float, float]] = []
    for index in named:
        across, up = to_axes.transform((x[index], y[index]))
        across, up = min(across + 0.04, 0.9), up - 0.09
        while any(abs(across - a) < 0.15 and abs(up - b) < 0.045 for a, b in placed):
            up -= 0.045
        placed.append((across, up))
        name = drawn[index].name.removeprefix("aten::").removeprefix("_scaled_dot_product")
        ax.annotate(
            style.literal(name.lstrip("_"), 24),
            (x[index], y[index]),
            (across, max(up, 0.01)),
            textcoords="axes fraction",
            fontsize=8,
            arrowprops={"arrowstyle": "-", "linewidth": 0.6, "relpos": (0, 1), "shrinkB": 0},
            zorder=4,
        )
