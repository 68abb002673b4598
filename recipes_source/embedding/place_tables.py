"""
Place 26 tables from a click log
================================

A recommender has dozens of embedding tables, from three rows to millions, and
together they do not fit on the GPU. The easy setting caches them all at one
load factor. This recipe goes from a click log on disk to settings that you can
paste, and measures what the easy one wastes.

It runs on any CPU, and builds on :doc:`Size the cache <size_the_cache>`. **The
log is generated**, in the layout of Criteo's. The savings are this log's, and
yours will differ.
"""

# sphinx_gallery_order = 3
# sphinx_gallery_vary = "SAMPLES = 50_000"
# sphinx_gallery_vary = "BATCH = 256"
# sphinx_gallery_try = "BUDGET_MIB = 24"
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from perfrecipes import Label, Table, embedding, style

SAMPLES, BATCH, BUDGET_MIB = 200_000, 1024, 48

style.use()
random = np.random.default_rng(0)
rows = np.geomspace(3, 1_000_000, 26).astype(int).tolist()
dims = [
    16 if height < 2000 else int(random.choice([32, 128])) for height in rows
]
names = [f"C{number}" for number in range(1, 27)]
whole = sum(4 * height * dim for height, dim in zip(rows, dims, strict=True))
print(f"the tables take {whole / 2**20:.0f} MiB, and we have {BUDGET_MIB}")

# %%
# A log as it is really stored
# ----------------------------
# Each line is one sample: a label, 13 counts, and then 26 hashed ids in
# hexadecimal, with tabs between. Some cells are empty. Each table's popularity
# follows a power law of its own. The file goes into a new folder whose name
# starts with ``click_log_``.


def column(height):
    odds = 1 / np.arange(1, height + 1) ** random.uniform(0.9, 1.4)
    ranks = random.choice(height, SAMPLES, p=odds / odds.sum())
    hashes = random.integers(2**32, size=height)[ranks].tolist()
    missing = random.random(SAMPLES) < 0.05
    pairs = zip(hashes, missing, strict=True)
    return ["" if gone else f"{each:08x}" for each, gone in pairs]


path = Path(tempfile.mkdtemp(prefix="click_log_", dir="."), "day_0.tsv")
with path.open("w") as file:
    for cells in zip(*map(column, rows), strict=True):
        file.write("0\t" * 14 + "\t".join(cells) + "\n")
with path.open() as file:
    print(file.readline().split("\t")[12:18], "...")

# %%
# Read it
# -------
# Name the columns by their numbers. ``modulo`` folds each hash into its table,
# as the model's own loader does. The log is streamed, so its length does not
# matter, and it can be read again and again.

log = embedding.read_log(
    path, rows, BATCH, columns="15-40", hex=True, modulo=True
)
first = next(iter(log))
print(f"a batch has {len(first)} arrays; the last holds {len(first[-1])} ids")

# %%
# That is fewer than the batch's samples, since an empty cell is an empty bag.
#
# Spend the budget by hand
# ------------------------
# Each miss fetches one row from the host, so the thing to keep small is
# **bytes fetched in a batch**. A row on the GPU costs its bytes once, and
# saves them in every batch that uses it. So rank the rows of all the tables by
# how many batches use them, and keep rows from the top until the budget is
# spent. We rank on the first half of the log, and count on the second.

budget, half = BUDGET_MIB * 2**20, SAMPLES // BATCH // 2
starts, uses = np.cumsum([0, *rows]), np.zeros((2, sum(rows)))
for number, batch in enumerate(log):
    for start, ids in zip(starts, batch, strict=False):
        uses[int(number >= half), start + np.unique(ids)] += 1
row_bytes = np.repeat(4 * np.array(dims), rows)
ranked = np.argsort(-uses[0], kind="stable")
room = budget - 4 * sum(rows)  # FBGEMM keeps 4 bytes on the GPU for every row
left_out = ranked[row_bytes[ranked].cumsum() > room]
by_hand = (uses[1] * row_bytes)[left_out].sum() / (number + 1 - half)
print(f"Modelled: a batch fetches {by_hand / 1024:.0f} KiB")

# %%
# Place the tables
# ----------------
# FBGEMM cannot pin single rows. It holds a table whole on the device, or gives
# it a cache, which keeps the recent rows in place of the popular ones.
# ``place`` makes that choice from each table's miss curve, sizes the caches,
# and replays the log through them. It should come close to our figure.

WARMUP = half // 2  # these batches only fill the caches
best = embedding.place(
    log, rows, dims, budget, names=names, warmup=WARMUP, progress=False
)
assert 0.9 < best.fetched_bytes / by_hand < 1.4
best

# %%
# ``place`` makes one FBGEMM module for each width, because a module has one
# cache, whose lines are all as wide as its widest table. Tables of one width
# do well to share a cache: LRU moves lines to whichever needs them.
#
# What one load factor wastes
# ---------------------------
# ``best.uniform`` spends the same budget with every table cached at one load
# factor, still with a cache for each width. Simpler still is one module for
# all. Work out the load factor that it can afford, and replay that too.

line_bytes = 4 * max(dims) + 16  # a row, its tag and its time stamp
lines = (budget - 4 * sum(rows)) // line_bytes
single = embedding.simulate(log, rows, sets=lines // 32, progress=False)
plans = {"one module": [single.per_batch[WARMUP:]]}
for name, plan in [("one load factor", best.uniform), ("placed", best)]:
    plans[name] = [g.replay.per_batch for g in plan.groups if g.replay]

misses = [  # counters 3 and 4 are the distinct misses and conflicts
    [name, *(round(sum(c[:, n].mean() for c in caches)) for n in (3, 4))]
    for name, caches in plans.items()
]
replayed = Label.modelled("exact replays of a generated log")
Table(["plan", "misses", "conflicts"], misses, "In a batch", replayed)

# %%
# One module wastes memory: a narrow row takes a line of the widest width. One
# load factor wastes it differently. The narrow tables are all short, so their
# cache is too small for even one batch, and many rows get no line.
#
# A load factor is a share of a table's *height*, its number of rows. That says
# little about how many lines it needs. Draw the load factor at which each
# table gets 90% of its possible hits.

needs = []
for height, curve in zip(rows, best.curves.values(), strict=True):
    factors = np.geomspace(1 / height, 1, 200)
    hits = np.array([1 - curve.miss_rate(factor) for factor in factors])
    needs.append(factors[np.argmax(hits >= 0.9 * hits[-1])])
cached = np.array([any(n in g.cached for g in best.groups) for n in names])
shown = np.array(rows) >= 100  # a cache has at least 32 lines

fig, ax = plt.subplots()
for chosen, colour, marker, name in [
    (~cached, style.BLUE, "o", "placed on the device"),
    (cached, style.RED, "s", "placed in a cache"),
]:
    points = np.array([rows, needs])[:, chosen & shown]
    ax.loglog(*points, marker, color=colour, label=name)
factor = best.uniform.groups[0].load_factor
ax.axhline(factor, color=style.GREY, linestyle="--", label="one load factor")
ax.set(xlabel="rows in the table", ylabel="load factor that it needs")
ax.set_title("No one load factor suits both short and tall tables")
ax.legend(loc="lower left")
style.stamp(fig, Label.modelled("the miss curves of a generated log"))

# %%
# Most tables need more than the dashed line gives, and a few of the tallest
# need less. A short table needs a large share of its rows cached, so if its
# rows are narrow too, the whole of it costs almost nothing, and it belongs on
# the device. A short table of wide rows may still be worth caching.
#
# The settings
# ------------
# ``fbgemm_source()`` writes the Python that builds the three modules. Here is
# the last of them.

print(best.fbgemm_source().split("\n\n")[-1])

# %%
# On your own model
# -----------------
# Replace the batches with ``embedding.read_log(...)`` of your files. With
# row-wise Adagrad, say so: its state takes device memory for every row. Leave
# room in the budget for the dense model and its activations. :doc:`The cache
# command </docs/cache_command>` does the same from a shell.

import numpy as np

from perfrecipes import embedding

heights, widths = [500, 100_000], [16, 64]
draw = np.random.default_rng(0).zipf
batches = [[draw(1.1, 512) % n for n in heights] for _ in range(100)]
mine = embedding.place(
    batches, heights, widths, 2e6, optimizer="rowwise_adagrad", warmup=20
)
print(mine)  # and mine.fbgemm_source() has the settings

# %%
# Takeaways
# ---------
# - Keep tables of few bytes on the device, and cache the large ones.
# - Give each width a module of its own.
# - Size a cache from the log, not from the table's height.
# - A row's first lookup misses in any cache, so use a long log and a warm-up.
#   ``place`` refuses a log that ends while a cache is still filling.
#
# These are counts, for one GPU, and not times. To shard over several, give
# each ``best.curves[name].torchrec_stats()`` to TorchRec's planner. It sizes
# the caches from them only if it also has ``EmbeddingOffloadScaleupProposer``
# and a load factor to start from: :doc:`the manual </docs/api_embedding>` has
# the lines.
#
# .. dropdown:: Try this: half the budget
#
#    Set ``BUDGET_MIB = 24``. The short tables stay on the device, since they
#    cost so little. Both caches shrink, and all three plans fetch more.
#
# Sources: FBGEMM's `training module
# <https://github.com/pytorch/FBGEMM/tree/main/fbgemm_gpu>`_, and the layout of
# the `Criteo click logs
# <https://ailab.criteo.com/download-criteo-1tb-click-logs-dataset/>`_.
