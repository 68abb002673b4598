"""Read one profiler cycle of a job, several files at a time."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from tqdm import tqdm

from perfrecipes._files.sizes import TooLarge
from perfrecipes._report.label import Label
from perfrecipes._report.units import counted
from perfrecipes.trace._read.scanning import NotATrace
from perfrecipes.trace._sources import job_files
from perfrecipes.trace._sources.job_files import File, Scratch
from perfrecipes.trace._sources.one_file import load_file
from perfrecipes.trace._trace import Trace

T = TypeVar("T")

_MOST_WORKERS = 8  # each holds one trace
_WORTH_WORKERS = 30e6  # bytes of JSON, which take as long to read as processes do to start
_GZIP_RATIO = 12
_MOST_NAMED = 4


@dataclass
class Read(Generic[T]):
    results: dict[int, T]
    paths: dict[int, Path]
    notes: list[str]
    unpacked: Scratch


class _Outcome(NamedTuple, Generic[T]):
    result: T | None
    rank: int | None
    error: Exception | None
    warnings: list[str]


def read_job(
    paths: list[Path],
    keep: Callable[[Trace], T],
    label: Label | None,
    max_bytes: float,
    cycle: int | None,
) -> Read[T]:
    """``keep`` runs beside the reading, and reduces a trace to what is wanted of it."""
    scratch = Scratch()
    files = job_files.find(paths, scratch, max_bytes)
    ranks = {file: job_files.rank_of(file) for file in files}
    outcomes = _read_all([file for file in files if ranks[file] is None], keep, label, max_bytes)
    ranks |= {file: outcome.rank for file, outcome in outcomes.items()}
    unranked = [f for f, outcome in outcomes.items() if ranks[f] is None and not outcome.error]
    if all(rank is None for rank in ranks.values()):  # one process, perhaps with several cycles
        ranks |= dict.fromkeys(unranked, 0)
        unranked = []
    cycles = job_files.into_cycles({f: rank for f, rank in ranks.items() if rank is not None})
    index = _choose(cycles, cycle)
    chosen = dict(sorted(cycles[index].items())) if cycles else {}
    outcomes |= _read_all([f for f in chosen.values() if f not in outcomes], keep, label, max_bytes)

    results, places = {}, {}
    for rank, file in chosen.items():
        result, own_rank, *_ = outcomes[file]
        if result is not None:
            rank = rank if own_rank is None else own_rank
            results[rank], places[rank] = result, file.path
    notes = _report(outcomes, paths, bool(results))
    if len(cycles) > 1:
        example = next(iter(chosen.values())).name
        notes.insert(
            0, f"Read profiler cycle {index} of 0–{len(cycles) - 1}, which includes {example}."
        )
    if unranked:
        notes.append(f"Left out, since they name no rank: {_listed([f.name for f in unranked])}.")
    return Read(dict(sorted(results.items())), places, notes, scratch)


def _choose(cycles: list[dict[int, File]], cycle: int | None) -> int:
    if cycle is None or not cycles:
        return max(range(len(cycles)), key=lambda each: (len(cycles[each]), each), default=0)
    if type(cycle) is not int or not -len(cycles) <= cycle < len(cycles):
        raise ValueError(f"no cycle {cycle!r}: they are numbered from 0 to {len(cycles) - 1}")
    return cycle % len(cycles)


def _report(outcomes: dict[File, _Outcome[T]], paths: list[Path], any_read: bool) -> list[str]:
    errors = {file: outcome.error for file, outcome in outcomes.items() if outcome.error}
    damaged = {
        file: str(error).replace(str(file.path.absolute()), file.name)
        for file, error in errors.items()
        if not isinstance(error, NotATrace)
    }
    if damaged and not any_read:
        raise ValueError(next(iter(damaged.values())))
    for file, outcome in outcomes.items():
        for message in [f"skipped: {outcome.error}"] if file in errors else outcome.warnings:
            warnings.warn(message.replace(str(file.path.absolute()), file.name), stacklevel=4)
    if not any_read:
        where = f"{paths[0]} holds" if len(paths) == 1 else f"{counted(len(paths), 'path')} hold"
        raise ValueError(f"{where} no trace: no .json or .gz file there has trace events")
    return [f"Not read: {_listed(list(damaged.values()))}"] if damaged else []


def _listed(texts: list[str]) -> str:
    more = len(texts) - _MOST_NAMED
    return "; ".join(texts[:_MOST_NAMED]) + (f"; and {more:,} more" if more > 0 else "")


def _read_all(
    files: list[File], keep: Callable[[Trace], T], label: Label | None, max_bytes: float
) -> dict[File, _Outcome[T]]:
    # A worker may have been started in another folder.
    tasks = [(file.path.absolute(), keep, label, max_bytes) for file in files]
    size = sum(
        f.path.stat().st_size * (_GZIP_RATIO if f.path.suffix == ".gz" else 1) for f in files
    )
    outcomes = (_read(*task) for task in tasks)
    if len(files) > 1 and size > _WORTH_WORKERS:
        import joblib

        workers = min(joblib.cpu_count(), len(files), _MOST_WORKERS)
        pool = joblib.Parallel(workers, return_as="generator", batch_size=1, max_nbytes=None)
        outcomes = pool(joblib.delayed(_read)(*task) for task in tasks)
    quiet = None if "ipykernel" not in sys.modules else False  # None: only on a terminal
    bar = tqdm(outcomes, "reading", len(files), leave=False, unit="file", delay=2, disable=quiet)
    return dict(zip(files, bar, strict=True))


def _read(
    path: Path, keep: Callable[[Trace], T], label: Label | None, max_bytes: float
) -> _Outcome[T]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trace = load_file(path, label, max_bytes)
        except TooLarge:
            raise
        except (ValueError, OSError) as error:
            return _Outcome(None, None, error, [])
    return _Outcome(keep(trace), trace.rank, None, [str(each.message) for each in caught])
