"""
What autograd saves for backward
================================

Training takes far more memory than inference, because the forward pass keeps
tensors that the backward pass will need. This tutorial counts them for a
function of three operations. Then it draws the graph that ``torch.compile``
works on, and shows how one cut through it trades memory for arithmetic.

It runs on any CPU. The last block needs a C++ compiler.
"""

# sphinx_gallery_order = 6
# sphinx_gallery_vary = "BATCH = 64"
# sphinx_gallery_vary = "WIDTH, HIDDEN = 8, 100"
import matplotlib.pyplot as plt
import torch

from perfrecipes import Label, Table, style

BATCH, WIDTH, HIDDEN = 256, 16, 64

style.use()
torch.manual_seed(0)
x = torch.randn(BATCH, WIDTH, requires_grad=True)
w = torch.randn(WIDTH, HIDDEN, requires_grad=True)
on_cpu = Label.measured("the CPU")


def f(x, w):
    return (x @ w).sin().cos()


# %%
# Each operation saves for itself
# -------------------------------
# The derivative of :math:`\sin(a)` is :math:`\cos(a)`, so ``sin`` must keep
# its input until backward. So must ``cos``. The product keeps ``x`` and ``w``,
# but those exist anyway, and cost nothing more. We predict two *activations*,
# of ``BATCH * HIDDEN`` floats each.
#
# ``saved_tensors_hooks`` shows every tensor as it is saved. Views share their
# memory, so we count each storage once.


def held_bytes(fn, *args, free=()):
    storages = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        fn(*args)
    for tensor in (*args, *free):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


ACTIVATION = 4 * BATCH * HIDDEN
assert held_bytes(f, x, w) == 2 * ACTIVATION
print(f"{held_bytes(f, x, w):,} bytes = 2 × {ACTIVATION:,}")

# %%
# That is wasteful. The second activation is the sine of the first, so backward
# could work it out again. But eager autograd sees one operation at a time, and
# cannot know.
#
# The joint graph
# ---------------
# ``torch.compile`` sees more. One of its stages, AOTAutograd, traces forward
# and backward together into a *joint graph*. A *partitioner* then makes two
# graphs of it. We can call that stage alone, with a compiler that does
# nothing, and keep what goes into the partitioner and what comes out.

from functorch import compile as aot


def split(fn, partitioner, budget=1.0):
    graphs = []

    def spy(joint, inputs, **options):
        with torch._functorch.config.patch(activation_memory_budget=budget):
            halves = partitioner(joint, inputs, **options)
        graphs.extend(module.graph for module in (joint, *halves))
        return halves

    traced = aot.aot_function(fn, aot.nop, partition_fn=spy)
    traced(x, w)  # the first call traces
    return traced, graphs


def operations(graph):
    return [node.name for node in graph.nodes if node.op == "call_function"]


like_eager = split(f, aot.default_partition)
joint, forward, backward = like_eager[1]
assert held_bytes(like_eager[0], x, w) == 2 * ACTIVATION
print("joint graph:", *operations(joint))

# %%
# The first three are ``f``, where ``mm`` is the matrix product. The rest are
# the chain rule, and ``t`` is a transpose. ``default_partition`` splits them
# where eager mode would, and holds the same two activations.
#
# Choose a better cut
# -------------------
# A *cut* is a set of tensors to save, from which everything that backward
# needs can be computed again. Give each tensor its size as a cost, and the
# cheapest such set is a *minimum cut*, which a standard algorithm finds. This
# is what ``torch.compile`` uses.
#
# Saving ``mm`` alone is enough, so we predict one activation, and one ``sin``
# that runs twice. Saving only the inputs would hold less still, but the
# partitioner repeats a matrix product only if you lower
# ``activation_memory_budget``. That runs from 1, the usual cut, to 0, only the
# inputs.

min_cut = aot.min_cut_rematerialization_partition
cuts = {
    "as in eager mode": like_eager,
    "min-cut": split(f, min_cut),
    "min-cut, budget 0": split(f, min_cut, budget=0),
}
expected = torch.autograd.grad(f(x, w).sum(), (x, w))

rows = []
for name, (traced, (_, forward, backward)) in cuts.items():
    gradients = torch.autograd.grad(traced(x, w).sum(), (x, w))
    torch.testing.assert_close(gradients, expected)
    twice = [op for op in operations(forward) if op in operations(backward)]
    rows.append([name, held_bytes(traced, x, w), ", ".join(twice) or "none"])
assert [row[1] for row in rows] == [2 * ACTIVATION, ACTIVATION, 0]
Table(["partition", "bytes held", "run twice"], rows, label=on_cpu)

# %%
# All three give the same gradients. To see how they differ, draw the joint
# graph once for each, with forward along the top and backward returning
# underneath.

PLACES = {
    "primals_1": (0.6, 3), "primals_2": (2, 3.6), "mm": (3.6, 3),
    "sin": (6.2, 3), "cos": (8, 3), "tangents_1": (8, 0), "sin_1": (6.2, 1.8),
    "neg": (6.2, 0.9), "mul": (6.2, 0), "cos_1": (3.6, 1.2), "mul_1": (3.6, 0),
    "t": (0.6, 1.8), "mm_1": (0.6, -0.4), "t_1": (2, 1.8), "mm_2": (2, 0.6),
}  # fmt: skip
NAMES = {"primals_1": "x", "primals_2": "w", "tangents_1": "gradient"}


def draw(ax, joint, forward, backward):
    saved = {node.name for node in backward.find_nodes(op="placeholder")}
    early, late = ({n.name for n in g.nodes} for g in (forward, backward))
    nodes, boxes = [n for n in joint.nodes if n.name in PLACES], {}
    for node in nodes:
        name = node.name
        colour = style.SKY if name in early else "#E5E7EB"
        if name in early and name in late:
            colour = style.ORANGE if name in saved else style.PINK
        text = NAMES.get(name, name.split("_")[0])
        box = {"boxstyle": "round", "fc": colour, "ec": "none"}
        boxes[name] = ax.text(*PLACES[name], text, ha="center", bbox=box)
        for source in node.all_input_nodes:
            a, b, mid = boxes[source.name], boxes[name], (0.5, 0.5)
            arrow = {"arrowstyle": "->", "color": style.GREY}
            arrow |= {"patchA": a, "patchB": b, "shrinkA": 5, "shrinkB": 5}
            ax.annotate("", mid, mid, b, a, arrowprops=arrow)
    ax.set(xlim=(0, 8.8), ylim=(-0.7, 4.1))
    ax.axis("off")


# %%
# Blue runs in forward only and grey in backward only. Orange is saved, and
# pink runs in both.

fig, axes = plt.subplots(3, figsize=(7.2, 8.4))
for ax, (name, (traced, graphs)) in zip(axes, cuts.items(), strict=True):
    draw(ax, *graphs)
    ax.set_title(f"{name} ({held_bytes(traced, x, w):,} bytes held)")
style.stamp(fig, on_cpu)

# %%
# In the first graph, ``mm`` and ``sin`` are both orange. In the second,
# ``sin`` has turned pink: half the memory, for one more cheap operation. The
# orange transposes are views, and cost nothing. In the third, ``mm`` is pink
# too. Only the inputs are held, and the step has four matrix products in place
# of three.
#
# The trap: recomputing may not lower the peak
# --------------------------------------------
# Zero bytes held does not mean zero bytes needed. Backward must first rebuild
# what forward threw away, so for one layer the peak is no lower. Recomputing
# pays when there are many layers, each cut on its own. They all hold their
# tensors at the same time, but only one at a time rebuilds them.
#
# On your own model
# -----------------
# ``scan.measure`` asks the allocator what any step holds, compiled or not.
# Here it is compiled, with two budgets.

import os

import torch
from torch import nn

from perfrecipes import scan

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
batch = torch.randn(256, 16)
for budget in (1.0, 0.5):
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        fn = torch.compile(model)
        held = scan.measure(lambda fn=fn: fn(batch).sum()).held_bytes
    print(f"Measured with a budget of {budget}: {held:,} bytes held")

# %%
# Try this at your real batch size. The partitioner ignores the budget if the
# inputs and weights take more bytes than the tensors that it would store.
#
# Takeaways
# ---------
# - In eager mode, each operation saves what its own derivative needs.
# - A compiler sees the joint graph, and saves a cheap cut through it.
# - Min-cut repeats cheap operations. A lower budget repeats expensive ones
#   too.
# - Bytes held between the passes are not the peak.
#
# The real partitioner weighs more than size, such as which operations can be
# fused, and its choices change between releases. ``torch._functorch.config``
# is private.
#
# .. dropdown:: Try this: what does a longer chain hold?
#
#    Eager mode holds four activations, one for each sine or cosine. Min-cut
#    still holds one, since all four follow from ``mm``.
#
#    .. code-block:: python
#
#       def g(x, w):
#           return f(x, w).sin().cos()
#
#       cut = split(g, min_cut)[0]
#       print(held_bytes(g, x, w), held_bytes(cut, x, w))
#
# Source: ``min_cut_rematerialization_partition`` in PyTorch's `partitioners.py
# <https://github.com/pytorch/pytorch/blob/main/torch/_functorch/partitioners.py>`_.
