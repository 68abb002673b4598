"""
Collectives and DTensor placements, in pictures
===============================================

A model that spans several devices runs as one process for each, called a
*rank*. The ranks exchange tensors through *collectives*: calls that all of
them make together. This page draws the four that matter most, counts what
they send, and shows how DTensor chooses among them.

It runs real ranks, and needs Linux or macOS but no GPU.
"""

# sphinx_gallery_order = 3
# sphinx_gallery_vary = "RANKS = 2"
# sphinx_gallery_vary = "RANKS = 3"
import logging

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch.distributed import tensor as dt

from perfrecipes import Label, Table, comm, style

RANKS = 4
style.use()
logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
measured = Label.measured(f"{RANKS} gloo ranks")

# %%
# Four collectives
# ----------------
# Rank 0 starts with 0, 1, 2, 3, rank 1 with 10, 11, 12, 13, and so on. Beside
# each value we send a tag, ``2**rank``. Tags are summed too, so a tag's bits
# show which ranks went into a sum. ``comm.run_ranks`` starts the processes,
# joins them with gloo, PyTorch's backend for CPUs, and calls the function in
# each.


def start(rank):
    return torch.tensor([[10 * rank + i, 2**rank] for i in range(RANKS)])


def four_collectives(rank):
    x = start(rank)
    mine = x[rank : rank + 1]
    gathered, swapped = torch.empty_like(x), torch.empty_like(x)
    summed, share = x.clone(), torch.empty_like(mine)
    dist.all_gather(list(gathered.split(1)), mine)
    dist.reduce_scatter(share, list(x.split(1)))
    dist.all_reduce(summed)  # in place
    dist.all_to_all_single(swapped, x)
    return (mine, gathered), (x, share), (x, summed), (x, swapped)


results = comm.run_ranks(four_collectives, world_size=RANKS)

# %%
# Each collective turns its top panel into its bottom one. A row is one rank.
# Each rank has a colour, and a value has a stripe for every rank in its tag.


def draw(ax, tensors, title):
    most = max(tag.bit_count() for x in tensors for tag in x[:, 1].tolist())
    for row, x in enumerate(tensors):
        for column, (value, tag) in enumerate(x.tolist(), row * (len(x) == 1)):
            colours = [f"C{r}" for r in range(RANKS) if tag >> r & 1]
            if len(colours) == most:  # a sum with fewer terms is left out
                lefts = column - 0.45 + 0.9 * torch.arange(most) / most
                ax.barh(row, 0.9 / most, 0.9, lefts, color=colours, alpha=0.45)
                ax.text(column, row, value, ha="center", va="center")
    ax.set(xlim=(-0.6, RANKS - 0.4), ylim=(RANKS - 0.4, -0.6), aspect=1)
    ax.set_title(title, loc="center", size=10)
    ax.axis("off")


fig, axes = plt.subplots(2, 4, figsize=(7.6, 4.1))
names = ["all-gather", "reduce-scatter", "all-reduce", "all-to-all"]
for i, name in enumerate(names):
    draw(axes[0, i], [result[i][0] for result in results], name)
    draw(axes[1, i], [result[i][1] for result in results], "↓")
style.stamp(fig, measured)

# %%
# - **All-gather** joins. Each rank brings one piece and leaves with them all.
# - **Reduce-scatter** sums each column, and gives each rank one of the sums.
# - **All-reduce** makes the same sums, and gives every rank all of them.
# - **All-to-all** transposes. Rank *i* sends its piece *j* to rank *j*.
#
# An all-reduce is two halves
# ---------------------------
# Put :math:`n` ranks in a ring, and cut a tensor of :math:`S` bytes into
# :math:`n` pieces. At each step, every rank passes one piece to the next. A
# piece takes :math:`n - 1` steps to collect its sum, which is a
# reduce-scatter. It takes :math:`n - 1` more to reach every rank, which is an
# all-gather. So each rank should send :math:`S(n-1)/n` bytes in each half.


def ring(rank):
    x, arrived = start(rank), torch.empty(2, dtype=torch.int64)
    frames = [x.clone()]
    with comm.record() as log:  # it counts the bytes
        for step in range(2 * (RANKS - 1)):
            out, into = (rank - step - 1) % RANKS, (rank - step - 2) % RANKS
            sending = dist.isend(x[out], dst=(rank + 1) % RANKS)
            dist.recv(arrived, src=(rank - 1) % RANKS)
            sending.wait()
            x[into] = x[into] + arrived if step < RANKS - 1 else arrived
            frames.append(x.clone())
    return frames, log.select(kind="send").nbytes


rings = comm.run_ranks(ring, world_size=RANKS)
for (frames, sent), result in zip(rings, results, strict=True):
    assert torch.equal(frames[-1], result[2][1])  # as from dist.all_reduce
    assert sent == 2 * start(0).nbytes * (RANKS - 1) // RANKS

fig, axes = plt.subplots(2, RANKS, figsize=(7.6, 4.2))
for half, row in enumerate(axes):
    for step, ax in enumerate(row, half * (RANKS - 1)):
        draw(ax, [frames[step] for frames, _ in rings], f"step {step}")
style.stamp(fig, measured)

# %%
# A panel shows only the sums that have the most terms so far. Along the top,
# each moves down one rank and gains a stripe. Along the bottom, the complete
# sums are copied round the ring.
#
# So each half sends under :math:`S` bytes from a rank, **however many ranks
# there are**. Only the number of steps keeps growing.
#
# Placements say who holds what
# -----------------------------
# A ``DTensor`` calls the collectives for you. It is one logical tensor spread
# over a *mesh* of ranks. Each rank holds an ordinary *local* tensor, and a
# *placement* says how those make up the whole:
#
# - ``Shard(0)``: each rank has some of the rows. ``Shard(1)`` cuts columns.
# - ``Replicate()``: each rank has a copy.
# - ``Partial()``: each rank has the full shape, but only one term of a sum.

PLACEMENTS = [dt.Shard(0), dt.Shard(1), dt.Replicate(), dt.Partial()]
whole = torch.arange(1, RANKS**2 + 1).view(RANKS, RANKS)
fig, axes = plt.subplots(4, RANKS, figsize=(7.2, 7.2))
for rank, own in enumerate(torch.eye(RANKS, dtype=torch.int64)):
    terms = (whole + rank) // RANKS  # over the ranks, these add up to whole
    held = [(whole, own[:, None]), (whole, own), (whole, 1), (terms, 1)]
    for i, (values, mask) in enumerate(held):
        x = torch.stack([values, torch.full_like(whole, 2**rank) * mask], -1)
        draw(axes[i, rank], x, f"{PLACEMENTS[i]!r}\nrank {rank}")
style.stamp(fig, Label.modelled("the definitions"))

# %%
# All four rows are the same matrix. To leave ``Partial`` you must sum, and to
# leave ``Shard`` you must fetch. A replica has everything. ``comm.fake_mesh``
# lets one process play a rank, so that we can see which collective each
# ``redistribute`` calls.

TARGETS, rows = PLACEMENTS[:3], []
with comm.fake_mesh(tp=RANKS) as mesh:
    for old in PLACEMENTS:
        x = dt.DTensor.from_local(torch.ones(RANKS, RANKS), mesh, [old])
        rows.append([repr(old)])
        for new in TARGETS:
            with comm.record() as log:
                x.redistribute(placements=[new])
            rows[-1].append(" + ".join(e.kind for e in log.events) or "free")
assert rows[3][1:] == ["reduce_scatter", "reduce_scatter", "all_reduce"]
Table(["from", *(f"to {new!r}" for new in TARGETS)], rows, label=log.label)

# %%
# Two entries differ on GPUs. From one ``Shard`` to another, a CPU gathers the
# whole tensor. With NCCL, DTensor's source runs an all-to-all in its place.
#
# The trap: a local tensor is not the value
# -----------------------------------------
# You get a ``Partial`` whenever an operation sums over a sharded dimension, as
# a loss does over a sharded batch. Here real ranks read such a sum two ways.


def read_a_sum(rank):
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    loss = dt.distribute_tensor(torch.arange(12), mesh, [dt.Shard(0)]).sum()
    return [rank, int(loss.to_local()), int(loss.full_tensor())]


rows = comm.run_ranks(read_a_sum, RANKS)
assert sum(local for _, local, _ in rows) == rows[0][2] == sum(range(12))
Table(["rank", "to_local()", "full_tensor()"], rows, label=measured)

# %%
# ``to_local()`` raises no error, but it is only this rank's term. Log it as
# your loss, and the curve is too low. ``full_tensor()`` runs the all-reduce,
# so call it on **every** rank: under ``if rank == 0:`` it waits for ever.
#
# On your own model
# -----------------
# Put in your model, input and *plan*, which says how to split each layer's
# weight. On a fake mesh the shapes are real, and the values are not.

import torch
from torch.distributed.tensor import parallel as tp

from perfrecipes import comm

model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 64))
x = torch.randn(32, 64)
plan = {"0": tp.ColwiseParallel(), "1": tp.RowwiseParallel()}
with comm.fake_mesh(tp=8) as mesh:
    tp.parallelize_module(model, mesh, plan)
    with comm.record(model) as log:
        model(x).sum()
print(log.totals("module", "kind", "cause"))

# %%
# Module 1 sums over a sharded dimension, so its output needs an all-reduce.
#
# Takeaways
# ---------
# - An all-reduce is a reduce-scatter and then an all-gather.
# - The old and the new placement decide the collective. Leaving ``Replicate``
#   is free.
# - Read a value with ``full_tensor()``, on every rank.
#
# The bytes are those of a ring, and a backend may choose another algorithm. A
# small tensor's time depends on the steps round the ring, and not on its
# bytes. A change that is free in the forward pass may need a collective in the
# backward pass.
#
# .. dropdown:: Try this: what does a detour through Replicate cost?
#
#    From ``Partial()`` to ``Shard(0)``, the detour is an all-reduce, which
#    sends twice the bytes of the direct reduce-scatter.
#
#    .. code-block:: python
#
#       with comm.fake_mesh(tp=4) as mesh, comm.record() as log:
#           x = dt.DTensor.from_local(torch.ones(4, 4), mesh, [dt.Partial()])
#           whole = x.redistribute(placements=[dt.Replicate()])
#           whole.redistribute(placements=[dt.Shard(0)])
#       assert [event.kind for event in log.events] == ["all_reduce"]
#
# Sources: PyTorch's `DTensor reference
# <https://docs.pytorch.org/docs/stable/distributed.tensor.html>`_, and the
# `performance notes of nccl-tests
# <https://github.com/NVIDIA/nccl-tests/blob/master/doc/PERFORMANCE.md>`_.
