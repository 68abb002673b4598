"""What to change, on the evidence of a tape and of its replays."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from perfrecipes._costs import gpus
from perfrecipes._costs.timing.machine import Machine, bind
from perfrecipes._report.findings import Finding, by_cost
from perfrecipes._report.units import counted, elapsed, shape, size
from perfrecipes._step.allocator import Settings
from perfrecipes._step.codes import EXPOSED_SHARE, LAUNCH_BOUND_SHARE, LAUNCH_LESS
from perfrecipes._step.collective import Event
from perfrecipes._step.memory import Replay, at_the_peak, change, replay
from perfrecipes._step.tape import (
    ON_THE_HOST,
    UNWRAP,
    Allocate,
    Block,
    Collective,
    Free,
    HostWork,
    Tape,
)
from perfrecipes._step.timeline import Timeline
from perfrecipes.memory import Snapshot
from perfrecipes.plan import _codes as codes
from perfrecipes.plan._attention import plain_attention
from perfrecipes.plan._fusion import not_compiled
from perfrecipes.plan._memory import checkpointing
from perfrecipes.plan._memory.snapshot import of_a_tape
from perfrecipes.plan._memory.usage import Memory
from perfrecipes.plan._time import Time
from perfrecipes.plan._waste import needless_checkpointing, no_tensor_cores, unaligned_products

_LOSS_OPERATORS = ("aten::_log_softmax", "aten::nll_loss_backward")
_STATE = ("parameters", "gradients", "optimizer state")


@dataclass(frozen=True)
class Evidence:
    tape: Tape
    replayed: Replay
    memory: Memory
    timeline: Timeline
    time: Time
    machine: Machine
    usable: int
    settings: Settings
    bubble_seconds: float = 0  # in which it waits for other stages

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        gpu = self.machine.gpu.name
        return of_a_tape(self.tape, self.replayed, self.settings, self.usable, gpu)

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


def advise(seen: Evidence) -> Iterator[Finding]:
    """Memory first, and each half with the costliest first."""
    yield from on_memory(seen)
    step, timeline = seen.tape.steps[-1], seen.timeline
    yield from by_cost(
        [
            *on_waits(seen),
            *not_compiled(seen.tape, timeline),
            *no_tensor_cores(step, timeline, seen.machine),
            *unaligned_products(step, timeline, seen.machine),
            *needless_checkpointing(seen.tape, timeline, seen.replayed.peak_reserved, seen.usable),
        ]
    )


def on_waits(seen: Evidence) -> list[Finding]:
    return [*_communication(seen), *([*_host_work(seen)] or _launches(seen))]


def on_memory(seen: Evidence) -> list[Finding]:
    leaks = [*_growth(seen)]
    if seen.replayed.fits:
        return [*leaks, *_on_the_peak(seen)]  # a leak is what will stop the job
    if leaks and _fits_at_first(seen):
        return leaks
    return [*_on_the_peak(seen), *leaks]


def _on_the_peak(seen: Evidence) -> Iterator[Finding]:
    cures = [*_unsynced(seen)] or [*_model_state(seen)]
    cures = cures or [*_fragmentation(seen), *_checkpointing(seen)]
    cures += _untouched(seen)
    yield from by_cost([*cures, *plain_attention(seen.tape), *_logits(seen), *_optimizer(seen)])
    if not seen.replayed.fits and not cures:
        yield from [*_activations(seen)] or _too_large(seen)


def _fits_at_first(seen: Evidence) -> bool:
    """For two steps, by when an optimizer has its state."""
    first = [entry for part in (seen.tape.before, *seen.tape.steps[:2]) for entry in part]
    return replay(first, seen.usable, seen.settings).fits


def _most(seen: Evidence, blocks: set[Block]) -> int:
    """The most of these that is allocated at once."""
    entries = seen.tape.entries
    own = [e for e in entries if isinstance(e, Allocate | Free) and e.block in blocks]
    return sum(change(Allocate(block)) for block in at_the_peak(own))


def _blocks(seen: Evidence) -> list[Block]:
    return [entry.block for entry in seen.tape.entries if isinstance(entry, Allocate)]


def _model_state(seen: Evidence) -> Iterator[Finding]:
    blocks = [block for block in _blocks(seen) if block.cause in _STATE]
    if (state := _most(seen, set(blocks))) <= seen.usable:
        return
    weights = _most(seen, {block for block in blocks if block.cause == "parameters"})
    if state > 1.1 * weights:
        what, cure = "Parameters, gradients and optimizer state", "with fully_shard"
    else:
        what, cure = "The parameters", "with fully_shard or tensor parallelism"
    if weights < seen.usable:
        other = f"freeze the weights, which take {size(weights)}, and train adapters, as LoRA does"
    else:
        other = "freeze the weights in a narrower dtype, as QLoRA does in 4 bits"
    yield codes.MODEL_STATE(
        f"{what} alone take {size(state)}, and the GPU has {size(seen.usable)}. Neither a smaller "
        f"batch nor checkpointing helps. Shard these tensors {cure} over at least "
        f"{math.ceil(state / seen.usable)} times as many GPUs, or {other}.",
        state,
    )


def _unsynced(seen: Evidence) -> Iterator[Finding]:
    events = [each.event for each in seen.timeline.collectives if each.event.origin == "fsdp"]
    reduced = {each.microbatch for each in events if each.kind == "reduce_scatter"}
    gathered = {each.microbatch for each in events if each.phase in ("backward", "recompute")}
    if seen.replayed.fits or not reduced or gathered <= reduced:
        return
    whole = seen.memory["gradients"]
    saved = whole - whole // max(each.group_size for each in events)
    rest = seen.peak - saved
    yield codes.UNSYNCED_GRADIENTS(
        f"Accumulating without FSDP2's sync keeps every gradient whole, {size(whole)} at the peak. "
        "Leave set_requires_gradient_sync on for every microbatch, and the peak would be about "
        f"{size(rest)}{'' if rest < seen.usable else ', which is still too much: add GPUs too'}.",
        saved,
    )


def _too_large(seen: Evidence) -> Iterator[Finding]:
    """For a step that no other finding explains."""
    largest = sorted(seen.memory.items(), key=lambda item: -item[1])[:2]
    parts = " and ".join(f"{size(nbytes)} of {cause}" for cause, nbytes in largest if nbytes)
    several, needed = seen.tape.world_size > 1, seen.replayed.peak_reserved
    roomy = [gpu for gpu in gpus.table().values() if bind(gpu).usable_bytes(several) >= needed]
    card = min(roomy, key=lambda gpu: (gpu.memory_gb, -gpu.half_flops), default=None)
    other = (
        f"It would fit on the {card.name}" if card else "It fits on no single GPU that we know of"
    )
    yield codes.TOO_LARGE(
        f"The step needs {size(needed)}, and the GPU has {size(seen.usable)}. Its peak is mostly "
        f"{parts}. {other}. To fit on your GPU, shrink or shard those tensors by "
        f"{size(needed - seen.usable)}.",
        needed - seen.usable,
        source=seen.memory.source,
    )


def _growth(seen: Evidence) -> Iterator[Finding]:
    gains = [sum(map(change, step)) for step in seen.tape.steps[1:]]
    if len(gains) >= 2 and gains[-1] > 0:
        yield from (each for each in seen.snapshot.findings() if each.code == codes.GROWING.name)


def _host_work(seen: Evidence) -> Iterator[Finding]:
    entries = seen.tape.steps[-1]
    seconds = sum(e.ns for e in entries if isinstance(e, HostWork) and e.ns != UNWRAP.ns) / 1e9
    idle = min(seconds, seen.time["idle"])
    if ON_THE_HOST in seen.tape.notes and idle >= LAUNCH_BOUND_SHARE * seen.timeline.seconds:
        yield codes.OFFLOADING(
            f"The GPU waits for {idle / seen.timeline.seconds:.0%} of the step while the host "
            "works on offloaded tensors. Give each update more tokens, use a fused optimizer, or "
            "offload less.",
            idle * 1e6,
        )


def _untouched(seen: Evidence) -> Iterator[Finding]:
    idle = seen.memory["untouched"]
    if seen.replayed.fits or not idle:
        return
    requests = [entry for entry in seen.tape.entries if isinstance(entry, Allocate | Free)]
    others = [entry for entry in requests if entry.block.cause != "untouched"]
    if replay(others, seen.usable, seen.settings).fits:
        yield codes.UNTOUCHED(
            f"Tensors that the step never uses take {size(idle)}, and it would fit without them. "
            "Delete them, or move them to the host with .cpu().",
            idle,
        )


def _checkpointing(seen: Evidence) -> Iterator[Finding]:
    if seen.replayed.fits or not any(block.cause == "gradients" for block in _blocks(seen)):
        return
    for layers, together, entries, repeated in checkpointing.candidates(seen.tape.entries):
        peak = sum(change(Allocate(block)) for block in at_the_peak(entries))
        if peak < 0.98 * seen.peak and replay(entries, seen.usable, seen.settings).fits:
            again = sum(seen.timeline.kernels.get(call, 0) for call in repeated)
            what = f"each of {layers}" if together == 1 else f"{layers} in groups of {together}"
            yield codes.CHECKPOINTING(
                f"Checkpointing {what} would bring the peak to about {size(peak)}, which fits. "
                f"Recomputing those layers adds at most {elapsed(again)} a step. Use "
                "torch.utils.checkpoint, or the model's own checkpointing option.",
                seen.peak - peak,
                module=layers,
            )
            return


def _activations(seen: Evidence) -> Iterator[Finding]:
    growing = seen.memory["activations"] + seen.memory["temporaries"]
    room = seen.usable - seen.peak + growing
    if seen.memory.phase == "optimizer" or room <= 0:
        return
    share = 1.0
    while share > 0.01 and not _fits_with(seen, share):
        share = min(0.9 * share, room / max(growing, 1))
    if share > 0.01:
        yield codes.ACTIVATIONS(
            f"Activations and temporaries take {size(growing)} at the peak, and there is room for "
            f"{size(room)}. If they are proportional to the number of tokens, "
            f"{math.floor(100 * share)}% of the step's tokens would fit. Accumulate smaller "
            "batches; at a batch of one, shorten or shard the sequence.",
            growing,
        )


def _fits_with(seen: Evidence, share: float) -> bool:
    """Replay the step with its activations and their temporaries shrunk to this share."""
    shrunk = {
        block: replace(block, nbytes=math.ceil(share * block.nbytes))
        for block in _blocks(seen)
        if block.cause in ("activations", "temporaries") and block.place.phase != "optimizer"
    }
    entries = [
        type(entry)(shrunk.get(entry.block, entry.block))
        for entry in seen.tape.entries
        if isinstance(entry, Allocate | Free)
    ]
    return replay(entries, seen.usable, seen.settings).fits


def _logits(seen: Evidence) -> Iterator[Finding]:
    floats = [(b, b.tensor) for b in _blocks(seen) if b.tensor and b.tensor.dtype == "float32"]
    losses = [pair for pair in floats if pair[0].place.operator in _LOSS_OPERATORS]
    if not losses:
        return
    block, logits = max(losses, key=lambda pair: pair[0].nbytes)
    freed = {entry.block for entry in seen.tape.entries if isinstance(entry, Free)}
    # A shifted loss drops one position of each sequence.
    alike = {
        each
        for each, tensor in floats
        if tensor.shape[-1:] == logits.shape[-1:]
        and 0.9 < tensor.numel / max(logits.numel, 1) < 1.1
        and each.cause in ("activations", "temporaries")
        and each in freed
    }
    if (most := _most(seen, alike)) < max(0.1 * seen.peak, 0.05 * seen.usable):
        return
    there = sum(each.nbytes for each in seen.memory._blocks if each in alike)
    yield codes.FLOAT32_LOGITS(
        f"The loss holds {counted(round(most / block.nbytes), 'float32 tensor')} of "
        f"{shape(logits.shape)} at once, {size(most)} in "
        f"all{'' if there else ', though not at the peak'}. Compute the head and the loss a chunk "
        "of tokens at a time, each chunk under torch.utils.checkpoint.",
        most,
        source=block.place.source,
        module=block.place.module or None,
    )


def _optimizer(seen: Evidence) -> Iterator[Finding]:
    nbytes = sum(
        block.nbytes
        for block in seen.memory._blocks
        if block.cause == "temporaries" and block.place.operator.startswith("aten::_foreach")
    )
    if seen.memory.phase == "optimizer" and nbytes >= 0.1 * seen.peak:
        yield codes.OPTIMIZER_TEMPORARIES(
            f"The optimizer works on all parameters at once, in {size(nbytes)} of temporaries. "
            "Pass it fused=True, which needs none, or else foreach=False.",
            nbytes,
            source=seen.memory.source,
        )


def _stalled_seconds(seen: Evidence) -> float:
    if not seen.replayed.flushes:
        return 0
    return seen.timeline.seconds - seen.bubble_seconds - Timeline.of(seen.tape.steps[-1]).seconds


def _fragmentation(seen: Evidence) -> Iterator[Finding]:
    """A snapshot's own findings on memory that is reserved and not used."""
    replayed, gap = seen.replayed, seen.replayed.peak_reserved - seen.peak
    if seen.peak > seen.usable or (
        replayed.fits and not replayed.flushes and gap < 0.1 * seen.usable
    ):
        return
    stalls = _stalled_seconds(seen)
    for each in seen.snapshot.findings():
        if each.code in ("fragmented", "other-stream", "graph-pool"):
            cost = f" Waiting for the GPU and its driver adds {elapsed(stalls)} a step."
            yield codes.FRAGMENTATION(each.message + (cost if stalls else ""), each.cost)


def _communication(seen: Evidence) -> Iterator[Finding]:
    timeline, exposed = seen.timeline, seen.timeline.shares
    by_axis: dict[str, list[Collective]] = defaultdict(list)
    for each in timeline.collectives:
        by_axis[each.event.mesh_dim or f"{each.event.group_size} ranks"].append(each)
    for axis, collectives in by_axis.items():
        seconds = sum(exposed[each] for each in collectives)
        if seconds < EXPOSED_SHARE * timeline.seconds:
            continue
        total = sum(timeline.collectives[each] for each in collectives)
        kinds: dict[str, float] = defaultdict(float)
        for each in collectives:
            kinds[each.event._on_gpus()[0]] += exposed[each]
        worst = max(collectives, key=exposed.__getitem__).event
        nodes = len(seen.machine.network.nodes(worst._on_gpus()[2]))
        across = f", across {nodes} nodes," if nodes > 1 else ""
        yield codes.EXPOSED_COMMUNICATION(
            f"Collectives on {axis}{across} take {elapsed(total)}, mostly in "
            f"{max(kinds, key=kinds.__getitem__)}. For {elapsed(seconds)} of that, "
            f"{seconds / timeline.seconds:.0%} of the step, no kernel runs. "
            + _remedy(worst, nodes),
            seconds * 1e6,
        )


def _remedy(worst: Event, nodes: int) -> str:
    if worst.origin == "fsdp" and worst.kind == "all_reduce":
        return "Give each GPU more tokens, or accumulate under set_requires_all_reduce(False)."
    if worst.origin == "fsdp":
        cures = ["Shard layer by layer", "give each GPU more tokens"]
        if worst.dtype.itemsize > 2:
            cures.append(f"{'gather' if worst.kind == 'all_gather' else 'reduce'} in bfloat16")
        if nodes > 1:
            cures.append("shard inside a node and replicate across nodes")
        return (
            "FSDP2 hides a layer's traffic only behind its neighbour's work. "
            f"{', '.join(cures[:-1])}, or {cures[-1]}."
        )
    if worst.origin == "pipeline":
        return "Cut the model where its tensors are small, or use fewer stages."
    if worst.origin == "ddp":
        return "Give each GPU more tokens, accumulate under no_sync(), or compress to bfloat16."
    inside = (
        "Keep this axis inside a node, or make it smaller" if nodes > 1 else "Make the axis smaller"
    )
    return (
        "The next operator needs each result, so these collectives cannot overlap with computing "
        f"at any batch size. {inside}."
    )


def _launches(seen: Evidence) -> Iterator[Finding]:
    idle = seen.time["idle"] - _stalled_seconds(seen) - seen.bubble_seconds
    if idle >= LAUNCH_BOUND_SHARE * seen.timeline.seconds and seen.timeline.kernels:
        kernels = seen.timeline.kernels
        mean = sum(kernels.values()) / len(kernels)
        yield codes.LAUNCH_BOUND(
            f"The GPU waits for the host for {idle / seen.timeline.seconds:.0%} of the step. The "
            f"step has {counted(len(kernels), 'kernel')}, with a mean time of {elapsed(mean)}. "
            f"{LAUNCH_LESS}",
            idle * 1e6,
        )
