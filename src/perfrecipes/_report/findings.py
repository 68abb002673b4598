"""Advice from an analysis: what to change, what it costs now, and where."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from perfrecipes._report.label import Label
from perfrecipes._report.markup import macros
from perfrecipes._report.result import Result
from perfrecipes._report.table import format_cell
from perfrecipes._report.units import duration, printable, ranks_named, size

_LEADING_CODE = re.compile(r"^`(.+)` ")  # greedy, since the code may hold backticks of its own


@dataclass(frozen=True, repr=False)
class Finding(Result):
    """One thing worth changing."""

    code: str
    """A stable name to filter on."""
    message: str
    """What to change."""
    cost: float | None = None
    """What the problem costs, where known."""
    unit: str = ""
    """The unit of that cost."""
    source: str | None = None
    """Its ``file:line``, where known."""
    module: str | None = None
    """Its name in the model, where known."""
    rank: int | None = None
    """The rank that has it worst, or else the first."""
    ranks: tuple[int, ...] = ()
    """The ranks that have it."""
    _subject: str = field(default="", repr=False, compare=False)  # tells apart those of one code
    gain: float | None = field(default=None, kw_only=True)
    """What fixing it alone would save, in the unit of its cost and over the same steps. It is
    modelled, and None where there is no model of the fix."""
    _fix: Any = field(default=None, repr=False, compare=False, kw_only=True)

    def __repr__(self) -> str:
        message = textwrap.fill(
            printable(self.message),
            width=79,
            initial_indent="  ",
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        return f"{self.code}{self._details()}\n{message}"

    def _repr_html_(self) -> str:
        return str(self._html(in_notebook=True))

    def _report_html(self) -> str:
        return str(self._html(in_notebook=False))

    def _html(self, in_notebook: bool) -> Any:
        match = _LEADING_CODE.match(self.message)
        quoted, rest = (match[1], self.message[match.end() :]) if match else ("", self.message)
        return macros().finding(self.code, self._details(), quoted, rest, in_notebook)

    def _details(self) -> str:
        details = "" if self.cost is None else f": {format_cell(self.cost)} {self.unit}".rstrip()
        if self.unit == "bytes" and self.cost and self.cost >= 2**24:
            details = f": {size(self.cost)}"
        if self.unit == "µs" and self.cost and self.cost >= 1e3:
            details = f": {duration(1000 * self.cost)}"
        if self.rank is not None:
            details += f", on {ranks_named(self.ranks or [self.rank])}"
        details += f", in {self.module}" if self.module else ""
        return printable(details + (f", at {self.source}" if self.source else ""))


@dataclass(frozen=True)
class Code:
    """Declares a kind of finding, once. The manual's tables are made from these, so the texts are
    reStructuredText. Calling it makes a finding."""

    name: str
    when: str
    note: str = ""  # the table's last column: what the cost is, or what comes of it
    unit: str = ""

    def __call__(
        self,
        message: str,
        cost: float | None = None,
        *,
        source: str | None = None,
        module: str | None = None,
        ranks: Sequence[int] = (),
        subject: str = "",
    ) -> Finding:
        unit, rank = "" if cost is None else self.unit, next(iter(ranks), None)
        return Finding(self.name, message, cost, unit, source, module, rank, tuple(ranks), subject)


class Findings(list[Finding], Result):
    """A list of findings that reads well when printed or shown in a notebook.

    :param findings: In the order in which to show them.
    :param label: Where their figures come from. It is kept as ``label``.
    """

    def __init__(self, findings: Iterable[Finding] = (), label: Label | None = None) -> None:
        super().__init__(findings)
        self.label = label

    def _data(self) -> dict[str, Any]:
        return {"findings": list(self), "label": self.label}

    def __repr__(self) -> str:
        if not self:
            return "No findings."
        return "\n\n".join(map(str, self)) + (
            f"\n{printable(str(self.label))}" if self.label else ""
        )

    def _repr_html_(self) -> str:
        return str(macros().findings([each._html(in_notebook=True) for each in self], self.label))

    def _report_html(self) -> str:
        return str(macros().findings([each._html(in_notebook=False) for each in self], self.label))


def by_cost(findings: Iterable[Finding], label: Label | None = None) -> Findings:
    return Findings(sorted(findings, key=lambda finding: -(finding.cost or 0)), label)


def by_gain(findings: Iterable[Finding], label: Label | None = None) -> Findings:
    return Findings(sorted(by_cost(findings), key=lambda finding: -(finding.gain or 0)), label)
