"""
Time PyTorch code without fooling yourself
==========================================

Two people time the same line and disagree by a factor of a hundred. This page
shows how a stopwatch can mislead you. Then it measures this machine's limits,
so that you can tell whether a time is *good*.

It runs on any CPU, in under 2 GB of memory, and uses a GPU if it finds one.
"""

# sphinx_gallery_order = 1
# sphinx_gallery_vary = "N = 64"
# sphinx_gallery_vary = "N = 700"
# sphinx_gallery_try = '"large layer, batch 1": (1', '"batch 32": (32'
# sphinx_gallery_thumbnail_number = 2
import operator
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import torch
from torch.utils.benchmark import Timer
from torch.utils.flop_counter import FlopCounterMode

from perfrecipes import Label, Table, hardware, style

N = 384  # the side of the matrices that we time

style.use()
torch.manual_seed(0)
device = hardware.pick_device()
measured = Label.measured(hardware.describe(device))
a, b = torch.randn(2, N, N, device=device)

# %%
# One call is not a measurement
# -----------------------------
# Time one matrix product 200 times. On a GPU, ``wait`` waits for it to end.

# sphinx_gallery_output_varies = True
wait = torch.get_device_module(device).synchronize
samples = []
for _ in range(200):
    wait()
    start = time.perf_counter()
    product = a @ b
    wait()
    samples.append((time.perf_counter() - start) * 1e6)
assert torch.allclose(product.double(), a.double() @ b.double(), atol=1e-4 * N)

low, median, high = statistics.quantiles(samples[10:], n=4)
fig, ax = plt.subplots(figsize=(7.2, 3))
ax.axhspan(low, high, color=style.ORANGE, alpha=0.5, label="middle half")
ax.plot(samples, ".", markersize=3, label="one call")
ax.plot(0, samples[0], "o", color=style.RED, label="the first call")
title = f"The median is {median:,.0f} µs, and the IQR {high - low:,.0f} µs"
ax.set(xlabel="call", ylabel="time (µs)", ylim=(0, None), title=title)
ax.legend(frameon=True, framealpha=0.9)
style.stamp(fig, measured)

# %%
# Every dot did the same work. The first calls also pay for what happens only
# once, such as loading kernels and starting threads, so **warm up** before you
# measure. Other programs interrupt a call now and then, and one long
# interruption spoils a mean. So report the **median**, and the height of the
# orange band, the interquartile range (IQR). Distrust any gain below that.
#
# The timer uses one thread
# -------------------------
# ``torch.utils.benchmark.Timer`` does all this for you, and has a trap of its
# own. It runs your code on one thread, unless you pass ``num_threads``.

seen = set()
Timer("seen.add(torch.get_num_threads())", globals={"seen": seen}).timeit(5)
assert seen == {1}
print("threads while timing:", *seen)


def measure(fn):
    threads = torch.get_num_threads()  # as many as your program has
    timer = Timer("fn()", globals={"fn": fn}, num_threads=threads)
    return timer.blocked_autorange(min_run_time=0.5).median


# %%
# A GPU returns before it has finished
# ------------------------------------
# On a GPU, ``a @ b`` only puts a kernel in a queue, and Python carries on at
# once. A stopwatch around the call then times the queueing. Any queue behaves
# this way, so without a GPU we hand the products to a worker thread.

# sphinx_gallery_output_varies = True
on_gpu, worker = device.type == "cuda", ThreadPoolExecutor(max_workers=1)
launch, side = (operator.call, 12 * N) if on_gpu else (worker.submit, 3 * N)
big = torch.randn(side, side, device=device)
for _ in range(2):  # the first round warms up
    start = time.perf_counter()
    jobs = [launch(torch.mm, big, big) for _ in range(5)]
    queued = time.perf_counter() - start
    worker.submit(wait).result()
    done = time.perf_counter() - start
assert on_gpu or all(job.done() for job in jobs)
rows = [["the calls return", queued * 1e3], ["the work is done", done * 1e3]]
Table(["stop the clock when", "five products (ms)"], rows, label=measured)

# %%
# Only the second row is the time of the work. Call
# ``torch.cuda.synchronize()`` before you start the clock and before you stop
# it, or use ``Timer``, which does both.
#
# Is that time any good?
# ----------------------
# Compare a time with the least that the work could take, its *floor*. Every
# call has a fixed cost. It must also move its bytes through memory, and do its
# floating-point operations (FLOPs). The slowest of the three decides:
#
# .. math::
#
#    t \ge \max\left(t_\text{call},\ \frac{\text{bytes}}{\text{bandwidth}},\
#    \frac{\text{FLOPs}}{\text{peak}}\right)
#
# Measure each limit with work that strains it alone. The tensors for bandwidth
# must be too large for the caches, or you measure those.

one = torch.ones(1, 1, device=device)
call = measure(lambda: one @ one)
source, target = torch.ones(2, 2**25, device=device)
copying = 2 * source.nbytes / measure(lambda: target.copy_(source))
bandwidth = max(copying, source.nbytes / measure(source.sum))
side = 8192 if on_gpu else 1536
square = torch.randn(side, side, device=device)
peak = 2 * side**3 / measure(lambda: square @ square)

# %%
# An :math:`m \times k` by :math:`k \times n` product makes :math:`mn` outputs
# with :math:`k` multiplies and adds each, so it costs :math:`2mkn` FLOPs. It
# reads both inputs and writes the output. FLOPs divided by bytes is its
# *arithmetic intensity*. The *roofline* plot shows speed against intensity,
# under a roof that the bandwidth and the peak set. Here are three products.

# sphinx_gallery_output_varies = True
shapes = {
    "tiny layer, batch 16": (16, 8, 8),
    "large layer, batch 1": (1, 4096, 8192),
    "large layer, batch 256": (256, 4096, 8192),
}
fig, ax = plt.subplots(figsize=(7.2, 4.4))
intensity, rows = torch.logspace(-1, 3.5, 400), []
roof = (intensity * bandwidth).clamp(max=peak) / 1e9
limits = f"roof: {bandwidth / 1e9:,.0f} GB/s, {peak / 1e9:,.0f} GFLOP/s"
ax.loglog(intensity, roof, color=style.GREY, linewidth=2, label=limits)
for name, (m, k, n) in shapes.items():
    x, w = torch.randn(m, k, device=device), torch.randn(n, k, device=device).T
    flops, nbytes = 2 * m * k * n, 4 * (m * k + k * n + m * n)
    with FlopCounterMode(display=False) as counter:
        assert nbytes == x.nbytes + w.nbytes + (x @ w).nbytes
    assert flops == counter.get_total_flops()
    times = call, nbytes / bandwidth, flops / peak
    bound = ["overhead", "memory", "compute"][times.index(max(times))]
    seconds = measure(lambda x=x, w=w: x @ w)
    rows.append([name, bound, max(times) * 1e6, seconds * 1e6])
    point = flops / nbytes, flops / seconds / 1e9
    ax.plot(*point, "o", markersize=9)
    ax.annotate(name, point, (6, -9), textcoords="offset points", va="top")
ax.set(xlabel="arithmetic intensity (FLOPs a byte)", ylabel="GFLOP/s")
ax.set(title="Three reasons to be slow", ylim=(ax.get_ylim()[0] / 2, None))
ax.legend(loc="lower right")
style.stamp(fig, measured)
columns = ["work", "bound by", "modelled floor (µs)", "measured (µs)"]
Table(columns, rows, label=measured)

# %%
# - **Far below the roof: overhead-bound.** The tiny layer's work takes less
#   time than the call itself, so a faster kernel would change nothing. Make
#   fewer calls: batch them, or use ``torch.compile`` or a CUDA graph.
# - **Under the slope: memory-bound.** The large layer at batch 1 waits for its
#   weight to arrive, as a language model does for each token that it decodes.
#   Move fewer bytes: use a narrower dtype, fuse operators, raise the batch.
# - **Under the flat part: compute-bound.** Only cheaper arithmetic will help.
#
# The gap between a large layer and the roof is what a better kernel could win.
# A point can be a little above the roof, since we only measured the limits.
#
# On your own model
# -----------------
# Put in your model and input. For the bytes, this counts only the weights.

# sphinx_gallery_output_varies = True
import torch
from torch.utils.benchmark import Timer
from torch.utils.flop_counter import FlopCounterMode

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(2048, 2048, device=device).requires_grad_(False)
x = torch.randn(64, 2048, device=device)
with FlopCounterMode(display=False) as counter:
    model(x)
names, threads = {"model": model, "x": x}, torch.get_num_threads()
timer = Timer("model(x)", globals=names, num_threads=threads)
ns = 1e9 * timer.blocked_autorange(min_run_time=0.5).median
flops = counter.get_total_flops()
nbytes = sum(p.nbytes for p in model.parameters())
print(f"Measured on {device!r}: {ns / 1e6:.3g} ms")
print(f"That is {flops / ns:,.0f} GFLOP/s, and {nbytes / ns:,.1f} GB/s")

# %%
# If one rate is near this machine's peak, that is your limit. If both are far
# below, suspect overhead, and :doc:`record a trace <first_trace>`.
#
# Takeaways
# ---------
# - Warm up, repeat, and report a median with its spread.
# - Give ``Timer`` your program's ``num_threads``.
# - On a GPU, synchronize on both sides of the clock.
# - Find the floor before you optimize: it says which change can help.
#
# The roofline ignores caches, so small tensors that are used again can beat
# its memory limit. Its peak is for float32, and a GPU's is far higher for
# narrower types. ``FlopCounterMode`` counts no elementwise work.
#
# .. dropdown:: Try this: which batch makes the large layer compute-bound?
#
#    While the weight dominates the bytes, a batch of :math:`m` does
#    :math:`2mkn` FLOPs on :math:`4kn` bytes, an intensity of :math:`m/2`. The
#    roof bends at ``peak / bandwidth``, so the answer is about
#    ``2 * peak / bandwidth``. Add that batch to ``shapes`` and run again.
#
# Sources: PyTorch's `benchmark utilities
# <https://pytorch.org/docs/stable/benchmark_utils.html>`_, and Horace He's
# `Making Deep Learning Go Brrrr From First Principles
# <https://horace.io/brrr_intro.html>`_ for the three regimes.
