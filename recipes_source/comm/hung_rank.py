"""
Which rank hung?
================

A job stops, and some minutes later its ranks time out one after another. The
ranks that report the timeout are the victims, and the one at fault often says
nothing. This recipe turns on torch's *flight recorder*, hangs four live ranks,
and follows who waits for whom to the culprit. Then it does the same for a real
job on 16 GPUs.

It needs no GPU. The real dumps are a download of 0.1 MB.
"""

# sphinx_gallery_order = 7
# sphinx_gallery_vary = "RANKS = 2"
# sphinx_gallery_vary = "BATCHES = 5"
# sphinx_gallery_thumbnail_number = 2
import itertools
import os
import pickle
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from perfrecipes import Label, Table, comm

RANKS, BATCHES = 4, 3  # an even number of ranks
SHORT = RANKS - 1  # this rank's share of the data is one batch short

# %%
# Turn the recorder on
# --------------------
# The flight recorder keeps each rank's last few thousand collectives in
# memory, at little cost. With NCCL, set these before the job starts. On a
# timeout every rank then writes a *dump*, whose name ends in its rank.
#
# .. code-block:: console
#
#    $ export TORCH_FR_BUFFER_SIZE=2000
#    $ export TORCH_NCCL_DUMP_ON_TIMEOUT=1
#    $ export TORCH_FR_DUMP_TEMP_FILE=/shared/my_job/dumps/rank_
#
# Choose a folder that outlives the job and that every host can write to. Gloo
# records too, but writes nothing by itself, so our ranks will do that.

os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"

# %%
# Hang a job
# ----------
# This is the commonest hang: the data does not divide evenly, and one rank
# runs out first. Each step reduces within a pair of ranks, as tensor
# parallelism does, and then over all of them. The dumps go into a new folder
# whose name starts with ``dumps_``.


def train(rank):
    timeout = timedelta(seconds=5)
    pair, _ = dist.new_subgroups(2, timeout=timeout, group_desc="pair")
    everyone = dist.new_group(timeout=timeout, group_desc="everyone")
    try:
        for _ in range(BATCHES - (rank == SHORT)):
            dist.all_reduce(torch.ones(64), group=pair)
            dist.all_reduce(torch.ones(1024), group=everyone)
        return "finished"
    except RuntimeError:
        return "timed out"
    finally:
        dump = torch._C._distributed_c10d._dump_fr_trace()
        Path(folder, f"rank_{rank}").write_bytes(dump)


folder = tempfile.mkdtemp(prefix="dumps_", dir=".")
outcomes = comm.run_ranks(train, RANKS)

# %%
# Predict
# -------
# A dump is a pickle of plain lists and dicts, with an entry for each call.
# Each rank counts its calls in each process group, so in a healthy group all
# ranks have the same count. Here the short rank should be one behind in its
# pair. Its partner is stuck there, so it should be one behind in the group of
# everyone.


def last_calls(rank):
    dump = pickle.loads(Path(folder, f"rank_{rank}").read_bytes())
    last = {"pair": 0, "everyone": 0}
    for entry in dump["entries"]:
        last[entry["process_group"][1]] = entry["collective_seq_id"]
    return [last["pair"], last["everyone"]]


assert last_calls(SHORT) == [BATCHES - 1, BATCHES - 1]
assert last_calls(SHORT ^ 1) == [BATCHES, BATCHES - 1]
live = Label.measured(f"{RANKS} gloo ranks")
Table(
    ["rank", "its log says", "last call in pair", "in everyone"],
    [[rank, outcomes[rank], *last_calls(rank)] for rank in range(RANKS)],
    label=live,
)

# %%
# The trap: a rank that is behind may be innocent
# -----------------------------------------------
# Every rank logs a timeout except the short one, which caused it. The last
# column shows two ranks behind. But one of them missed that call only because
# it is waiting in its pair. In a large job, nearly every rank is behind in
# some group for that reason.
#
# So follow the waits. A rank waits if it has made a call that another in that
# group has not. A *culprit* is a rank that others wait for, and that waits for
# nobody.

calls = [last_calls(rank) for rank in range(RANKS)]
groups = [(0, [r, r + 1]) for r in range(0, RANKS, 2)] + [(1, range(RANKS))]
waits = [
    (rank, peer)
    for column, members in groups
    for rank, peer in itertools.permutations(members, 2)
    if calls[rank][column] > calls[peer][column]
]
culprits = {peer for _, peer in waits} - {rank for rank, _ in waits}

hang = comm.diagnose_hang(folder, label=live)
assert hang.culprits == sorted(culprits) == [SHORT]
ax = hang.plot()

# %%
# Each arrow reads "waits for". A blue line joins ranks that are in one call.
# Every path leads to the top row.

hang.findings()

# %%
# The cure is to give every rank the same number of batches, as
# ``DistributedSampler`` does.
#
# A real hang on 16 GPUs
# ----------------------
# NVIDIA published the dumps of a Megatron job with tensor, expert and pipeline
# parallelism, in which they made Python stop on two ranks.

real = comm.example_hang("lock_gil")
assert real.culprits == [9, 14]
ax = real.plot()

# %%
# Ranks 8 to 15 are the pipeline's second stage. Six of them are in an
# all-to-all that ranks 9 and 14 never joined. The whole first stage is stuck
# sending to the second. So two ranks hold up the other fourteen.

# sphinx_gallery_output_recorded = True
real.findings()

# %%
# In a second job the fault was a GPU error. Now the culprits have unfinished
# calls too, so they look like any victim. What gives them away is that their
# peers have finished those very calls.

# sphinx_gallery_output_recorded = True
broken = comm.example_hang("gpu_error")
assert broken.culprits == [12, 14]
broken.findings()

# %%
# A finding's name tells you what to do next:
#
# - ``never-arrived``: look at that rank's host, which is busy or has left the
#   loop.
# - ``stalled``: look at its GPU.
# - ``no-dump``: read the end of its log, since the process has probably died.
# - ``mismatched-call``: compare the lines that the ranks called, which differ
#   in operation or size.
# - ``wait-cycle``: check the order in which the ranks use their groups.
#
# On your own model
# -----------------
# Give your folder of dumps in place of the example. Unlike ``pickle.loads``
# above, this never runs code from a file, so it is safe on anyone's dumps.

# sphinx_gallery_output_recorded = True
from perfrecipes import comm

mine = comm.example_hang("lock_gil")  # or comm.diagnose_hang("dumps")
print(mine, mine.findings(), sep="\n\n")

# %%
# The command does the same, and does not import torch.
#
# .. code-block:: console
#
#    $ perfrecipes hang /shared/my_job/dumps
#
# Takeaways
# ---------
# - Turn the recorder on before you need it, and dump to a shared folder.
# - A rank that times out is a victim, and one that is behind may be too.
# - Follow the waits to the rank that waits for nobody.
#
# A dump shows collectives, and not what a host did between them. Where that
# leaves more than one explanation, nobody is a culprit: ``hang.suspects`` has
# the ranks to look at, and the notes say what is missing. That can happen when
# the buffer has wrapped or several dumps are lost. Gloo records no sends or
# receives, so with gloo a hung pipeline may also give only suspects. Nor does
# gloo record the job's size, so pass ``world_size`` if dumps may be missing.
#
# .. dropdown:: Try this: what if the culprit leaves no dump?
#
#    It is still named, now as ``no-dump``, since the chain of waits still
#    ends there.
#
#    .. code-block:: python
#
#       Path(folder, f"rank_{SHORT}").unlink()
#       blind = comm.diagnose_hang(folder, world_size=RANKS, label=live)
#       assert blind.culprits == [SHORT]
#       print(blind.findings())
#
# Sources: PyTorch's `flight recorder
# <https://github.com/pytorch/pytorch/tree/main/torch/distributed/flight_recorder>`_,
# and the dumps of NVIDIA's `resiliency extension
# <https://github.com/NVIDIA/nvidia-resiliency-ext>`_.
