"""A log of lookups in files, read again at each pass and never held whole."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

from perfrecipes.embedding._ids import Ints, Rows, positive, table_sizes
from perfrecipes.embedding._read.arrays import read_arrays
from perfrecipes.embedding._read.columns import feature
from perfrecipes.embedding._read.stored import NPY, PICKLE, ZIP
from perfrecipes.embedding._read.stream import Options, Piece, batches

File = str | os.PathLike[str]


class LookupLog:
    """Batches that can be read many times. Each is a list with one array of ids a table."""

    rows: list[int]
    """Each table's height."""
    names: list[str]
    """Each table's column, array or key."""
    source: str
    """What is read, such as ``"column 'item'"``."""
    batch_unit: str
    """What ``batch_size`` counts: ``"bags"`` or ``"ids"``."""

    def __init__(self, files: Sequence[Path], options: Options) -> None:
        self._files, self._options, self.names, named = files, options, [], dict[int, str]()
        # Each file's start is checked now, and not after hours of replaying the ones before it.
        for path in files:
            for tables, names, source in islice(_read(path, options), 1):
                unit = "ids" if tables[0].starts is None else "bags"
                if not self.names:
                    self.names, self.source, self.batch_unit = names, source, unit
                words = {
                    i: w
                    for i, w in enumerate(map(feature, names))
                    if w.rstrip("0123456789") not in ("", "arr")
                }
                is_other = any(named.setdefault(i, word) != word for i, word in words.items())
                if is_other or (len(names), unit) != (len(self.names), self.batch_unit):
                    raise ValueError(
                        f"{path}: it holds {source}, unlike the {self.source} of {files[0]}. Name "
                        "the tables with --column, or pass over the headers with --skip"
                    )
        if not self.names:
            raise ValueError(f"{files[0]}: it holds no ids")
        self.rows = list(options.heights(len(self.names)))

    def __iter__(self) -> Iterator[list[Ints]]:
        pieces = (piece for path in self._files for piece in _read(path, self._options))
        return batches(pieces, self._options.batch_size)


def _read(path: Path, options: Options) -> Iterator[Piece]:
    try:
        if path.is_dir():
            raise ValueError(
                "it is a folder. Give its files, as in sorted(Path(folder).rglob('*.parquet'))"
            )
        if path.exists() and not path.is_file():
            raise ValueError("it is read more than once, so it must be a file and not a pipe")
        with path.open("rb") as file:
            magic, suffix = file.read(len(NPY)), path.suffix.lower()
        if magic.startswith((NPY, ZIP, PICKLE)) or suffix in (".npy", ".npz", ".pt", ".pth"):
            if options.bag_column:
                raise ValueError("it holds arrays, so name its bags with --offsets")
            yield from read_arrays(path, magic, options)
            return
        if options.offsets or options.lengths:
            raise ValueError("it is a table, so mark its bags with --bag-column or --bag-per-line")
        if options.bag_per_line and (options.columns or options.bag_column):
            raise ValueError("--bag-per-line reads every column, so it takes no column's name")
        from perfrecipes.embedding._read import parquet, text  # Arrow is slow to import

        is_parquet = magic.startswith(b"PAR1") or suffix == ".parquet"
        yield from (parquet.read_parquet if is_parquet else text.read_text)(path, options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_log(
    files: File | Iterable[File],
    rows: Rows,
    batch_size: int,
    *,
    columns: str | Iterable[str] = (),
    hex: bool = False,
    modulo: bool = False,
    offsets: str | Literal[False] | None = None,
    lengths: str | None = None,
    bag_column: str | None = None,
    bag_per_line: bool = False,
    empty_bags: bool = False,
    separator: str | None = None,
    header: bool | None = None,
    skip: int = 0,
    quotes: bool | None = None,
    decimal: Literal[".", ","] | None = None,
) -> LookupLog:
    r"""Stream a log as ``perfrecipes cache`` does: text, Parquet, ``.npy``, ``.npz`` or ``.pt``.

    :param files: One file, or several that continue each other.
    :param rows: Each table's height, or one height for all.
    :param batch_size: Samples in a batch, or ids if the log has no bags.
    :param columns: Names, numbers from 1, or ranges such as ``"15-40"``, one column a table.
    :param hex: Text holds hexadecimal ids.
    :param modulo: Fold each id into its table.
    :param offsets: The array that says where each bag starts, or ``False`` to ignore the bags.
    :param lengths: The array that says how long each bag is.
    :param bag_column: A bag ends where this column changes.
    :param bag_per_line: Each line of text, or row of a matrix, is a bag.
    :param empty_bags: Read one column as several are read: a row is a sample, and an empty cell
        is an empty bag. Without this, an empty cell in the only column read is an error.
    :param separator: What stands between cells of text. By default it is found.
    :param header: Whether the first row of text holds names. By default that is found.
    :param skip: Lines of text to pass over at the top of each file.
    :param quotes: Whether a quote encloses a cell, as in CSV, or is plain text. By default it
        encloses one, and it is an error if that would swallow rows.
    :param decimal: The decimal mark, which settles whether ``1.000`` is one or a thousand.
    :returns: Batches for :func:`simulate`, :func:`miss_curve` and :func:`place`, to pass with its
        ``rows``.
    :raises ValueError: If an id cannot be read, with its place, or a file can be read in two ways
        or is past a limit. That may come during a pass. A message spells an option as the command
        does: ``--no-header`` is ``header=False``.
    :raises OSError: If a file cannot be opened.

    >>> import tempfile
    >>> from pathlib import Path
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = Path(folder, "ids.txt")
    ...     _ = path.write_text("3\n1\n4\n1\n")
    ...     log = embedding.read_log(path, rows=10, batch_size=2)
    ...     print([tables[0].tolist() for tables in log])
    [[3, 1], [4, 1]]
    """
    paths = [Path(each) for each in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths:
        raise ValueError("give at least one file")
    if offsets is not None and lengths is not None:
        raise ValueError("give one of --offsets, --lengths and --no-offsets, not both")
    if separator is not None and not re.fullmatch(r'[^"\r\n]+', separator):
        raise ValueError(f"--separator cannot be {separator!r}")
    if not isinstance(header, bool | None) or skip < 0 or decimal not in (None, ".", ","):
        raise ValueError("header is True or False, skip counts lines, and decimal is '.' or ','")
    names = [columns] if isinstance(columns, str) else list(map(str, columns))
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator or "", separator)
    ids = table_sizes(rows), positive("batch_size", batch_size), names, hex, modulo
    bags = offsets, lengths, bag_column, bag_per_line, empty_bags
    return LookupLog(paths, Options(*ids, *bags, separator, header, skip, quotes, decimal))
