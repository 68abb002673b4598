"""What the figures at a failed request prove, in a message or in a snapshot."""

from collections.abc import Callable, Iterator

from perfrecipes._report.findings import Finding
from perfrecipes._report.units import size
from perfrecipes._step.memory import Shortage
from perfrecipes.memory._advice import codes
from perfrecipes.memory._data.messages import Card

NOTABLE = 0.1  # of the memory
_CONTEXT, _DRIVERS_SLACK = 2**30, 2**28


def judge(
    shortage: Shortage,
    card: Card,
    source: str | None,
    unused: Callable[[], Finding | None],
    when_full: Callable[[], str],
    needed: int | None = None,
) -> list[Finding]:
    """The main one first. ``unused`` is asked only if the tensors themselves would fit."""
    asked, free, reserved = shortage.asked, shortage.free, shortage.reserved
    room, needed = reserved + free, needed or shortage.allocated + asked
    if free > asked + _DRIVERS_SLACK:
        return [_with_room(shortage, card, source)]
    huge = [*_huge(asked, card.total or room, source)]
    outside = [*_outside(shortage, card)]
    taken = outside[0].cost or 0 if outside else 0
    if needed <= room and (found := unused()):
        first = [found, *outside] if (found.cost or 0) >= taken else [*outside, found]
        return [*first, *huge]
    if taken >= NOTABLE * (card.total or 0) > 0 and needed <= room + taken:
        return [*outside, *huge]
    if huge:
        return [*huge, *outside]
    idle = reserved - shortage.allocated
    if idle < NOTABLE * room:
        spare = (
            f"Of that, {size(idle)} is unused: too little for a setting of the allocator to help."
        )
    elif needed > room:
        spare = f"Even with no unused memory, the program needs {size(needed)}."
    else:
        spare = (
            f"Of that, {size(idle)} is unused, and none of the allocator settings that we "
            "simulated recovers enough."
        )
    full = codes.FULL(
        f"Tensors take {size(shortage.allocated)} and {size(asked)} more was asked for. The "
        f"allocator can have at most {size(room)}. {spare} {when_full()}",
        needed,
        source=source,
    )
    return [full, *outside]


def _huge(asked: int, card: int, source: str | None) -> Iterator[Finding]:
    if asked >= card / 2:
        share = "more than the whole GPU" if asked > card else f"{asked / card:.0%} of the GPU"
        amount = "over 1 EiB" if asked >= 2**60 else size(asked)
        yield codes.HUGE_REQUEST(
            f"One tensor of {amount} was asked for, which is {share}. Check its shape for a "
            "broadcast that you did not intend. If the tensor is meant to be this large, as with "
            "attention's scores or a loss's logits, compute it in chunks or with a fused kernel.",
            asked,
            source=source,
        )


def _outside(shortage: Shortage, card: Card) -> Iterator[Finding]:
    if card.total is None:
        return
    outside = card.total - shortage.free - shortage.reserved
    if (card.others or 0) > _CONTEXT:
        assert card.others
        yield codes.OTHER_PROCESS(
            f"Other processes hold {size(card.others)} of this GPU's {size(card.total)}. Find them "
            "with nvidia-smi, and end them or take another GPU. If they are your job's other "
            "ranks, call torch.cuda.set_device first in each, and give torch.load a map_location.",
            card.others,
        )
        return
    if card.own is not None:  # the rest is the driver's, or a process that cannot be seen
        if (inside := card.own - shortage.reserved) > 2 * _CONTEXT + 0.02 * card.total:
            yield codes.OTHER_PROCESS(
                f"This process holds {size(inside)} outside torch's allocator, and CUDA itself "
                "takes under 1 GiB. Look for NCCL's buffers, or a second framework such as "
                "TensorFlow or JAX.",
                inside - _CONTEXT,
            )
            return
        outside -= max(inside - _CONTEXT, 0)
    if outside > 2 * _CONTEXT + 0.02 * card.total:
        who = "another process" + ", or a library in this one" * (card.own is None)
        yield codes.OTHER_PROCESS(
            f"{size(outside)} of this GPU's {size(card.total)} is taken outside torch's allocator, "
            f"by {who}. CUDA itself takes under 1 GiB. Look at nvidia-smi, and for NCCL's buffers "
            "or a second framework, such as TensorFlow or JAX.",
            outside - _CONTEXT,
        )


def _with_room(shortage: Shortage, card: Card, source: str | None) -> Finding:
    free = f"{size(shortage.free)} was free, and only {size(shortage.asked)} was asked for"
    if card.allowed and shortage.reserved + shortage.asked > 0.98 * card.allowed:
        return codes.MEMORY_FRACTION(
            f"{free}, but this process is allowed {size(card.allowed)}. Raise or remove "
            "torch.cuda.set_per_process_memory_fraction.",
            shortage.free,
            source=source,
        )
    return codes.REFUSED(
        f"{free}, so the figures do not show the cause. Look for a call of "
        "set_per_process_memory_fraction, a process that has just ended, or a limit of the "
        "system's, as under Windows or WSL.",
        source=source,
    )
