"""A log in pieces of a bounded size, cut again into batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfrecipes.embedding._ids import Ints

_MAX_LISTED = 8
_ROWS_A_PIECE, _IDS_A_PIECE = 1 << 14, 1 << 21


class Lookups(NamedTuple):
    """One table's part of a piece. Ids before the first start belong to the last piece's bag."""

    ids: Ints
    starts: Ints | None  # of the bags, if there are any


class Piece(NamedTuple):
    tables: list[Lookups]  # each with as many bags as the others
    names: list[str]
    source: str


class Options(NamedTuple):
    """The arguments of ``read_log``."""

    rows: Sequence[int]
    batch_size: int
    columns: Sequence[str]
    hex: bool
    modulo: bool
    offsets: str | Literal[False] | None
    lengths: str | None
    bag_column: str | None
    bag_per_line: bool
    empty_bags: bool
    separator: str | None
    header: bool | None
    skip: int
    quotes: bool | None
    decimal: str | None

    def heights(self, tables: int) -> Sequence[int]:
        """One height stands for every table."""
        if len(self.rows) not in (1, tables):
            read = "1 table is" if tables == 1 else f"{tables} tables are"
            raise ValueError(
                f"--rows gives {len(self.rows)} heights, and {read} read; see --column"
            )
        return list(self.rows) * (tables // len(self.rows))


def batches(pieces: Iterable[Piece], size: int) -> Iterator[list[Ints]]:
    """``size`` bags at a time, or ids if there are no bags."""
    waiting: list[list[Ints]] = []
    seen = 0
    for piece in pieces:
        first = piece.tables[0]
        count = len(first.ids if first.starts is None else first.starts)
        cuts = np.array(range(-seen % size if seen else size, count, size), np.int64)
        parts = [np.split(ids, cuts if at is None else at[cuts]) for ids, at in piece.tables]
        for index, part in enumerate(zip(*parts, strict=True)):
            waiting.append(list(part))
            if index < len(cuts):
                yield list(map(np.concatenate, zip(*waiting, strict=True)))
                waiting = []
        seen += count
    if seen:
        yield list(map(np.concatenate, zip(*waiting, strict=True)))


def rows_a_piece(rows: int, ids: int) -> int:
    return min(_ROWS_A_PIECE, _IDS_A_PIECE * rows // max(ids, 1) + 1)


def starts_of(lengths: NDArray[Any]) -> Ints:
    starts: Ints = np.cumsum(lengths, dtype=np.int64) - lengths
    return starts


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:_MAX_LISTED])
    return f"{shown} and {len(names) - _MAX_LISTED:,} more" if names[_MAX_LISTED:] else shown


def described(kind: str, names: Sequence[str], bags: str | None = None) -> str:
    if bags:
        return f"{kind}s {listed(names)} and {bags!r}"
    return f"{kind}{'s' if names[1:] else ''} {listed(names)}"
