"""From the dict of ``torch.cuda.memory._snapshot()`` to a history."""

import math
from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np

from perfrecipes._report.units import counted, size
from perfrecipes._step.allocator import Kind, Segment, Settings
from perfrecipes._step.snapshots import OURS, Extras
from perfrecipes.memory._data import history as h
from perfrecipes.memory._data.history import Array, Blocks, Events, Failure, History
from perfrecipes.memory._data.stacks import Stacks

_MOST_DEVICES, _MOST_BLOCKS, _MOST_BYTES, _LAST_ADDRESS = 256, 5_000_000, 2**50, 2**62
_NUMBERS = {name: number for number, name in enumerate(h.ACTIONS)}
_GOES_ON = 50  # allocations after a failure, which show that the program got past it
_TRIALS = ("cudnn", "run_conv_plan", "Plans", "miopen")  # these try a workspace, and do without


class Reading(NamedTuple):
    history: History
    extras: Extras
    notes: list[str]


class _Block(NamedTuple):
    address: int
    size: int
    stream: int
    pool: int
    stack: int


def read(data: Any) -> dict[int, Reading]:
    """Each device that has any memory or history."""
    if isinstance(data, list):  # as torch.cuda.memory_snapshot() gives it
        data = {"segments": data}
    if not isinstance(data, dict) or not isinstance(data.get("segments"), list):
        raise ValueError('it is no memory snapshot, which is a dict with "segments"')
    try:
        traces = data.get("device_traces") or []
        blocks = sum(len(each["blocks"]) for each in data["segments"])
        if len(traces) > _MOST_DEVICES or blocks > _MOST_BLOCKS:
            raise ValueError(f"it has over {_MOST_DEVICES} devices or {_MOST_BLOCKS:,} blocks")
        if len({id(each) for each in traces if each}) < sum(map(bool, traces)):
            raise ValueError("its devices share one history")
        extras = msgspec.convert(data.get(OURS, {}), Extras)
        devices = {each.get("device", 0) for each in data["segments"]}
        devices |= {device for device, trace in enumerate(traces) if len(trace) > 1}
        if not devices.issubset(range(_MOST_DEVICES)):
            raise ValueError("a segment's device is no small number")
        return {
            device: _device(data, device, traces[device] if device < len(traces) else [], extras)
            for device in sorted(devices)
        }
    except KeyError as error:
        raise ValueError(f"it is no whole memory snapshot: an entry lacks {error}") from None
    except (TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"it is no memory snapshot as torch writes one: {error}") from None
    except msgspec.ValidationError as error:
        raise ValueError(f'its entry "{OURS}" is damaged: {error}') from None


def _device(data: dict[str, Any], device: int, trace: list[Any], extras: Extras) -> Reading:
    stacks, notes = Stacks(), list(extras.notes)
    recorded = [each for each in data["segments"] if each.get("device", 0) == device]
    segments, last = _last_state(recorded, stacks)
    waiting = sum(b["state"].endswith("_free") for each in recorded for b in each["blocks"])
    events = _events(trace, segments, waiting)
    blocks = _blocks(events, trace, last, stacks, notes)
    marks = extras.step_ends or _annotated_steps(data, events.time)
    failure = _failure(events, trace, stacks, extras, notes)
    history = History(
        events,
        blocks,
        stacks,
        segments,
        _settings(data.get("allocator_settings") or {}, segments, events),
        failure,
        dict(_flushes(events, trace)),
        sorted(each for each in marks if 0 <= each <= len(trace)),
        bool(extras.label and extras.label.kind == "modelled"),
        extras.is_complete and not (failure and not failure.stated),
    )
    if (history.reserved < history.requested).any():
        raise ValueError(
            "its history has more in tensors than in segments, so events are missing. Record it "
            "again without skip_actions"
        )
    return Reading(history, extras, notes)


def _count(value: object, most: int = _MOST_BYTES) -> int:
    if not isinstance(value, int) or not 0 <= value <= most:
        raise ValueError("a size or an address is no number that a GPU could have")
    return value


def _pool(pair: Any) -> int:
    return (_count(pair[0], 2**30) << 31) + _count(pair[1], 2**30) if pair else 0


def _last_state(recorded: list[Any], stacks: Stacks) -> tuple[list[Segment], list[_Block]]:
    segments, blocks = [], []
    for each in recorded:
        start = address = _count(each["address"], _LAST_ADDRESS)
        stream, pool = _count(each["stream"], _LAST_ADDRESS), _pool(each.get("segment_pool_id"))
        used = []
        for block in each["blocks"]:
            if _count(block["size"]) and block["state"] != "inactive":
                older = (block.get("history") or [{}])[0]  # until 2023, the frames were in there
                asked = _count(block.get("requested_size", older.get("real_size", block["size"])))
                frames = block.get("frames") or older.get("frames") or []
                stack = stacks.number(frames, asked, str(block.get("category", "")))
                blocks.append(_Block(address, asked, stream, pool, stack))
                used.append((address, block["size"]))
            address += block["size"]
        if address - start != _count(each["total_size"]):
            raise ValueError("a segment's blocks do not add up to its size")
        kind = Kind(pool, stream, each.get("segment_type") == "small")
        segments.append(
            Segment(start, address - start, kind, bool(each.get("is_expandable")), used)
        )
    return sorted(segments), blocks


def _events(trace: list[Any], segments: list[Segment], waiting: int) -> Events:
    def column(key: str, dtype: type = np.int64) -> Array:
        return np.fromiter(map(dict.get, trace, repeat(key), repeat(0)), dtype, len(trace))

    names = map(dict.__getitem__, trace, repeat("action"))
    action = np.fromiter(map(_NUMBERS.get, names, repeat(h.OTHER)), np.int8, len(trace))
    if h.FREE not in action and (action == h.FREE_REQUESTED).sum() > waiting:  # it skips them
        action[action == h.FREE_REQUESTED] = h.FREE
    is_plain = (action != h.OOM) & (action != h.OTHER)
    sizes, address = column("size", np.uint64) * is_plain, column("addr") * is_plain
    _count(int(sizes.max(initial=0)))
    _count(int(address.min(initial=0)))
    pool = np.zeros(len(trace), np.int64)
    for each in (segment for segment in segments if segment.kind.private):
        inside = (each.address <= address) & (address < each.address + each.size)
        made = np.flatnonzero((address == each.address) & (action == h.SEGMENT_ALLOC))
        inside[: made[-1] if len(made) else 0] = False  # another pool had those addresses
        pool[inside] = each.kind.private
    stated = np.flatnonzero(np.isin(action, (h.OOM, h.SEGMENT_ALLOC, h.SEGMENT_MAP))).tolist()
    if any(_pool(trace[place].get("pool_id")) for place in stated):
        pool = np.array([_pool(each.get("pool_id")) for each in trace])
    return Events(
        action, address, sizes.astype(np.int64), column("stream"), pool, column("time_us")
    )


def _blocks(
    events: Events, trace: list[Any], last: list[_Block], stacks: Stacks, notes: list[str]
) -> Blocks:
    """Pair each allocation with the next release of its address."""
    count, action = len(trace), events.action
    places = np.flatnonzero(action <= h.FREE)
    places = places[events.address[places].argsort(kind="stable")]
    requests = np.full(count + 1, -1)
    follows = events.address[places[1:]] == events.address[places[:-1]]
    waited = follows & (action[places[:-1]] == h.FREE_REQUESTED)
    requests[places[1:][waited]] = places[:-1][waited]
    places = places[action[places] != h.FREE_REQUESTED]
    follows = events.address[places[1:]] == events.address[places[:-1]]
    earlier, later = places[:-1][follows], places[1:][follows]
    if (action[earlier] == action[later]).any():
        raise ValueError(
            "its history allocates or frees an address twice in a row, so events are missing. "
            "Record it again without skip_actions"
        )
    ends, is_paired = np.full(count, count), action[earlier] == h.ALLOC
    ends[earlier[is_paired]] = later[is_paired]
    born = np.flatnonzero(action == h.ALLOC)
    freed = np.setdiff1d(np.flatnonzero(action == h.FREE), later[is_paired], assume_unique=True)

    open_ = born[ends[born] == count]
    unended = dict(zip(events.address[open_].tolist(), events.size[open_].tolist(), strict=True))
    kept = np.array([each for each in last if unended.pop(each.address, None) is None], np.int64)
    address, sizes, stream, pool, stack = kept.reshape(-1, 5).T
    if unended:  # another thread went on while the snapshot was taken
        stray = f"{counted(len(unended), 'block')} of {size(sum(unended.values()))}"
        if sum(unended.values()) > 0.02 * sum(each.size for each in last):
            raise ValueError(f"its history leaves {stray} that its segments lack")
        notes.append(
            f"The history ends with {stray} still allocated, which the snapshot's segments do not "
            "show. That memory is counted as in use."
        )

    allocations = [trace[place] for place in born.tolist()]
    numbers = map(
        stacks.number,
        (each.get("frames") or [] for each in allocations),
        events.size[born].tolist(),
        (str(each.get("category", "")) for each in allocations),
    )
    died = np.concatenate([np.full(len(kept), count), freed, ends[born]])
    both = np.concatenate([freed, born])
    return Blocks(
        np.concatenate([address, events.address[both]]),
        np.concatenate([sizes, events.size[both]]),
        np.concatenate([stream, events.stream[both]]),
        np.concatenate([pool, events.pool[both]]),
        np.concatenate([np.full(len(kept) + len(freed), h.BEFORE), born]),
        np.where(requests[died] < 0, died, requests[died]),
        died,
        np.concatenate([stack, np.zeros(len(freed), int), np.fromiter(numbers, int, len(born))]),
    )


def _settings(stated: dict[str, Any], segments: list[Segment], events: Events) -> Settings:
    shown = any(each.expandable for each in segments) or h.SEGMENT_MAP in events.action
    most = stated.get("max_split_size", -1)
    divisions = stated.get("roundup_power2_divisions") or {}
    parts = tuple(_count(divisions[key], 512) for key in sorted(divisions, key=int))
    # ROCm and Windows take the option, and go on without it.
    expandable = shown or (bool(stated.get("expandable_segments")) and not segments)
    return Settings(expandable, most if 0 < most < _MOST_BYTES else math.inf, parts * any(parts))


def _failure(
    events: Events, trace: list[Any], stacks: Stacks, extras: Extras, notes: list[str]
) -> Failure | None:
    places = np.flatnonzero(events.action == h.OOM).tolist()
    if not places:
        return None
    event = trace[place := places[-1]]
    asked, stack = _count(event["size"], 2**64), stacks.number(event.get("frames") or [], 0)
    later = np.flatnonzero(events.action[place:] == h.ALLOC)
    is_a_trial = any(word in each["name"] for each in stacks[stack].frames for word in _TRIALS)
    is_met = len(later) and (is_a_trial or events.size[place + later].max() >= asked - 512)
    is_fatal = extras.shortage or not (len(later) >= _GOES_ON or is_met)
    if caught := len(places) - bool(is_fatal):
        notes.append(f"The program went on after {counted(caught, 'request')} that failed.")
    free, stream = _count(event.get("device_free", 0)), int(events.stream[place])
    found = Failure(
        place, asked, free, stream, int(events.pool[place]), stacks[stack], extras.shortage
    )
    return found if is_fatal else None


def _flushes(events: Events, trace: list[Any]) -> Iterator[tuple[int, bool]]:
    """One that a request forced has that request's frames, and is followed by its second try."""
    action = np.append(events.action, h.OTHER)
    gives_back = np.isin(action, (h.SEGMENT_FREE, h.SEGMENT_UNMAP)).astype(int)
    edges = np.diff(gives_back, prepend=0)
    for first, after in zip(*(np.flatnonzero(edges == e).tolist() for e in (1, -1)), strict=True):
        frames = trace[first].get("frames")
        is_retried = action[after] in (h.SEGMENT_ALLOC, h.SEGMENT_MAP) and bool(frames)
        is_forced = action[after] == h.OOM or (is_retried and frames == trace[after].get("frames"))
        yield first, bool(is_forced)


def _annotated_steps(data: dict[str, Any], times: Array) -> list[int]:
    ends = [
        each
        for each in data.get("external_annotations") or []
        if each["stage"] == "END" and each["name"].startswith("Optimizer.step#")
    ]
    own = [each["time_us"] for each in ends if each["name"] == ends[-1]["name"]]
    inside = [each for each in own if len(times) and each >= times[0] > 0]
    return sorted(set(np.maximum.accumulate(times).searchsorted(inside, "right").tolist()))
