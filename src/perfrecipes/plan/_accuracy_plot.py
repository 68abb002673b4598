"""Forecasts against published runs."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from perfrecipes import style
from perfrecipes._report.label import Label


def draw(
    sources: Mapping[str, Sequence[tuple[float, float]]], label: Label, ax: Axes | None
) -> Axes:
    """Each point is the seconds that were recorded, and their forecast."""
    every = np.concatenate([np.array(points) for points in sources.values()])
    ends = np.array([0.7 * every.min(), 1.4 * every.max()])
    with style.styled_axes(ax, 4.6, label) as ax:
        ax.fill_between(ends, 0.85 * ends, 1.15 * ends, color="#E5E7EB", label="within 15%")
        ax.plot(ends, ends, color=style.GREY, linewidth=1)
        for (source, points), marker in zip(sources.items(), itertools.cycle("os^DvP<X>*")):
            size = 8 if len(points) > 100 else 24
            x, y = np.array(points).T
            ax.scatter(x, y, s=size, marker=marker, label=source, zorder=3)
        ax.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
        ax.set(xlabel="recorded seconds a step", ylabel="forecast")
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter("{x:g}")
        ax.set_title(f"Forecasts against {len(every)} runs that were not used to calibrate")
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
    return ax
