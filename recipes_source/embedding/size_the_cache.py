"""
Size the cache from your own indices
====================================

FBGEMM's *load factor* is the share of a table's rows that its cache can hold.
It is 0.2 unless you say otherwise, and that guess may waste gigabytes or
thrash. The right size depends only on your stream of ids. This recipe finds it
on a laptop: one pass for the whole curve, then an exact replay of FBGEMM's
cache to confirm the answer.

It needs no GPU, and is fast with ``numba``. It leaves ``ids.npy`` in a new
folder, whose name starts with ``ids_``. :doc:`Embedding bags, skew and caches
</beginner/embedding_cache>` introduces sets and ways.
"""

# sphinx_gallery_order = 2
# sphinx_gallery_vary = "ROWS = 50_000"
# sphinx_gallery_vary = "BATCHES = 100"
import math
import tempfile

import matplotlib.pyplot as plt
import numpy as np

from perfrecipes import Label, Table, embedding, style

ROWS, BATCHES = 200_000, 300
BATCH = ROWS // 25  # ids in a batch

style.use()
stream = embedding.requests(ROWS, batches=BATCHES, batch_size=BATCH, alpha=1.2)
batches = list(stream)
WARMUP = BATCHES // 2
exact = Label.modelled("exact replays of FBGEMM's cache")


def rates(batches, **options):
    """Misses and conflicts, as shares of distinct ids, once it is warm."""
    replay = embedding.simulate(batches, ROWS, **options)
    distinct, misses, conflicts = replay.per_batch[WARMUP:, 2:5].sum(axis=0)
    return misses / distinct, conflicts / distinct


# %%
# One pass, every size
# --------------------
# An LRU cache of :math:`n` rows holds the :math:`n` most recently used. So a
# lookup hits if fewer than :math:`n` distinct ids have been used since that
# id's last lookup. That one count gives the answer for every size.
# ``miss_curve`` does the same id by id, and not batch by batch.

last_used, needs = np.full(ROWS, -1), []
for now, batch in enumerate(batches):
    before = last_used[np.unique(batch)]
    used_since = np.bincount(last_used + 1)[::-1].cumsum()[::-1]
    needs.append(np.where(before < 0, np.inf, used_since[before + 1]))
    last_used[batch] = now
needs = np.concatenate(needs[WARMUP:])  # the lines that each lookup needs

curve = embedding.miss_curve(batches, ROWS, warmup=WARMUP)
for factor in (0.1, 0.2, 0.5):
    assert abs((needs > factor * ROWS).mean() - curve.miss_rate(factor)) < 0.01

# %%
# The dots check the curve against exact replays, which take one pass *each*.

ax = curve.plot()
for factor in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1):
    replayed = rates(batches, load_factor=factor)
    assert abs(replayed[0] - curve.miss_rate(factor)) < 0.05
    (dots,) = ax.plot([factor] * 2, replayed, "o", color="black", ms=4)
dots.set_label("exact replays")
legend = ax.legend()

# %%
# The two lines are two different costs. A **miss** is a row that prefetch must
# copy from the host. The miss rate falls slowly, since a larger cache adds
# only rarer rows. A **conflict miss** is a row that prefetch found no room
# for, so that forward and backward both reach across the bus for it. Their
# rate drops steeply, to zero.
#
# The misses never reach zero, since the first lookup of an id misses in a
# cache of any size. Here is the curve in numbers.

curve

# %%
# Predict the conflicts
# ---------------------
# Under LRU, a conflict has nothing to do with history. An id can live only in
# its own set, and a set has 32 lines, so it conflicts when more than 32
# distinct ids of *one batch* hash to that set. The number in a set is Poisson,
# and the expected overflow is a short sum.

WAYS = 32


def predicted_conflicts(lines_per_id):
    mean = WAYS / lines_per_id  # ids in a set
    overflow = sum(
        (n - WAYS) * math.exp(n * math.log(mean) - mean - math.lgamma(n + 1))
        for n in range(WAYS, 200 + 2 * WAYS)
    )
    return overflow / mean


rng = np.random.default_rng(0)
distinct = [rng.choice(10**6, 12_800, replace=False) for _ in range(200)]
rows = []
for room in (0.75, 1, 1.25, 1.5, 1.75, 2):
    sets = round(12_800 * room / WAYS)
    replay = embedding.simulate(distinct, 10**6, sets=sets, ways=WAYS)
    found = replay.conflict_rate
    assert abs(found - predicted_conflicts(room)) < 0.1 * found + 2e-5
    rows.append([room, f"{predicted_conflicts(room):.4%}", f"{found:.4%}"])
columns = ["lines for each distinct id", "predicted", "replayed"]
Table(columns, rows, "Share of ids that conflict", exact)

# %%
# A cache that holds exactly one batch still turns away 7% of it. Give it
# **twice the distinct ids of your largest batch**, and conflicts all but
# vanish. That is the floor for any size that you choose.
#
# The trap: load factor 1.0
# -------------------------
# Even a cache as large as the table keeps missing. It has one line for each
# id, and we just saw that this leaves out 7% of them. Look up every row,
# twice.

twice = [np.arange(ROWS)] * 2
full = embedding.simulate(twice, ROWS, load_factor=1.0, ways=WAYS)
left_out = full.per_batch[1, embedding.COUNTERS.index("unique_misses")]
assert abs(left_out / ROWS - predicted_conflicts(1)) < 0.02
print(f"{left_out:,} of {ROWS:,} rows miss the second time too")

# %%
# Some sets are dealt more than 32 rows, and others fewer. If the table fits on
# the GPU, put it there, and use no cache.
#
# LRU or LFU?
# -----------
# LRU evicts the row least *recently* used, and LFU the one least *frequently*
# used, so under LFU a rare id cannot push out a popular one. Its counts never
# decay. To see what that costs, change which rows are popular halfway through
# the stream.

moved = [(batch + ROWS // 2) % ROWS for batch in batches[WARMUP:]]
drifting = batches[:WARMUP] + moved
fig, axes = plt.subplots(1, 2, figsize=(7.2, 3.2), sharey=True)
for policy, line in [("lru", "-"), ("lfu", "--")]:
    counters = embedding.simulate(drifting, ROWS, 0.05, policy).per_batch
    _, _, unique, misses, conflicts, _ = counters.T
    axes[0].plot(100 * misses / unique, line)
    axes[1].plot(100 * conflicts / unique, line, label=policy.upper())
axes[0].set(title="Misses", xlabel="batch", ylabel="% of distinct ids")
axes[1].set(title="Conflict misses", xlabel="batch")
axes[1].legend()
style.stamp(fig, exact)

# %%
# On the left, LFU misses less while popularity holds still. After the change,
# LRU recovers in a few batches, and LFU takes dozens to give up its old rows.
# The right shows LFU's other cost. It does not cache a row that is rarer than
# those in its set, and each such row is a conflict miss. Here are the second
# halves, in numbers.

rows = []
for name, ids in [("steady", batches), ("changed", drifting)]:
    for policy in ("lru", "lfu"):
        misses, conflicts = rates(ids, load_factor=0.05, policy=policy)
        shares = f"{misses:.1%}", f"{conflicts:.1%}"
        rows.append([name, policy.upper(), *shares])
Table(["popularity", "policy", "misses", "conflicts"], rows, label=exact)

# %%
# Nearly all of LFU's misses are conflict misses, the expensive kind.
#
# On your own model
# -----------------
# Save some hundreds of batches of your ids, in order, as these lines do for
# generated ones.

import tempfile

import numpy as np

from perfrecipes import embedding

example = tempfile.mkdtemp(prefix="ids_", dir=".") + "/ids.npy"
made = embedding.requests(200_000, batches=100, batch_size=8000, alpha=1.05)
np.save(example, np.concatenate(list(made)).ravel())

# %%
# Then put in your file and its sizes, say what share of misses you can afford,
# and give the bytes in a row. The answer is confirmed by replay.

my_log = embedding.read_log(example, rows=200_000, batch_size=8000)
my_curve = embedding.miss_curve(my_log, my_log.rows, warmup=50)
affordable = my_curve.miss_rate(1.0) + 0.15  # first-time ids always miss
best = my_curve.recommend(affordable, conflict_rate=0.001, row_bytes=128 * 4)
print(best)

# %%
# These are the arguments for ``SplitTableBatchedEmbeddingBagsCodegen``, whose
# tables should be in ``EmbeddingLocation.MANAGED_CACHING``. With statistics
# on, its forward kernel can tell that a batch has no conflict, and takes a
# faster path.

print(best.fbgemm_arguments())

# %%
# :doc:`The manual </docs/api_embedding>` shows how to give the same curve to
# TorchRec's planner. To replay the file from a shell:
#
# .. code-block:: console
#
#    $ perfrecipes cache ids_*/ids.npy --rows 200000 --batch-size 8000
#
# Takeaways
# ---------
# - First remove the conflict misses: allow two lines for each distinct id in a
#   batch.
# - Then enlarge the cache for as long as the drop in misses is worth the
#   memory.
# - Prefer LRU, unless popularity is steady and you have measured otherwise.
#
# These are counts, not times: :doc:`the conflict benchmark <conflict_misses>`
# turns to those. ``recommend`` refuses a stream that ends while the cache is
# still filling. All the cached tables of one module share one cache, so replay
# them together, with a list of sizes as ``rows``.
#
# .. dropdown:: Try this: what if the next batch is prefetched early?
#
#    That is FBGEMM's ``prefetch_pipeline``. Two batches are locked in the
#    cache at once, so it needs room for both, and conflicts end only at twice
#    the size.
#
#    .. code-block:: python
#
#       for room in (1, 2, 3, 4):
#           sets = 12_800 * room // WAYS
#           locked = embedding.simulate(
#               distinct, 10**6, policy="lru_locked", sets=sets, ways=WAYS
#           )
#           print(f"{room} lines an id: {locked.conflict_rate:.2%} conflict")
#
# Source: TorchRec's `shard_estimators.py
# <https://github.com/pytorch/torchrec/blob/main/torchrec/distributed/planner/shard_estimators.py>`_.
