"""
Which rank is slow?
===================

A collective ends when its last rank has joined it, so one slow rank, a
*straggler*, sets the pace of a whole job. The other ranks' traces then show
long collectives, which look like a slow network. This recipe plants a
straggler among four live ranks, puts their traces on one clock to find it, and
then reads a real step on eight GPUs.

It needs no GPU. The real traces are a download of 0.5 MB.
"""

# sphinx_gallery_order = 6
# sphinx_gallery_vary = "RANKS = 2"
# sphinx_gallery_vary = "RANKS, STEPS = 3, 3"
# sphinx_gallery_try = "USUAL, EXTRA = 0.12, 0"
# sphinx_gallery_thumbnail_number = 1
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, record_function

from perfrecipes import Label, Table, comm, trace

RANKS, STEPS = 4, 5
SLOW = RANKS // 2  # this rank reads its data from a slow disk
USUAL, EXTRA = 0.04, 0.08  # seconds to load a batch; what SLOW adds

# %%
# Plant a straggler
# -----------------
# Each rank trains under DDP, and writes its own trace into a new folder whose
# name starts with ``ranks_``. A sleep stands in for loading a batch.


def train(rank):
    model = DistributedDataParallel(torch.nn.Linear(256, 256))

    def step():
        with record_function("load batch"):
            time.sleep(USUAL + EXTRA * (rank == SLOW))
        model(torch.ones(8, 256)).sum().backward()

    for _ in range(2):  # DDP arranges its buckets in the first two steps
        step()
    with profile(record_shapes=True) as profiler:
        dist.barrier()  # the profilers take different times to start
        for _ in range(STEPS):
            step()
    profiler.export_chrome_trace(f"{folder}/rank{rank}.json")


folder = tempfile.mkdtemp(prefix="ranks_", dir=".")
returned = comm.run_ranks(train, RANKS)

# %%
# Work out the waits by hand
# --------------------------
# DDP averages the gradients in one all-reduce a step. A trace is a list of
# events, and each has a start, ``ts``, in microseconds. A rank waits from its
# own start of an all-reduce until the latest start on any rank. So expect the
# slow rank to wait for nothing, and the others for ``EXTRA`` in each step.


def starts(rank):
    file = json.loads(Path(folder, f"rank{rank}.json").read_text())
    events = [e for e in file["traceEvents"] if e["name"] == "gloo:all_reduce"]
    return sorted(event["ts"] / 1000 for event in events)


arrived = np.array([starts(rank) for rank in range(RANKS)])  # rank × step, ms
waits = arrived.max(axis=0) - arrived

# %%
# These ranks share one machine's clock. ``trace.load`` also aligns the clocks
# of several hosts, and matches the calls of every process group. Here it must
# agree with us. In a larger model DDP has several all-reduces in flight at
# once. Our sum would then count a wait several times, and the library counts
# it once.

# sphinx_gallery_output_varies = True
live = Label.measured(f"{RANKS} gloo ranks")
ranks = trace.load(folder, label=live)
found = [c for c in ranks.arrivals().collectives if c.kind == "all_reduce"]
theirs = np.array([[c.arrived_ns[r] for c in found] for r in range(RANKS)])
theirs = (theirs.max(axis=0) - theirs) / 1e6
assert np.allclose(waits, theirs, atol=0.01)
rows = [[r, waits[r].sum(), theirs[r].sum()] for r in range(RANKS)]
title = f"Waiting, where we expect {1000 * STEPS * EXTRA:.0f} ms"
Table(["rank", "by hand (ms)", "trace.load (ms)"], rows, title, live)

# %%
# The trap: the slow rank looks the best
# --------------------------------------
# A profiler gives each rank's time in collectives: here, the all-reduces and
# the barrier. It is natural to suspect the rank with the most, or the network.

# sphinx_gallery_output_varies = True
assert sorted(ranks) == list(range(RANKS))
ranks.summary()

# %%
# It is the other way round. A collective's time runs from when *this* rank
# joins it, so it is mostly waiting. The straggler joins last and waits for
# nobody: **it has the least time in collectives.** The same holds for the NCCL
# kernels of a GPU trace, which spin until their peers arrive.
#
# Put the ranks on one clock
# --------------------------
# One trace cannot tell waiting from moving data. All of them together can:
# until the last rank arrives, the others wait, and only then do bytes move.

ax = ranks.plot()

# %%
# Each orange bar is a rank waiting, and it ends at the black mark of the rank
# that came last. The moving, in blue, is brief. A faster network would shorten
# only the blue.
#
# To say why the rank was late, the library compares what it did on the way to
# each collective with what a punctual rank did.

# sphinx_gallery_output_varies = True
assert ranks.arrivals().unmatched == 0
ranks.findings()

# %%
# Compare that cost with the prediction. The cure is on that one rank, in its
# loader, and no setting of DDP or of the network would have helped.
#
# A real step on eight GPUs
# -------------------------
# Meta's PARAM project published the traces of one step of DLRM, a recommender,
# on eight V100s. Which rank would you look at?

# sphinx_gallery_output_recorded = True
dlrm = trace.example_ranks()
dlrm.summary()

# %%
# The one with the least time in collectives, rank 7. It came last more often
# than any other.

ax = dlrm.plot()

# %%
# The first collective holds most of the waiting. The ranks reach it at very
# different times, and all leave it together. In this table, *waiting* is that
# of the rank that came first.

# sphinx_gallery_output_recorded = True
dlrm.arrivals()

# %%
# *Bus bandwidth* is the bytes through one rank's link, divided by the time
# spent moving them, as in NVIDIA's benchmark nccl-tests. Dividing by a
# kernel's whole duration would count the waiting too, and make a healthy link
# look broken. Small messages show a low figure on any link, since starting is
# most of their cost.

# sphinx_gallery_output_recorded = True
(straggler,) = [each for each in dlrm.findings() if each.code == "straggler"]
assert straggler.rank == 7
straggler

# %%
# Most of rank 7's delay was already there when its recording began, and
# starting a profiler can itself delay a rank. One step cannot tell that from a
# slow loader. Record several steps, and begin with a barrier, as we did above.
#
# On your own model
# -----------------
# Have every rank export a trace of the same steps into one folder. Give that
# folder, or a ``.zip`` or ``.tar.gz`` of it, in place of the example.

# sphinx_gallery_output_recorded = True
from perfrecipes import trace

mine = trace.example_ranks()  # or trace.load("outputs/profile_trace")
print(mine, mine.findings(), sep="\n\n")

# %%
# For a large job, use the command below. It reads the files in parallel, and
# needs little memory. It also writes the plot and the tables into one report.
#
# .. code-block:: console
#
#    $ perfrecipes trace outputs/profile_trace --html ranks.html
#
# Takeaways
# ---------
# - Time in a collective is mostly waiting. Suspect the rank with the least.
# - Split waiting from moving before you blame the network.
# - Profile every rank, for several steps, after a barrier.
#
# Hosts' clocks differ. They are corrected from the ends of collectives, which
# all ranks reach together. Sends and receives are not matched, so for a slow
# stage of a pipeline see :doc:`Pipeline bubbles <pipeline_bubbles>`.
#
# .. dropdown:: Try this: what if every rank is slow?
#
#    Set ``USUAL, EXTRA = 0.12, 0``. The job is just as slow as before, but the
#    orange bars shrink to slivers and no straggler is named. A cause that all
#    ranks share shows in any one rank's trace.
#
# Sources: nccl-tests on `bus bandwidth
# <https://github.com/NVIDIA/nccl-tests/blob/master/doc/PERFORMANCE.md>`_, and
# the traces of `PARAM <https://github.com/facebookresearch/param>`_.
