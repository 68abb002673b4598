"""Play one tape for each stage on the same clocks, and make one forecast of them."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from perfrecipes._costs.gpus import Gpu
from perfrecipes._costs.timing.machine import HOP_SECONDS, Machine, bind
from perfrecipes._report.findings import Finding, by_cost
from perfrecipes._report.units import counted, elapsed
from perfrecipes._step import clocks, kineto, playing, pricing
from perfrecipes._step.memory import Replay
from perfrecipes._step.tape import MAIN_STREAM, Collective, Mark, Tape, Wait
from perfrecipes._step.timeline import Timeline
from perfrecipes.plan import _advice, _balance
from perfrecipes.plan import _codes as codes
from perfrecipes.plan._balance import Costs
from perfrecipes.plan._forecast import Forecast, assemble, check_counts, notes_on
from perfrecipes.plan._fusion import not_compiled
from perfrecipes.plan._stages import Pipeline, Stage
from perfrecipes.trace import Trace, load

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

_BUBBLE, _GAIN, _SLOWER = 0.15, 0.05, 1.1


class Played(NamedTuple):
    tape: Tape  # priced
    replayed: Replay
    alone: Timeline  # with every message there when it is wanted


def forecast_pipeline(
    stage: Callable[[DeviceMesh], Iterator[tuple[Callable[[], object], torch.nn.Module]]],
    mesh: Mapping[str, int],
    gpu: str | Gpu = "H100",
    *,
    tokens: int | None = None,
    expandable_segments: bool = False,
    network_bandwidth: float | None = None,
    network_latency: float = HOP_SECONDS,
    gpus_per_node: int | None = None,
    steps: int = 2,
) -> Forecast:
    """Forecast a pipeline of your own: any schedule of torch's, or your own sends and receives.

    It plays rank 0, then each rank that this sends to, and so on. Then it sets them on one clock.

    :param stage: A generator function that is given a fake mesh, once for each of those ranks. It
        builds that rank's part, and inside :func:`perfrecipes.comm.fake_tensors` it yields the step
        and the module, as :func:`forecast` takes them. Put several parts in a ``ModuleList``.
    :param mesh: The size of each axis, by name, outermost first.
    :param gpu: As for :func:`forecast`.
    :param tokens: As for :func:`forecast`.
    :param expandable_segments: As for :func:`forecast`.
    :param network_bandwidth: As for :func:`forecast`.
    :param network_latency: As for :func:`forecast`.
    :param gpus_per_node: As for :func:`forecast`.
    :param steps: As for :func:`forecast`.
    :returns: A forecast, whose ``pipeline`` has the bubble and the stages.
    :raises TypeError: If ``stage`` is no generator function.
    :raises ValueError: If the ranks' sends and receives do not match.

    >>> from torch.distributed import pipelining
    >>> def stage(mesh):
    ...     rank = mesh.get_rank()
    ...     part = torch.nn.Linear(8192, 8192, device="meta")
    ...     with comm.fake_tensors(part):
    ...         x = torch.ones(8 * 4096, 8192, requires_grad=True)
    ...         own = pipelining.PipelineStage(part, rank, 3, "cpu")
    ...         loss, y = torch.nn.MSELoss(), x.detach()
    ...         schedule = pipelining.Schedule1F1B(own, 8, loss_fn=loss)
    ...         yield lambda: schedule.step(*[x][rank:], target=y), part
    >>> found = plan.forecast_pipeline(stage, {"pp": 3})
    >>> round(found.pipeline.bubble, 1)
    0.2
    """
    import inspect

    from perfrecipes import comm
    from perfrecipes._instrument import stages
    from perfrecipes._instrument.on_gpu import record

    if not inspect.isgeneratorfunction(stage):
        raise TypeError("stage must be a function of the mesh that yields its step and its module")
    if not isinstance(mesh, Mapping):
        raise TypeError(f'mesh gives the size of each axis, as in {{"pp": 4}}; not {mesh!r}')
    check_counts(steps=steps, tokens=1 if tokens is None else tokens)
    machine = bind(gpu, network_bandwidth, network_latency, gpus_per_node)

    def tape_of(rank: int) -> Tape:
        with comm.fake_mesh(as_rank=rank, **mesh) as own, contextmanager(stage)(own) as given:
            if not (isinstance(given, tuple) and len(given) == 2):
                raise TypeError("stage must yield two things: its step, and its module")
            return record(given[0], given[1], machine.gpu, steps, is_a_stage=True)

    with stages.passing_shapes({}):
        tapes = of_every_stage(tape_of)
    return play(tapes, machine, tokens, expandable_segments, network_bandwidth is None)


def of_every_stage(tape_of: Callable[[int], Tape]) -> list[Tape]:
    """In the order of their ranks, since each learns its shapes from the one before."""
    tapes, waiting = dict[int, Tape](), {0}
    while waiting:
        rank = min(waiting)
        tapes[rank] = tape_of(rank)
        waiting = (waiting | tapes[rank].neighbours) - tapes.keys()
    return [tapes[rank] for rank in sorted(tapes)]


def play(
    tapes: list[Tape], machine: Machine, tokens: int | None, expandable: bool, assumed: bool
) -> Forecast:
    _check_messages(tapes)
    for step in (tape.steps[-1] for tape in tapes):
        # A tape waits for a message where it is first read, which may be in the next step.
        for stream in {
            e.stream for e in step if isinstance(e, Collective) and e.event.kind == "recv"
        }:
            step += [arrived := Mark(stream), Wait(MAIN_STREAM, arrived)]
    played = [Played(tape, *playing.play(tape, machine, expandable)) for tape in tapes]
    *notes, quote = notes_on(tapes[0], played[0].alone, machine, assumed)
    notes += sorted(set().union(*(tape.notes for tape in tapes)) - set(notes))
    if tapes[1:]:
        quote = (
            "We have not compared a pipeline's forecast with any published run, so the error of "
            "this forecast is not known."
        )
    busy = [each.alone.seconds for each in played]
    layers = _balance.layers_in([each.alone for each in played], busy)

    def advise(seen: _advice.Evidence) -> Iterator[Finding]:
        return not_compiled(seen.tape, seen.timeline)

    return joined(
        played, machine, tokens, expandable, [*notes, quote], layers, _advice.on_memory, advise
    )


def joined(
    played: list[Played],
    machine: Machine,
    tokens: int | None,
    expandable: bool,
    notes: list[str],
    layers: tuple[Sequence[int], Costs] | None,
    on_memory: Callable[[_advice.Evidence], Iterable[Finding]],
    on_time: Callable[[_advice.Evidence], Iterable[Finding]] = lambda seen: (),
) -> Forecast:
    """``layers`` has each part's number of them. A rank has one part, or every so many."""
    steps = [pricing.with_stalls(each.tape.steps[-1], each.replayed, machine) for each in played]
    twice = [Tape([step, step], rank=p.tape.rank) for step, p in zip(steps, played, strict=True)]
    timelines = [Timeline(second, first.finish) for first, second in clocks.play(twice, True)]
    own = [
        assemble(each.tape, each.replayed, timeline, machine, tokens, expandable, notes)
        for each, timeline in zip(played, timelines, strict=True)
    ]
    busy = [each.alone.seconds for each in played]
    busiest = own[max(range(len(own)), key=busy.__getitem__)]
    fullest = max(own, key=lambda each: (not each.fits, each.peak_allocated))
    seconds, counts = busiest.step_seconds, layers[0] if layers else ()
    waits = [max(seconds - each, 0) for each in busy]
    stages = [
        Stage(
            each._evidence.tape.rank,
            sum(counts[number :: len(own)]) if counts else None,
            *(busy[number], each.peak_allocated, each.peak_reserved, each.fits),
        )
        for number, each in enumerate(own)
    ]
    pipeline = Pipeline(
        statistics.mean(waits) / seconds,
        stages,
        machine.label,
        _timelines=timelines,
        _trace=functools.partial(_as_a_trace, played, timelines, machine),
    )

    def advise() -> Iterator[Finding]:
        def seen_in(each: Forecast) -> _advice.Evidence:
            return replace(
                each._evidence, bubble_seconds=max(each.step_seconds - busy[own.index(each)], 0)
            )

        rank = fullest._evidence.tape.rank
        where: dict[str, Any] = {"rank": rank, "ranks": (rank,)} if own[1:] else {}
        yield from (replace(each, **where) for each in on_memory(seen_in(fullest)))
        found = [*_advice.on_waits(seen := seen_in(busiest)), *on_time(seen)]
        yield from by_cost([*found, *_unbalanced(stages, layers), *_bubble(min(waits), seconds)])

    return replace(
        busiest,
        fits=fullest.fits,
        peak_allocated=fullest.peak_allocated,
        peak_reserved=max(each.peak_reserved for each in own),
        memory=fullest.memory,
        mfu=statistics.mean(each.mfu * each.step_seconds for each in own) / seconds,
        pipeline=pipeline if own[1:] else None,
        _flops=statistics.mean(each._flops for each in own),
        _evidence=fullest._evidence,
        _collectives=fullest._collectives,
        _advise=advise,
    )


def _check_messages(tapes: list[Tape]) -> None:
    sizes: dict[tuple[int, int], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for tape in tapes:
        for event in (each.event for each in tape.steps[-1] if isinstance(each, Collective)):
            if event.kind in ("send", "recv") and (peer := event.peer) in tape.neighbours:
                assert peer is not None
                ends = (tape.rank, peer) if event.kind == "send" else (peer, tape.rank)
                sizes[ends][event.kind].append(event.nbytes)
    for (sender, receiver), each in sizes.items():
        if sorted(each["send"]) != sorted(each["recv"]):
            sent, received = (
                f"{sum(each[k]):,} bytes in {counted(len(each[k]), 'message')}"
                for k in ("send", "recv")
            )
            raise ValueError(
                f"rank {sender} sends rank {receiver} {sent} in a step, and that receives "
                f"{received}. If the stages' inputs differ in shape, give each PipelineStage its "
                "input_args"
            )


def _unbalanced(
    stages: list[Stage], layers: tuple[Sequence[int], Costs] | None
) -> Iterator[Finding]:
    number, slowest = max(enumerate(stages), key=lambda pair: pair[1].busy_seconds)
    mean = statistics.mean(each.busy_seconds for each in stages)
    problem = (
        f"Stage {number} works for {elapsed(slowest.busy_seconds)}, and the mean stage for "
        f"{elapsed(mean)}, so the others wait for it."
    )

    def longest(counts: Sequence[int]) -> float:
        assert layers
        seconds = layers[1](counts)
        return max(sum(seconds[rank :: len(stages)]) for rank in range(len(stages)))

    if layers and stages[1:]:
        moved = _balance.balanced(*layers)
        if (gain := 1 - longest(moved) / longest(layers[0])) >= _GAIN:
            cure = (
                f"With {list(moved)} layers in place of {list(layers[0])}, the slowest would take "
                f"about {elapsed(slowest.busy_seconds * (1 - gain))}."
            )
            cost = 1e6 * gain * slowest.busy_seconds
            yield codes.UNBALANCED(f"{problem} {cure}", cost, ranks=[slowest.rank])
    elif slowest.busy_seconds > _SLOWER * mean:
        cure = f"Move {1 - mean / slowest.busy_seconds:.0%} of its work to its neighbours."
        cost = 1e6 * (slowest.busy_seconds - mean)
        yield codes.UNBALANCED(f"{problem} {cure}", cost, ranks=[slowest.rank])


def _bubble(wait: float, seconds: float) -> Iterator[Finding]:
    if wait >= _BUBBLE * seconds:
        yield codes.BUBBLE(
            f"Even the busiest stage waits for {wait / seconds:.0%} of the step, while the "
            "pipeline fills and drains. Use more microbatches, fewer stages, or an interleaved "
            "schedule.",
            1e6 * wait,
        )


def _as_a_trace(played: list[Played], timelines: list[Timeline], machine: Machine) -> Trace:
    basis = machine.label.detail.removeprefix("from ")
    parts = [
        kineto.write([timeline.alone()], basis, gpu=machine.gpu, tape=each.tape)
        for each, timeline in zip(played, timelines, strict=True)
    ]
    loaded = load(kineto.side_by_side(parts))
    assert isinstance(loaded, Trace)
    return loaded
