"""Keep a forecast's figures in a file, and hold a later forecast against them."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import msgspec

from perfrecipes._files.text import open_text
from perfrecipes._files.writing import write_bytes
from perfrecipes._report.findings import Finding, Findings
from perfrecipes._report.label import Label
from perfrecipes._report.result import Result, Text
from perfrecipes._report.table import Table
from perfrecipes._report.units import elapsed, size
from perfrecipes._step.tape import Place
from perfrecipes.plan import _codes as codes

FORMAT, VERSION = "perfrecipes forecast", 1
FIGURES = {
    "peak memory": size,
    "step time": elapsed,
    "kernels": "{:,.0f}".format,
    "collectives": "{:,.0f}".format,
    "bytes in collectives": size,
}
_PACKAGES, _MOST_CHARACTERS = ("perfrecipes", "torch", "transformers"), 100_000_000


class Part(NamedTuple):
    module: str
    operator: str
    line: str
    amount: float


class Figure(msgspec.Struct):
    total: float
    parts: list[Part]


class _Header(msgspec.Struct):
    format: str
    version: int


class Baseline(_Header):
    gpu: str
    gpus: int
    fits: bool
    leaks: bool
    packages: dict[str, str]
    figures: dict[str, Figure]


def figure(total: float, amounts: Iterable[tuple[Place, float]]) -> Figure:
    sums = defaultdict[tuple[str, str, str], float](float)
    for place, amount in amounts:
        sums[place.layers, place.operator, place.source or ""] += amount
    return Figure(total, [Part(*key, float(f"{n:.9g}")) for key, n in sorted(sums.items())])


def of(gpu: str, gpus: int, fits: bool, leaks: bool, figures: list[Figure]) -> Baseline:
    installed = (each for name in _PACKAGES for each in metadata.distributions(name=name))
    packages = {each.name: each.version for each in installed}
    return Baseline(
        FORMAT, VERSION, gpu, gpus, fits, leaks, packages, dict(zip(FIGURES, figures, strict=True))
    )


def check_replaceable(path: str | os.PathLike[str]) -> None:
    if Path(path).is_file() and Path(path).stat().st_size:
        try:
            read(path)
        except ValueError as error:
            raise FileExistsError(f"{error}, so it is not replaced") from None


def write(path: str | os.PathLike[str], baseline: Baseline) -> None:
    """With a line for each part, so that its changes read well under version control."""
    check_replaceable(path)
    write_bytes(path, msgspec.json.encode(baseline).replace(b'],["', b'],\n["') + b"\n")


def read(path: str | os.PathLike[str]) -> Baseline:
    with open_text(Path(path)) as file:
        text = file.read(_MOST_CHARACTERS)
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format == FORMAT and header.version > VERSION:
            raise ValueError(
                f"{path} is of version {header.version}: upgrade perfrecipes to read it"
            )
        found = msgspec.json.decode(text, type=Baseline)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is no saved forecast ({error})") from None
    if found.format != FORMAT or FIGURES.keys() - found.figures.keys():
        raise ValueError(f"{path} is no saved forecast")
    return found


@dataclass(frozen=True, repr=False, eq=False)
class Check(Result):
    """A forecast against one that was saved."""

    passed: bool
    """False if a figure has grown by more than the limit, the step no longer fits, or it has begun
    to leak."""
    table: Table
    """Each figure, before and after."""
    notes: list[str]
    """Which packages have changed since, since they may be the cause."""
    label: Label
    """Where the figures come from."""
    _findings: list[Finding] = field(kw_only=True)

    def findings(self) -> Findings:
        """One for each figure that has failed, with the line that grew most."""
        return Findings(self._findings, self.label)

    def _data(self) -> dict[str, object]:
        return super()._data() | {"findings": self._findings}

    def _parts(self) -> list[Result]:
        return [self.table, Text(self.notes), *[self.findings()] * (not self.passed)]


def check_alike(before: Baseline, gpu: str, gpus: int) -> None:
    if (before.gpu, before.gpus) != (gpu, gpus):
        raise ValueError(
            f"the saved forecast is for {before.gpus} × {before.gpu}, not {gpus} × {gpu}"
        )


def check(
    before: Baseline, after: Baseline, leaks: list[Finding], most: float, label: Label
) -> Check:
    check_alike(before, after.gpu, after.gpus)
    if not (isinstance(most, int | float) and most >= 0):
        raise ValueError(f"fail_above is a share, such as 0.02; not {most!r}")
    rows, found = [], [] if before.leaks else [*leaks]
    for name, spell in FIGURES.items():
        old, new = before.figures[name], after.figures[name]
        if old.total or new.total:
            change = new.total / old.total - 1 if old.total else None
            rows.append([name, spell(old.total), spell(new.total), change])
        overflows = name == "peak memory" and before.fits and not after.fits
        if new.total > (1 + most) * old.total * (1 + 1e-9) or overflows:
            found.append(_regression(name, old, new, overflows))
    notes = [
        f"{name} was {version}, and is now {after.packages[name]}."
        for name, version in before.packages.items()
        if after.packages.get(name, version) != version
    ]
    title = f"{'Failed' if found else 'Passed'}, with a limit of {100 * most:g}%"
    table = Table(
        ["figure", "saved", "now", "change"], rows, title, label, formats={"change": "{:+.1%}"}
    )
    return Check(not found, table, notes, label, _findings=found)


def _regression(name: str, old: Figure, new: Figure, overflows: bool) -> Finding:
    spell = FIGURES[name]
    message = f"{name.capitalize()} went from {spell(old.total)} to {spell(new.total)}."
    message += " The step no longer fits." * overflows
    by_line = defaultdict[str, list[Part]](list)
    for part in _grown(old, new):
        by_line[part.line].append(part)
    parts = max(by_line.values(), key=lambda own: sum(each.amount for each in own), default=[])
    if (amount := sum(each.amount for each in parts)) <= 0.05 * (
        new.total - old.total
    ) or not parts:
        return codes.REGRESSION(f"{message} No single line has grown by much.", subject=name)
    first = max(parts, key=lambda each: each.amount)
    where = "this line" if first.line else first.module or "code with no line"
    most = f", mostly in {first.operator}" if first.operator else ""
    others = ", while other lines take less than they did" * (
        amount > 1.1 * (new.total - old.total)
    )
    return codes.REGRESSION(
        f"{message} The largest increase is from {where}{most}. That code takes {spell(amount)} "
        f"more{others}.",
        source=first.line or None,
        module=first.module or None,
        subject=name,
    )


def _grown(old: Figure, new: Figure) -> Iterator[Part]:
    """An edit moves the lines below it. So parts are matched by module and operator, and among
    those by their amounts."""
    before, after = (defaultdict[tuple[str, str], list[Part]](list) for _ in range(2))
    for groups, each in (before, old), (after, new):
        for part in each.parts:
            groups[part.module, part.operator].append(part)
    for key, parts in after.items():
        if (more := sum(p.amount for p in parts) - sum(p.amount for p in before[key])) <= 0:
            continue
        known, changed = Counter(each.amount for each in before[key]), []
        for part in sorted(parts, key=lambda each: each not in before[key]):
            known[part.amount] -= 1
            changed += [part] * (known[part.amount] < 0)
        whole = sum(each.amount for each in changed)
        yield from (each._replace(amount=more * each.amount / whole) for each in changed)
