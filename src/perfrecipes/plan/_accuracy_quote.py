"""Say how far forecasts were from published runs that are like this one."""

from collections import defaultdict
from collections.abc import Iterator

from perfrecipes._costs.operators import COMPUTE_KINDS
from perfrecipes._costs.timing.shapes import Transfer
from perfrecipes._report.units import counted
from perfrecipes._step.tape import COMPILED, Tape
from perfrecipes._step.timeline import Timeline
from perfrecipes.plan._accuracy import SEEN, Pair, Row, figures, memory_of, spread

_PRECISIONS = {"float16": "16-bit", "bfloat16": "16-bit", "tf32": "TF32"}
_NOTABLE = 0.1  # of a step's time


def kind_of_work(tape: Tape, timeline: Timeline) -> str:
    """Such as "16-bit training with convolutions"."""
    by_dtype: dict[str, float] = defaultdict(float)
    computing = 0.0
    for call, seconds in timeline.kernels.items():
        if (kernel := call.kernel) and kernel.kind in COMPUTE_KINDS:
            by_dtype[_PRECISIONS.get(kernel.dtype, kernel.dtype)] += kernel.flops
            computing += seconds
    if not by_dtype or computing < _NOTABLE * sum(timeline.kernels.values()):
        return "work with few matrix products"
    trains = any(call.place.phase == "backward" for call in timeline.kernels)
    what = f"{max(by_dtype, key=by_dtype.__getitem__)} {'training' if trains else 'inference'}"
    return " ".join([what, *_traits(tape, timeline)])


def _traits(tape: Tape, timeline: Timeline) -> Iterator[str]:
    shares: dict[str, float] = defaultdict(float)
    for call, seconds in timeline.kernels.items():
        if kernel := call.kernel:
            name = "transfer" if isinstance(kernel.shape, Transfer) else kernel.kind
            shares[name] += seconds / timeline.seconds
    calls = [call.place.operator for call in timeline.kernels]
    if shares["convolution"] > _NOTABLE:
        yield "with convolutions"
    if any(name.startswith("bitsandbytes::") and "4bit" in name for name in calls):
        yield "with 4-bit weights"
    if shares["transfer"] > _NOTABLE:
        yield "with offloading"
    if COMPILED in tape.notes:
        yield "under torch.compile"
    if tape.world_size > 1:
        yield "on several GPUs"
    if sum(timeline.shares.values()) < (1 - 2 * _NOTABLE) * timeline.seconds:
        yield "that waits for the host"


def quote(tape: Tape, timeline: Timeline, gpu: str) -> str:
    work = kind_of_work(tape, timeline)
    alike = [row for row in figures().runs if row.work == work and row.seconds]
    if same := [row for row in alike if row.gpu == gpu]:
        runs = counted(len(same), "published run")
        return f"Our error on {runs} of {work} ({gpu}) is {_errors(same)}"
    none = f"We have compared no published run of {work}"
    if not alike:
        return f"{none}, so the error of this forecast is not known."
    runs = counted(len(alike), "such run")
    return f"{none} on the {gpu}. On {runs} with other GPUs, our error is {_errors(alike)}"


def _errors(rows: list[Row]) -> str:
    _, median, worst = spread(row.seconds for row in rows)
    said = f"{worst:.0%} in time."
    if len(rows) > 1:
        said = f"a median of {median:.0%} in time, and at most {worst:.0%}."
    count, _, worst = spread(map(memory_of, rows))
    if not count:
        return said
    bound = "at most " if count > 1 else ""
    return f"{said} In memory it is {bound}{worst:.0%}, on {counted(count, 'run')}."


def _layouts(across_nodes: bool) -> list[Row]:
    return [row for row in figures().layouts if (row.gpus > 8) == across_nodes and row.work != SEEN]


def error_of_layouts() -> float:
    """On one node. What the network may change is tried apart."""
    return spread(row.seconds for row in _layouts(False))[1] or 0


def of_layouts(across_nodes: bool) -> str:
    by_source = defaultdict[str, list[Pair | None]](list)
    for row in _layouts(across_nodes):
        by_source[row.source].append(row.seconds)
    spreads = {source: spread(pairs) for source, pairs in by_source.items()}
    medians = (f"{median:.0%} ({source}, {n} runs)" for source, (n, median, _) in spreads.items())
    return (
        f"On published runs on {'several nodes' if across_nodes else 'one node'}, our median error "
        f"in time is {' and '.join(medians)}. The worst is "
        f"{max(worst or 0 for _, _, worst in spreads.values()):.0%}."
    )
