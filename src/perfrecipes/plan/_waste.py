"""Time that a step spends for no need: on slow arithmetic, or on saving memory that it has."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from perfrecipes._costs.operators import COMPUTE_KINDS
from perfrecipes._costs.timing import kernel_times
from perfrecipes._costs.timing.kernels import Kernel
from perfrecipes._costs.timing.machine import Machine
from perfrecipes._costs.timing.shapes import Product
from perfrecipes._costs.timing.work import uses_tensor_cores
from perfrecipes._report.findings import Finding
from perfrecipes._report.units import elapsed, shape, size
from perfrecipes._step.memory import change
from perfrecipes._step.tape import COMPILED, Allocate, Call, Entry, Tape
from perfrecipes._step.timeline import Timeline
from perfrecipes.plan import _codes as codes

_NOTABLE = 0.1  # of the step
_ROOM = 0.9  # of the GPU; the rest is for the allocator's gaps
_WEIGHTS = ("parameters", "communication")  # the second is where FSDP2 gathers them


def no_tensor_cores(step: list[Entry], timeline: Timeline, machine: Machine) -> Iterator[Finding]:
    gpu = machine.gpu
    narrow = "bfloat16" if uses_tensor_cores("bfloat16", gpu) else "float16"
    seconds, faster = defaultdict[str, float](float), dict[Entry, Call]()
    trains = any(call.place.phase == "backward" for call in timeline.kernels)
    for call, own in timeline.kernels.items():
        kernel = call.kernel
        if not kernel or kernel.kind not in COMPUTE_KINDS or uses_tensor_cores(kernel.dtype, gpu):
            continue
        if kernel.dtype in ("float32", "tf32", "bfloat16"):
            nbytes = kernel.nbytes // (1 if kernel.dtype == "bfloat16" else 2)
            faster[call] = _repriced(call, replace(kernel, dtype=narrow, nbytes=nbytes), machine)
            if kernel.dtype != "bfloat16" and call.place.phase != "backward":
                faster[call] = _with_casts(faster[call], 1 + trains, machine)
            seconds[kernel.dtype] += own
    total = sum(seconds.values())
    if not (gain := _gain_of_swapping(faster, total, step, timeline)):
        return
    slow = "bfloat16" if 2 * seconds["bfloat16"] > total else "float32"
    cure = f"Run the forward pass under torch.autocast in {narrow}"
    if slow == "bfloat16":
        cure = "Keep the weights in float32, and use torch.autocast in float16"
    if narrow == "float16":
        cure += ", with a GradScaler if you train"
    yield codes.NO_TENSOR_CORES(
        f"Products take {elapsed(total)} in {slow}, which does not run on the "
        f"{gpu.name}'s tensor cores. In {narrow} they would save roughly "
        f"{gain / timeline.seconds:.0%} of the step. {cure}. Then forecast again, and check your "
        "model's accuracy.",
        gain * 1e6,
    )


def _with_casts(call: Call, casts: int, machine: Machine) -> Call:
    """Autocast narrows each weight, and widens its gradient. With few tokens that costs the most.

    The casts of activations are taken to be repaid by the narrower kernels between products.
    """
    weights = [block.nbytes for block in call.reads if block.cause in _WEIGHTS]
    seconds = sum(
        kernel_times.seconds(Kernel("elementwise", 0, 3 * nbytes // 2), machine)
        for nbytes in weights
    )
    launches = len(weights) * machine.constants.host.launch_seconds
    return replace(
        call,
        gpu_ns=call.gpu_ns + 1e9 * casts * seconds,
        host_ns=call.host_ns + 1e9 * casts * launches,
    )


def unaligned_products(
    step: list[Entry], timeline: Timeline, machine: Machine
) -> Iterator[Finding]:
    faster, products = dict[Entry, Call](), dict[Call, Product]()
    for call in timeline.kernels:
        kernel = call.kernel
        if kernel and isinstance(product := kernel.shape, Product) and not product.aligned:
            padded = replace(kernel, shape=replace(product, aligned=True))
            faster[call], products[call] = _repriced(call, padded, machine), product
    total = sum(timeline.kernels[call] for call in products)
    if not (gain := _gain_of_swapping(faster, total, step, timeline)):
        return
    worst = max(products, key=lambda call: call.gpu_ns - faster[call].gpu_ns)
    sizes = products[worst]
    left, right = shape((sizes.rows, sizes.depth)), shape((sizes.depth, sizes.columns))
    yield codes.UNALIGNED_PRODUCT(
        f"Products whose rows are no multiple of 16 bytes take {elapsed(total)}, in slower "
        f"kernels. The worst multiplies {left} by {right}. "
        "Padding such sizes to a multiple of 64 would save roughly "
        f"{gain / timeline.seconds:.0%} of the step. The usual one is a vocabulary: in "
        "transformers, call resize_token_embeddings(pad_to_multiple_of=64).",
        gain * 1e6,
        source=worst.place.source,
        module=worst.place.module or None,
    )


def needless_checkpointing(
    tape: Tape, timeline: Timeline, reserved: int, usable: int
) -> Iterator[Finding]:
    """Without it, a step can hold no more than it does now and all that it recomputes."""
    if COMPILED in tape.notes:  # the compiler would partition anew, so the tape gives no bound
        return
    step = tape.steps[-1]
    kept = [e for e in step if not (isinstance(e, Call) and e.place.phase == "recompute")]
    if len(kept) == len(step) or (most := reserved + _recomputed_bytes(step)) > _ROOM * usable:
        return
    if gain := _notable_gain(step, kept, timeline):
        yield codes.NEEDLESS_CHECKPOINTING(
            f"Checkpointing runs layers again, for roughly {gain / timeline.seconds:.0%} of the "
            f"step. Without it the step would need at most about {size(most)}, and the GPU has "
            f"{size(usable)}. Turn it off, and forecast again.",
            gain * 1e6,
        )


def _repriced(call: Call, kernel: Kernel, machine: Machine) -> Call:
    return replace(call, gpu_ns=min(1e9 * kernel_times.seconds(kernel, machine), call.gpu_ns))


def _gain_of_swapping(
    faster: dict[Entry, Call], their_seconds: float, step: list[Entry], timeline: Timeline
) -> float:
    if their_seconds < _NOTABLE * timeline.seconds:  # not worth playing the clocks for
        return 0
    return _notable_gain(step, [faster.get(entry, entry) for entry in step], timeline)


def _notable_gain(step: list[Entry], edited: list[Entry], timeline: Timeline) -> float:
    """Or else 0. By the clocks, since a shorter kernel is no gain to a GPU that then waits."""
    # Played again, since the timeline has the allocator's stalls and the edited step has not.
    gain = Timeline.of(step).seconds - Timeline.of(edited).seconds
    return gain if gain >= _NOTABLE * timeline.seconds else 0


def _recomputed_bytes(step: list[Entry]) -> int:
    """In the microbatch that recomputes most."""
    most = total = 0
    for entry in step:
        if isinstance(entry, Allocate) and entry.block.place.phase == "recompute":
            most = max(most, total := total + change(entry))
        elif isinstance(entry, Allocate) and entry.block.place.phase == "forward":
            total = 0
    return most
