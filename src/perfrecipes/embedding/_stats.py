"""What a :class:`CachedEmbeddingBag` has counted."""

from dataclasses import asdict, dataclass
from typing import Any

from perfrecipes._label import Label
from perfrecipes._table import Table, Tabular
from perfrecipes.embedding._cache import COUNTERS


@dataclass(frozen=True, repr=False)
class Stats(Tabular):
    """The counters of a module at one moment."""

    latest: list[int]
    """FBGEMM's six counters for the batch that was prefetched last."""
    totals: list[int]
    """The same over all batches."""
    paths: dict[str, int]
    """How many forward passes took ``"cache_only"``, ``"table_only"`` and ``"per_row"``."""
    written_back: int
    """The rows that evictions have copied to the table."""

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain data, with the counters' names."""
        return {"counters": list(COUNTERS)} | asdict(self)

    def _table(self) -> Table:
        taken = ", ".join(f"{count:,} {path}" for path, count in self.paths.items() if count)
        rows = list(zip(COUNTERS, self.latest, self.totals, strict=True))
        title = f"Forward passes by path: {taken or 'none'}"
        label = Label("measured", "by the module's counters")
        return Table(["counter", "latest", "total"], rows, title, label)
