"""Compare a model's output with and without FP8."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from perfrecipes.fp8._audit.batches import Batch
from perfrecipes.fp8._audit.report import OutputError
from perfrecipes.fp8._audit.sums import count, decibels, power


def real_logits(batch: Batch, output: object) -> Tensor:
    """A matrix with no row for padding. Where its columns are the positions, they are masked."""
    logits = logits_of(output)
    matrix = logits.reshape(-1, logits.shape[-1])
    if (rows := batch.real_rows(logits)) is not None:
        return matrix[rows]
    if (columns := batch.real_columns(logits)) is not None:
        return matrix.masked_fill(~columns, -math.inf)[columns.any(-1)]
    return matrix


def logits_of(output: object) -> Tensor:
    found = _first_tensor(output)
    if found is None:
        raise TypeError(
            f"the model's output, a {type(output).__name__}, holds no floating-point tensor "
            "to compare; return its logits, not a loss or a prediction"
        )
    return found


def _first_tensor(output: object) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.is_floating_point() and output.ndim else None
    if isinstance(output, Mapping):
        parts = [output.get("logits"), *output.values()]
    else:
        parts = [output.logits] if hasattr(output, "logits") else []
        parts += output if isinstance(output, tuple | list) else []
    return next((found for part in parts if (found := _first_tensor(part)) is not None), None)


@dataclass
class Comparison:
    """Sums over all the batches."""

    kl: float = 0.0
    signal: float = 0.0
    noise: float = 0.0
    same: int = 0
    positions: int = 0

    def add(self, original: Tensor, changed: Tensor) -> None:
        if original.shape != changed.shape:
            raise ValueError(
                f"FP8 changed the output's shape from {tuple(original.shape)} to "
                f"{tuple(changed.shape)}; audit the part of the model that gives the logits"
            )
        for a, b in _pieces(original, changed):
            allowed = (
                a > torch.finfo(original.dtype).min
            )  # a masked logit is this or minus infinity
            log_p, log_q = a.log_softmax(-1), b.log_softmax(-1)
            self.kl += float((log_p.exp() * (log_p - log_q)).where(allowed, 0).sum())
            self.signal += power(a.where(allowed, 0))
            self.noise += power((a - b).where(allowed, 0))
            self.same += count(a.argmax(-1) == b.argmax(-1))
        self.positions += len(original)

    def error(self) -> OutputError:
        kl = math.inf if math.isnan(self.kl) else max(self.kl, 0.0) / self.positions
        return OutputError(kl, self.same / self.positions, decibels(self.signal, self.noise))


def _pieces(original: Tensor, changed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Float64 copies of a language model's logits are large."""
    rows = max(2**20 // original.shape[-1], 1)
    for a, b in zip(original.split(rows), changed.split(rows), strict=True):
        yield a.cpu().double(), b.cpu().double()
