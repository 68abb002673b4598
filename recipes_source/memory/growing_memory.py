"""
My memory grows every step
==========================

A job runs well for an hour, and then runs out of memory. Python frees a tensor
as soon as nothing refers to it, so something in your loop still does. This
recipe plants the commonest such leak, finds its line, and says at which step
the job would have died.

It needs no GPU. The first count is measured on the CPU, and the snapshots are
**modelled**.
"""

# sphinx_gallery_order = 2
# sphinx_gallery_vary = "TOKENS, STEPS = 512, 4"
# sphinx_gallery_vary = "TOKENS, STEPS = 8192, 12"
# sphinx_gallery_try = "score.detach()", "score.clone()"
import torch
from torch import nn

from perfrecipes import comm, memory, plan

TOKENS, WIDTH, STEPS = 4096, 512, 8

# %%
# An innocent list
# ----------------
# After each update, this loop scores a held-out batch, and keeps the score for
# a plot. A score is one number.


def build():
    up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
    return nn.Sequential(up, nn.GELU(), down)


def make_step(model, keep):
    optimizer, kept = torch.optim.AdamW(model.parameters()), []
    batch, held_out = torch.ones(TOKENS, WIDTH), torch.ones(TOKENS, WIDTH)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        score = model(held_out).square().mean()
        keep(kept, score)

    return step


def as_it_is(kept, score):
    kept.append(score)


# %%
# Predict
# -------
# The score has a ``grad_fn``, the last node of its *autograd graph*. Each node
# keeps the tensors that its gradient would need, until ``backward`` runs. For
# the score it never does. So each score keeps three tensors alive: the GELU's
# input, its output, and the model's output. That is (4 + 4 + 1) × ``WIDTH``
# float32 values for each token.

predicted = 9 * WIDTH * TOKENS * 4

# %%
# We can walk the graph of a real score, and add up what its nodes have saved.

model, held_out = build(), torch.ones(TOKENS, WIDTH)
nodes, saved = [model(held_out).square().mean().grad_fn], {}
for node in nodes:
    nodes += (each for each, _ in node.next_functions if each)
    for name in dir(node):
        if name.startswith("_saved") and torch.is_tensor(getattr(node, name)):
            saved[getattr(node, name).data_ptr()] = getattr(node, name).nbytes
for tensor in held_out, *model.parameters():  # these are alive anyway
    saved.pop(tensor.data_ptr(), None)

assert sum(saved.values()) == predicted
print(f"One score holds {predicted / 2**20:.0f} MiB")

# %%
# See it in a snapshot
# --------------------
# In a real job you do not know which variable to walk. So record a few steps
# under ``memory.record("run.pickle", always=True)``, and look at the history.
# Here a forecast for a T4 stands in for the recording.


def snapshot(keep, steps=STEPS):
    with torch.device("meta"):
        model = build()
    with comm.fake_tensors(model):
        step = make_step(model, keep)
        return plan.forecast(step, model, "T4", steps=steps).snapshot()


leaking = snapshot(as_it_is)
ax = leaking.plot()

# %%
# A healthy run is a row of equal hills. Here each step ends with more memory
# in use than it began with, which makes a staircase. ``findings()`` says how
# much more.

(finding,) = leaking.findings()
assert finding.code == "growing" and abs(finding.cost - predicted) < 16
leaking.findings()

# %%
# The line that it names is where the tensors were *made*. A snapshot cannot
# see what keeps them, so follow that line's result: here it goes into
# ``kept``.
#
# Over a few steps, a slow leak may be too small to see. Then take two
# snapshots, a long way apart, and subtract them.

grew = memory.diff(snapshot(as_it_is, 3), leaking)
assert sum(grew.values()) == (STEPS - 3) * finding.cost
grew

# %%
# The trap: a cure that does nothing
# ----------------------------------
# It is tempting to free the cache after each step, or to change the
# allocator's settings. Neither can free a tensor that you still refer to.

expandable = leaking.replay(expandable_segments=True)
assert expandable.findings()[0].cost == finding.cost

# %%
# Cut the graph instead. ``detach()`` keeps the number and drops its
# ``grad_fn``. Scoring under ``torch.no_grad()`` is better still, since it
# builds no graph at all.


def detached(kept, score):
    kept.append(score.detach())


mended = snapshot(detached)
ax = mended.plot()
print(mended.findings(), *mended.notes, sep="\n")

# %%
# The stairs are gone. Each step still keeps its four bytes, which the note
# reports, and which are too few to matter.
#
# On your own model
# -----------------
# Run at least four steps inside the block. On a GPU it writes a snapshot, and
# never overwrites a file. Without a GPU it does nothing.

# sphinx_gallery_output_varies = True
import tempfile

import torch

from perfrecipes import memory

device = "cuda" if torch.cuda.is_available() else "cpu"
path = f"{tempfile.mkdtemp()}/run.pickle"
with memory.record(path, always=True) as recording:
    model = torch.nn.Linear(1024, 1024, device=device)
    for _ in range(8):
        model(torch.ones(512, 1024, device=device)).sum().backward()
if recording.path:
    print(memory.load(recording.path).findings())
else:
    print("Not run: a snapshot needs a GPU.")

# %%
# Takeaways
# ---------
# - A tensor with a ``grad_fn`` holds its whole graph, until ``backward`` has
#   run on it. Keep ``.item()`` or ``.detach()``, and score under ``no_grad``.
# - ``total += score`` is the same leak, with no list in sight.
# - A slice keeps all of the tensor that it was cut from, even when it is
#   detached. Keep ``logits[:, 0].detach().cpu()``, which is a copy.
# - A staircase in the *tensors* is a leak. If only the reserved line climbs,
#   it is :doc:`fragmentation <out_of_memory>`.
#
# Keeping the *training* loss leaks next to nothing on the GPU, since
# ``backward`` has already freed what its graph saved.
#
# .. dropdown:: Try this: does a copy let go of the graph?
#
#    In ``detached``, keep ``score.clone()``. The stairs are back: a clone is
#    one more node of the same graph.
#
# Sources: torch's `FAQ on running out of memory
# <https://pytorch.org/docs/stable/notes/faq.html>`_.
