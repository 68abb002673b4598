"""
Ask the device once
===================

A *dispatcher* is the host code that picks a kernel. In FBGEMM, Meta's kernel
library, the FP8 dispatchers used to ask the driver for the GPU's type at every
launch. That call can take far longer than the kernel. This recipe finds such a
call in a trace, prices it, and caches it without the three faults of the
obvious fix.

It needs no GPU. On an NVIDIA GPU under Linux it calls the real
``cudaGetDeviceProperties``, and otherwise it asks for the CPU's name.
"""

# sphinx_gallery_order = 3
# sphinx_gallery_vary = "LAYERS, STEPS = 1, 2"
# sphinx_gallery_vary = "LAYERS, STEPS = 9, 5"
import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import matplotlib.pyplot as plt
import torch

from perfrecipes import fp8, hardware, style, trace

LAYERS, STEPS = 4, 3

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
torch.set_num_threads(1)  # on a busy CPU, threads that wait spoil timings
style.use()
device = hardware.pick_device()

# %%
# A dispatcher that keeps asking
# ------------------------------
# PyTorch already caches ``torch.cuda.get_device_properties``, so we call the
# CUDA runtime directly, as a C++ extension would. The product is a plain
# ``torch.mm``, which any GPU can run: the fault is the same for any kernel.

cudart = None
if device.type == "cuda" and torch.version.cuda and sys.platform == "linux":
    cudart = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")


def query(index):
    with torch.profiler.record_function("device query"):
        if cudart is None:
            return hardware.describe("cpu")  # on Linux, reads /proc/cpuinfo
        properties = ctypes.create_string_buffer(8192)  # a cudaDeviceProp
        if status := cudart.cudaGetDeviceProperties(properties, index):
            raise RuntimeError(f"CUDA error {status}")
        return properties.value.decode()  # its first field is the name


TUNED = {}  # a real library has a kernel for each kind of device


def gemm(x, ask):
    kernel = TUNED.get(ask(x.get_device()), torch.mm)
    return kernel(x, x)


# %%
# Ask once, and count the queries
# -------------------------------
# Keep the answer for each device. Ask under a lock, and store the answer only
# after the query has returned. ``fp8.once_per_device`` does the same. Without
# the fix, a trace has ``LAYERS * STEPS`` queries. With the fix, the only query
# falls in the warm-up, and the trace has none.


def careful(query):
    answers, lock = {}, threading.Lock()

    def ask(index):
        with lock:
            if index not in answers:
                answers[index] = query(index)
        return answers[index]

    return ask


x = torch.randn(64, 64, device=device)
ways = {"always": query, "once": careful(query)}
ways["once_per_device"] = fp8.once_per_device(query)
colours = {"device query": style.ORANGE, "aten::mm": style.BLUE}
fig, ax = plt.subplots(figsize=(7.2, 2.6))
for way, ask in ways.items():
    found = trace.capture(
        lambda ask=ask: [gemm(x, ask) for _ in range(LAYERS)], steps=STEPS
    )
    calls = [op for op in found.operators if op.name in colours]
    queries = sum(op.name == "device query" for op in calls)
    assert queries == (LAYERS * STEPS if way == "always" else 0)
    for op in calls:
        left = (op.start_ns - calls[0].start_ns) / 1e3
        ax.barh(way, op.duration_ns / 1e3, left=left, color=colours[op.name])
ax.set(xlabel="host time (µs)", ylim=(2.5, -0.5))
ax.set_title("Products in blue, and queries in orange")
style.stamp(fig, found.label)

# %%
# At the top, each product waits for a query. Below, they run back to back. No
# kernel changed, so a profile of kernels alone would never show this. In a
# trace of your own, look in ``summary().host_calls``, which ranks the calls to
# the CUDA runtime by their time.
#
# When does it matter?
# --------------------
# The query costs the same at any size, while an :math:`n \times n` product
# costs :math:`2n^3` operations. Take the query's cost from a public trace of
# an A100, and solve for the size at which the two are equal.

# sphinx_gallery_output_varies = True
a100 = trace.example("alexnet")
recorded = a100.summary().host_calls["cudaGetDeviceProperties"]
assert recorded["count"] == 1
query_s = recorded["total_ns"] / 1e9
even = (query_s * hardware.gpu("A100").half_flops / 2) ** (1 / 3)
print(f"One query: {query_s * 1e3:.2f} ms. {a100.label}")
print(f"Modelled: at its peak, a product takes that long at n = {even:,.0f}")

# %%
# A GPU computes while the host asks, so a benchmark of larger matrices shows
# no cost at all. Decoding uses small ones, and waits at every layer.
#
# The trap: three faults of the obvious fix
# -----------------------------------------
# The obvious fix keeps the answer in a static variable. Here it is in Python,
# with the check that such code also makes: is CUDA new enough for this GPU?


def obvious(query, check=lambda arch: None):
    arch = None

    def ask(index):
        nonlocal arch
        if arch is None:
            arch = query(0)
            check(arch)
        return arch

    return ask


# %%
# **It asks only device 0.** On a machine with two kinds of GPU, the second
# gets the first one's kernel.

gpus = ["sm_90", "sm_100"]
for fix in (obvious, careful):
    ask = fix(lambda index: gpus[index])
    print(f"{fix.__name__}: device 0 is {ask(0)}, device 1 is {ask(1)}")

# %%
# **Threads race to fill it.** A barrier holds one thread inside the query
# until a second gets in too. In C++ that race is undefined behaviour.


def queries_by_two_threads(fix, timeout):
    inside, asked = threading.Barrier(2, timeout=timeout), []

    def slow_query(index):
        asked.append(index)
        with suppress(threading.BrokenBarrierError):
            inside.wait()
        return gpus[index]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fix(slow_query), [0, 0]))
    return len(asked)


print("queries, obvious:", queries_by_two_threads(obvious, timeout=None))
print("queries, careful:", queries_by_two_threads(careful, timeout=0.2))

# %%
# **It stores the answer before checking it.** The check fails only once. A
# server that catches the error and retries then launches the unsupported
# kernel. With ``careful``, make the check a part of the query.


def old_cuda(arch):
    raise RuntimeError(f"{arch} needs CUDA 12.8")


ask = obvious(lambda index: "sm_100", old_cuda)
with suppress(RuntimeError):
    ask(0)
print("the second call launches on", ask(0))

# %%
# :doc:`The manual </docs/fp8_kernels>` has the right version in CUDA C++.
#
# On your own model
# -----------------
# Decorate any function of a device's index whose answer cannot change.

import torch

from perfrecipes import fp8


@fp8.once_per_device
def my_tile_size(index):
    print(f"asking device {index}")
    name = torch.cuda.is_available() and torch.cuda.get_device_name(index)
    return 128 if name and "H100" in name else 64


tiles = [my_tile_size(0) for _ in range(1000)]

# %%
# Takeaways
# ---------
# - A fixed cost on the host hurts small kernels most. Profile the small sizes.
# - Test the fix by counting calls. A count is exact, and a timing is not.
# - Cache for each device, fill under a lock, and store only what has passed.
#
# The A100's figure is one call in one trace, and yours will differ. Never
# cache what can change, such as free memory or the current device.
#
# .. dropdown:: Try this: which faults does ``functools.cache`` have?
#
#    Only the race. It keeps an answer for each argument and never keeps an
#    exception, but two threads that miss together both call the function.
#
#    .. code-block:: python
#
#       from functools import cache
#
#       assert queries_by_two_threads(cache, timeout=None) == 2
#
# FBGEMM's `pull request 4209 <https://github.com/pytorch/FBGEMM/pull/4209>`_
# made its FP8 kernels ask once. ``obvious`` follows the static variable that
# its dispatchers used. The A100 trace is from Meta's `HolisticTraceAnalysis
# <https://github.com/facebookresearch/HolisticTraceAnalysis>`_.
