"""
How the caching allocator works
===============================

``nvidia-smi`` shows more memory than your tensors take, and a job can run out
with gigabytes unused. Both come from torch's *caching allocator*, which stands
between your tensors and the GPU's driver. This tutorial builds that allocator
in 30 lines, and checks it against every address of a real training run.

It needs no GPU. It downloads one public recording, of 2 MB.
"""

# sphinx_gallery_order = 2
# sphinx_gallery_vary = "LARGE = 200"
# sphinx_gallery_vary = "LARGE = 50"
# sphinx_gallery_try = "LARGE = 400"
import itertools

import matplotlib.pyplot as plt

from perfrecipes import Label, memory, style

MIB = 2**20
LARGE = 100  # MiB

# %%
# Segments, blocks and pools
# --------------------------
# Getting memory from the driver is slow, and giving it back makes the CPU wait
# for the GPU. So torch asks for large pieces, called *segments*, and keeps
# them. It cuts each into *blocks*, one for each tensor. The bytes in tensors
# are *allocated*, and the bytes in segments are *reserved*. It has four rules:
#
# 1. A request is rounded up to 512 bytes. It goes to the small *pool* if it is
#    at most 1 MiB, and otherwise to the large one. Each CUDA *stream*, a queue
#    of GPU work, has its own two pools.
# 2. It takes the smallest free block of that pool which is large enough.
# 3. If there is none, the pool gets a new segment: 2 MiB for a small request,
#    20 MiB for one under 10 MiB, and otherwise just enough.
# 4. What is left of the block is split off, if it is worth keeping. A freed
#    block merges with its free neighbours in the same segment.


class Allocator:
    def __init__(self, driver):
        self.driver = driver  # it gives the address of a new segment
        self.segments = {}  # address: size
        self.free, self.used = {}, {}  # address: (size, pool)

    def allocate(self, size, stream=0):
        size = -(-size // 512) * 512
        is_small = size <= MIB
        pool = stream, is_small
        fitting = [(n, at) for at, (n, p) in self.free.items() if p == pool]
        room, at = min((f for f in fitting if f[0] >= size), default=(0, 0))
        if not room:
            room = size if is_small or size >= 10 * MIB else 20 * MIB
            room = -(-room // (2 * MIB)) * 2 * MIB
            self.segments[at := next(self.driver)] = room
        self.free.pop(at, None)
        if room - size > (0 if is_small else MIB):
            self.free[at + size], room = (room - size, pool), size
        self.used[at] = room, pool
        return at

    def release(self, at):
        size, pool = self.used.pop(at)
        if at + size in self.free and at + size not in self.segments:
            size += self.free.pop(at + size)[0]
        for start, (n, _) in list(self.free.items()):
            if start + n == at and at not in self.segments:
                at, size = start, n + size
        self.free[at] = size, pool


# %%
# Watch it fragment
# -----------------
# We make a large tensor and free it. Then we make a small one, and then
# another large one, of the same size as the first. Predict the reserved
# memory. Only one large tensor is ever alive, so is one large segment enough?

toy = Allocator(itertools.count(0, 2**32))
style.use()
fig, ax = plt.subplots(figsize=(7.2, 2.8))


def draw(moment):
    left = 0
    for address, size in toy.segments.items():
        ax.barh(moment, size / MIB, left=left, color="#D7DBE0")
        for at, (n, _) in toy.used.items():
            if 0 <= at - address < size:
                start = left + (at - address) / MIB
                ax.barh(moment, n / MIB, left=start, color=style.BLUE)
        left += size / MIB + 2


first = toy.allocate(LARGE * MIB)
draw(f"make {LARGE} MiB")
toy.release(first)
draw("free it")
toy.allocate(5 * MIB)
draw("make 5 MiB")
toy.allocate(LARGE * MIB)
draw(f"make {LARGE} MiB again")
assert sum(toy.segments.values()) == 2 * LARGE * MIB

ax.set(title="Segments in grey, and tensors in blue", xlabel="MiB")
ax.invert_yaxis()
style.stamp(fig, Label.modelled("the allocator above"))

# %%
# It reserves twice the large size. In the second row the tensor is gone and
# its segment stays. In the third, the small tensor takes the front of it, by
# rule 2. What is left is now too short for the large one, which needs a second
# segment. Nor can the first go back to the driver, since that takes only whole
# segments. This is *fragmentation*: the bytes are free, and of no use.
#
# Repeat a real run
# -----------------
# Torch can record every call of its allocator, in a *memory snapshot*. This
# one is of a small language model's training. We give our allocator the same
# requests, and tell it where the driver put each segment. It must work out
# each tensor's address itself.

# sphinx_gallery_output_recorded = True
run = memory.example("training")
events = run.events()
ours = Allocator(e.address for e in events if e.action == "segment_alloc")
for event in events:
    if event.action == "alloc":
        assert ours.allocate(event.size, event.stream) == event.address
    elif event.action == "free_completed":
        ours.release(event.address)

assert sum(ours.segments.values()) == run.peak_reserved
count = sum(event.action == "alloc" for event in events)
print(f"All {count:,} addresses agree, in {len(ours.segments)} segments.")
print(run.label)

# %%
# Every tensor lands where it did on the GPU. ``run.replay()`` does the same
# with the allocator of ``perfrecipes``, which also has torch's options. It
# agrees too.

assert run.replay().events() == events
ax = run.plot()

# %%
# The colours are the tensors, by what they are for, and each hill is a step.
# The weights start as "set-up". This run's optimizer makes new tensors for
# them in each update, so they then show as its state. The black line is the
# reserved memory. It climbs at first, and at the far right it is level: every
# request is now met from the cache, with no call to the driver. That is the
# point of caching. The price is the gap between the line and the highest hill.
# Here is where that gap lies:

ax = run.plot_segments(at="peak")

# %%
# Each row is a segment, and grey is free. Even at the peak, a few segments are
# mostly free, and many have a free end that is too short to use.
#
# One segment that grows
# ----------------------
# With ``PYTORCH_ALLOC_CONF=expandable_segments:True``, each pool has a single
# segment, and the driver adds pages of 20 MiB to its end. Any two neighbours
# can then merge, and a free page can go back by itself. A replay shows what
# that would have saved.

# sphinx_gallery_output_recorded = True
expandable = run.replay(expandable_segments=True)
assert run.peak_requested <= expandable.peak_reserved
print(f"In tensors, at most: {run.peak_requested / MIB:.0f} MiB")
print(f"Reserved: {run.peak_reserved / MIB:.0f} MiB")
print(f"Modelled, if expandable: {expandable.peak_reserved / MIB:.0f} MiB")

# %%
# On your own model
# -----------------
# :doc:`The next page </recipes/memory/out_of_memory>` shows how to record a
# snapshot. Put ``memory.load("yours.pickle")`` in place of the example.

# sphinx_gallery_output_recorded = True
from perfrecipes import memory

mine = memory.example("small")
print(mine, mine.by("line", top=5), sep="\n\n")

# %%
# Takeaways
# ---------
# - Allocated memory is your tensors. Reserved memory is torch's segments, and
#   it is what must fit. ``nvidia-smi`` shows that, plus CUDA's own.
# - A freed block is kept, for the same stream and the same pool.
# - One small tensor can keep a large segment from going back.
# - Before it gives up, torch returns every segment that is wholly free. So
#   calling ``torch.cuda.empty_cache()`` rarely prevents an error.
#
# .. dropdown:: Try this: does the size of the small tensor matter?
#
#    Set ``LARGE = 400``. The same 5 MiB tensor now keeps 395 MiB reserved and
#    unused. Then make the small tensor 1 MiB: it goes to the small pool, and
#    the large segment is used again, so the assert fails.
#
# Sources: torch's ``CUDACachingAllocator.cpp``, and its notes on `CUDA memory
# management <https://pytorch.org/docs/stable/notes/cuda.html>`_. The snapshots
# are from solutions to Stanford's course CS336.
