"""
Cut scan's memory
=================

You ported a loop to ``scan`` and it ran out of memory. By default scan can
hold many times what the loop did. This recipe finds the cause, tries four ways
of saving on three kinds of model, and times them. It also shows where you
should keep the loop.

It runs on any CPU, and needs a C++ compiler for ``torch.compile``. It builds
on :doc:`How scan splits into forward and backward graphs <partition>`.
"""

# sphinx_gallery_order = 2
# sphinx_gallery_vary = "BATCH = 3"
# sphinx_gallery_vary = "STEPS, WIDTH = 23, 64"
# sphinx_gallery_try = "STEPS = 196"
# sphinx_gallery_thumbnail_number = 1
import logging
import os
from functools import partial

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer
from torch.utils.checkpoint import checkpoint

from perfrecipes import Label, Table, hardware, scan, style

STEPS, BATCH, WIDTH, STATE = 49, 8, 128, 16
MODES = ["default", "lean", "recompute", "sqrt"]

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
style.use()
torch.manual_seed(0)
# torch 2.11 would print every graph that scan makes.
logging.getLogger("torch._higher_order_ops.partitioner").disabled = True


def learnt(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).requires_grad_()


W, U = learnt(WIDTH, 4 * WIDTH), learnt(WIDTH, 4 * WIDTH)


def lstm(carry, x):
    h, c = carry
    i, f, g, o = (h @ W + x @ U).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return (h, c), h


state = learnt(BATCH, WIDTH), learnt(BATCH, WIDTH)
tokens = learnt(STEPS, BATCH, WIDTH)

# %%
# Find the stacked weights
# ------------------------
# Ask what this LSTM would hold, before you run it.

default = scan.explain(lstm, state, tokens, save="default")
print(f"scan holds   {default.held_bytes:>11,} bytes")
print(f"a loop holds {default.loop_bytes:>11,} bytes")
default.findings()

# %%
# Nearly all of it is two transposed weights, stored once for every step.
#
# The trap: a checkpoint in the body
# ----------------------------------
# In a loop you would wrap the step in ``checkpoint``, which keeps only its
# inputs and runs it again in the backward pass. Try that in both, and ask the
# allocator what is held.


def loss(body, save):
    run = scan.loop if save == "loop" else partial(scan.run, save=save)
    return run(body, state, tokens)[1].sum()


def checkpointed(carry, x):
    return checkpoint(lstm, carry, x, use_reentrant=False)


rows = []
for save in "loop", "default":
    steps = (partial(loss, body, save) for body in (lstm, checkpointed))
    rows.append([save, *(scan.measure(step).held_bytes for step in steps)])
assert rows[1][1] == default.held_bytes + 4  # the loss takes four bytes
Table(["bytes", "plain", "checkpointed"], rows, label=Label.measured("a CPU"))

# %%
# The checkpoint cuts the loop's bytes. On torch 2.11 and 2.13, scan ignores
# it, and does not say so. The ``save`` argument of ``scan.run`` always works:
#
# - ``"lean"`` stops stacking copies of weights and inputs.
# - ``"recompute"`` keeps only the carries, and runs each step twice.
# - ``"sqrt"`` also runs each step twice, but keeps one carry for each chunk of
#   :math:`\sqrt{T}` steps. In a loop, that is a checkpoint around each chunk:


def in_chunks():
    options = {"use_reentrant": False, "preserve_rng_state": False}
    carry, total, run = state, 0, partial(scan.loop, lstm)
    for chunk in tokens.split(round(STEPS**0.5)):
        carry, ys = checkpoint(run, carry, chunk, **options)
        total = total + ys.sum()
    return total


by_hand = scan.measure(in_chunks).held_bytes
sqrt = scan.explain(lstm, state, tokens, save="sqrt").held_bytes
assert abs(by_hand - sqrt) <= 4 * state[0].nbytes  # within two carries
print(f"by hand {by_hand:,} bytes; with sqrt {sqrt:,}")

# %%
# Three kinds of model
# --------------------
# Add two models to the LSTM. The *selective scan*, the recurrence in Mamba,
# has a large carry and almost no weights. In a stack of layers, each step is a
# layer, and the weights are the ``xs``. Here is what each holds between the
# two passes.

A = (-torch.rand(WIDTH, STATE)).requires_grad_()


def selective(h, step):
    x, delta, B, C = step
    delta = F.softplus(delta)
    h = (delta[..., None] * A).exp() * h + (delta * x)[..., None] * B[:, None]
    return h, torch.einsum("bdn,bn->bd", h, C)


def layer(h, weights):
    return h + F.gelu(h @ weights[0]) @ weights[1] / STEPS, None


ssm_inputs = [learnt(STEPS, BATCH, n) for n in (WIDTH, WIDTH, STATE, STATE)]
stack = learnt(STEPS, WIDTH, WIDTH), learnt(STEPS, WIDTH, WIDTH)
models = {
    "LSTM": (lstm, state, tokens),
    "selective scan": (selective, learnt(BATCH, WIDTH, STATE), ssm_inputs),
    "layers": (layer, state[0], stack),
}
rows = []
for name, model in models.items():
    found = [scan.explain(*model, save) for save in MODES]
    held = [each.held_bytes for each in found]
    assert held == sorted(held, reverse=True)
    rows.append([name, *(n // 1000 for n in [found[0].loop_bytes, *held])])
predicted = Label.modelled(f"the partition of one step, for {STEPS} steps")
Table(["kB held", "loop", *MODES], rows, label=predicted)

# %%
# ``"lean"`` cures the two models that have weights, and does almost nothing
# for the selective scan, whose bytes are its state. That one needs ``"sqrt"``.
#
# Memory against time
# -------------------
# What runs out is the *peak*, which includes the backward pass's own buffers.
# Measure it for the LSTM, with the time of a step, under ``torch.compile``.

# sphinx_gallery_output_varies = True
costs, threads = {}, torch.get_num_threads()
for save in ["loop", *MODES]:
    torch.compiler.reset()
    step = partial(loss, lstm, save)
    step = step if save == "loop" else torch.compile(step, fullgraph=True)
    peak = scan.measure(step).peak_bytes
    timer = Timer("f().backward()", globals={"f": step}, num_threads=threads)
    costs[save] = peak / 1e6, 1e3 * timer.blocked_autorange().median
assert costs["lean"][0] < costs["default"][0]

fig, axes = plt.subplots(1, 2, sharey=True, figsize=(7.2, 2.8))
for i, name in enumerate(["peak memory (MB)", "time of a step (ms)"]):
    values = [each[i] for each in costs.values()]
    bars = axes[i].barh(list(costs), values)
    axes[i].bar_label(bars, fmt="%.1f", padding=3)
    axes[i].set(xlabel=name, xlim=(0, 1.2 * max(values)), ylim=(4.5, -0.5))
fig.suptitle("An LSTM, as an eager loop and as a compiled scan")
style.stamp(fig, Label.measured(f"{hardware.describe()}, with Inductor"))

# %%
# Any mode but ``"default"`` comes close to the loop's memory. ``"sqrt"`` holds
# the least between the passes, but rebuilds a whole chunk at once, so on a
# short sequence its peak need not be the lowest. Storing the weights also
# takes time, so a mode that computes more need not be slower.
#
# Where a loop wins
# -----------------
# Eager scan is a Python loop with extra copying. Compiled, it can gain where a
# step is many small operations, which Inductor fuses. A loop often has the
# lower peak too, since it frees each step's values as the backward pass goes
# by. scan holds whole stacks to the end, and makes a reversed copy of each.
#
# Use scan for compile time, and ``"sqrt"`` for a long sequence with a large
# state. Do not use it for a short loop that runs eagerly.
#
# On your own model
# -----------------
# Take the first mode that fits your budget, since the later ones do more
# arithmetic. ``explain`` rules a mode out without running it, and ``measure``
# confirms the peak of one that is left.

import torch

from perfrecipes import scan

BUDGET = 3_000_000  # bytes
cell = torch.nn.GRUCell(128, 128)
mine = (  # your body, init and xs
    lambda h, x: (cell(x, h), None),
    torch.zeros(8, 128),
    torch.randn(49, 8, 128),
)
for save in ["default", "lean", "recompute", "sqrt"]:
    needs = scan.explain(*mine, save).held_bytes
    if needs <= BUDGET:
        used = scan.measure(lambda s=save: scan.run(*mine, s)[0].sum())
        needs = used.peak_bytes
    print(f"save={save!r}", "fits" if needs <= BUDGET else "does not fit")
    if needs <= BUDGET:
        break

# %%
# Takeaways
# ---------
# - If the body has weights, do not use scan's default partition unexamined.
# - ``"lean"`` recomputes only copies, and values that depend on the weights
#   alone. ``"recompute"`` and ``"sqrt"`` add a forward pass.
# - Recomputing cannot repeat dropout, so pass its masks in ``xs``.
#
# The times are a CPU's, and say nothing about a GPU. The bytes depend only on
# shapes and on the partition.
#
# .. dropdown:: Try this: what happens to each mode at four times the steps?
#
#    The bytes held grow fourfold for the loop and for three of the modes, and
#    twofold for ``"sqrt"``.
#
# Source: PyTorch's `scan.py
# <https://github.com/pytorch/pytorch/blob/main/torch/_higher_order_ops/scan.py>`_.
