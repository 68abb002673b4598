"""
Embedding bags, skew and caches
===============================

A recommender's embedding table can be larger than its GPU, yet a step reads
only a few of its rows, and mostly the same few. So the table can stay in host
memory, with the popular rows cached on the GPU. This page draws such a cache
batch by batch, and shows why it turns rows away while it still has room.

It runs on any CPU.
"""

# sphinx_gallery_order = 7
# sphinx_gallery_vary = "ROWS = 20_000"
# sphinx_gallery_vary = "BATCH, BAG = 100, 3"
# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.patches import Patch, Rectangle

from perfrecipes import Label, Table, embedding, style

ROWS, WIDTH = 100_000, 16
BATCH, BAG = 512, 8

style.use()
torch.manual_seed(0)
made_up = Label.modelled("seeded uniform and Zipf streams")
replayed = Label.modelled("an exact replay of FBGEMM's LRU cache")

# %%
# A bag is a sum of rows
# ----------------------
# A shopper's basket is a **bag** of item ids. ``EmbeddingBag`` looks up a row
# for each id, and pools the rows into one vector. Bags differ in length, so
# the ids come as one flat list, and ``offsets`` says where each bag starts.

table = torch.nn.EmbeddingBag(ROWS, WIDTH, mode="sum")
ids, offsets = torch.tensor([4, 0, 7, 4, 2]), torch.tensor([0, 3])
pooled = table(ids, offsets)

by_hand = [table.weight[bag].sum(0) for bag in ([4, 0, 7], [4, 2])]
torch.testing.assert_close(pooled, torch.stack(by_hand))
print(f"{len(pooled)} bags read {len(ids.unique())} of {ROWS:,} rows")

# %%
# That is one addition for each number read, so the cost is in the reading. A
# table of 500 million rows of 128 floats takes 256 GB, and every row left in
# host memory must cross a link far slower than the GPU's own memory.
#
# Skew
# ----
# What saves us is that a few items sell far more often than the rest. Make two
# streams: one where all rows are equally likely, and one that follows Zipf's
# law, where popularity falls as a power of rank.

steps = 40 + 2 * ROWS // (BATCH * BAG)  # enough to fill a cache
shape = {"batches": steps, "batch_size": BATCH, "bag_size": BAG}
streams = {
    "uniform": list(embedding.requests(ROWS, **shape)),
    "skewed": list(embedding.requests(ROWS, alpha=1.15, **shape)),
}

fig, ax = plt.subplots(figsize=(7.2, 3.2))
share_of_rows = 100 * np.arange(1, ROWS + 1) / ROWS
for (name, stream), line in zip(streams.items(), ["--", "-"], strict=True):
    counts = np.bincount(np.ravel(stream), minlength=ROWS)
    served = 100 * np.sort(counts)[::-1].cumsum() / counts.sum()
    ax.semilogx(share_of_rows, served, line, linewidth=2, label=name)
ax.set(xlabel="the most popular rows (% of table)", ylabel="lookups (%)")
ax.xaxis.set_major_formatter("{x:g}")
ax.set_title("Under skew, a few rows serve most lookups")
ax.legend()
style.stamp(fig, made_up)

# %%
# Find 1% on the horizontal axis. Those rows serve most of the skewed stream's
# lookups, and a sliver of the uniform stream's. A cache helps only if your ids
# are skewed.
#
# A cache of eight lines
# ----------------------
# A cache keeps rows in slots called **lines**. Searching every line for every
# id would be too slow, so the lines are grouped into **sets**. A hash of the
# id picks one set, and the row may take any of that set's lines, its **ways**.
#
# FBGEMM, the library under TorchRec, calls this its UVM cache, after the
# *unified virtual memory* through which a GPU reads the host's table. Here it
# is, shrunk to four sets of two ways for a table of sixteen rows.

SETS, WAYS = 4, 2
home = embedding.Cache(16, SETS, WAYS).set_of(np.arange(16))
rows = [[s, str(np.flatnonzero(home == s).tolist())] for s in range(SETS)]
Table(["set", "ids that hash to it"], rows, label=replayed)

# %%
# Before each forward pass, a **prefetch** brings in the rows that the batch
# lacks. In a full set, a new row evicts the one least recently used (LRU), but
# never one that this batch needs. Try the four batches below on paper first.

story = [[0, 2, 4, 4], [0, 2, 5, 6], [0, 1, 7], [5, 7, 9]]
colours = {"hit": style.GREEN, "fetched": style.SKY, "idle": "#E5E7EB"}
cache = embedding.Cache(16, SETS, WAYS)

fig, axes = plt.subplots(1, len(story), figsize=(7.2, 3.2), sharey=True)
for step, (ax, batch) in enumerate(zip(axes, story, strict=True), 1):
    result = cache.prefetch(batch)
    for line, held in enumerate(cache.tags):
        state = "hit" if held in batch else "idle"
        state = "fetched" if held in result.inserted else state
        fill = colours[state] if held >= 0 else "white"
        y, x = divmod(line, WAYS)
        ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fc=fill, ec="grey"))
        ax.text(x, y, held if held >= 0 else "", ha="center", va="center")
    refused = np.array(batch)[result.locations < 0]
    notes = [f"{old} is evicted" for old in result.evicted if old >= 0]
    notes += [f"{new} finds no line" for new in refused]
    ax.set_xlabel(", ".join(notes), color=style.RED, weight="bold")
    ax.set_title(f"Batch {step}\n{batch}", loc="center")
    ax.set(xlim=(-0.6, WAYS - 0.4), ylim=(SETS - 0.4, -0.6), xticks=[])
    ax.set(frame_on=False, yticks=range(SETS))
    ax.tick_params(length=0)
    ax.grid(visible=False)
    asked = np.bincount(home[np.unique(batch)])
    assert len(refused) == np.maximum(asked - WAYS, 0).sum()
axes[0].yaxis.set_major_formatter("set {x}")
key = [Patch(fc=colour, label=name) for name, colour in colours.items()]
fig.legend(handles=key, loc="outside right center")
style.stamp(fig, replayed)

# %%
# Each panel is the cache after one prefetch.
#
# 1. The cache is empty, so every id **misses**. Row 4 is fetched only once.
# 2. Rows 0 and 2 **hit**. Rows 5 and 6 take free ways.
# 3. Row 7 belongs in set 1, which is full. It evicts row 4, the older one.
# 4. Rows 5, 7 and 9 all belong in set 1, and it has two ways. Row 9 stays out,
#    although set 2 is empty.
#
# FBGEMM calls that last case a **conflict miss**. After an ordinary miss, the
# row is on the GPU before the forward pass starts. After a conflict miss it
# stays in host memory, where forward and backward must both access it.
#
# Predict the hit rate
# --------------------
# Now use FBGEMM's real shape: 32 ways, and a **load factor** of 0.2, which is
# a line for every five rows. With uniform ids the past says nothing about the
# next batch, so the chance of a hit is the share of the table that is cached.

hit_rate = {}
for name, stream in streams.items():
    replay = embedding.simulate(stream, ROWS, load_factor=0.2)
    warm = replay.per_batch[steps // 2 :].sum(axis=0)  # once it has filled
    total = dict(zip(embedding.COUNTERS, warm, strict=True))
    hit_rate[name] = 1 - total["unique_misses"] / total["unique"]

predicted = min(1, replay.sets * 32 / ROWS)
assert abs(hit_rate["uniform"] - predicted) < 0.1
rows = [[name, f"{rate:.0%}"] for name, rate in hit_rate.items()]
Table(["stream", "distinct ids that hit"], rows, label=replayed)

# %%
# The same cache does much better under skew, but not as well as the first plot
# suggests. This table counts each id once in a batch, as the prefetch does, so
# repeated lookups of a popular row add no hits.
#
# The trap: just enough room
# --------------------------
# It seems that a cache with a line for each distinct id of a batch should have
# no conflicts. But a hash does not deal ids out evenly. Each set turns away
# whatever it gets beyond 32, and we can count that without running a cache.

batch = streams["skewed"][0]
distinct = np.unique(batch)
fig, axes = plt.subplots(1, 2, figsize=(7.2, 3.2), sharey=True)
for ax, room in zip(axes, [1, 2], strict=True):
    sets = -(-room * len(distinct) // 32)
    cache = embedding.Cache(ROWS, sets)
    wanted = np.bincount(cache.set_of(distinct), minlength=sets)
    excess = np.maximum(wanted - 32, 0)
    _, _, _, _, conflicts, _ = cache.prefetch(batch).counters
    assert conflicts == excess.sum()

    ax.bar(range(sets), wanted - excess, 1, color=style.SKY)
    ax.bar(range(sets), excess, 1, bottom=wanted - excess, color=style.RED)
    ax.axhline(32, color="black", linestyle="--", linewidth=1)
    ax.set(xlabel="set", title=f"{room}× the room: {conflicts} conflicts")
axes[0].set(ylabel="distinct ids of one batch")
style.stamp(fig, replayed)

# %%
# On the left the average set is just full, so nearly half of them overflow the
# dashed line, and the tips above it are conflict misses: about 7% of the ids.
# No history or warm-up changes that count. On the right is the fix. With twice
# the lines the average set is half full, and it is a rare one that overflows.
#
# On your own model
# -----------------
# Record the ids that reach a table as your model runs, and replay them.

import torch

from perfrecipes import embedding

table, seen = torch.nn.EmbeddingBag(100_000, 16), []
loader = embedding.requests(100_000, batches=50, batch_size=4096, alpha=1.15)
hook = table.register_forward_pre_hook(
    lambda _, inputs: seen.append(inputs[0].to("cpu", copy=True))
)
for batch in loader:  # your own loop goes here
    table(torch.from_numpy(batch))
hook.remove()
print(embedding.simulate(seen, rows=table.num_embeddings, load_factor=0.2))

# %%
# ``unique_misses`` includes the first, cold batches. The two counters after it
# are the conflict misses, without and then with repeats.
#
# Takeaways
# ---------
# - A cache pays only when ids repeat. On uniform ids, its hit rate is no more
#   than the share of the table that it holds.
# - An ordinary miss costs a fetch before the forward pass. A conflict miss is
#   read from host memory during it.
# - Under LRU, conflicts depend on one batch alone. Give the cache at least
#   twice as many lines as a batch has distinct ids.
#
# These streams are made up: in real ones, what is popular changes from day to
# day. The counts also say nothing of time, which depends on your GPU and its
# link to the host.
#
# .. dropdown:: Try this: can the same eight lines hold batch 4?
#
#    Yes, as two sets of four ways, since no batch has more than four distinct
#    ids. More ways mean fewer conflicts and a longer search. FBGEMM has 32,
#    one for each thread of a warp.
#
#    .. code-block:: python
#
#       assert embedding.simulate(story, 16, sets=2, ways=4).conflict_rate == 0
#
# Sources: PyTorch's `embedding_bag
# <https://docs.pytorch.org/1.12/generated/torch.nn.functional.embedding_bag.html>`_
# and FBGEMM's `table-batched embedding module
# <https://pytorch.org/FBGEMM/fbgemm_gpu-python-api/tbe_ops_training.html>`_.
