"""Collectives that no computing hides."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from perfrecipes._report.findings import Finding
from perfrecipes._report.units import counted, duration
from perfrecipes._step.codes import EXPOSED_SHARE
from perfrecipes._step.intervals import Array, Intervals, among, busy
from perfrecipes.trace._advice import codes
from perfrecipes.trace._advice.cause import Cause, share
from perfrecipes.trace._analysis.attribution import Work
from perfrecipes.trace._analysis.edits import Edit, Fix
from perfrecipes.trace._analysis.sites import Sites
from perfrecipes.trace._data.columns import KERNEL
from perfrecipes.trace._data.nesting import at

_KINDS_NAMED = 3


def exposed(work: Work, sites: Sites, alone: bool) -> Iterator[Cause]:
    ns = int(work.ns[work.of_kind("communication")].sum())
    finding = partial(_finding, work, sites, ns, alone)
    fix = partial(Fix, "overlapped communication", Edit(overlapped=True))
    yield Cause(ns, EXPOSED_SHARE * work.scope.total_ns, finding, fix)


def _finding(work: Work, sites: Sites, ns: int, alone: bool) -> Finding:
    scope, communicates = work.scope, work.of_kind("communication")
    kinds = scope.columns.collective[scope.rows]
    times = Counter({kind: int(work.ns[kinds == kind].sum()) for kind in sorted(set(kinds) - {""})})
    listed = ", ".join(
        f"{duration(time)} in {counted(int((kinds == kind).sum()), f'{kind} call')}"
        for kind, time in times.most_common(_KINDS_NAMED)
        if time
    )
    worst = times.most_common(1)[0][0]
    message = (
        f"For {share(scope, ns)} a collective ran and no other kernel did: {listed}. Another "
        f"{duration(busy(work.events[communicates]) - ns)} of communication overlapped with "
        f"computing. {_remedy(work, worst, kinds == worst)} A collective also waits for its "
        "slowest rank"
    )
    alone_only = ", which one rank's trace cannot show: read all the ranks' traces together."
    message += alone_only if alone else ", so cure any straggler first."
    source, module = sites.costliest(kinds == worst, work.ns)
    return codes.EXPOSED_COMMUNICATION(message, ns / 1000, source=source, module=module)


def _remedy(work: Work, kind: str, chosen: Array) -> str:
    columns, events = work.scope.columns, work.events
    launched = at(columns.calls["start"], events["launch"])

    def mostly(those: Array) -> bool:
        return bool(2 * work.ns[chosen & those].sum() > work.ns[chosen].sum())

    def inside(*prefixes: str) -> Array:
        named = columns.named(columns.operators, lambda name: name.startswith(prefixes))
        return Intervals.of(columns.operators[named]).holds(launched)

    computes = (events["kind"] == KERNEL) & ~work.of_kind("communication")
    is_ddp = columns.named(columns.operators, lambda name: "DistributedDataParallel" in name).any()
    if kind == "broadcast" and is_ddp:
        return (
            "DDP broadcasts the buffers before each forward pass: pass broadcast_buffers=False if "
            "the ranks need not share them."
        )
    if mostly(inside("FSDP::", "FullyShardedDataParallel")):
        return (
            "These collectives are FSDP's: shard each block by itself, prefetch the next, reduce "
            "in bfloat16, or give each rank a larger batch."
        )
    if kind == "all_reduce" and is_ddp and mostly(inside("autograd::engine")):
        return (
            "These collectives carry DDP's gradients: give each rank a larger batch, accumulate "
            "under no_sync(), or, if they are in float32, compress them with bf16_compress_hook."
        )
    if kind in ("all_to_all", "send_recv", "send", "recv"):
        return (
            "Start the collectives earlier, and compute on another batch or part of the batch "
            "meanwhile."
        )
    if mostly(among(events["stream"], events["stream"][computes])):
        return (
            "These collectives run on the compute stream, as in tensor parallelism, so nothing "
            "can overlap with them. Use fewer ranks in their group, or kernels that fuse the "
            "collective with its neighbour."
        )
    return (
        "Start the collectives earlier with async_op=True, and wait only where the result is "
        "needed."
    )
