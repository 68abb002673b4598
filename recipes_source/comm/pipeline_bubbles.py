"""
Pipeline bubbles
================

A pipeline gives each rank some of a model's layers, its *stage*, and cuts the
batch into *microbatches* so that the stages can work at once. They still idle
while the pipeline fills and drains, and that idle time is the *bubble*. This
recipe runs three schedules on real ranks, checks their idle time and memory
against formulas, and forecasts them for a Llama on H100s.

It needs ``transformers``, and no GPU. Each stage sleeps in place of computing.
"""

# sphinx_gallery_order = 8
# sphinx_gallery_vary = "RANKS, MICROBATCHES = 2, 4"
# sphinx_gallery_vary = "ROWS, WIDTH = 2, 64"
# sphinx_gallery_try = "MICROBATCHES = 16"
# sphinx_gallery_thumbnail_number = 1
import time
import weakref

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import pipelining
from transformers import LlamaConfig

from perfrecipes import Label, Table, comm, plan, style

style.use()
RANKS, MICROBATCHES = 4, 8  # a multiple of the ranks
FORWARD = 0.03  # seconds for one microbatch on one rank. Backward takes twice
ROWS, WIDTH = 4, 256  # of a microbatch
SCHEDULES = {  # each with the number of stages that it gives a rank
    "GPipe": (pipelining.ScheduleGPipe, 1),
    "1F1B": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
}

# %%
# Predict
# -------
# *GPipe* runs every forward pass, and then every backward pass. *1F1B*, for
# "one forward, one backward", starts each backward pass as soon as it can.
# *Interleaved* 1F1B gives each rank :math:`v` smaller stages.
#
# A *turn* is one stage's two passes on one microbatch. With :math:`p` ranks
# and :math:`m` microbatches, a rank works for :math:`vm` turns, and waits
# :math:`p - 1` while the pipeline fills and drains. The first rank holds the
# activations of each microbatch that it has run forward and not yet backward.

p, m, idle, held = RANKS, MICROBATCHES, {}, {}
for name, (_, v) in SCHEDULES.items():
    idle[name] = (p - 1) / (v * m + p - 1)
    held[name] = min(m, m if name == "GPipe" else p + (v > 1) * (p - 1) / v)
    print(f"{name}: idle {idle[name]:.0%}, holds {held[name]:g} microbatches")

# %%
# Run the schedules
# -----------------
# This stage notes when it works, and how many of the tensors that were saved
# on its rank are alive.


class Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, stage):
        ctx.stage, activation = stage, x.clone()
        ctx.save_for_backward(activation)
        stage.alive.add(activation)
        stage.work(stage.seconds, style.BLUE)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.stage.work(2 * ctx.stage.seconds, style.ORANGE)
        return gradient, None


class Stage(torch.nn.Linear):
    def __init__(self, *state):
        super().__init__(WIDTH, WIDTH)
        self.seconds, self.spans, self.alive = state

    def forward(self, x):
        return Work.apply(super().forward(x), self)

    def work(self, seconds, colour):
        start, alive = time.perf_counter(), len(self.alive)
        time.sleep(seconds)
        self.spans.append((start, time.perf_counter(), colour, alive))


# %%
# A ``PipelineStage`` wraps a module, and a schedule drives a rank's stages.
# The first rank gives the input, and the last gives the target. We time the
# second of two steps, since the first also sends shapes between the stages.


def run(rank, name):
    schedule_class, v = SCHEDULES[name]
    spans, alive, stages = [], weakref.WeakSet(), []
    for index in range(rank, v * p, p):
        module = Stage(FORWARD / v, spans, alive)
        stages.append(pipelining.PipelineStage(module, index, v * p, "cpu"))
    schedule = schedule_class(stages if v > 1 else stages[0], m, F.mse_loss)
    x = torch.ones(m * ROWS, WIDTH)
    for _ in range(2):
        spans.clear()
        dist.barrier()
        schedule.step(*[x] * (rank == 0), target=x if rank == p - 1 else None)
    return spans


by_rank = comm.run_ranks(lambda r: {n: run(r, n) for n in SCHEDULES}, RANKS)
label = Label.measured(f"{RANKS} gloo ranks that sleep in place of computing")
figure, axes = plt.subplots(3, sharex=True, figsize=(7.2, 5))
for ax, name in zip(axes, SCHEDULES, strict=True):
    for rank, own in enumerate(by_rank):
        for start, end, colour, _ in own[name]:
            left = start - by_rank[0][name][0][0]
            ax.barh(rank, end - start, left=left, color=colour, ec="white")
    ax.set(title=name, ylabel="rank", yticks=range(p), ylim=(p - 0.5, -0.5))
    ax.grid(False)
ax.set_xlabel("seconds (blue is forward, orange is backward)")
style.stamp(figure, label)

# %%
# The white space is the bubble. In GPipe the first rank sits idle in the
# middle, while the last forward pass travels down and the first gradient
# travels back.
#
# The trap: 1F1B is no faster
# ---------------------------
# 1F1B looks busier, and is often taken to shrink the bubble. It only moves the
# white space about. Interleaving does shrink it, since smaller stages fill the
# pipeline sooner.

# sphinx_gallery_output_varies = True
rows = []
for name, (_, v) in SCHEDULES.items():
    spans = [span for own in by_rank for span in own[name]]
    starts, ends, _, _ = zip(*spans, strict=True)
    busy = (sum(ends) - sum(starts)) / (p * (max(ends) - min(starts)))
    alive = max(span[3] for span in by_rank[0][name]) / v  # a stage is 1/v
    assert alive == held[name]
    rows.append([name, f"{idle[name]:.0%}", f"{1 - busy:.0%}", alive])
Table(["schedule", "formula", "idle", "microbatches held"], rows, label=label)

# %%
# The formula leaves out the time to send, so the measured idle share is a
# little higher. What 1F1B saves is memory. It holds at most :math:`p`
# microbatches, so you can raise :math:`m`, which shrinks the bubble, at no
# cost. Interleaving needs more memory, and :math:`v` times the messages.
#
# The same schedules on H100s
# ---------------------------
# A forecast plays each stage's kernels in the order of torch's own schedule.
# The formula assumes equal stages, so first give a Llama a tiny vocabulary.


def llama(vocabulary):
    config = LlamaConfig(num_hidden_layers=8 * RANKS, vocab_size=vocabulary)
    return plan.Job(config, "H100", length=2048)


job = llama(256)
for name in [*SCHEDULES, "zero-bubble"]:
    bubble = job.forecast(pp=p, microbatches=m, schedule=name).pipeline.bubble
    assert abs(bubble - idle.get(name, bubble)) < 0.03
    print(f"{name}: idle {bubble:.0%}, modelled")

# %%
# The forecast agrees with the formula. No other stage needs the weights'
# gradients, so the *zero-bubble* schedule puts them off until the rank would
# be idle.
#
# A real model's last stage also has a large head, and the loss:

uneven = llama(256_000).forecast(pp=p, microbatches=m)
ax = uneven.pipeline.plot()
uneven.findings()

# %%
# The last stage has no gap between its passes, and the others wait for it in
# every turn. So the mean idle share, in the title, is far above that stage's.
# More microbatches cannot close these gaps. Move the layers instead.
#
# On your own model
# -----------------
# Build one rank's stage, and yield its step. The function runs once for each
# stage. A whole script works too: ``perfrecipes forecast --gpus 4 train.py``.

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from perfrecipes import comm, plan


def stage(mesh):
    rank, part = mesh.get_rank(), torch.nn.Linear(8192, 8192, device="meta")
    with comm.fake_tensors(part):
        x = torch.ones(8 * 4096, 8192)
        own = PipelineStage(part, rank, mesh.size(), "cpu")
        schedule = Schedule1F1B(own, 8, loss_fn=torch.nn.MSELoss())
        yield lambda: schedule.step(*[x] * (rank == 0), target=x), part


print(plan.forecast_pipeline(stage, {"pp": 4}).pipeline)

# %%
# Takeaways
# ---------
# - The idle share is :math:`(p - 1) / (vm + p - 1)`. With four microbatches
#   for each rank, it is under a fifth.
# - 1F1B has GPipe's bubble and far less memory, so prefer it.
# - Interleave when the batch is too small for more microbatches.
# - Balance the stages before you tune the schedule.
#
# A sleep takes the same time for any size. A real microbatch that is too small
# leaves its GPU underused, which limits how far :math:`m` can rise.
#
# .. dropdown:: Try this: double the microbatches
#
#    Set ``MICROBATCHES = 16``. The idle share of GPipe and 1F1B falls to 16%,
#    which is what interleaving gave before. GPipe's memory doubles, and that
#    of 1F1B stays the same.
#
# Sources: `torch.distributed.pipelining
# <https://pytorch.org/docs/stable/distributed.pipelining.html>`_. The formulas
# are from Narayanan et al. (2021), `Efficient Large-Scale Language Model
# Training on GPU Clusters <https://arxiv.org/abs/2104.04473>`_.
