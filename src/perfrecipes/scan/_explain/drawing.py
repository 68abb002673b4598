"""A step's joint graph, in two columns either side of the cut."""

from collections import defaultdict
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.patches import Patch
from torch.fx import GraphModule, Node

from perfrecipes import style
from perfrecipes._report.label import Label
from perfrecipes.scan._explain.saved import Saved
from perfrecipes.scan._run.steering import operator_name
from perfrecipes.style import literal, styled_axes

_FILLS = {
    "stacked at every step": "#F6C9A8",
    "referred to, for free": "#BFE6D6",
    "computed again": "#EBD0E0",
}
_PLAIN = "#EEF1F4"


class Step(NamedTuple):
    forward: GraphModule
    backward: GraphModule
    saved: list[Saved]
    names: dict[str, str]  # of the inputs, by node


def draw_cut(step: Step, title: str, label: Label, ax: Axes | None) -> Axes:
    """The forward pass runs down the left, the backward pass down the right, and the saved values
    stand on the cut between them."""
    saved = {row.node: row for row in step.saved}
    without_gradient = set(saved)
    for node in step.backward.graph.nodes:
        if node.op != "placeholder" and without_gradient >= {n.name for n in node.all_input_nodes}:
            without_gradient.add(node.name)
    left, right = _rows(step, "forward"), _rows(step, "backward")
    depth = max(len(left), len(right), len(saved), 2)
    widest = [max(map(len, rows), default=1) for rows in (left, right)]
    size = max(min(8, 80 / (sum(widest) + 2)), 4)

    with styled_axes(ax, min(1.3 + 0.46 * depth, 14), label) as ax:
        places: dict[tuple[str, str], tuple[float, float]] = {}
        total = sum(widest) + 2
        for side, rows, start, width in [
            ("forward", left, 0, widest[0]),
            ("backward", right, widest[0] + 2, widest[1]),
        ]:
            ax.text((start + width / 2) / total, -0.9, side, ha="center", weight="bold")
            for level, row in enumerate(rows):
                for index, node in enumerate(row):
                    x = (start + width * (index + 0.5) / len(row)) / total
                    places[side, node.name] = x, level * (depth - 1) / max(len(rows) - 1, 1)
        cut = (widest[0] + 1) / total
        ax.axvline(cut, color=style.RED, linestyle="--", linewidth=1, ymax=0.9, zorder=0)
        ax.text(cut, -0.9, "saved", ha="center", weight="bold", color=style.RED)

        def box(place: tuple[float, float], text: str, fill: str) -> None:
            frame = {"boxstyle": "round,pad=0.25", "fc": fill, "ec": style.GREY, "lw": 0.5}
            ax.text(*place, literal(text, 16), ha="center", va="center", size=size, bbox=frame)

        def arrow(start: tuple[float, float], end: tuple[float, float], colour: str) -> None:
            line = {"arrowstyle": "-|>", "color": colour, "lw": 0.7, "shrinkB": 9, "shrinkA": 6}
            line["connectionstyle"] = f"arc3,rad={-0.14 * (colour == style.ORANGE)}"
            # One that crosses the cut goes over the boxes, or it would seem to start at one.
            over = 4 if colour == style.ORANGE else 1
            line |= {"shrinkA": 14, "shrinkB": 14} if colour == style.ORANGE else {}
            ax.annotate("", end, start, arrowprops=line | {"mutation_scale": 7}, zorder=over)

        by_height = sorted(saved, key=lambda name: places["forward", name][1])
        for index, name in enumerate(by_height):
            place = places["backward", name] = cut, index * (depth - 1) / max(len(saved) - 1, 1)
            kind = "stacked at every step" if saved[name].nbytes else "referred to, for free"
            box(place, saved[name].value, _FILLS[kind])
            arrow(places["forward", name], place, style.ORANGE)
        for side, rows in (("forward", left), ("backward", right)):
            for node in (node for row in rows for node in row):
                again = side == "backward" and node.name in without_gradient
                text = step.names.get(node.name) or _name(node)
                box(places[side, node.name], text, _FILLS["computed again"] if again else _PLAIN)
                for operand in node.all_input_nodes:
                    crosses = side == "backward" and operand.name in saved
                    colour = style.ORANGE if crosses else style.GREY
                    arrow(places[side, operand.name], places[side, node.name], colour)

        ax.set(xlim=(-0.02, 1.02), ylim=(depth - 0.4, -1.4), xticks=[], yticks=[])
        ax.set_frame_on(False)
        handles = [Patch(color=fill, label=kind) for kind, fill in _FILLS.items()]
        ax.legend(handles=handles, ncols=3, loc="upper center", bbox_to_anchor=(0.5, 0), fontsize=8)
        ax.set_xlabel(" ", labelpad=8)  # keeps the stamp below the legend
        ax.set_title(title)
    return ax


def _name(node: Node) -> str:
    return "gradient" if node.op == "placeholder" else operator_name(node).replace("_backward", "'")


def _rows(step: Step, side: str) -> list[list[Node]]:
    """One graph's nodes by depth, each under its operands where there is room."""
    saved = {row.node for row in step.saved}
    graph = getattr(step, side).graph
    levels: dict[Node, int] = {}
    for node in graph.nodes:
        is_input = node.op == "placeholder"
        if node.op == "output" or (is_input and side == "backward" and node.name in saved):
            continue
        operands = [levels[operand] for operand in node.all_input_nodes if operand in levels]
        levels[node] = max(operands, default=-1) + 1
    for node in reversed(list(levels)):  # just above its first user, to keep edges short
        if users := [levels[user] for user in node.users if user in levels]:
            levels[node] = min(users) - 1

    rows = defaultdict(list)
    for node, level in levels.items():
        rows[level].append(node)
    order: dict[Node, float] = {}

    def pull(node: Node) -> float:
        users = [order[user] for user in node.users if user in order]
        return sum(users) / len(users) if users else 0.5

    for level in sorted(rows, reverse=True):
        rows[level].sort(key=pull)
        order |= {node: (i + 0.5) / len(rows[level]) for i, node in enumerate(rows[level])}
    return [rows[level] for level in sorted(rows)]
