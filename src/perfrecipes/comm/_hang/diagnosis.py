"""Which rank hung."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfrecipes._report.findings import Finding, Findings
from perfrecipes._report.label import Label
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Format, Table
from perfrecipes._report.units import counted, ranges, ranks_named
from perfrecipes.comm._hang import advice, blame, gloo, nccl
from perfrecipes.comm._hang.calls import Job
from perfrecipes.comm._hang.limits import MOST_RANKS
from perfrecipes.comm._hang.progress import Progress
from perfrecipes.comm._hang.reading import read_folder
from perfrecipes.comm._hang.wait import Wait

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROWS_SHOWN = 16


@dataclass(frozen=True, repr=False)
class Hang(Result):
    """Who waits for whom in a job that has stopped. It shows itself as those waits."""

    culprits: list[int]
    """The ranks that the dumps show to be at fault. A healthy job has none, and nor has one whose
    dumps hold too little evidence."""
    waits: list[Wait]
    """The calls that ranks are held in, those nearest to a culprit first."""
    world_size: int
    """The number of ranks."""
    missing: list[int]
    """The ranks that left no dump that could be read."""
    notes: list[str]
    """What was assumed or not seen."""
    label: Label
    """Where the dumps come from."""
    suspects: list[int] = field(default_factory=list, kw_only=True)
    """Ranks at which a chain of waits ends, or that disagree with no majority, and which may be
    innocent. The notes and findings say what evidence is missing."""
    _findings: list[Finding] = field(kw_only=True)

    def findings(self) -> Findings:
        """What each culprit did, and where to look next."""
        return Findings(self._findings, self.label)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the chains of waits, with an arrow from each rank to those that it waits for.

        :param ax: The axes to draw on. By default, new ones.
        """
        from perfrecipes.comm._hang import plot

        reasons = {rank: each.code for each in self._findings for rank in each.ranks}
        return plot.draw(self.waits, reasons, self.world_size, self._verdict(), self.label, ax)

    def _verdict(self) -> str:
        if self.culprits:
            word = "Culprit" if len(self.culprits) == 1 else "Culprits"
            return f"{word}: {ranks_named(self.culprits)} of {self.world_size:,}"
        if self.suspects:
            named = f"{ranks_named(self.suspects)} of {self.world_size:,}"
            return f"No culprit can be named; look at {named}"
        among = f"among {counted(self.world_size, 'rank')}"
        return f"No culprit can be named {among}" if self.waits else f"No culprit {among}"

    def _data(self) -> dict[str, Any]:
        return super()._data() | {"findings": self._findings}

    def _parts(self) -> list[Result]:
        verdict = self._verdict()
        if not self.waits:
            return [Text([f"{verdict}.", *self.notes, str(self.label)])]
        columns = ["ranks", "wait in", "group", "for", "line"]
        if not any(wait.source for wait in self.waits):
            columns.pop()
        rows = [
            [w.ranks, w.operation, w.group, w.waits_for, w.source][: len(columns)]
            for w in self.waits
        ]
        formats: dict[str, Format] = {"ranks": ranges, "for": ranges}
        table = Table(columns, rows, verdict, self.label, formats=formats)._first(_ROWS_SHOWN)
        return [table, Text(self.notes)] if self.notes else [table]


def diagnose_hang(
    folder: str | os.PathLike[str], *, world_size: int | None = None, label: Label | None = None
) -> Hang:
    """Name the ranks that made a job hang, from the dumps of torch's flight recorder.

    The dumps may be pickles or JSON, of NCCL or of gloo. Nothing in them is run.

    :param folder: Holds one dump for each rank, at any depth. Each name has its rank as the last
        number, or after ``rank``.
    :param world_size: The number of ranks. NCCL's dumps give it. Gloo's do not, so without it the
        last ranks cannot be named if they left no dump.
    :param label: Where the figures come from. By default, "recorded in" the dumps.
    :returns: The culprits, and who waits for whom.
    :raises ValueError: If no dump can be read, a rank has two, the folder is past a limit, or
        ``world_size`` does not fit the dumps.

    >>> import tempfile
    >>> from pathlib import Path
    >>> import json
    >>> call = {"process_group": ["0", ""], "collective_seq_id": 1}
    >>> call["profiling_name"] = "nccl:all_reduce"
    >>> job = {"version": "2.4", "pg_config": {"0": {"ranks": [0, 1]}}}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for rank, calls in enumerate([[call], []]):
    ...         text = json.dumps(job | {"entries": calls})
    ...         _ = Path(folder, f"rank{rank}.json").write_text(text)
    ...     print(comm.diagnose_hang(folder).culprits)
    [1]
    """
    return diagnose(read_folder(Path(folder)), world_size, label)


def diagnose(job: Job, world_size: int | None = None, label: Label | None = None) -> Hang:
    if world_size is not None:
        if type(world_size) is not int or not 0 < world_size <= MOST_RANKS:
            raise ValueError(f"world_size must be from 1 to {MOST_RANKS:,}, not {world_size!r}")
        if world_size < job.least_size:
            last = job.least_size - 1
            raise ValueError(f"world_size is {world_size}, but the dumps name rank {last}")
    size = world_size or max(job.least_size, gloo.least_size(job))
    missing = [rank for rank in range(size) if rank not in job.dumps]
    if missing:
        job.notes.append(f"No dump of {ranks_named(missing)}.")
    nccl.complete(job)
    progress = Progress(job, gloo.complete(job, size, size_is_known=world_size is not None))
    found = blame.find(progress, size)
    distance = blame.distances(found)
    waits = [
        Wait(
            tuple(each.ranks),
            each.call.operation,
            advice.group_name(job, each.call.group),
            each.call.number if each.is_collective else None,
            tuple(each.waits_for),
            each.call.source,
            max(distance.get(rank, 1) for rank in each.ranks),
        )
        for each in found.blocked
    ]
    waits.sort(key=lambda wait: (wait.distance, -len(wait.ranks), wait.ranks))
    return Hang(
        found.culprits,
        waits,
        size,
        missing,
        [*job.notes, *advice.what_is_missing(found, job)],
        label or Label("recorded", f"in {counted(len(job.dumps), 'flight-recorder dump')}"),
        suspects=found.suspects,
        _findings=list(advice.advise(found, job)),
    )
