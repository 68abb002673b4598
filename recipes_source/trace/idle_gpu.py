"""
Why is my GPU idle?
===================

GPU utilization is low, or you moved to a faster GPU and the model barely sped
up. The GPU is waiting for the host, and a trace can say why. This recipe shows
three causes on steps whose faults we plant, then diagnoses a real H100 trace,
and predicts what a fix would gain before you write it.

It needs no GPU. It reads two small public traces, or modelled stand-ins if
there is no network.
"""

# sphinx_gallery_order = 3
# sphinx_gallery_vary = "KERNELS, STEPS = 100, 4"
# sphinx_gallery_vary = "KERNELS, STEPS = 6, 1"
# sphinx_gallery_try = "QUERY_US = 100"
import itertools
import os

import matplotlib.pyplot as plt
import torch

from perfrecipes import hardware, style, trace

KERNELS, STEPS = 6, 4
QUERY_US = 100 * (KERNELS + 1)  # long enough for the queue to run out

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
style.use()

# %%
# Three ways to starve a GPU
# --------------------------
# The host puts kernels in a queue and the GPU takes them out. The GPU idles
# only when the queue is empty, so every cause is a way of letting it run dry.
# ``trace.simulate`` makes a trace of each, with a known answer.

short, long = [15] * KERNELS, [90] * KERNELS
planted = {
    "Short kernels": trace.simulate(short, host_us=60, steps=STEPS),
    "A synchronization": trace.simulate(
        long, 60, steps=STEPS, calls_us={"cudaStreamSynchronize": 20 * KERNELS}
    ),
    "One slow call": trace.simulate(
        long, 60, steps=STEPS, calls_us={"cudaGetDeviceProperties": QUERY_US}
    ),
}
fig, axes = plt.subplots(3, figsize=(7.2, 7.6))
for ax, (name, each) in zip(axes, planted.items(), strict=True):
    each.plot(ax)
    ax.set_title(f"{name}. {ax.get_title('left')}", pad=18)

# %%
# Look at the white space in each GPU lane, and then straight up from it.
#
# - **Short kernels** leave many small gaps. Each kernel ends before the next
#   is launched. The step is *launch-bound*.
# - **A synchronization** leaves one gap a step, at the end of the red bar. The
#   host waited for the queue to empty, so the GPU has nothing to run until the
#   next launch. ``loss.item()``, ``.cpu()`` and printing a tensor all do this.
# - **One slow call** leaves one gap a step, under a long orange bar. The GPU
#   finishes what was queued while the host is stuck in the driver.
#
# The idle time is the sum of the gaps between one kernel's end and the next
# one's start. With short kernels, each gap is the host's 60 µs less the
# kernel's 15. The finding's *cost* is that sum.

kernels = planted["Short kernels"].gpu
gaps = [(b.start_ns - a.end_ns) / 1000 for a, b in itertools.pairwise(kernels)]
found = planted["Short kernels"].findings()
assert set(gaps) == {60 - 15} and sum(gaps) == found[0].cost
found

# %%
# It tells the other two apart as well.

planted["A synchronization"].findings()

# %%
# The cost of a slow call is the time that the host spent inside it.

planted["One slow call"].findings()

# %%
# In a fourth cause, the host is away on work of its own, and the finding is
# ``host-busy``. It shows as one long gap with no CUDA call above it. In
# training that is usually a slow DataLoader, which wants a larger
# ``num_workers`` or cheaper samples. In inference it is often preprocessing.
# No CUDA graph helps with either. Record with ``with_stack=True``, and the
# finding names the line.
#
# Predict the gain
# ----------------
# The trap is to expect that removing a call saves all of its time. While the
# host sits in the call, the GPU is still working through its queue, so part of
# the call is free. ``trace.predict`` replays the trace in a loop, without the
# call, and that is where a finding's "saves about" comes from. Check it by
# hand: a step takes as long as the slower of the host and the GPU, which needs
# 1 µs between kernels.

slow = planted["One slow call"]
prediction = trace.predict(slow, without="cudaGetDeviceProperties")
host_us, gpu_us = KERNELS * 60, KERNELS * (90 + 1)
saved_us = (prediction.before_ns - prediction.after_ns) / 1000
assert saved_us == max(host_us + QUERY_US, gpu_us) - max(host_us, gpu_us)
print(f"removing a {QUERY_US} µs call saves {saved_us:.0f} µs a step")
prediction

# %%
# Diagnose a real trace
# ---------------------
# This is one inference step of a small BERT on an H100.

# sphinx_gallery_output_varies = True
bert = trace.example("bert")
assert len(bert.steps) == 1
ax = bert.plot()

# %%
# These are short kernels again. The host is at work throughout, and the GPU's
# lane is nearly empty. A faster GPU would thin only those blue lines.

# sphinx_gallery_output_varies = True
assert bert.findings()[0].code == "launch-bound"
bert.findings()

# %%
# Each finding ends with its gain, and the largest gain comes first. This gain
# is above the cost, since a graph also removes the idle time at the step's two
# ends. Give a finding to ``predict`` to see the step after its fix. For this
# one, a CUDA graph would run the same kernels back to back:

# sphinx_gallery_output_varies = True
graphed = trace.predict(bert, fix=bert.findings()[0])
assert graphed.after_ns >= bert.summary().devices.popitem()[1]["busy_ns"]
graphed

# %%
# Treat that as a ceiling. The profiler itself slows the host, most of all with
# ``with_stack=True``, so the step was not this slow without it. Any
# synchronization in the step must also go before it can be captured.
#
# Rank by time, not by count
# --------------------------
# It is tempting to hunt the call that appears most often. Here are the host
# calls of a cold start of AlexNet on an A100.

# sphinx_gallery_output_varies = True
alexnet = trace.example("alexnet")
calls = alexnet.summary().host_calls
query = calls["cudaGetDeviceProperties"]
assert query["count"] == 1

fig, ax = plt.subplots(figsize=(7.2, 4))
counts = [call["count"] for call in calls.values()]
millis = [max(call["total_ns"], 1000) / 1e6 for call in calls.values()]
ax.loglog(counts, millis, "o")
ax.set_ylim(top=10 * max(millis))  # room for the highest name
for name in {"cudaGetDeviceProperties", "cudaLaunchKernel", *list(calls)[:2]}:
    point = calls[name]["count"], calls[name]["total_ns"] / 1e6
    ax.annotate(name, point, (6, 4), textcoords="offset points")
ax.set(xlabel="number of calls", ylabel="total time (ms)", xlim=(0.7, 600))
ax.set_title("How often a call appears says little about its cost")
style.stamp(fig, alexnet.label)

# %%
# Each dot is one kind of call. Its height is its total time, which its count
# does not predict: the highest takes tens of seconds in a few calls. In a cold
# start, the first calls also pay to set CUDA up. That is harmless, and the
# cure is to warm up before you record. A call that is slow *on every step* is
# a real fault, and ``findings()`` tells the two apart.
#
# On your own model
# -----------------
# Put your step in the lambda. If you already have a file that
# ``torch.profiler`` wrote, use ``mine = trace.load("my_trace.json")`` instead.
# A CPU-only trace has no idle GPU, and so no findings. From a shell:
#
# .. code-block:: console
#
#    $ perfrecipes trace my_trace.json

# sphinx_gallery_output_varies = True
import torch

from perfrecipes import hardware, trace

device = hardware.pick_device()
layer = torch.nn.TransformerEncoderLayer(64, 4, device=device)
x = torch.randn(16, 2, 64, device=device)
mine = trace.capture(lambda: layer(x).sum().item())
print(mine.findings() or mine.breakdown())

# %%
# Takeaways
# ---------
# - Find the gaps in the GPU's lane, and look up at what the host was doing.
# - For many small gaps, launch fewer kernels. For a gap after a wait,
#   synchronize less. For a gap under a long call, move that call. For a gap
#   with no call above it, speed up the loader.
# - Removing host work saves time only if the GPU was idle during it.
#
# A busy GPU is not always a useful one: a kernel that occupies one
# multiprocessor, or an NCCL kernel that waits for another rank, counts as
# busy. The replay keeps each kernel's traced duration.
#
# .. dropdown:: Try this: what is the gain at ``QUERY_US = 100``?
#
#    Nothing. The host's step is then 6 × 60 + 100 = 460 µs, and the GPU's
#    about 6 × 90 = 540 µs. The queue never empties, so the call is free.
#
# The recorded traces are from AMD's `TraceLens
# <https://github.com/AMD-AGI/TraceLens>`_ and Meta's `HolisticTraceAnalysis
# <https://github.com/facebookresearch/HolisticTraceAnalysis>`_, both under the
# MIT licence.
