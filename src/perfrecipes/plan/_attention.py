"""Find attention that fell back to torch's plain kernel, which holds every score."""

from collections.abc import Iterator

from perfrecipes._instrument.gpu_path.obstacles import Obstacle
from perfrecipes._report.findings import Finding
from perfrecipes._report.units import shape, size
from perfrecipes._step.memory import at_the_peak
from perfrecipes._step.tape import Allocate, Tape
from perfrecipes.plan import _codes as codes

_ONLY_THE_PLAIN_KERNEL_CALLS = "aten::_safe_softmax"
_NOTABLE = 0.1  # of the peak


def plain_attention(tape: Tape) -> Iterator[Finding]:
    if not (obstacles := [each for each in Obstacle if each.note in tape.notes]):
        return
    softmaxes = {
        (block.place.source, block.tensor.numel): (block.place, block.tensor)
        for entry in tape.entries
        if isinstance(entry, Allocate)
        and (block := entry.block).place.operator == _ONLY_THE_PLAIN_KERNEL_CALLS
        and block.tensor
    }
    peak = at_the_peak(tape.entries)
    held = [b for b in peak if b.tensor and (b.place.source, b.tensor.numel) in softmaxes]
    if not held or (nbytes := sum(b.nbytes for b in held)) < _NOTABLE * sum(b.nbytes for b in peak):
        return
    largest = max(held, key=lambda block: block.nbytes)
    assert largest.tensor
    place, scores = softmaxes[largest.place.source, largest.tensor.numel]
    yield codes.PLAIN_ATTENTION(
        " ".join(each.note for each in obstacles)
        + (
            f" The plain kernel holds {size(nbytes)} of scores at the peak, in tensors of "
            f"{shape(scores.shape)}, "
        )
        + f"where a fused kernel holds none. {' '.join(each.cure for each in obstacles)}",
        nbytes,
        source=place.source,
        module=place.module or None,
    )
