"""
Benchmark a UVM cache from 0% to 100% conflict misses
=====================================================

When an embedding table outgrows the GPU, FBGEMM leaves it in host memory
(unified virtual memory, UVM) and caches rows on the GPU. Its benchmark has a
flag for a cache that always helps, and one for a cache that never does. This
recipe covers the range between them, and shows why, on a GPU, the first few
percent of conflicts cost the most.

It runs on any CPU, where the cache and the table are in the same memory. On a
GPU it also times a real cache over pinned memory.
"""

# sphinx_gallery_order = 1
# sphinx_gallery_vary = "ROWS, DIM = 50_000, 32"
# sphinx_gallery_vary = "BATCH, BAG = 128, 5"
# sphinx_gallery_try = "batches=12,", "batches=12, alpha=1.15,"
import time
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F

from perfrecipes import Label, Table, embedding, hardware, style

ROWS, DIM = 100_000, 128  # the table
BATCH, BAG = 512, 20  # bags in a batch, and lookups in a bag
torch.set_num_threads(1)  # on a busy CPU, threads that wait spoil timings
style.use()
torch.manual_seed(0)
device = hardware.pick_device()
table = torch.randn(ROWS, DIM)
stream = embedding.requests(ROWS, batches=12, batch_size=BATCH, bag_size=BAG)
batches = [torch.from_numpy(batch) for batch in stream]
cached = partial(embedding.CachedEmbeddingBag.from_pretrained, device=device)

# %%
# Two kinds of miss
# -----------------
# The cache is divided into *sets* of 32 lines, and a hash sends each id to one
# set. Before the forward pass, a *prefetch* copies in the rows that the batch
# lacks. Those are ordinary misses, and the forward pass never sees them.
#
# But the batch needs all its rows at once. If 35 of them hash to one set,
# three are left out, and are read from the host. These are what FBGEMM calls
# **conflict misses**. Give the cache a line for each distinct id, which sounds
# like enough, and count each set's excess.

ids = batches[0].unique()
snug = -(-len(ids) // 32)  # sets, rounded up
crowds = np.bincount(embedding.Cache(ROWS, snug).set_of(ids))
predicted = np.maximum(crowds - 32, 0).sum()

bag = cached(table, sets=snug)
bag(batches[0])
bag(batches[0])
latest = dict(zip(embedding.COUNTERS, bag.stats().latest, strict=True))
assert latest["conflict_unique_misses"] == predicted
print(f"{len(ids):,} ids in {32 * snug:,} lines: {predicted:,} conflicts")
bag.stats()

# %%
# We sent the same batch twice. The first time, every id missed. The second
# time (*latest*), only the conflicts did: no warming up cures them. A set gets
# 32 ids on average, so about half the sets overflow while the others have
# lines to spare. The last counter is larger because it counts repeats.
#
# Three paths
# -----------
# The prefetch leaves a *location* for each lookup: its line, or -1. The
# forward pass can use these in three ways, and ``per_row`` in the title above
# was one of them. Here they are in plain PyTorch.

found = embedding.Cache(ROWS, snug).prefetch(batches[0])
lines = torch.zeros(32 * snug, DIM)
lines[found.lines] = table[found.inserted]
where = torch.from_numpy(found.locations).view(BATCH, BAG)
hit = where >= 0

table_only = table[batches[0]].sum(1)
per_row = torch.where(hit[..., None], lines[where], table[batches[0]]).sum(1)
cache_only = lines[where].sum(1)  # trusts that no location is -1

assert torch.equal(per_row, table_only)
wrong = (cache_only != table_only).any(1)
assert not wrong[hit.all(1)].any()
print(f"cache_only gets {wrong.sum()} of {BATCH} bags wrong")

# %%
# Choosing for each row is always right, but it puts a branch in the innermost
# loop. Reading only the cache is right only if *nothing* conflicts. So
# FBGEMM's kernel first reads the batch's ``conflict_unique_misses``, and takes
# that short cut when it is zero. A table with no cache reads only the table.
#
# The sweep
# ---------
# FBGEMM's two flags use made-up locations, and do not check the output. We
# make real conflicts by shrinking the cache, and check every batch. As with
# the flags, the prefetch is left outside the timing.


@torch.no_grad()
def seconds(bag, batch):
    wait = torch.get_device_module(device).synchronize
    bag.prefetch(batch)
    wait()
    start = time.perf_counter()
    out = bag(batch)
    wait()
    taken = time.perf_counter() - start
    expected = F.embedding_bag(batch, table, mode="sum")
    assert torch.allclose(out.cpu(), expected, atol=1e-4 * BAG)
    return taken


shares, bags, rows = [], [], []
for room in (3, 1.5, 1.25, 1, 0.75, 0.5, 0.25, 0.1, 0):
    bags.append(bag := cached(table, sets=int(np.ceil(room * snug))))
    for batch in batches:  # this pass also warms up
        seconds(bag, batch)
    stats = bag.stats()
    total = dict(zip(embedding.COUNTERS, stats.totals, strict=True))
    shares.append(total["conflict_misses"] / total["requested"])
    path = max(stats.paths, key=stats.paths.get)
    rows.append([f"{room:g}×", f"{shares[-1]:.2%}", path])

# Take turns, so that a busy moment falls on every size and on both ways.
times = np.empty((2, len(bags), len(batches)))
for turn, forced, size in np.ndindex(len(batches), 2, len(bags)):
    bags[size].specialize = not forced
    batch = batches[(2 * turn + forced) % len(batches)]
    seconds(bags[size], batch)  # the path before may have freed its buffers
    times[forced, size, turn] = seconds(bags[size], batch)
assert shares[0] < 0.001 and shares[-1] == 1
counted = Label.modelled("FBGEMM's LRU cache, on these batches")
columns = ["lines for each distinct id", "lookups that conflict", "usual path"]
Table(columns, rows, label=counted)

# %%
# The short cut needs a large cache, since one conflict in a batch loses it.
#
# The trap: it made no difference on my laptop
# --------------------------------------------
# FBGEMM reports bandwidth as the bytes of every row looked up, plus the
# output, over the time. On a CPU that figure can be as high at 100% as at 0%,
# since the table is in the same memory as the cache. It is tempting to
# conclude that conflicts are cheap.
#
# On a GPU, each conflicting row crosses a link that is tens of times slower
# than the cache. Times add, so the slow rows soon dominate.

GPU = hardware.gpu("H100")  # name your own
DEVICE, LINK = GPU.bandwidth / 1e9, GPU.host_bandwidth / 1e9  # peak GB/s
assumed = Label.modelled(f"{DEVICE:,.0f} GB/s on the GPU, {LINK:.0f} to it")
read, written = 4 * BATCH * BAG * DIM, 4 * BATCH * DIM


def modelled(share):
    nanoseconds = (read * (1 - share) + written) / DEVICE + read * share / LINK
    return (read + written) / nanoseconds


half = (1 + 1 / BAG) / (DEVICE / LINK - 1)
assert np.isclose(modelled(half), modelled(0) / 2)
print(f"modelled: {half:.1%} of lookups conflicting halves the bandwidth")

# %%
# Put the times of the sweep beside that model. A band holds the middle half of
# the batches.

fig, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3.8))
percent, gigabytes = 100 * np.array(shares), (read + written) / 1e9
ways = [("o-", "path chosen"), ("x--", "always per row")]
for each, (line, name) in zip(gigabytes / times, ways, strict=True):
    low, median, high = np.percentile(each, [25, 50, 75], axis=1)
    left.plot(percent, median, line, label=name)
    left.fill_between(percent, low, high, alpha=0.25)
left.set_title(f"This run's {'GPU' if device.type == 'cuda' else 'CPU'}")
left.legend()
smooth = np.linspace(0, 1, 1001)
right.plot(100 * smooth, modelled(smooth), color=style.GREEN)
right.plot(100 * half, DEVICE / 2, "o", color=style.RED)
right.text(100 * half + 4, DEVICE / 2, f"half gone at {half:.1%}", va="center")
right.set_title("A GPU kernel, modelled")
for ax in (left, right):
    ax.set(xlabel="lookups that conflict (%)", ylabel="GB/s", ylim=(0, None))
style.stamp(left, Label.measured(hardware.describe(device)))
style.stamp(right, assumed)

# %%
# On the left, the two lines run the same code except at the ends, where the
# module takes a short cut. The gaps at exactly 0% and 100% are the price of
# choosing for each row, and any other is noise. On a CPU, the fall across the
# middle comes from an extra copy of each conflicting row.
#
# The right panel models only the link. Bandwidth falls steeply over the first
# few percent of conflicts, and then stays low.
#
# On your own model
# -----------------
# Use the module where you had an ``nn.EmbeddingBag`` (offsets, if you have
# them, include the last), and watch the counters. Its rows need their own
# optimizer, ``BagOptimizer``.

import torch

from perfrecipes import embedding, hardware

weight, device = torch.randn(50_000, 32), hardware.pick_device()
mine = embedding.CachedEmbeddingBag.from_pretrained(weight, device=device)
optimizer = embedding.BagOptimizer(mine, lr=0.1)
for ids in embedding.requests(50_000, batches=10, batch_size=512, bag_size=20):
    mine(torch.from_numpy(ids)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print(mine.stats())

# %%
# Divide ``conflict_misses`` by ``requested``, and find that share on the
# modelled curve. ``perfrecipes uvm --no-conflict-misses`` and
# ``--all-conflict-misses`` time the two ends.
#
# Takeaways
# ---------
# - Ordinary misses slow the prefetch. Conflict misses slow the forward and
#   backward passes, and a warm LRU cache has as many as a cold one.
# - Give the cache at least two lines for each distinct id in a batch.
# - In FBGEMM, the short cut needs LRU and the option
#   ``gather_uvm_cache_stats=True``.
# - A CPU run gives the counts, which hold on a GPU. Its times do not.
#
# This module uses ordinary PyTorch calls, so even on a GPU its times differ
# from FBGEMM's. Choosing for each row costs it a copy, and FBGEMM only a
# branch. The model ignores latency and the GPU's own L2 cache, and lets
# nothing overlap.
#
# .. dropdown:: Try this: does skew make conflicts worse?
#
#    Pass ``alpha=1.15`` to ``requests``. A batch now has far fewer distinct
#    ids, so ``snug`` shrinks, and a much smaller cache is free of conflicts.
#    A popular id takes one line, however often it appears.
#
# Sources: FBGEMM's `forward kernel
# <https://github.com/pytorch/FBGEMM/blob/0172dcc1ab49457fc599eab047b78cd51300959c/fbgemm_gpu/codegen/training/forward/embedding_forward_split_kernel_template.cu>`_,
# and the ``uvm`` command of its benchmark for table-batched embeddings.
