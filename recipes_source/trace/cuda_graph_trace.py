"""
Trace a CUDA graph with Kineto
==============================

You captured a training step as a CUDA graph and profiled it. One number in
the trace says that the graph is an order of magnitude faster. Another says
that it made the GPU do more work. Both are wrong. This recipe records such a
pair of traces correctly, explains the two numbers, and finds the true gain.

Kineto records GPU work for ``torch.profiler``. With a GPU this page traces a
model live. Without one it reads a public pair of traces (3 MB), and with no
network a modelled stand-in.
"""

# sphinx_gallery_order = 1
# sphinx_gallery_vary = "KERNELS = 1"
# sphinx_gallery_vary = "KERNELS, HOST_US = 50, 30"
# sphinx_gallery_try = "KERNEL_US = 100"
import os
import statistics
import tempfile

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule

from perfrecipes import Label, Table, hardware, style, trace

KERNELS, KERNEL_US, HOST_US = 8, 20, 60  # a toy step, for the prediction
WIDTH, BATCH, STEPS = 1024, 256, 7  # the model that a GPU traces
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
style.use()
device = hardware.pick_device()

# %%
# Predict what a graph saves
# --------------------------
# The host launches kernels into a queue, and the GPU takes them out. Whichever
# is slower sets the pace, so an eager step takes about
#
# .. math::
#
#    \text{kernels} \times \max(\text{host time}, \text{kernel time})
#
# A CUDA graph launches all the kernels with one call, which removes the host
# time. ``trace.simulate`` plays such a queue, with 1 µs between kernels.

toy = [KERNEL_US] * KERNELS
toy_eager = trace.simulate(toy, HOST_US, steps=200)
toy_graph = trace.simulate(toy, HOST_US, steps=200, cudagraph=True)
graph_us = max(KERNELS * (KERNEL_US + 1), 30)  # a replay costs the host 30 µs
predicted = KERNELS * max(HOST_US, KERNEL_US + 1) / graph_us

toy_pair = trace.compare(toy_eager, toy_graph)
assert abs(toy_pair.speedup / predicted - 1) < 0.02
print(f"predicted: {predicted:.2f}×")
toy_pair

# %%
# The GPU is busy for the same time either way. A graph speeds up no kernel: it
# closes the gaps between them, so the most that it can save is the idle time.
#
# Capture and profile, in plain PyTorch
# -------------------------------------
# A graph replays fixed kernels on fixed addresses. So the inputs are tensors
# that you keep and refill with ``copy_``. To capture, warm up on a separate
# CUDA stream, and then record one step on that stream.


def capture(step, optimizer):
    # Start the profiler once first, or it may miss the graph's kernels.
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True):
        pass
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):  # these are real steps: they change the weights
            optimizer.zero_grad(set_to_none=True)
            step()
    torch.cuda.current_stream().wait_stream(side)

    # Backward now allocates the gradients in the graph's own memory.
    # Never set them to None again between replays.
    optimizer.zero_grad(set_to_none=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph


# %%
# Empty the GPU's queue before the recording starts, and before it ends.


def record(step, path):
    plan = schedule(wait=0, warmup=2, active=STEPS, repeat=1)
    with profile(schedule=plan, acc_events=True) as profiler:
        for index in range(2 + STEPS):
            step()
            if index in (1, 1 + STEPS):  # the last warm-up, the last active
                torch.cuda.synchronize()
            profiler.step()
    profiler.export_chrome_trace(path)
    return trace.load(path, label=Label.measured(hardware.describe(device)))


# %%
# On a GPU, trace a small MLP's training step both ways. Otherwise, take
# Lei Mao's recordings of a similar one.

# sphinx_gallery_output_varies = True
if device.type == "cuda":
    layers = [(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(*sum(layers, ())).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, y = torch.randn(2, BATCH, WIDTH, device=device)

    def train():
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    cuda_graph = capture(train, optimizer)
    with tempfile.TemporaryDirectory() as folder:
        graph = record(cuda_graph.replay, f"{folder}/graph.json")
        eager = record(
            lambda: (optimizer.zero_grad(), train()), f"{folder}/eager.json"
        )
else:
    eager, graph = trace.example("mlp_eager"), trace.example("mlp_graph")
assert graph.summary().graph_kernels > 0 == eager.summary().graph_launches

fig, (top, bottom) = plt.subplots(2, figsize=(7.2, 6), sharex=True)
for ax, name, each in (bottom, "Graph", graph), (top, "Eager", eager):
    each.plot(ax)
    ax.set_title(f"{name}. {ax.get_title('left')}", pad=18)

# %%
# Thin vertical lines separate the steps, and each arrow leads from a launch to
# its kernel. Above, the arrows drop straight down: the queue was empty, and
# the white space before each kernel is the GPU waiting for the host. Below,
# the host launches a whole step at once. The arrows lean to the right because
# work is waiting in the queue, and the GPU's row has almost no gaps. Any grey
# kernels at its start have no launch in the trace.
#
# Two numbers that mislead
# ------------------------
# Take the public pair at face value. Add up the kernel time in each file, and
# compare the lengths of the ``ProfilerStep`` spans.

# sphinx_gallery_output_varies = True
pair = trace.example("mlp_eager"), trace.example("mlp_graph")
before, after = (t.summary() for t in pair)
more_work = after.kernel_ns / before.kernel_ns - 1
eager_step, graph_step = (
    statistics.mean(step["host_ns"] for step in summary.steps)
    for summary in (before, after)
)
true = trace.compare(*pair)
assert true.same_work and after.kernels_without_launch > 0
rows = [
    ["total kernel time", f"{more_work:.0%} more with the graph"],
    ["ProfilerStep length", f"{eager_step / graph_step:.0f}× faster"],
    ["the GPU's own clock", f"{true.speedup:.1f}× faster, same work"],
]
Table(["reading", "says"], rows, label=true.label)

# %%
# **The extra kernel time is not the graph's.** The host runs far ahead of a
# replaying GPU, so the warm-up steps were still in the queue when recording
# began. Their kernels are in the file, and their launches are not.
#
# **A ProfilerStep is the host's time.** It ends when the step is queued, not
# when it is done. For a graph, that is the cost of the launch and no more.
#
# The true gain
# -------------
# So take only the work that the recorded steps launched, and time it on the
# GPU's clock. ``trace.compare`` also checks that both ran the same kernels.

# sphinx_gallery_output_varies = True
step_ns = []
for each in eager, graph:
    own = [event for event in each.gpu if event.launch]
    span = max(e.end_ns for e in own) - min(e.start_ns for e in own)
    step_ns.append(span / len(each.steps))
comparison = trace.compare(eager, graph)
assert abs(step_ns[0] / step_ns[1] / comparison.speedup - 1) < 0.1
comparison

# %%
# As predicted, the busy time does not fall: the gain comes from the busy
# share. A graph that uses random numbers adds a few small kernels outside
# itself, to advance the generator.
#
# A replay runs no Python, so the trace does not say which operator each kernel
# came from. ``comparison.operators`` finds out, by matching each to an eager
# kernel with the same name and launch size.
#
# On your own model
# -----------------
# ``trace.capture`` does the warm-up, the capture and the recording for any
# function of no arguments. ``save`` writes a file that opens in Perfetto, here
# into a new folder.

# sphinx_gallery_output_varies = True
import tempfile

import torch
from torch import nn

from perfrecipes import hardware, trace

device = hardware.pick_device()
layer, batch = nn.Linear(64, 64).to(device), torch.randn(8, 64, device=device)
mine = trace.capture(lambda: layer(batch), steps=5)
path = tempfile.mkdtemp(prefix="eager_", dir=".") + "/trace.json"
mine.save(path)
if device.type == "cuda":
    replayed = trace.capture(lambda: layer(batch), cudagraph=True, steps=5)
print(trace.compare(mine, replayed) if device.type == "cuda" else mine)
print("The eager trace is in", path)

# %%
# On a CPU there is no graph to compare with, so it sums up the eager trace.
#
# Takeaways
# ---------
# - A graph removes idle time, and nothing else. Look at the busy share first.
# - Synchronize at both ends of a recording.
# - Time a step on the GPU's clock, never by its ``ProfilerStep``.
# - Keep an eager trace: it has the operator names that the replay lacks.
#
# The profiler slows the host, and so it flatters the graph. Confirm the gain
# with :doc:`a timer </beginner/timing>`. Below CUDA 12.6, set
# ``TEARDOWN_CUPTI=0`` and ``DISABLE_CUPTI_LAZY_REINIT=1`` before profiling a
# graph. If your step refuses to be captured, see :doc:`Make a training step
# capturable <make_capturable>`.
#
# .. dropdown:: Try this: what does a graph gain with ``KERNEL_US = 100``?
#
#    Nothing. The host needs 60 µs a kernel and the GPU 100, so the queue never
#    empties, and there is no idle time to remove.
#
# Sources: the reference for `torch.cuda.graph
# <https://docs.pytorch.org/docs/stable/generated/torch.cuda.graphs.graph.html>`_.
# The recorded traces are from Lei Mao's `CUDA graph capture examples
# <https://github.com/leimao/PyTorch-CUDA-Graph-Capture-Examples>`_ (MIT).
