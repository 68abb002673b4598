"""A snapshot's findings, the main one first."""

from perfrecipes._costs import gpus
from perfrecipes._costs.timing.machine import bind
from perfrecipes._report.findings import Finding
from perfrecipes._report.groups import UNKNOWN
from perfrecipes._report.units import counted, size
from perfrecipes.memory._advice import codes
from perfrecipes.memory._advice.shortage import NOTABLE, judge
from perfrecipes.memory._advice.unused import Unused
from perfrecipes.memory._analysis.growth import Growth
from perfrecipes.memory._analysis.owners import Owners
from perfrecipes.memory._analysis.replaying import Question, ask
from perfrecipes.memory._data.history import History
from perfrecipes.memory._data.messages import Card

_FULL = 0.95  # of the card, in a snapshot that has no history to show a failure
_STATE = "Shard the model with FSDP2, or train adapters on frozen weights"
_CURES = {
    "activations": "Use a smaller batch or checkpoint the layers. For inference, use no_grad",
    "temporaries": "Use a smaller batch, or compute the largest temporaries in chunks",
    "backward pass": "Use a smaller batch, or shard the gradients with FSDP2",
    "optimizer state": "Shard the optimizer state with FSDP2, or use an 8-bit optimizer",
    "parameters": "Load the parameters in fewer bits, or shard them with FSDP2",
    "gradients": _STATE,
    "communication": "Shard layer by layer, so that less is gathered at once",
}
_ANY_CURE = "Use a smaller batch or model, or free what is no longer needed"


def findings(
    history: History,
    owners: Owners,
    step_ends: list[int],
    growth: Growth | None,
    capacity: int | None,
    total: int | None,
) -> list[Finding]:
    unused, failure = Unused(history, capacity, step_ends), history.failure
    leaks = [_growing(growth, history, capacity)] if growth and growth.is_notable else []
    if capacity and len(history) <= 1 and history.requested[-1] >= _FULL * capacity:
        state = f"Tensors take {size(history.requested[-1])} of {size(capacity)}."
        return [codes.FULL(f"{state} {_owners(owners, len(history))}", int(history.requested[-1]))]
    if not failure or not (shortage := history.shortage()):
        return [*leaks, *filter(None, [unused.without_a_failure()])]
    is_known = history.is_complete
    needed = history.requested.max() if is_known else shortage.allocated + shortage.asked

    def when_full() -> str:
        if not is_known:
            return _owners(owners, failure.moment)
        whole = f"The peak would be {size(needed)}."
        return f"{whole} {_owners(owners, history.peak)}{_card(history, step_ends)}"

    source, card = failure.stack.line, Card(total)
    found = judge(shortage, card, source, unused.at_the_failure, when_full, int(needed))
    is_main = growth and growth.held >= NOTABLE * shortage.reserved
    return [*leaks, *found] if is_main else [*found, *leaks]


def _owners(owners: Owners, moment: int) -> str:
    causes, lines = (owners.at(moment, key)[0] for key in ("cause", "line"))
    if not causes:
        return f"{_ANY_CURE}."
    (cause, nbytes), (line, its_bytes) = causes.most_common(1)[0], lines.most_common(1)[0]
    said = f"The largest part is {cause}, {size(nbytes)}. " if cause in _CURES else ""
    said += (
        "" if line.startswith("(") else f"The line that holds most is {line}, {size(its_bytes)}. "
    )
    return f"{said}{_CURES.get(cause, _ANY_CURE)}."


def _card(history: History, step_ends: list[int]) -> str:
    """The smallest on which the whole history fits."""
    cards = sorted(gpus.table().values(), key=lambda gpu: (gpu.memory_gb, -gpu.half_flops))
    usable = {bind(gpu).usable_bytes(False): gpu.name for gpu in reversed(cards)}
    for capacity in sorted(each for each in usable if each >= history.requested.max())[:3]:
        if ask(history, Question(history.settings, capacity), step_ends, False).replayed.fits:
            return f" Replayed with no change, the same allocations fit on the {usable[capacity]}."
    return ""


def _growing(growth: Growth, history: History, capacity: int | None) -> Finding:
    line, rate = growth.lines.most_common(1)[0][0], growth.rate
    unit = growth.unit
    if history.failure:
        when = f"By the last whole {unit}, the total had reached {size(growth.held)}"
    elif capacity:
        left = max(capacity - int(history.requested.max()), 0) // rate
        when = f"At that rate the GPU is full after about {counted(left, 'more step')}"
    else:
        when = (
            "The snapshot does not say how large the GPU is. At that rate every 10 GiB of room "
            f"would last for {counted(10 * 2**30 // rate, 'step')}"
        )
    through = f", through {growth.caller}" if growth.caller not in (None, line) else ""
    if not growth.piles_up:
        cure = (
            "The same tensors are larger each time, as with torch.cat or ever longer inputs. Give "
            "them a limit, or keep them on the host."
        )
    elif len(growth.lines) > 2:
        cure = (
            f"The growth comes from {len(growth.lines)} lines{through}, as when a kept loss or "
            "output holds its whole graph. Keep only the result of .item() or .detach().cpu(), or "
            "use no_grad for that pass."
        )
    else:
        cure = (
            f"Something holds on to the tensors that this line makes{through}. Keep only the "
            "result of .item() or .detach().cpu() instead."
        )
    each = "step" if unit == "step" else "pass of the last loop"
    message = f"Each {each} leaves {size(rate)} more on the GPU. {when}. {cure}"
    return codes.GROWING(message, rate, source=None if line == UNKNOWN or line[0] == "(" else line)
