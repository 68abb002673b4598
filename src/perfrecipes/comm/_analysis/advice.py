"""Findings from a rank's collectives. Each one's cost is the bytes at stake."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from perfrecipes._report.findings import Finding, Findings, by_cost
from perfrecipes._report.label import Label
from perfrecipes._report.units import starred
from perfrecipes._step.collective import Event
from perfrecipes.comm import _codes
from perfrecipes.comm._names import axis_name, module_name

# At tens of GB/s, a message of this size spends less time on the wire than in starting.
TINY_BYTES = 64 * 1024
MANY_CALLS = 16


def findings(events: list[Event], label: Label) -> Findings:
    events = [event for event in events if event.group_size > 1]
    events = [event for event in events if event.origin != "pipeline_setup"]
    rules = (_implicit, _repeated_reductions, _logits, _in_optimizer, _tiny_messages, _all_to_all)
    found = [finding for rule in rules for finding in rule(events)]
    return by_cost(found, label)


def family(module: str | None) -> str:
    return starred(module_name(module))


def _grouped(events: Iterable[Event], key: Callable[[Event], Hashable]) -> list[list[Event]]:
    groups = defaultdict(list)
    for event in events:
        groups[key(event)].append(event)
    return list(groups.values())


def _calls(events: list[Event]) -> str:
    kinds = " and ".join(dict.fromkeys(event.kind for event in events))
    plural = "" if len(events) == 1 else "s"
    return f"{len(events):,} {kinds} call{plural} on {axis_name(events[0].mesh_dim)}"


def _modules(events: list[Event]) -> str:
    names = sorted({module_name(event.module) for event in events})
    if len(names) > 3:
        names = sorted({family(event.module) for event in events})
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _common_module(events: list[Event]) -> str | None:
    """The events' one module, or the one pattern of a stack's layers, or else their parent."""
    names = {event.module for event in events}
    if len(names) == 1 or None in names:
        return names.pop() if len(names) == 1 else None
    paths = [family(name).split(".") if name else [] for name in names]
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared)


def _bytes(events: list[Event]) -> int:
    return sum(event.nbytes for event in events)


def _implicit(events: list[Event]) -> Iterator[Finding]:
    implicit = (e for e in events if e.origin == "implicit" and e.phase != "optimizer")
    for group in _grouped(implicit, lambda e: (e.source, e.cause, e.mesh_dim)):
        first = group[0]
        remedy = (
            "The operator's input is a partial sum. Reduce it once with redistribute(), where it "
            "is smallest, and reuse the result."
            if first._from_partial
            else "Shard along a dimension that the operator does not need whole, or use a form of "
            "it that works on shards. If the collective is needed, say so with redistribute()."
        )
        several = len({event.module for event in group}) > 1
        where = f" in {_modules(group)}" if several else ""
        message = f"DTensor added {_calls(group)}{where} ({first.cause}). {remedy}"
        yield _codes.IMPLICIT_REDISTRIBUTE(
            message, _bytes(group), source=first.source, module=_common_module(group)
        )


def _repeated_reductions(events: list[Event]) -> Iterator[Finding]:
    """Reductions of gradients that autograd then adds: adding first would need only one."""
    reductions = (
        e for e in events if e._gradient_of and e.kind in ("all_reduce", "reduce_scatter")
    )
    # The same fault in every layer and step is one finding.
    faults: dict[Hashable, list[list[Event]]] = defaultdict(list)
    for group in _grouped(reductions, lambda e: (e._gradient_of, e.kind, e.ranks, e.nbytes)):
        if len({event._node for event in group}) == len(group) > 1:
            faults[tuple((family(e.module), e.source, e.mesh_dim) for e in group)].append(group)
    for repeats in faults.values():
        every = [event for group in repeats for event in group]
        message = (
            f"{_modules(every)} share an input, and each reduces its own part of that input's "
            f"gradient: {_calls(every)} where {len(repeats):,} would do. {_prepare(every)}"
        )
        avoidable = sum(_bytes(group[1:]) for group in repeats)
        yield _codes.REPEATED_REDUCTION(
            message, avoidable, source=repeats[0][-1].source, module=_common_module(every)
        )


def _prepare(events: list[Event]) -> str:
    cure = "Make the input a DTensor once, before they read it"
    styles = sorted({event._shared_input for event in events if event._shared_input})
    if not styles:
        return (
            f"{cure}, with DTensor.from_local. The input is made inside their parent module, so a "
            "parallelize_module plan cannot convert it."
        )
    parent, style = styles[0]
    name = family(parent) if len(styles) > 1 else parent
    return f'{cure}. Add to the plan: "{name}": {style}' if name else f"{cure}: apply {style}"


def _logits(events: list[Event]) -> Iterator[Finding]:
    trains = any(event.phase == "backward" for event in events)
    gathers = (e for e in events if trains and e._gathers_logits and e.phase == "forward")
    for group in _grouped(gathers, lambda e: (e.module, e.mesh_dim)):
        message = (
            f"Every rank gathers the logits of the whole vocabulary, in {_calls(group)}, and "
            "holds them. Keep them sharded: give the head ColwiseParallel(output_layouts="
            "Shard(-1), use_local_output=False), and run the loss and its backward() inside "
            "loss_parallel(). That sends three numbers a token."
        )
        yield _codes.GATHERED_LOGITS(
            message, _bytes(group), source=group[0].source, module=group[0].module
        )


def _in_optimizer(events: list[Event]) -> Iterator[Finding]:
    hidden = (e for e in events if e.phase == "optimizer" and e.origin == "implicit")
    for group in _grouped(hidden, lambda e: (e.source, e.mesh_dim)):
        message = (
            f"The optimizer step implicitly makes {_calls(group)}, for {_modules(group)}. These "
            "gradients are not placed like their parameters, so each use of one communicates "
            "again. After backward(), set p.grad = p.grad.redistribute(placements=p.placements) "
            "for each."
        )
        yield _codes.OPTIMIZER_COLLECTIVE(
            message, _bytes(group), source=group[0].source, module=_common_module(group)
        )


def _tiny_messages(events: list[Event]) -> Iterator[Finding]:
    tiny = (e for e in events if 0 < e.nbytes < TINY_BYTES)
    for group in _grouped(tiny, lambda e: e.mesh_dim):
        busiest = max(_grouped(group, lambda e: e.step), key=len)
        if len(busiest) >= MANY_CALLS:
            source = max(_grouped(busiest, lambda e: e.source), key=len)[0].source
            message = (
                f"One step has {_calls(busiest)} under {TINY_BYTES // 1024} KiB, so latency "
                "sets their cost. Send fewer, larger messages: flatten the tensors into one, "
                "shard larger units with FSDP, or raise the batch size."
            )
            yield _codes.TINY_MESSAGES(message, _bytes(busiest), source=source)


def _all_to_all(events: list[Event]) -> Iterator[Finding]:
    stand_ins = (e for e in events if e._stands_in_for_all_to_all)
    for group in _grouped(stand_ins, lambda e: (e.source, e.mesh_dim)):
        on_gpus = sum(event.nbytes // event.group_size for event in group)
        message = (
            f"A CPU mesh moved shards to another dimension with {_calls(group)}. NCCL would run "
            f"an all-to-all of {on_gpus:,} bytes in all: plan a GPU job with that figure."
        )
        yield _codes.ALL_TO_ALL_ON_NCCL(
            message, _bytes(group), source=group[0].source, module=_common_module(group)
        )
