"""Two traces: each by itself, what changed, and if they are two ranks, the job."""

from typing import Any

from perfrecipes._report.findings import Findings
from perfrecipes._report.result import Result
from perfrecipes.trace._analysis.comparison import compare
from perfrecipes.trace._analysis.difference import diff
from perfrecipes.trace._analysis.scope import scope_of
from perfrecipes.trace._job.report import JobReport
from perfrecipes.trace._overviews.one import ROWS_REPORTED, Overview, Plot
from perfrecipes.trace._ranks import Ranks
from perfrecipes.trace._trace import Trace


class PairOverview(Result):
    def __init__(
        self, before: Trace, after: Trace, step: int | None, device: str | None, gpu: str | None
    ) -> None:
        self.diff = diff(before, after, step=step, device=device)
        roles = {_role(before): before, _role(after): after}
        eager, graph = roles.get("eager"), roles.get("graph")
        self.before, self.after = (
            Overview.of(each, step, device, gpu, eager if each is graph else None)
            for each in (before, after)
        )
        self.comparison = [compare(eager, graph)] if eager and graph else []
        self.job = None
        if before.rank is not None and after.rank is not None and before.rank != after.rank:
            job = Ranks({before.rank: before, after.rank: after})._job()
            ranks = {before.rank: self.before, after.rank: self.after}
            self.job = JobReport(job, Findings(job.stragglers(), job.label), ranks)

    def gate(self, most: float) -> tuple[bool, str]:
        """Whether the second passes, and why."""
        found = self.diff
        if unlike := [found.differences[k] for k in ("gpu", "modelled") if k in found.differences]:
            raise ValueError(f"--fail-above needs traces that are alike. {' '.join(unlike)}")
        if not (found.before_ns and found.after_ns):
            raise ValueError("--fail-above needs a step in each trace, and one is empty")
        passed = not (found.changed and found.change_ns > most * found.before_ns)
        word = "Passed" if passed else "Failed"
        return passed, " ".join([f"{word}, with a limit of {100 * most:g}%.", *found._verdict()])

    def plots(self) -> list[Plot]:
        return self.before.plots() + self.after.plots()

    def sections(self) -> dict[str, list[Any]]:
        from perfrecipes.style import figure

        verdict, *tables = self.diff._parts(ROWS_REPORTED)
        changed = [verdict, figure(self.diff.plot, 3.8), *tables, *self.comparison]
        sections: dict[str, list[Any]] = {"Ranks": list(self.job._parts())} if self.job else {}
        sections["What changed"] = changed
        for side, overview in ("Before", self.before), ("After", self.after):
            for heading, content in overview.sections().items():
                sections[f"{side}: {heading[0].lower()}{heading[1:]}"] = content
        return sections

    def _data(self) -> dict[str, Any]:
        data = self.before._data() | {"other": self.after, "diff": self.diff}
        if self.job:
            findings = [*self.job.findings, *self.before.findings]
            data = self.job._data() | data | {"findings": findings}
        return data | {"comparison": self.comparison[0]} if self.comparison else data

    def _parts(self) -> list[Result]:
        parts: list[Result] = [self.diff._opening(), self.before, self.after]
        parts += [self.diff, *self.comparison]
        return [*parts, self.job] if self.job else parts


def _role(loaded: Trace) -> str:
    scope = scope_of(loaded)
    if not len(scope.rows):
        return "no work on a GPU"
    return "graph" if scope.columns.in_graph[scope.rows].any() else "eager"
