"""Time that a step spends for no need: on slow arithmetic, or on saving memory that it has."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from perfrecipes._costs.operators import COMPUTE_KINDS
from perfrecipes._costs.timing import kernel_times
from perfrecipes._costs.timing.machine import Machine
from perfrecipes._costs.timing.work import uses_tensor_cores
from perfrecipes._report.findings import Finding
from perfrecipes._report.units import elapsed, size
from perfrecipes._step.memory import change
from perfrecipes._step.tape import Allocate, Call, Entry
from perfrecipes._step.timeline import Timeline
from perfrecipes.plan import _codes as codes

_NOTABLE = 0.1  # of the step
_ROOM = 0.9  # of the GPU; the rest is for the allocator's gaps


def no_tensor_cores(step: list[Entry], timeline: Timeline, machine: Machine) -> Iterator[Finding]:
    gpu = machine.gpu
    narrow = "bfloat16" if uses_tensor_cores("bfloat16", gpu) else "float16"
    seconds, faster = defaultdict[str, float](float), dict[Entry, Entry]()
    for call, own in timeline.kernels.items():
        kernel = call.kernel
        if not kernel or kernel.kind not in COMPUTE_KINDS or uses_tensor_cores(kernel.dtype, gpu):
            continue
        if kernel.dtype in ("float32", "tf32", "bfloat16"):
            nbytes = kernel.nbytes // (1 if kernel.dtype == "bfloat16" else 2)
            ideal = kernel_times.seconds(replace(kernel, dtype=narrow, nbytes=nbytes), machine)
            faster[call] = replace(call, gpu_ns=1e9 * min(ideal, own))
            seconds[kernel.dtype] += own
    if (total := sum(seconds.values())) < _NOTABLE * timeline.seconds:
        return
    gain = _gain(step, [faster.get(entry, entry) for entry in step])
    if gain < _NOTABLE * timeline.seconds:
        return
    slow = "bfloat16" if 2 * seconds["bfloat16"] > total else "float32"
    cure = f"Run the forward pass under torch.autocast in {narrow}"
    if narrow == "float16":
        cure += ", with a GradScaler if you train"
    yield codes.NO_TENSOR_CORES(
        f"Products take {elapsed(total)} in {slow}, which does not run on the "
        f"{gpu.name}'s tensor cores. In {narrow} they would save roughly "
        f"{gain / timeline.seconds:.0%} of the step. {cure}. Then forecast again, and check your "
        "model's accuracy.",
        gain * 1e6,
    )


def needless_checkpointing(
    step: list[Entry], timeline: Timeline, reserved: int, usable: int
) -> Iterator[Finding]:
    """Without it, a step can hold no more than it does now and all that it recomputes."""
    kept = [e for e in step if not (isinstance(e, Call) and e.place.phase == "recompute")]
    if len(kept) == len(step) or (most := reserved + _recomputed_bytes(step)) > _ROOM * usable:
        return
    if (gain := _gain(step, kept)) >= _NOTABLE * timeline.seconds:
        yield codes.NEEDLESS_CHECKPOINTING(
            f"Checkpointing runs layers again, for roughly {gain / timeline.seconds:.0%} of the "
            f"step. Without it the step would need at most about {size(most)}, and the GPU has "
            f"{size(usable)}. Turn it off, and forecast again.",
            gain * 1e6,
        )


def _gain(step: list[Entry], edited: list[Entry]) -> float:
    """By the clocks, since a shorter kernel is no gain to a GPU that then waits."""
    return Timeline.of(step).seconds - Timeline.of(edited).seconds


def _recomputed_bytes(step: list[Entry]) -> int:
    """In the microbatch that recomputes most."""
    most = total = 0
    for entry in step:
        if isinstance(entry, Allocate) and entry.block.place.phase == "recompute":
            most = max(most, total := total + change(entry))
        elif isinstance(entry, Allocate) and entry.block.place.phase == "forward":
            total = 0
    return most
