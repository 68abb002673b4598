"""Products whose rows do not start on the 16-byte boundaries that fast kernels need."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from perfrecipes._costs import gpus, operators
from perfrecipes._costs.tensors import Tensor, tensors_in
from perfrecipes._report.findings import Finding
from perfrecipes._report.units import counted, shape
from perfrecipes._step.intervals import Array, distinct, durations
from perfrecipes.trace._advice import codes
from perfrecipes.trace._advice.cause import NOTICEABLE, Cause, share
from perfrecipes.trace._analysis.attribution import Work
from perfrecipes.trace._analysis.edits import Edit, Fix
from perfrecipes.trace._analysis.sites import Sites
from perfrecipes.trace._data.inputs import arguments
from perfrecipes.trace._data.names import short_name
from perfrecipes.trace._data.nesting import NONE, at

_ALIGNMENT_BYTES = 16
_ALIGNED_SHARE = 0.5  # of a product's time: an assumption
_LARGE_NS = 20_000  # below this at the roof, a product is slow for other reasons too
# CUTLASS names a tensor-core kernel for the elements that it loads at once.
_NARROW = re.compile(r"(tensorop|wmma)\w*(_align[12](?!\d)|f16\w*_align4(?!\d))")


def misaligned(work: Work, sites: Sites) -> Iterator[Cause]:
    products = work.of_kind("matmul")
    by_name = products & work.scope.columns.named(work.events, _NARROW.search)
    chosen = by_name | _slow_and_odd(work, products)
    finding = partial(_finding, work, sites, chosen, by_name)
    fix = partial(Fix, "aligned products", Edit(shares=np.where(chosen, _ALIGNED_SHARE, 1)))
    yield Cause(int(work.ns[chosen].sum()), NOTICEABLE * work.scope.total_ns, finding, fix)


def _operands(work: Work, row: int) -> list[Tensor]:
    if row == NONE:
        return []
    columns = work.scope.columns
    tensors = tensors_in(arguments(columns.inputs[columns.operators["inputs"][row]]))
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1 and tensor.dtype]
    adds = "add" in columns.name_of(columns.operators[row])
    return matrices[-2:] if adds else matrices[:2]


def _odd_lengths(operands: list[Tensor]) -> list[int]:
    """Of the rows of both operands, as they lie in memory, and of the result."""
    if len(operands) < 2:
        return []
    lengths = [t.shape[-2 if t.strides[-2:-1] == (1,) != t.strides[-1:] else -1] for t in operands]
    multiple = _ALIGNMENT_BYTES // operands[0].itemsize
    return [n for n in dict.fromkeys([*lengths, operands[1].shape[-1]]) if n % multiple and n > 1]


def _slow_and_odd(work: Work, products: Array) -> Array:
    columns, gpu = work.scope.columns, work.scope.recording._gpu
    chosen = np.zeros(len(products), bool)
    if not gpu or not gpu.capability:
        return chosen
    inputs = np.where(products, at(columns.operators["inputs"], work.operator), NONE)
    for each, first in zip(*np.unique(inputs, return_index=True), strict=True):
        row = NONE if each == NONE else int(work.operator[first])
        if not _odd_lengths(operands := _operands(work, row)) or operands[0].itemsize > 2:
            continue
        name = columns.name_of(columns.operators[row])
        if cost := operators.cost(name, arguments(columns.inputs[each])):
            roof_ns = 1e9 * max(
                cost.flops / gpus.peak_flops(gpu, cost.dtype), cost.nbytes / gpu.bandwidth
            )
            alike = inputs == each
            mean_ns = durations(work.events[alike]).sum() / len(distinct(work.operator[alike]))
            chosen |= alike & (roof_ns >= _LARGE_NS and mean_ns > 2 * roof_ns)
    return chosen


def _finding(work: Work, sites: Sites, chosen: Array, by_name: Array) -> Finding:
    ns, worst = int(work.ns[chosen].sum()), int(np.argmax(work.ns * chosen))
    operands = _operands(work, int(work.operator[worst]))
    if by_name[worst]:
        kernel = short_name(work.scope.columns.name_of(work.events[worst]), 100)
        evidence = f"The longest ran {kernel}, which loads under 16 bytes at once."
    else:
        evidence = (
            "The longest ran at under half the speed that the GPU's peak FLOP/s and bandwidth "
            "allow."
        )
    if lengths := _odd_lengths(operands):
        multiple = _ALIGNMENT_BYTES // operands[0].itemsize
        padding = " and ".join(f"{n:,} to {n + -n % multiple:,}" for n in lengths)
        remedy = (
            f"It multiplies {shape(operands[0].shape)} by {shape(operands[1].shape)}: "
            f"pad {padding}, a multiple of {multiple}."
        )
        if len(operands[0].shape) > 2:
            remedy += (
                " If that is attention's sequence length, mask the padding, or use fused attention."
            )
    else:
        remedy = "Make each dimension, and the offset of each slice, a multiple of 16 bytes."
    message = (
        f"{counted(int(chosen.sum()), 'product')} with misaligned operands took "
        f"{share(work.scope, ns)}. {evidence} {remedy}"
    )
    source, module = sites.costliest(chosen, work.ns)
    return codes.MISALIGNED_MATMUL(message, ns / 1000, source=source, module=module)
