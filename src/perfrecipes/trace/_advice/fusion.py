"""Kernels that go through memory where one fused kernel would not."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from perfrecipes._costs.tensors import tensors_in
from perfrecipes._report.findings import Finding
from perfrecipes._report.units import counted, duration, shape
from perfrecipes._step.intervals import Array, Intervals, among, durations
from perfrecipes.trace._advice import codes
from perfrecipes.trace._advice.cause import NOTICEABLE, Cause, share
from perfrecipes.trace._analysis.attribution import Work
from perfrecipes.trace._analysis.breakdown import names_by
from perfrecipes.trace._analysis.edits import Edit, Fix
from perfrecipes.trace._analysis.sites import Sites
from perfrecipes.trace._data.columns import KERNEL
from perfrecipes.trace._data.inputs import arguments
from perfrecipes.trace._data.nesting import NONE, at

ELEMENTWISE_SHARE = 0.1
_PLACES_NAMED = 3
_MOST_BETWEEN = 12  # scaling, masks, casts and dropout between a product and a softmax
_SOFTMAX = re.compile(r"^(?!.*(log_?softmax|backward|topk)).*softmax", re.IGNORECASE)
_GENERIC = re.compile(r"elementwise_kernel|reduce_kernel|CatArray|multi_tensor_apply|dropout")
_FUSED = re.compile(r"Fused|AdamFunctor|^triton_")
_BATCHED = ("aten::bmm", "aten::baddbmm")


def unfused(work: Work, sites: Sites) -> Iterator[Cause]:
    total = work.scope.total_ns
    # Kernels follow one another within a stream.
    order = np.argsort(work.events["stream"], kind="stable")
    order = order[(work.events["kind"][order] == KERNEL) & ~work.of_kind("communication")[order]]
    attention, softmaxes = _attention(work, sites, order)
    finding = partial(_attention_finding, work, sites, attention, softmaxes)
    products = Edit(shares=np.where(attention & ~work.of_kind("matmul"), 0.0, 1.0))
    fix = partial(Fix, "fused attention", products)
    yield Cause(int(work.ns[attention].sum()), NOTICEABLE * total, finding, fix)
    runs = _runs(work, order, attention)
    finding = partial(_elementwise_finding, work, sites, runs != NONE)
    ns = int(work.ns[runs != NONE].sum())
    yield Cause(ns, ELEMENTWISE_SHARE * total, finding, partial(_fused, work, runs))


def _fused(work: Work, runs: Array) -> Fix:
    """A run becomes one kernel, as long as its slowest, which sets its traffic. A long run is
    seldom one chain, so it keeps at least a quarter of its time."""
    rows, ns = np.flatnonzero(runs != NONE), np.maximum(durations(work.events), 1)
    rows = rows[np.lexsort((-ns[rows], runs[rows]))]
    firsts = np.flatnonzero(np.diff(runs[rows], prepend=NONE))
    shares, slowest = np.where(runs == NONE, 1.0, 0.0), rows[firsts]
    shares[slowest] = np.maximum(np.add.reduceat(ns[rows], firsts) / 4 / ns[slowest], 1)
    return Fix("fused kernels", Edit(shares=shares))


def _attention(work: Work, sites: Sites, order: Array) -> tuple[Array, Array]:
    """Which events belong to a product, a softmax and a product, and which are the softmaxes."""
    columns = work.scope.columns
    operator = at(columns.named(columns.operators, _BATCHED.__contains__), work.operator, True)
    has_no_operator = columns.in_graph[work.scope.rows] | (work.operator == NONE)
    is_product = (work.of_kind("matmul") & (operator | has_no_operator))[order]
    is_softmax = columns.named(work.events, _SOFTMAX.match)
    is_softmax &= work.of_kind("reduction")
    # Anything else, such as a router's top-k, breaks the pattern.
    passes = work.of_kind("elementwise", "reduction", "copy") & ~columns.named(
        work.events, lambda n: "topk" in n.lower()
    )
    stops = np.flatnonzero(~passes[order])
    middles = np.flatnonzero(is_softmax[order])
    after = np.searchsorted(stops, middles)
    inside = (after > 0) & (after < len(stops))
    middles, firsts, lasts = middles[inside], stops[after[inside] - 1], stops[after[inside]]
    fits = is_product[firsts] & is_product[lasts] & (lasts - firsts <= 2 * _MOST_BETWEEN)
    chosen, softmaxes = np.zeros(len(work.ns), bool), np.zeros(len(work.ns), bool)
    chosen[order] = Intervals(firsts[fits], lasts[fits] + 1).holds(np.arange(len(order)))
    softmaxes[order[middles[fits]]] = True
    if chosen.any():  # the backward pass of the same operators
        operators = work.operator[chosen & (work.operator != NONE)]
        forward = Intervals.of(columns.operators[operators])
        made = columns.operators[sites.forward] if len(columns.operators) else work.events
        chosen |= (sites.forward != NONE) & (forward.within(made["start"], made["end"]) > 0)
    return chosen, softmaxes


def _attention_finding(work: Work, sites: Sites, chosen: Array, softmaxes: Array) -> Finding:
    columns, ns = work.scope.columns, int(work.ns[chosen].sum())
    largest = work.operator[np.argmax(work.ns * softmaxes)]
    inputs = columns.inputs[columns.operators["inputs"][largest]] if largest != NONE else None
    scores = next(tensors_in(arguments(inputs)), None) if inputs else None
    size = f", the largest over {shape(scores.shape[-2:])} scores" if scores else ""
    source, module = sites.costliest(softmaxes, work.ns)
    fell_back = columns.named(columns.operators, lambda name: name.endswith("attention_math")).any()
    if fell_back:
        remedy = (
            "scaled_dot_product_attention fell back to its math kernel: run it under "
            "torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) to be told why."
        )
    else:
        remedy = "Call F.scaled_dot_product_attention, which never stores the scores."
        if source and "transformers/" in source:
            remedy += ' If this model supports it, load it with attn_implementation="sdpa".'
    message = (
        "Attention runs unfused, as a matrix product, a softmax and another product, and takes "
        f"{share(work.scope, ns)}. Of that, {duration(work.ns[softmaxes].sum())} is in "
        f"{counted(int(softmaxes.sum()), 'softmax', 'softmaxes')}{size}. {remedy}"
    )
    return codes.UNFUSED_ATTENTION(message, ns / 1000, source=source, module=module)


def _runs(work: Work, order: Array, taken: Array) -> Array:
    """For each of torch's own memory-bound kernels that is next to another, its run's number."""
    columns, events = work.scope.columns, work.events
    fusable = work.of_kind("elementwise", "reduction", "copy") & ~taken
    is_aten = columns.named(columns.operators, lambda name: name.startswith("aten::"))
    by_aten = at(is_aten, work.operator, False) & work.of_kind("elementwise")
    fusable &= columns.named(events, _GENERIC.search) | by_aten
    fusable &= ~columns.named(events, _FUSED.search)
    on_lists = columns.named(events, lambda name: "multi_tensor_apply" in name)[order]
    fusable, streams, names = fusable[order], events["stream"][order], events["name"][order]
    joined = (
        fusable[1:] & fusable[:-1] & (streams[1:] == streams[:-1]) & (on_lists[1:] == on_lists[:-1])
    )
    # The kernels of one operator are as fused as torch can make them.
    operator = np.where(columns.in_graph[work.scope.rows], NONE, work.operator)[order]
    apart = np.where(
        operator[1:] == NONE,
        ~on_lists[1:] | (names[1:] != names[:-1]),
        operator[1:] != operator[:-1],
    )
    run = np.cumsum(np.append(True, ~joined))[: len(order)]
    found = np.full(len(work.ns), NONE)
    found[order] = np.where(among(run, run[1:][joined & apart]), run, NONE)
    return found


def _elementwise_finding(work: Work, sites: Sites, chosen: Array) -> Finding:
    columns, ns = work.scope.columns, int(work.ns[chosen].sum())
    names = sites.functions if any(sites.functions[chosen]) else names_by("operator", work)
    times: Counter[object] = Counter()
    for name, time in zip(names[chosen].tolist(), work.ns[chosen].tolist(), strict=True):
        times[name] += time
    del times[None]
    places = "; ".join(f"{duration(t)} in {name}" for name, t in times.most_common(_PLACES_NAMED))
    updating = Intervals.of(
        columns.operators[
            columns.named(columns.operators, lambda n: n.startswith("Optimizer.step"))
        ]
    ).holds(at(columns.calls["start"], work.events["launch"]))
    in_optimizer = int(work.ns[chosen & updating].sum())
    remedies = []
    if 10 * in_optimizer < 9 * ns:
        remedies.append("Fuse them with torch.compile, on those parts or on the whole model.")
    if 10 * in_optimizer > ns:
        remedies.append(
            f"The optimizer accounts for {duration(in_optimizer)}: build it with fused=True."
        )
    message = (
        f"{int(chosen.sum()):,} elementwise kernels and reductions ran one after another, for "
        f"{share(work.scope, ns)}. Each writes to memory what the next may read "
        f"back.{f' Where they take longest: {places}.' if places else ''} {' '.join(remedies)}"
    )
    source, module = sites.costliest(chosen, work.ns)
    return codes.UNFUSED_ELEMENTWISE(message, ns / 1000, source=source, module=module)
