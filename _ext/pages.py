"""The site's pages, and the files that belong to each. Needs only the standard library."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GALLERIES = {"beginner_source": "beginner", "recipes_source": "recipes"}
TOPICS = ["memory", "comm", "trace", "fp8", "scan", "embedding"]
# These keep the address that they were published at, in the folder of another topic.
_GUESTS = dict.fromkeys(["fine_tune_fit", "will_it_fit", "plan_70b"], "memory")
_TIMES = re.compile(
    r"\b(Timer|perf_counter|timeit|profile|trace\.capture|timeit\.repeat|time\.time)\("
)


@dataclass(frozen=True)
class Page:
    source: Path

    @property
    def name(self) -> str:
        return self.source.stem

    @property
    def docname(self) -> str:
        """Such as ``recipes/comm/comm_debug_mode``."""
        folder, *rest = self.source.relative_to(ROOT).with_suffix("").parts
        return "/".join([GALLERIES[folder], *rest])

    @property
    def topic(self) -> str:
        return _GUESTS.get(self.name, self.source.parent.name)

    @property
    def notebook(self) -> Path:
        return ROOT / "notebooks" / f"{self.docname}.ipynb"

    @property
    def title(self) -> str:
        return (
            self.source.read_text(encoding="utf-8")
            .removeprefix("r")
            .strip('"\n')
            .partition("\n")[0]
        )

    @property
    def has_gpu_branch(self) -> bool:
        return "pick_device(" in self.source.read_text(encoding="utf-8")

    @property
    def publishes_timing(self) -> bool:
        return _TIMES.search(self.source.read_text(encoding="utf-8")) is not None

    def generated(self, suffix: str) -> Path:
        """A file that the build writes beside the page's generated reStructuredText."""
        return ROOT / f"{self.docname}{suffix}"

    def __str__(self) -> str:
        return self.source.relative_to(ROOT).as_posix()


def all_pages() -> list[Page]:
    return [
        Page(path)
        for folder in GALLERIES
        for path in sorted((ROOT / folder).rglob("*.py"))
        if not any(part.startswith(".") for part in path.relative_to(ROOT).parts)
    ]


def select_pages(name: str | None) -> list[Page]:
    """Every page, or the one with this name or path. Exits with the names if there is none."""
    pages = all_pages()
    chosen = [page for page in pages if not name or page.name == Path(name).stem]
    if not chosen:
        names = ", ".join(page.name for page in pages)
        raise SystemExit(f"No page is named {name!r}. The pages are: {names}")
    return chosen


def time_limit() -> float:
    """Seconds that one page may run."""
    return float(os.environ.get("RECIPES_TIME_LIMIT", 300))


def reading_order(filename: str) -> tuple[bool, int, str]:
    """Sort key for a gallery: tutorials first, then by ``# sphinx_gallery_order = N``."""
    (page,) = select_pages(filename)
    order = re.search(r"^# sphinx_gallery_order = (\d+)$", page.source.read_text("utf-8"), re.M)
    return page.docname.startswith("recipes"), int(order[1]) if order else sys.maxsize, page.name


def in_reading_order() -> list[Page]:
    """The first tutorial, and then each topic: its tutorial, followed by its recipes."""
    pages = sorted(all_pages(), key=lambda page: reading_order(page.name))
    tutorials = [page for page in pages if page.docname.startswith("beginner")]
    ordered = tutorials[:1]
    for index, topic in enumerate(TOPICS, 1):
        ordered += tutorials[index : index + 1]
        ordered += [page for page in pages if page.topic == topic]
    return ordered + [page for page in pages if page not in ordered]


def closing_line(page: Page) -> str:
    """Where to go from a page, in reStructuredText."""
    pages = in_reading_order()
    if following := pages[pages.index(page) + 1 :]:
        return f"**Read next:** :doc:`{following[0].title} </{following[0].docname}>`"
    return (
        "**Where to go next:** this was the last page. Point :doc:`a command </docs/commands>` at "
        "a script, a trace or a snapshot of your own, and search this site for its first "
        "finding. :doc:`The reference </docs/api>` has every call that the pages used. If you have "
        "solved a problem that no page covers, :doc:`write a recipe </docs/writing>`."
    )
