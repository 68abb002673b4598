"""
Your first profiler trace
=========================

A timer says that a step is slow. A *trace* says why: it lists every operator
that ran, with its start and its length. This page records one with
``torch.profiler``, reads it, and uses it to find a line that makes hundreds
of calls where one would do.

It runs on any CPU, and traces a GPU too if it finds one. It writes two traces
into a new folder, ``first_trace_*``.
"""

# sphinx_gallery_order = 4
# sphinx_gallery_vary = "LAYERS, STEPS = 1, 1"
# sphinx_gallery_vary = "LAYERS, BATCH = 5, 7"
# sphinx_gallery_try = "prepare(batch)", "prepare(batch.requires_grad_())"
# sphinx_gallery_try = "2 * LAYERS - 1", "2 * LAYERS"
import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile, record_function, schedule

from perfrecipes import Label, Table, hardware, style, trace

LAYERS, BATCH, WIDTH, STEPS = 3, 128, 256, 3

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
torch.set_num_threads(1)  # on a busy CPU, threads that wait spoil timings
style.use()
torch.manual_seed(0)
device = hardware.pick_device()
measured = Label.measured(hardware.describe(device))

# %%
# A step to look at
# -----------------
# Here is a training step for a small network. ``record_function`` puts a name
# of your own on a stretch of the trace, and costs almost nothing when no
# profiler is running.

model = nn.Sequential()
for _ in range(LAYERS):
    model.extend([nn.Linear(WIDTH, WIDTH), nn.ReLU()])
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch, target = torch.randn(2, BATCH, WIDTH, device=device)


def normalize(rows):
    return torch.stack([row / row.norm() for row in rows])


def step(prepare):
    with record_function("prepare"):
        x = prepare(batch)
    with record_function("forward"):
        loss = F.mse_loss(model(x), target)
    with record_function("backward"):
        loss.backward()
    with record_function("update"):
        optimizer.step()
        optimizer.zero_grad()


# %%
# Record it
# ---------
# The first calls of anything are slow, and so are the profiler's own. A
# *schedule* leaves them out: this one waits for a step, warms up for two, and
# records the next ``STEPS``. ``profiler.step()`` tells it where a step ends.
#
# A GPU lags behind the *host*, the CPU that queues its work, so each step ends
# by waiting for it.

folder = Path(tempfile.mkdtemp(prefix="first_trace_", dir="."))


def record(prepare, path):
    plan = schedule(wait=1, warmup=2, active=STEPS, repeat=1)
    with profile(schedule=plan, acc_events=True) as profiler:  # CPU and GPU
        for _ in range(1 + 2 + STEPS):
            step(prepare)
            torch.get_device_module(device).synchronize()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    return profiler


profiler = record(normalize, folder / "before.json")

# %%
# Predict, then count
# -------------------
# Times change from run to run, but counts do not, so check those first. Each
# linear layer makes one matrix product going forward, an ``addmm``. Going
# backward it makes two, each an ``mm``: one for its weight's gradient and one
# for its input's. The first layer's input needs none.

averages = {event.key: event for event in profiler.key_averages()}
for name, n in {"aten::addmm": LAYERS, "aten::mm": 2 * LAYERS - 1}.items():
    assert averages[name].count == STEPS * n
    print(f"{name}: {n} calls a step, as predicted")

# %%
# What is in the file
# -------------------
# A trace is JSON: a list of events, each with a name, a start ``ts`` and a
# length ``dur``, in microseconds. Events nest, as the calls did. These are the
# ones that contain the first matrix product.


def host_events(path):
    events = json.loads(path.read_text())["traceEvents"]
    kinds = "user_annotation", "cpu_op"  # your names, and torch's operators
    events = [event for event in events if event.get("cat") in kinds]
    return sorted(events, key=lambda event: (event["ts"], -event["dur"]))


def contains(outer, inner):
    return 0 <= inner["ts"] - outer["ts"] <= outer["dur"] - inner["dur"]


events = host_events(folder / "before.json")
product = next(event for event in events if event["name"] == "aten::addmm")
stack = [event["name"] for event in events if contains(event, product)]
for depth, name in enumerate(stack):
    print("  " * depth + name)

# %%
# The trap: adding up the times
# -----------------------------
# That product's time is counted once in each of those four rows. So the
# *total* times in a profile add up to more than the run took, and sorting by
# them puts wrappers, such as ``aten::linear``, on top. An event's *self* time
# leaves out its children. That is the one to sort by, and to add.

# sphinx_gallery_output_varies = True
pair = averages["aten::linear"], averages["aten::addmm"]
assert pair[0].count == pair[1].count
rows = [[e.key, e.cpu_time_total, e.self_cpu_time_total] for e in pair]
Table(["operator", "total (µs)", "self (µs)"], rows, label=measured)

# %%
# ``aten::linear`` has the larger total, yet does little itself: its time is
# that of the ``addmm`` inside it.
#
# Read the timeline
# -----------------
# A table hides the order of things, and a timeline shows it. ``trace.load``
# reads the file and draws one. To zoom in and click on events, open the same
# file in `Perfetto <https://ui.perfetto.dev>`_.

before = trace.load(folder / "before.json", label=measured)
assert len(before.steps) == STEPS
operators = before.summary().operators
assert operators["aten::mm"]["count"] == averages["aten::mm"].count
fig, ax = plt.subplots(figsize=(7.2, 3.7))
ax = before.plot(ax, step=STEPS // 2)

# %%
# This is the middle step, with time running to the right. The top row holds
# our four phases, of which the last is too short for its name, and each row
# below holds what the one above it called. Under ``forward`` and ``backward``
# are a few wide bars, the matrix products. Under ``prepare`` the bars are too
# thin to tell apart, so the plot counts them. The height there is the share of
# the time that they fill. That is the look of *overhead*: many calls, each
# doing almost nothing. (On a GPU, the lower rows show launches and kernels
# instead.)
#
# Fix it, and look again
# ----------------------
# ``normalize`` takes a norm and a quotient for each row of the batch. One call
# of each can do all the rows. Check that the answer is the same, record, and
# compare the phases.


def normalize_at_once(rows):
    return rows / rows.norm(dim=1, keepdim=True)


torch.testing.assert_close(normalize_at_once(batch), normalize(batch))
record(normalize_at_once, folder / "after.json")
phases = ["prepare", "forward", "backward", "update"]
fig, ax = plt.subplots(figsize=(7.2, 3))
for name, shift, norms in [("before", -0.2, BATCH), ("after", 0.2, 1)]:
    found = host_events(folder / f"{name}.json")
    calls = Counter(event["name"] for event in found)
    assert calls["aten::linalg_vector_norm"] == STEPS * norms
    spent = [sum(e["dur"] for e in found if e["name"] == p) for p in phases]
    ax.barh(torch.arange(4) + shift, spent, 0.4, label=name)
ax.set(yticks=range(4), yticklabels=phases, title="The fix touches one phase")
ax.set(xlabel=f"host time in {STEPS} steps (µs)", ylim=(3.5, -0.5))
ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
style.stamp(fig, measured)

# %%
# Only ``prepare`` does less work, so any other change is noise. Its gain is
# overstated, since the profiler adds a cost to every call. Use the profiler to
# find a problem, and :doc:`a timer <timing>` to measure the fix.
#
# On your own model
# -----------------
# Wrap your step in a function of no arguments. ``trace.capture`` warms it up,
# records it and loads the result; give it ``path=`` to keep the file.

# sphinx_gallery_output_varies = True
import torch

from perfrecipes import hardware, trace

device = hardware.pick_device()
layer = torch.nn.Linear(256, 256, device=device)
x = torch.randn(128, 256, device=device)
mine = trace.capture(lambda: layer(x).relu().sum().backward(), steps=3)
print(mine.summary())

# %%
# Takeaways
# ---------
# - Warm up, then record a few steps. More only make the file larger.
# - Name the phases of your step with ``record_function``.
# - Check counts against a prediction before you trust times.
# - Events nest: add self times, never totals.
#
# A trace shows operators, not the Python between them; ``with_stack=True``
# adds that, at a higher cost. On a GPU, an operator's host time is only the
# time to launch its kernels.
#
# .. dropdown:: Try this: what if the batch needs a gradient?
#
#    Write ``prepare(batch.requires_grad_())`` in the step. The first layer
#    must now find its input's gradient too, so predict ``2 * LAYERS`` calls
#    of ``mm`` in place of ``2 * LAYERS - 1``.
#
# Source: the documentation of ``torch.profiler``, in
# ``help(torch.profiler.profile)``.
