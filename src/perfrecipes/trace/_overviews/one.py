"""All that the command says of one trace: for a terminal, as JSON, and as a report's sections."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perfrecipes._report.findings import Findings
from perfrecipes._report.result import Result, Text
from perfrecipes._report.units import duration
from perfrecipes.trace._analysis.breakdown import Breakdown
from perfrecipes.trace._analysis.roofline import Roofline
from perfrecipes.trace._analysis.scope import scope_of
from perfrecipes.trace._analysis.steps import count_of
from perfrecipes.trace._trace import Trace

ROWS_PRINTED = 6
ROWS_REPORTED = 50
Plot = Callable[[Any], object]  # draws on the axes that it is given


@dataclass(frozen=True, repr=False)
class Overview(Result):
    trace: Trace
    step: int | None
    breakdown: Breakdown
    roofline: Roofline
    findings: Findings

    @classmethod
    def of(
        cls,
        trace: Trace,
        step: int | None = None,
        device: str | None = None,
        gpu: str | None = None,
        eager: Trace | None = None,
    ) -> Overview:
        return cls(
            trace,
            step,
            trace.breakdown(step=step, device=device),
            trace.roofline(gpu=gpu, eager=eager, step=step, device=device),
            trace.findings(step=step, device=device),
        )

    def plots(self) -> list[Plot]:
        return [lambda ax: self.trace.plot(ax, self.step)]

    def sections(self) -> dict[str, list[Any]]:
        from perfrecipes.style import figure
        from perfrecipes.trace._overviews.verdict import LinkedFindings, Verdict, of_the_time

        time, roof = self.breakdown, self.roofline
        explorer = self.trace._explorer(self.findings, self.step)
        scope = scope_of(self.trace, self.step, time.device)
        steps = count_of(scope) if len(scope.rows) else max(len(scope.steps), 1)
        sentences = of_the_time(time, steps, bool(len(scope.steps)))
        keys: list[Any] = ["operator", "module", "line"][: 3 if len(self.trace._frames.rows) else 1]
        roof_parts = [figure(roof.plot, 4.6), roof.table(ROWS_REPORTED)] if roof.rows else []
        return {
            "Verdict": [Verdict(sentences, self.findings, explorer)],
            "Timeline": [explorer],
            "Findings": [LinkedFindings(self.findings, explorer)],
            "Breakdown": [
                figure(time.plot, 3.2),
                time,
                *(time.by(k, top=ROWS_REPORTED) for k in keys),
            ],
            "Roofline": [roof._remarks(), *roof_parts],
            "Totals of the whole file": list(self.trace.summary().tables(ROWS_REPORTED).values()),
        }

    def _data(self) -> dict[str, Any]:
        return self.trace._data_of(self.breakdown, self.roofline, self.findings)

    def _parts(self) -> list[Result]:
        """The findings come last, where a terminal leaves them in sight."""
        roof = self.roofline
        rows = [roof.table(ROWS_PRINTED)] if roof.rows else []
        tables = [self.trace.summary(), self.breakdown, *rows]
        return [self._headline(), *tables, roof._remarks(), self.findings]

    def _headline(self) -> Text:
        """The totals under it miss any idle time before the first kernel, and can look healthy."""
        time = self.breakdown
        if not time.total_ns:
            return Text([])
        if time.device is None:
            lines = ["The trace has no GPU work, so most findings do not apply."]
            hint = "It marks no steps. To mark them, give the profiler a schedule."
            return Text(lines if self.trace.steps else [*lines, hint])
        share = time.get("idle", 0) / time.total_ns
        lines = [f"GPU {time.device} is idle for {share:.0%} of {duration(time.total_ns)}."]
        lines += [f"The first finding is {each.code}: see the end." for each in self.findings[:1]]
        return Text(lines)
