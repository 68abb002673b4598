"""What compiling would gain, estimated from the tape of an eager step."""

from collections.abc import Iterator

from perfrecipes._costs.timing.shapes import Transfer
from perfrecipes._report.findings import Finding
from perfrecipes._report.units import counted, elapsed
from perfrecipes._step.tape import (
    COMPILED,
    COMPILED_NOTHING,
    GRAPH_BREAKS,
    MAIN_STREAM,
    Allocate,
    Block,
    Call,
    Collective,
    Entry,
    HostWork,
    Tape,
)
from perfrecipes._step.timeline import Timeline
from perfrecipes.plan import _codes as codes

_FUSIBLE = ("elementwise", "reduction", "copy")
_NOTABLE = 0.15
_NOTHING = {  # by whether Dynamo met a graph break
    True: "The step asks for torch.compile, and a graph break leaves all of it eager. "
    "trace.check_compile names the line.",
    False: (
        "The step asks for torch.compile, and Inductor gets no graph. With module.compile(), "
        "Dynamo skips the modules that are built into torch.nn: use torch.compile(module), or a "
        "subclass with its own forward."
    ),
}


def not_compiled(tape: Tape, timeline: Timeline) -> Iterator[Finding]:
    """A fused chain is taken to last as long as its slowest kernel, which sets its traffic."""
    chains = [chain for chain in _chains(tape.steps[-1]) if chain[1:]]
    times = [[timeline.kernels[call] for call in chain] for chain in chains]
    gain = sum(sum(each) - max(each) for each in times)
    # Shorter kernels are no gain to a GPU that waits for something else.
    is_busy = sum(timeline.kernels.values()) > 0.8 * timeline.seconds
    if COMPILED_NOTHING in tape.notes:
        yield codes.NOT_COMPILED(_NOTHING[GRAPH_BREAKS in tape.notes], gain * 1e6)
    elif COMPILED not in tape.notes and is_busy and gain >= _NOTABLE * timeline.seconds:
        yield codes.NOT_COMPILED(
            f"{counted(sum(map(len, chains)), 'kernel')} run in chains that only pass tensors "
            f"through memory, for {elapsed(sum(map(sum, times)))}. torch.compile fuses such "
            f"chains, and would save roughly {gain / timeline.seconds:.0%} of the step. "
            "Compile the model or its layers, and forecast again for a closer figure.",
            gain * 1e6,
        )


def _chains(step: list[Entry]) -> list[list[Call]]:
    """Kernels that feed each other, with no product, collective or wait in between."""
    chains: list[list[Call]] = []
    made_by: dict[Block, list[Call]] = {}
    new: list[Block] = []
    for entry in step:
        if isinstance(entry, Allocate):
            new.append(entry.block)
        elif isinstance(entry, Call) and entry.kernel and _is_fusible(entry):
            feeding = [made_by[block] for block in entry.reads if block in made_by]
            if not feeding:
                chains.append([])
            (chain := max(feeding, key=len) if feeding else chains[-1]).append(entry)
            made_by |= dict.fromkeys(new, chain)
            new = []
        elif _divides(entry):
            made_by, new = {}, []
    return chains


def _is_fusible(call: Call) -> bool:
    assert call.kernel
    is_a_pass = call.kernel.kind in _FUSIBLE and not isinstance(call.kernel.shape, Transfer)
    return is_a_pass and call.place.phase != "optimizer" and call.stream == MAIN_STREAM


def _divides(entry: Entry) -> bool:
    if isinstance(entry, Call):
        return entry.kernel is not None and entry.stream == MAIN_STREAM
    return isinstance(entry, Collective) or (isinstance(entry, HostWork) and entry.synchronizes)
