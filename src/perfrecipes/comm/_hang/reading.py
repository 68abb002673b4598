"""Read a folder of flight-recorder dumps, without running anything that is in them."""

import gzip
import io
import re
import zlib
from pathlib import Path
from typing import Any

import msgspec

from perfrecipes._files import unpickling
from perfrecipes._files.text import encoding_of, open_bytes
from perfrecipes._report.units import counted
from perfrecipes.comm._hang import limits
from perfrecipes.comm._hang.calls import Job, RankDump
from perfrecipes.comm._hang.entries import Collector

_PICKLE = b"\x80"
_JSON = re.compile(
    rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff|[\s\0])*\{"
)  # in any of Unicode's encodings
_HEAD_BYTES, _BLOCK_BYTES = 256, 2**20
_DAMAGED_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)
_NAMED = 4


def read_folder(folder: Path) -> Job:
    if not folder.is_dir():
        problem = "is one file: give the folder of every rank's dump"
        raise ValueError(f"{folder} {problem if folder.exists() else 'does not exist'}")
    paths = sorted(each for each in folder.rglob("*") if each.is_file())
    candidates = _candidates(paths, folder)
    job = Job()
    collector = Collector(job, len(candidates))
    read_from: dict[int, Path] = {}
    unread: list[str] = []
    for path in candidates:
        name = path.relative_to(folder)
        try:
            dump = _read(path, collector)
        except ValueError as error:
            dump = None
            unread.append(f"{name} ({error})")
            job.files.append(path)
            if (rank := _rank_in(path.name)) is not None:
                job.unread.add(rank)
        if collector.kept_bytes > limits.MOST_KEPT_BYTES:
            raise ValueError(
                f"the calls, groups and names in {folder} take over "
                f"{limits.MOST_KEPT_BYTES:,} bytes of memory, which is the limit"
            )
        if dump is None:
            continue
        job.files.append(path)
        earlier = read_from.setdefault(dump.rank, name)
        if _stem(earlier) != _stem(name):
            raise ValueError(
                f"{earlier} and {name} in {folder} are both dumps of rank {dump.rank}: "
                "keep those of one hang in a folder of their own"
            )
        if earlier == name or ".json" not in path.suffixes:  # JSON has no stacks
            job.dumps[dump.rank] = dump
    named = "; ".join(unread[:_NAMED] + (["and more"] if len(unread) > _NAMED else []))
    if not job.dumps:
        problem = f"{folder} holds no flight-recorder dump that can be read"
        raise ValueError(f"{problem}: {named}" if named else problem)
    job.dumps = dict(sorted(job.dumps.items()))
    job.least_size = max(job.least_size, max(job.dumps) + 1)
    job.unread -= job.dumps.keys()
    if unread:
        job.notes.append(f"Not read: {named}.")
    if others := len(paths) - len(job.files):
        job.notes.append(f"Skipped {counted(others, 'file')} with no dump.")
    return job


def _candidates(paths: list[Path], folder: Path) -> list[Path]:
    """The files that start as a dump does. Their size is checked before any of them is decoded."""
    found, unpacked, packed = [], 0, 0
    for path in paths:
        if path.name.startswith(".") or (size := _size_if_a_dump(path)) is None:
            continue
        found.append(path)
        unpacked, packed = unpacked + size, packed + path.stat().st_size
        most = limits.FREE_UNPACKED_BYTES + limits.MOST_PACKING * packed
        if unpacked > min(most, limits.MOST_FOLDER_BYTES):
            raise ValueError(
                f"the dumps in {folder} unpack to more than a folder may: "
                f"{limits.FREE_UNPACKED_BYTES:,} bytes and {limits.MOST_PACKING} times its size on "
                f"disk, and {limits.MOST_FOLDER_BYTES:,} bytes at most"
            )
    return found


def _size_if_a_dump(path: Path) -> int | None:
    """Its unpacked bytes, as far as the limit on one file."""
    size = 0
    try:
        with open_bytes(path) as file:
            head = file.read(_HEAD_BYTES)
            if head and not (head.startswith(_PICKLE) or _JSON.match(head)):
                return None
            size = len(head)
            if not isinstance(file, gzip.GzipFile):
                return min(path.stat().st_size, limits.MOST_FILE_BYTES)
            while size <= limits.MOST_FILE_BYTES and (block := file.read(_BLOCK_BYTES)):
                size += len(block)
    except (*_DAMAGED_GZIP, OSError):
        pass  # reading it will name the cause
    return size


def _stem(name: Path) -> str:
    return re.sub(r"(\.[a-z]+)+$", "", str(name))


def _rank_in(name: str) -> int | None:
    numbers = re.findall(r"rank[-_]?(\d+)", name, re.I) or re.findall(r"\d+", name)
    return int(numbers[-1]) if numbers and int(numbers[-1]) < limits.MOST_RANKS else None


def _read(path: Path, collector: Collector) -> RankDump | None:
    content = _decode(path)
    if not isinstance(content, dict) or not ("entries" in content or "pg_config" in content):
        return None
    if (rank := _rank_in(path.name)) is None:
        raise ValueError("its name does not end in its rank")
    try:
        dump = collector.dump(rank, content)
    except msgspec.ValidationError as error:
        if f"length <= {limits.MOST_NAME_CHARACTERS}" in str(error):
            raise limits.long_name() from None
        raise ValueError(f"its format is not that of torch 2.4 or later: {error}") from None
    dump.written_ns = path.stat().st_mtime_ns
    return dump


def _decode(path: Path) -> Any:
    try:
        with open_bytes(path) as file:
            data = file.read(limits.MOST_FILE_BYTES + 1)
    except _DAMAGED_GZIP:
        raise ValueError("it is cut off") from None
    except OSError as error:
        raise ValueError(error.strerror) from None
    if not data:
        raise ValueError("it is empty")
    if len(data) > limits.MOST_FILE_BYTES:
        raise ValueError(f"it is over {limits.MOST_FILE_BYTES:,} bytes unpacked")
    if data.startswith(_PICKLE):
        return unpickling.load(io.BytesIO(data), limits.check_values)
    if sum(map(data.count, b"[{,:")) > limits.MOST_VALUES:
        raise limits.too_many_values()
    try:
        return msgspec.json.decode(data.decode(encoding_of(data), "replace"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise ValueError("it is cut off" if "truncated" in str(error) else str(error)) from None
