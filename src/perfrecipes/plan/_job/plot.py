"""The speed of each layout against its memory."""

from typing import Any

from matplotlib.axes import Axes

from perfrecipes import style
from perfrecipes._report.table import Table

_COLOURS = {
    "data parallel alone": style.BLUE,
    "with other axes, and no pipeline": style.ORANGE,
    "with a pipeline": style.GREEN,
}


def draw(layouts: list[dict[str, Any]], table: Table, usable: int, ax: Axes | None) -> Axes:
    assert table.label
    kinds = [
        2 if each["pp"] > 1 else int(each["tp"] * each["cp"] * each["ep"] > 1) for each in layouts
    ]
    points = [(row[1] / 2**30, row[3]) for row in table.rows]
    with style.styled_axes(ax, 4.0, table.label) as ax:
        for number, (name, colour) in reversed(list(enumerate(_COLOURS.items()))):
            if own := [point for point, kind in zip(points, kinds, strict=True) if kind == number]:
                x, y = zip(*own, strict=True)
                ax.scatter(x, y, s=12, color=colour, alpha=0.7, lw=0, label=name)
        ax.scatter(
            points[0][0], points[0][1], s=120, facecolor="none", edgecolor="black", label="the best"
        )
        ax.axvline(usable / 2**30, color="black", linestyle="--", label="usable")
        ax.set(xlabel="GiB reserved on the fullest GPU", ylabel="tokens a second a GPU")
        ax.set(xlim=(0, None), ylim=(0, 1.1 * points[0][1]))
        ax.set_title(f"The best: {table.rows[0][0]}")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True, fontsize=9)
    return ax
