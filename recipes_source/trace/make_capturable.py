"""
Make a training step capturable
===============================

A CUDA graph records a step's kernels once, then replays them with one launch
and no Python. Few training steps can be captured as they stand: some lines
make capture fail, and others are captured and then train the wrong thing.
This recipe finds both kinds, rewrites them, and proves that the replayed step
learns what the original did.

It needs no GPU. With one it captures a real graph. Without one it replays a
recording of the operators, which goes wrong in the same ways.
"""

# sphinx_gallery_order = 2
# sphinx_gallery_vary = "STEPS = 20"
# sphinx_gallery_vary = "BATCH, CLASSES = 32, 7"
# sphinx_gallery_try = "self.x.co", "self.optimizer.zero_grad();self.x.co"
import itertools
import warnings

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from perfrecipes import Label, hardware, style, trace

STEPS, BATCH, CLASSES = 60, 128, 4
PAD = -1  # the label of a row that only fills the batch

style.use()
torch.manual_seed(0)
device = hardware.pick_device()
inputs = torch.randn(STEPS, BATCH, 16)
labels = (inputs @ torch.randn(16, CLASSES)).argmax(-1)
labels[:, 1:][torch.rand(STEPS, BATCH - 1) < 0.2] = PAD
rates = torch.linspace(0.02, 0.001, STEPS).tolist()


def new_model():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, CLASSES))


# %%
# An ordinary step
# ----------------
# This step drops the padding, clips the gradients, follows a learning-rate
# schedule and returns its loss. In eager mode there is nothing wrong with it.


def ordinary_step():
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters())
    batches = itertools.cycle(zip(inputs, labels, rates, strict=True))

    def step():
        x, y, rate = next(batches)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        logits = model(x)
        loss = F.cross_entropy(logits[y != PAD], y[y != PAD])
        loss.backward()
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        if norm > 0.25:
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        return loss.item()

    return step


step = ordinary_step()
expected = torch.tensor([step() for _ in range(STEPS)])

# %%
# Predict what breaks
# -------------------
# During capture no kernel runs, so no tensor has a value yet. During a replay
# no Python runs, so nothing that Python decided can change. That gives two
# questions to ask of every line.
#
# **Does Python need a tensor's value?** Three lines do: the ``if``, the
# ``item()``, and the mask, since the shape of its result depends on the data.
#
# **Does Python supply something new on each call?** It supplies four things:
# ``x``, ``y``, the learning rate, and the step count that AdamW keeps on the
# host.
#
# That makes seven. ``check_capture`` calls the step on the CPU, watches every
# operator, and compares one call with the next.

findings = trace.check_capture(ordinary_step())
assert len(findings) == 3 + 2 + 1 + 1
findings

# %%
# The ``frozen-`` findings are the dangerous ones. The others stop the capture
# with an error, but these give a graph that runs, fast, and is wrong.
#
# Rewrite it
# ----------
# Whatever changes between steps moves into a *static* tensor: one that keeps
# its address, and is refilled from outside the step. ``ignore_index`` replaces
# the mask. The ``if`` just goes, since ``clip_grad_norm_`` already clamps its
# factor on the device. The loss comes back as a tensor.


class Trainer:
    def __init__(self, device):
        self.model = new_model().to(device)
        self.x = inputs[0].to(device, copy=True)
        self.y = labels[0].to(device, copy=True)
        self.rate = torch.tensor(rates[0], device=device)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), self.rate, capturable=True, fused=True
        )

    def feed(self, i):
        self.x.copy_(inputs[i])
        self.y.copy_(labels[i])
        self.rate.fill_(rates[i])

    def step(self):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(self.x), self.y, ignore_index=PAD)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.25)
        self.optimizer.step()
        return loss.detach()


def train(step, feed):
    losses = []
    for i in range(STEPS):
        feed(i)
        losses.append(step().item())  # outside the step, this is allowed
    return torch.tensor(losses)


# On a GPU, torch warns when a capturable optimizer runs uncaptured.
warnings.filterwarnings("ignore", "This instance was constructed with")
assert not trace.check_capture(Trainer("cpu").step)
trainer = Trainer(device)
assert torch.allclose(train(trainer.step, trainer.feed), expected, atol=1e-3)

# %%
# Nothing is found now, and the losses are those of the ordinary step.
#
# Capture it
# ----------
# Warm up first, on the stream that will capture, so that the optimizer's state
# already exists. Every replay writes its loss into one tensor. On a CPU,
# ``make_fx`` stands in: it also repeats one call's operators without Python.


def capture(step):
    if device.type != "cuda":
        for _ in range(3):
            step()
        return make_fx(lambda: step())()
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        output = step()
    return lambda: (graph.replay(), output)[1]


# %%
# Two traps that raise no error
# -----------------------------
# Warm-up steps are real steps, which move the weights and AdamW's averages.
# Put those back *in place*, because the graph knows them by address. For the
# same reason, ``trainer.x = batch`` feeds the graph nothing.


def replayed(rewind=True, in_place=True):
    trainer = Trainer(device)
    replay = capture(trainer.step)
    trainer.kept = trainer.x, trainer.y  # the graph does not keep them alive
    if rewind:
        trainer.model.load_state_dict(new_model().state_dict())
        for state in trainer.optimizer.state.values():
            torch._foreach_zero_(list(state.values()))

    def rebind(i):
        trainer.x, trainer.y = inputs[i].to(device), labels[i].to(device)
        trainer.rate.fill_(rates[i])

    return train(replay, trainer.feed if in_place else rebind)


fig, ax = plt.subplots()
ax.plot(expected, color=style.GREY, alpha=0.35, lw=6, label="ordinary step")
for name, line, losses in [
    ("fed with copy_", "-", replayed()),
    ("warm-up not undone", "--", replayed(rewind=False)),
    ("fed with =", ":", replayed(in_place=False)),
]:
    assert torch.allclose(losses, expected, atol=1e-3) == (line == "-")
    ax.plot(losses, line, label=f"replayed, {name}")
ax.set(xlabel="step", ylabel="training loss", yscale="log")
ax.set_title("The best-looking curve is the broken one")
ax.legend()
style.stamp(fig, Label.measured(hardware.describe(device)))

# %%
# The solid line matches the grey original. The dashed one starts lower,
# because warm-up had already trained on the first batch. The dotted one ends
# lowest, because the graph never saw a second batch.
#
# On your own model
# -----------------
# Check your step on the CPU. Then :doc:`trace its graph <cuda_graph_trace>`.

import torch

from perfrecipes import trace

model, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
print(trace.check_capture(lambda: model(x)))

# %%
# Takeaways
# ---------
# - Inside the step, Python may neither read a value nor supply a new one.
# - Feed static tensors with ``copy_`` and ``fill_``, outside the step.
# - Undo the warm-up in place, or count it as training.
# - Compare the replayed losses with the eager ones before you time anything.
#
# The check sees only the path that its calls take, on a CPU. It misses work
# done every hundredth step, and a branch behind ``x.is_cuda``. Under autocast,
# also pass ``cache_enabled=False``.
#
# .. dropdown:: Try this: call zero_grad between replays
#
#    Add ``self.optimizer.zero_grad()`` to ``feed``. The losses still match,
#    but code outside the graph now finds every ``p.grad`` to be None.
#
# Source: ``help(torch.cuda.graph)``.
