"""Turn Arrow's columns into lookups. A cell is one id, a list of them, or empty."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from perfrecipes.embedding._read import limits
from perfrecipes.embedding._read.stream import Lookups, Options, Piece, described, starts_of
from perfrecipes.embedding._read.values import PADDING, from_numbers, whole_number

_FLOAT = r"\d{1,15}\.00?|\d\.\d{18}e\+(0\d|1[0-4])"  # as pandas and numpy.savetxt write ids


class Part(NamedTuple):
    """Some rows of a table."""

    columns: list[Any]
    labels: Any  # a bag ends where these change
    place: Callable[[int, int, int], str]  # of a column, a row, and a position in its list


def pieces(
    parts: Iterable[Part], names: list[str], bag: str | None, options: Options
) -> Iterator[Piece]:
    """With no names, there is one table, of every cell."""
    are_samples = len(names) > 1 or (options.empty_bags and bool(names))
    remedy = "; if an empty cell means no lookup, pass --empty-bags" if names else ""
    source, names = described("column", names, bag) if names else "every cell", names or ["ids"]
    heights, last = options.heights(len(names)), np.array([...])  # which is unlike any label
    for columns, labels, place in parts:
        tables = [
            _lookups(cells, rows, are_samples, remedy, options, partial(place, index))
            for index, (cells, rows) in enumerate(zip(columns, heights, strict=True))
        ]
        if bag:
            labels = np.array(_decoded(labels).to_pylist(), object)
            # An empty label continues the bag, as under a spreadsheet's merged cell.
            at = np.flatnonzero((labels != "") | ((np.arange(len(labels)) == 0) & (last == ...)))
            labels = np.concatenate([last, labels[at]])
            opens, last = at[labels[1:] != labels[:-1]], labels[-1:]
            tables = [
                Lookups(ids, opens if starts is None else starts[opens]) for ids, starts in tables
            ]
        yield Piece(tables, names, source)


def _decoded(cells: Any) -> Any:
    """One long string in a dictionary may stand in every row, so it is measured first."""
    if not pa.types.is_dictionary(cells.type):
        return cells
    if cells.type.value_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        longest = pc.max(pc.binary_length(cells.dictionary)).as_py() or 0
        limits.at_most(longest, limits.NAME, "bytes", "a cell")
    return cells.dictionary_decode()


def _lookups(
    cells: Any,
    rows: int,
    are_samples: bool,
    remedy: str,
    options: Options,
    place: Callable[[int, int], str],
) -> Lookups:
    cells, lengths = _decoded(cells), np.ones(len(cells), np.int64)
    if is_list := hasattr(cells.type, "value_type"):
        lengths = np.asarray(pc.list_value_length(cells).fill_null(0))
        limits.at_most(lengths.max(), limits.BAG, "ids", "a bag")
        cells = _decoded(cells.flatten())
    if is_text := cells.type in (pa.string(), pa.large_string()):
        cells = pc.ascii_trim_whitespace(cells.cast(pa.string()).fill_null(""))
    is_missing = np.asarray(pc.equal(cells, "") if is_text else cells.is_null(nan_is_null=True))
    # Where a row is a sample, an empty cell is an empty bag.
    if are_samples and not is_list and is_missing.any():
        lengths, cells = lengths - is_missing, cells.filter(~is_missing)
        is_missing = is_missing[:0]
    starts = starts_of(lengths)

    def where(at: int) -> str:
        row = int(np.searchsorted(starts, at, "right")) - 1
        return place(row, at - starts[row])

    if is_missing.any():
        fault = "the id is missing" + ("" if is_list else remedy)
        raise ValueError(f"{where(int(is_missing.argmax()))}: {fault}")
    numbers = _numbers(cells, options, where) if is_text else np.asarray(cells)
    if len(cells) and not is_text and numbers.dtype.kind not in "iuf":
        raise ValueError(f"{where(0)}: it must hold integers or lists of them, not {cells.type}")
    ids = from_numbers(numbers, rows, options.modulo, where)
    return Lookups(ids, starts if are_samples or is_list else None)


def _numbers(cells: Any, options: Options, where: Callable[[int], str]) -> Any:
    """Arrow casts the plain spellings. A column with any other is read cell by cell."""
    with suppress(ValueError):
        if options.hex:
            return np.asarray(pc.binary_replace_slice(cells, 0, 0, "0x").cast("uint64"))
        if not pc.ascii_is_decimal(cells).false_count:
            return np.asarray(cells.cast("uint64"))
        for pattern, kind in (r"-?\d+", "int64"), (_FLOAT, "float64"):
            if not pc.match_substring_regex(cells, f"^({pattern})$").false_count:
                return np.asarray(cells.cast(kind))
    numbers = list[int]()
    try:
        for cell in cells.to_pylist():
            numbers.append(whole_number(cell.strip(PADDING), options.hex, options.decimal))
    except ValueError as error:
        raise ValueError(f"{where(len(numbers))}: {error}") from None
    return np.array(numbers, object)
