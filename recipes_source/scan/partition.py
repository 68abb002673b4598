"""
How scan splits into forward and backward graphs
================================================

``torch.compile`` unrolls a Python loop, so a long recurrence takes minutes to
compile. ``scan`` traces one step instead. To differentiate it, PyTorch cuts
that step's graph in two, and where the cut falls decides how much memory you
need. This recipe shows the cut, and what becomes of each value that crosses.

It runs on any CPU. :doc:`What autograd saves for backward
</beginner/saved_for_backward>` introduces joint graphs.
"""

# sphinx_gallery_order = 1
# sphinx_gallery_vary = "STEPS = 5"
# sphinx_gallery_vary = "BATCH, WIDTH = 3, 24"
# sphinx_gallery_try = "BATCH = WIDTH // 2"
# sphinx_gallery_thumbnail_number = 2
import logging
from timeit import timeit

import matplotlib.pyplot as plt
import torch
from torch._higher_order_ops import scan as torch_scan  # no public name yet

from perfrecipes import Label, Table, hardware, scan, style

STEPS, BATCH, WIDTH = 16, 8, 32

style.use()
torch.manual_seed(0)
# torch 2.11 would print every graph that scan makes.
logging.getLogger("torch._higher_order_ops.partitioner").disabled = True
W = (torch.randn(WIDTH, WIDTH) / WIDTH**0.5).requires_grad_()
h0 = torch.zeros(BATCH, WIDTH, requires_grad=True)
xs = torch.randn(STEPS, BATCH, WIDTH, requires_grad=True)

# %%
# From a loop to a scan
# ---------------------
# The *carry* is the state that a loop hands from one step to the next, here
# ``h``. A scan's *body* takes the carry and one slice of ``xs``, and returns
# the next carry and an output to stack. The two may not share memory, hence
# the clones.


def body(h, x):
    h = torch.tanh(h @ W + x)
    return h.clone(), h.clone()


def with_loop(h, xs):
    ys = []
    for x in xs:
        h, y = body(h, x)
        ys.append(y)
    return torch.stack(ys)


def with_scan(h, xs):
    return torch_scan(body, h, xs)[1]


ys = [f(h0, xs) for f in (with_loop, with_scan)]
gradients = [torch.autograd.grad(y.square().sum(), W) for y in ys]
torch.testing.assert_close(*ys)
torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)
print("equal outputs and gradients, with shape", list(ys[1].shape))

# %%
# Compile time against length
# ---------------------------
# The loop's graph should grow with every step, and the scan's not at all. We
# time only the tracing and partitioning, with the ``aot_eager`` back end.
# Inductor's code generation comes on top, and also follows the graph's size.

# sphinx_gallery_output_varies = True


def compile_cost(fn, length):
    sizes = []

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    inputs = torch.randn(length, BATCH, WIDTH, requires_grad=True)
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    # timeit holds off the garbage collector, whose pauses would swamp this.
    seconds = timeit(lambda: compiled(h0, inputs), number=1)
    return sizes[0], seconds


lengths = [4, 16, 32, 64]
compile_cost(with_loop, 2)  # warm up
fig, (left, right) = plt.subplots(1, 2, figsize=(7.2, 3))
for fn, line in [(with_loop, "o--"), (with_scan, "s-")]:
    nodes, seconds = zip(*(compile_cost(fn, n) for n in lengths), strict=True)
    assert (nodes[0] == nodes[-1]) == (fn is with_scan)
    left.plot(lengths, nodes, line, label=fn.__name__)
    right.plot(lengths, seconds, line)
left.set(xlabel="steps", title="Nodes in the graph")
right.set(xlabel="steps", title="Seconds to trace", ylim=(0, None))
left.legend()
style.stamp(fig, Label.measured(hardware.describe()))

# %%
# The dashed lines climb with the length, and the solid ones do not. That is
# the reason to use scan. The price is in the backward pass.
#
# The joint graph and its cut
# ---------------------------
# scan traces one step *together with its gradient*, and hands that joint graph
# to the min-cut partitioner. The part before the cut becomes the body of the
# forward scan. The part after it becomes the body of a second scan, which runs
# in reverse. Whatever crosses the cut must be stored **for every step**.
#
# Write the two scans by hand to see what must cross. The gradient of ``tanh``
# needs its output, and that of ``h @ W`` needs ``h`` and ``W``. ``W`` never
# changes, so we save two tensors of the size of ``h`` for each step.

h, saved = h0, []
for x in xs:
    saved.append((h, h := torch.tanh(h @ W + x)))
grad_h, grad_W = 0, 0
for before, after in reversed(saved):  # the loss is the sum of squares
    inner = (grad_h + 2 * after) * (1 - after**2)
    grad_h, grad_W = inner @ W.T, grad_W + before.T @ inner
torch.testing.assert_close(grad_W, gradients[1][0], rtol=1e-4, atol=1e-3)

predicted = sum(tensor.nbytes for tensor in saved[0])
default = scan.explain(body, h0, xs, save="default")
assert default.bytes_per_step == predicted + W.nbytes
ax = default.plot()

# %%
# The step runs down the left and its gradient down the right. Three values
# stand on the cut, and one is the trap: ``t(W)``. The gradient formula
# transposes ``W``. scan turns each view into a copy. The partitioner sees only
# one step, in which the copy and the original cost the same, so it may save
# the copy. So the whole weight is stored again at every step.

default

# %%
# The four policies
# -----------------
# It matters *which* value is saved, because scan sorts them into four kinds.
#
# - ``KEEP``: a value that the step computed. It is *stacked*: every step's
#   copy is stored, in one tensor.
# - ``CLONE``: the incoming carry. It is copied, and stacked.
# - ``REMOVE_XS``: a slice of ``xs``. That is stacked already, so it is free.
# - ``REMOVE_ADDITIONAL_INPUTS``: a tensor that the body closes over. Free too.
#
# ``W`` is free, and ``t(W)`` is not. Our option ``save="lean"`` tells the
# partitioner to compute transposes and other copies in the backward pass, and
# not to store them.

lean = scan.explain(body, h0, xs, save="lean")
assert lean.bytes_per_step == predicted
ax = lean.plot()

# %%
# The cut now has ``carry`` and ``W`` themselves, with ``tanh`` as before.
# ``W`` is in green, at no cost, and the two transposes, in pink, are now on
# the right. This is what we predicted.

lean

# %%
# Partition, or recompute everything?
# -----------------------------------
# Before scan was partitioned, it saved only the carries, and ran each step
# again in the backward pass. ``save="recompute"`` does that, and it shows the
# one policy that we have not met: ``x`` is needed again, and is free.

recompute = scan.explain(body, h0, xs, save="recompute")
assert recompute.bytes_per_step == h0.nbytes
recompute

# %%
# ``"lean"`` cut the memory with no extra matrix product, but ``"recompute"``
# needs one. A product's gradient takes two products, and running the step
# again adds a third.


def products(graph):
    mm = torch.ops.aten.mm.default
    return len(graph.graph.find_nodes(op="call_function", target=mm))


assert [products(e.backward) for e in (default, lean, recompute)] == [2, 2, 3]
Table(
    ["save", "bytes held", "products forward", "products backward"],
    [
        [e.save, e.held_bytes, products(e.forward), products(e.backward)]
        for e in (default, lean, recompute)
    ],
    label=Label.modelled(f"the partition of one step, for {STEPS} steps"),
)

# %%
# On your own model
# -----------------
# ``explain`` runs only a few steps, and takes ``meta`` tensors, so you can ask
# about a size that you could not afford to run.

import torch

from perfrecipes import scan

with torch.device("meta"):
    cell = torch.nn.Linear(2048, 2048)
    state, inputs = torch.zeros(16, 2048), torch.randn(4096, 16, 2048)


def my_body(h, x):
    return torch.relu(cell(h) + x), None


print(scan.explain(my_body, state, inputs).findings())

# %%
# The default would store a 16 MiB weight 4,096 times, which is 64 GiB. A body
# with no findings stacks no copy of a weight or an input.
#
# Takeaways
# ---------
# - scan compiles one step, whatever the length.
# - Each value on the cut is stored at every step, unless it *is* a slice of
#   ``xs`` or a closed-over tensor. A transposed copy of either is stored.
# - Partitioning saves the work of recomputing, and spends memory on it.
#
# This is the eager partition. Inductor breaks operators down first, and may
# cut elsewhere. scan is a prototype, and the policies are its private names.
# :doc:`Cut scan's memory <memory>` puts them to work.
#
# .. dropdown:: Try this: when is the stacked weight half of the bytes?
#
#    A step saves ``2 * BATCH * WIDTH`` values for the activations and ``WIDTH
#    * WIDTH`` for the weight, so at a batch of ``WIDTH / 2``. Recurrent models
#    usually run far below that, where the weight is nearly everything.
#
# Source: PyTorch's `scan.py
# <https://github.com/pytorch/pytorch/blob/main/torch/_higher_order_ops/scan.py>`_.
