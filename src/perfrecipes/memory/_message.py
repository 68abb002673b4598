"""What the message "CUDA out of memory" proves by itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from perfrecipes._report.findings import Finding, Findings
from perfrecipes._report.label import Label
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Table
from perfrecipes._report.units import size
from perfrecipes._step.memory import Shortage
from perfrecipes.memory._advice import codes
from perfrecipes.memory._advice.shortage import NOTABLE, judge
from perfrecipes.memory._data.messages import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TO_RECORD = [
    "A message cannot say what the tensors are, or whether they grew. A snapshot can:",
    "    from perfrecipes import memory",
    '    with memory.record("oom.pickle"):',
    "        main()  # build the model in here too",
    "Then run: perfrecipes memory oom.pickle",
]
_LESS = "Use less: a smaller batch, checkpointing, fewer bits, or sharding over more GPUs."
_MOST_ROWS, _ABSURD = 16, 2**40


@dataclass(frozen=True, repr=False, eq=False)
class Message(Result):
    """The figures in an out-of-memory error, in bytes, as rounded as the message has them.

    If several ranks failed, these are of the first, and the findings are of all. A figure is None
    if the message lacks it.
    """

    asked: int | None
    """The request that failed."""
    total: int | None
    """The GPU's memory."""
    free: int | None
    """What the driver had left."""
    allocated: int | None
    """What this process had in tensors."""
    reserved: int | None
    """What its allocator held."""
    rank: int | None
    """The launcher's rank."""
    device: int | None
    """The GPU's number."""
    label: Label
    """Where the figures come from."""
    _reports: list[Report] = field(kw_only=True)

    _json_adds = ("notes",)

    @property
    def notes(self) -> list[str]:
        """What the message does not show, and the lines that record a snapshot."""
        is_cut = self.asked is not None and self.total is None
        notes = ["The message gives only the request, which alone proves no cause."] * is_cut
        if self.asked is not None and self.asked >= _ABSURD:
            notes = []
        if unmapped := self._reports[0].unmapped:
            notes.append(
                f"torch counts {size(unmapped)} more than this process has on the GPU, as it does "
                "when vLLM sleeps or memory is shared with the host. That much is left out here."
            )
        return notes + _TO_RECORD

    def findings(self) -> Findings:
        """What the figures prove, the main thing first."""
        found = [(report.rank, each) for report in self._reports for each in _findings(report)]
        return Findings(merged(found), self.label)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the GPU's memory as one bar, and the request beside it.

        :param ax: The axes to draw on. By default, new ones.
        :raises ValueError: If the message has no figures.
        """
        from perfrecipes.memory import _plots

        if not (shortage := self._reports[0].shortage):
            raise ValueError("this message has no figures to draw")
        return _plots.card(_parts_of(self._reports[0]), shortage.asked, self.label, ax)

    def _data(self) -> dict[str, Any]:
        return super()._data() | {"findings": list(self.findings())}

    def _parts(self) -> list[Result]:
        shown = self._reports[:_MOST_ROWS]
        title = "Out of memory" + (
            f" ({_MOST_ROWS} of {len(self._reports):,})" * (shown != self._reports)
        )
        if len(shown) == 1:
            figures = {"the request": self.asked, "the GPU": self.total} | _parts_of(shown[0])
            columns, title = ["figure", "bytes"], ", ".join(filter(None, [title, _name(shown[0])]))
            rows: list[list[Any]] = [
                [name, n] for name, n in figures.items() if n or name == "free"
            ]
        else:
            columns = ["where", "request", "tensors", "reserved", "free"]
            rows = [
                [
                    _name(each),
                    each.asked,
                    *((s.allocated, s.reserved, s.free) if (s := each.shortage) else [None] * 3),
                ]
                for each in shown
            ]
        table = Table(columns, rows, title, self.label, formats=dict.fromkeys(columns[1:], size))
        return [table, Text(self.notes)] if rows else [Text(self.notes)]


def of_reports(reports: list[Report], label: Label) -> Message:
    first, found = reports[0], reports[0].shortage
    free, allocated, reserved = (
        (found.free, found.allocated, found.reserved) if found else [None] * 3
    )
    figures = first.asked, first.card.total, free, allocated, reserved
    return Message(*figures, first.rank, first.device, label, _reports=reports)


def merged(found: list[tuple[int | None, Finding]]) -> list[Finding]:
    """The costliest stands for the ranks that have the same finding, at about the same size."""
    groups: list[list[tuple[int | None, Finding]]] = []
    for rank, each in found:
        if group := next((g for g in groups if _are_alike(g[0][1], each)), None):
            group.append((rank, each))
        else:
            groups.append([(rank, each)])
    return list(map(_for_all, groups))


def _are_alike(a: Finding, b: Finding) -> bool:
    least, most = sorted([a.cost or 0, b.cost or 0])
    return a.code == b.code and least >= most / 2


def _for_all(alike: list[tuple[int | None, Finding]]) -> Finding:
    rank, worst = max(alike, key=lambda pair: pair[1].cost or 0)
    ranks = sorted({each for each, _ in alike if each is not None})
    whose = f" These figures are rank {rank}'s." if len(ranks) > 1 and rank is not None else ""
    rank = next(iter(ranks), None) if rank is None else rank
    return replace(worst, message=worst.message + whose, rank=rank, ranks=tuple(ranks))


def _name(report: Report) -> str:
    names = {"rank": report.rank, "process": report.pid, "GPU": report.device}
    return ", ".join(f"{word} {number}" for word, number in names.items() if number is not None)


def _parts_of(report: Report) -> dict[str, int]:
    if not (found := report.shortage) or report.card.total is None:
        return {}
    return {
        "tensors": found.allocated,
        "unused, in private pools": found.private,
        "reserved but unused": max(found.reserved - found.allocated - found.private, 0),
        "outside the allocator": max(report.card.total - found.reserved - found.free, 0),
        "free": found.free,
    }


def _findings(report: Report) -> list[Finding]:
    if shortage := report.shortage:
        source = report.source
        return judge(
            shortage, report.card, source, lambda: _unused(shortage, source), lambda: _LESS
        )
    if report.asked is None:
        message = (
            "The driver had no room for CUDA itself or for a library such as cuBLAS, which do not "
            "allocate through torch. Look at nvidia-smi for other processes. If there are none, "
            "torch's cache had taken it all: call torch.cuda.empty_cache() before that line."
        )
        return [codes.REFUSED(message, source=report.source)]
    if report.asked >= _ABSURD:
        nothing = Shortage(report.asked, 0, 1, 0)
        return judge(nothing, report.card, report.source, lambda: None, lambda: _LESS)
    return []


def _unused(shortage: Shortage, source: str | None) -> Finding | None:
    idle, private = shortage.reserved - shortage.allocated, shortage.private
    if idle < NOTABLE * (shortage.reserved + shortage.free):
        return None
    if private >= idle / 2:
        return codes.GRAPH_POOL(
            f"{size(private)} lies unused in private pools, which only their CUDA graphs can use. "
            "Let the graphs share one pool (pool=), or capture fewer shapes.",
            private,
            source=source,
        )
    return codes.FRAGMENTED(
        f"{size(idle)} is reserved but unused, so there were enough bytes for the request of "
        f"{size(shortage.asked)}, but not in one piece. Try "
        "PYTORCH_ALLOC_CONF=expandable_segments:True. Only the replay of a snapshot can confirm "
        "that it is enough.",
        idle,
        source=source,
    )
