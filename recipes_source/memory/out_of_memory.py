"""
CUDA out of memory: what now?
=============================

The error always ends with the same advice, to try ``expandable_segments``.
That cures one of its causes and none of the others. This recipe reads the
message, finds what holds the memory, and tries a fix before you run again.

It needs no GPU. Its two failing jobs are **modelled**, and it downloads one
real snapshot, of 4 MB.
"""

# sphinx_gallery_order = 1
# sphinx_gallery_vary = "TOO_MANY = 40_000"
# sphinx_gallery_vary = "TOO_MANY = 26_000"
# sphinx_gallery_try = "LENGTHS = [23_500, 16_000]"
# sphinx_gallery_thumbnail_number = 1
import torch
from torch import nn

from perfrecipes import comm, memory, plan

TOO_MANY = 32_000  # tokens in each batch of the first job
LENGTHS = [16_000, 23_500]  # and in the batches of the second

# %%
# Read the message
# ----------------
# These figures are from a real run, which trained a model of 12.8 billion
# parameters in float32.

message = """CUDA out of memory. Tried to allocate 216.00 MiB. GPU 0 has a
total capacity of 94.97 GiB of which 31.75 MiB is free. Of the allocated
memory 91.73 GiB is allocated by PyTorch, and 2.56 GiB is reserved by PyTorch
but unallocated. If reserved but unallocated memory is large try setting
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."""

# %%
# The 216 MiB that failed are rarely the cause. Split the memory in use into
# three parts, and see which is too large.

total, free, tensors, unused = 94.97, 31.75 / 1024, 91.73, 2.56
outside = total - free - tensors - unused
print(f"This process's tensors: {tensors / total:.0%}")
print(f"Reserved but unused: {unused / total:.0%}")
print(f"CUDA itself, and other processes: {outside / total:.0%}")

read = memory.explain(message)
assert abs(read.allocated / read.total - tensors / total) < 1e-6
read.findings()

# %%
# If the second part were large, the memory would be *fragmented*, and the
# message's advice would be right. If the third were, you would look for
# another process. Here the card is simply full: the weights and their
# gradients alone take 12.8 × 8 = 102 GB, or 95 GiB.
#
# Record a snapshot
# -----------------
# A message cannot say *which* tensors fill the card. A *snapshot* can, since
# it has the Python stack of every allocation. On your GPU, wrap the job:
#
# .. code-block:: python
#
#    with memory.record("oom.pickle"):
#        main()
#
# That calls torch's ``torch.cuda.memory._record_memory_history()``, and writes
# the file if the job runs out. ``perfrecipes memory oom.pickle`` then prints
# what follows, on any machine.
#
# Find the peak's owner
# ---------------------
# Here is one real step of a language model with 24 layers. A snapshot's
# history is a list of allocations and releases, so its peak is a running sum.

real = memory.example("one_step")
level = rise = 0
for event in real.events():
    sign = {"alloc": 1, "free_completed": -1}.get(event.action, 0)
    rise = max(rise, level := level + sign * event.size)
at_the_end = sum(real.by("line", at="end").values())
assert at_the_end - level + rise == real.peak_requested
ax = real.plot()

# %%
# The grey floor was there before the recording began, and is the weights and
# the optimizer's state. At the right some of it turns blue, as the optimizer
# replaces old tensors with new ones. The orange hill is the *activations*,
# which the forward pass saves for the backward pass. Which lines made them?

# sphinx_gallery_output_recorded = True
real.by("line", top=5)

# %%
# The first line holds one tensor of 256 MiB for each layer. It is in a
# hand-written softmax, on attention's scores: 4 sequences × 16 heads × 1,024²
# × 4 bytes. ``scaled_dot_product_attention`` would save none of those.
#
# The trap: the same error, from two causes
# -----------------------------------------
# We have no GPU here, so ``plan.forecast`` makes the snapshots. It runs the
# step on tensors with no data, and works out what a GPU would allocate. We
# train one model on a T4 twice. The first job has a batch that is too large.
# In the second, a short batch is followed by a longer one.


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(1024, 4096), nn.Linear(4096, 1024)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def snapshot(lengths):
    with torch.device("meta"):
        model = nn.Sequential(*(Layer() for _ in range(24)))
    batches = iter(lengths)
    with comm.fake_tensors(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step():
            model(torch.ones(next(batches), 1024)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return plan.forecast(step, model, "T4", steps=len(lengths)).snapshot()


too_large = snapshot([TOO_MANY] * 2)
too_large.findings()

# %%
# The tensors alone are more than the card has, so no allocator can help. To
# check, ``replay`` makes the same requests again with ``expandable_segments``
# on.

assert not too_large.replay(expandable_segments=True).fits

# %%
# Now the second job.

longer = snapshot(LENGTHS)
assert longer.peak_requested < longer.capacity
ax = longer.plot()

# %%
# The dot is under the dashed line, so the tensors would fit. But the solid
# line, which is the reserved memory, crosses it. Torch goes on for a while by
# returning free segments, and fails at the dotted line. The first batch left
# segments that are too short for the second one's tensors, and the optimizer's
# state now lies in some of them, so those cannot go back to the driver. (The
# plot goes on as if the card had no limit.)

longer.findings()

# %%
# Replay the fix
# --------------
# This time the advice is right, and we know so before we run again.

cured = longer.replay(expandable_segments=True)
assert cured.fits
ax = cured.plot()

# %%
# The reserved memory now peaks just above the tensors, and under the limit.
# ``replay`` also takes ``max_split_size_mb`` and another ``gpu``.
#
# On your own model
# -----------------
# Put your snapshot in place of the example, with ``memory.load(path)``.
# ``perfrecipes memory`` also reads a log with the message, or a folder with a
# snapshot of each rank. Only a snapshot with a history can be replayed.

# sphinx_gallery_output_recorded = True
from perfrecipes import memory

mine = memory.example("one_step")
print(mine, mine.by("cause"), mine.findings(), sep="\n\n")
for gpu in ["RTX 4090", "A100 40GB"] if mine.events() else []:
    print(f"Would it fit on the {gpu}? {mine.replay(gpu=gpu).fits}")

# %%
# Takeaways
# ---------
# - Split the memory into tensors, unused reserve, and everything else. Each of
#   the three has its own cure, so find out first which is too large.
# - A full card needs fewer bytes. No setting of the allocator gives you those.
# - Sizes that change from step to step fragment the cache. Expandable segments
#   cure that, and a replay shows whether they are enough.
# - If the job ran for many steps first, :doc:`look for a leak
#   <growing_memory>`.
#
# A real snapshot ends at the request that failed. So a replay shows only that
# a fix gets past that request. To learn whether the whole step fits, use
# :doc:`a forecast </recipes/comm/fine_tune_fit>`.
#
# .. dropdown:: Try this: does the order of the batches matter?
#
#    Set ``LENGTHS = [23_500, 16_000]``. It fits, with no finding. The long
#    batch comes before the optimizer has any state, and the short one's
#    tensors fit in the segments that it leaves.
#
# Sources: torch's guide to `memory snapshots
# <https://pytorch.org/docs/stable/torch_cuda_memory.html>`_. The message's
# figures and the snapshot are from solutions to Stanford's course CS336.
