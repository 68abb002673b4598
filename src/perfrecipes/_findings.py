"""Advice from an analysis: what to change, what it costs now, and where."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from perfrecipes._label import Label
from perfrecipes._table import format_cell, label_html, printable

_LEADING_CODE = re.compile(r"^`(.+)` ")  # greedy, since the code may hold backticks of its own


@dataclass(frozen=True)
class Finding:
    """One thing worth changing.

    ``code`` is a stable name to filter on and ``message`` says what to change. Where known,
    ``cost`` is what the problem costs in ``unit``, and ``source`` is its ``file:line``.
    """

    code: str
    message: str
    cost: float | None = None
    unit: str = ""
    source: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The finding as plain data."""
        return asdict(self)

    def __str__(self) -> str:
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
        message = _LEADING_CODE.sub(r"<code>\1</code> ", escape(self.message))
        return (
            '<p class="pr-finding tex2jax_ignore mathjax_ignore">'
            f"<b>{escape(self.code)}</b>{escape(self._details())}<br>{message}</p>"
        )

    def _details(self) -> str:
        cost = "" if self.cost is None else f": {format_cell(self.cost)} {self.unit}".rstrip()
        return cost + (f", at {printable(self.source)}" if self.source else "")


class Findings(list[Finding]):
    """A list of findings that reads well when printed or shown in a notebook.

    ``label`` says where their figures come from.
    """

    def __init__(self, findings: Iterable[Finding] = (), label: Label | None = None) -> None:
        super().__init__(findings)
        self.label = label

    def to_dict(self) -> dict[str, Any]:
        """The findings as plain data."""
        return {"findings": [finding.to_dict() for finding in self]}

    def __repr__(self) -> str:
        if not self:
            return "No findings."
        return "\n\n".join(map(str, self)) + (
            f"\n{printable(str(self.label))}" if self.label else ""
        )

    def _repr_html_(self) -> str:
        items = "\n".join(finding._repr_html_() for finding in self)
        body = items + label_html(self.label) if items else '<p class="pr-none">No findings.</p>'
        return f'<div class="pr-findings">{body}</div>'


def by_cost(findings: Iterable[Finding], label: Label | None = None) -> Findings:
    return Findings(sorted(findings, key=lambda finding: -(finding.cost or 0)), label)
