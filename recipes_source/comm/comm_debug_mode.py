"""
See collectives with CommDebugMode
==================================

A tensor-parallel model's code has no call that communicates, yet its ranks
exchange tensors in every step: DTensor inserts the collectives for you.
``CommDebugMode`` shows them. Here you predict the collectives of a small MLP,
find them on four real ranks, and catch a plan that is correct but needs twice
as many.

It needs Linux or macOS and no GPU. It writes into a new folder, ``comm_*``.
"""

# sphinx_gallery_order = 1
# sphinx_gallery_vary = "RANKS = 2"
# sphinx_gallery_vary = "TOKENS, WIDTH = 5, 24"
import re
import tempfile

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor import parallel as tp
from torch.distributed.tensor.debug import CommDebugMode

from perfrecipes import Label, comm, style

RANKS, TOKENS, WIDTH = 4, 32, 64
HIDDEN = 64 * RANKS


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu())


def model_and_input():
    torch.manual_seed(0)  # the same weights and input in every process
    return MLP(), torch.randn(TOKENS, WIDTH, requires_grad=True)


# %%
# Predict the all-reduce
# ----------------------
# Tensor parallelism gives each rank a slice of the hidden units. A rank
# computes its slice with part of ``up``, applies the ReLU, and multiplies by
# the matching part of ``down``. What comes out has the full shape of the
# output, but is only one term of a sum. We can play every rank by hand.

model, x = model_and_input()
ups = model.up.weight.chunk(RANKS, dim=0)
downs = model.down.weight.chunk(RANKS, dim=1)
terms = [(x @ u.T).relu() @ d.T for u, d in zip(ups, downs, strict=True)]
assert torch.allclose(sum(terms), model(x), atol=1e-5)

style.use()
fig, axes = plt.subplots(1, RANKS + 1, figsize=(7.2, 2.6))
titles = [f"{'+ ' * (r > 0)}rank {r}" for r in range(RANKS)] + ["= output"]
for ax, term, title in zip(axes, [*terms, model(x)], titles, strict=True):
    ax.imshow(term.detach()[:10, :7], cmap="RdBu", vmin=-0.5, vmax=0.5)
    ax.set_title(title, loc="center")
    ax.axis("off")
fig.suptitle("Each rank holds one term of every output value")
style.stamp(fig, Label.measured("the CPU: one corner of each tensor"))

# %%
# Blue is positive and red negative. No rank's panel matches the output, and
# their sum does. Summing a tensor across ranks is an **all-reduce**, so the
# forward pass needs one. The backward pass is its mirror image: every rank
# used all of ``x``, so each holds one term of its gradient. The prediction is
# **one all-reduce forward, and one backward**.
#
# Find it on real ranks
# ---------------------
# A *plan* says how to split each layer: ``ColwiseParallel`` by its outputs,
# and ``RowwiseParallel`` by its inputs. The step runs inside
# ``CommDebugMode``. ``comm.run_ranks`` starts the processes, and calls our
# function in each. A count means little if the model is wrong, so each also
# checks its gradient.

PLAN = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
folder = tempfile.mkdtemp(prefix="comm_", dir=".")


def debug_step(plan):
    model, x = model_and_input()
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    tp.parallelize_module(model, dist.init_device_mesh("cpu", (RANKS,)), plan)
    x.grad = torch.zeros_like(x)  # or timing decides if autograd copies it
    with CommDebugMode() as mode:
        model(x).square().sum().backward()
    assert torch.allclose(x.grad, expected, atol=1e-5)
    return mode, {str(op): n for op, n in mode.get_comm_counts().items()}


def on_rank(rank):
    mode, counts = debug_step(PLAN)
    if rank == 0:  # all ranks would write the same file
        mode.generate_json_dump(f"{folder}/dump.json", noise_level=1)
    return counts, [mode.generate_comm_debug_tracing_table(n) for n in (0, 1)]


counts, tables = comm.run_ranks(on_rank, world_size=RANKS)[0]
assert counts == {"c10d_functional.all_reduce": 2}
tables = [re.sub(r"\x1b\[[\d;]*m", "", each) for each in tables]  # no colours
print(tables[0])

# %%
# ``MLP.down`` has the forward all-reduce and ``MLP.up`` the backward one, as
# predicted. A parent's count includes its children's, so the six lines are
# only two collectives.
#
# Turn up the noise
# -----------------
# That table has a ``noise_level`` of 0. Level 1 adds placements and DTensor's
# operations, 2 adds plain tensors' operations, and 3 trivial ones such as
# ``detach``. Level 1 explains a collective. Here is the forward pass of
# ``MLP.down``. ``mode.log_comm_debug_tracing_table_to_file`` saves a table.

section = tables[1][tables[1].index("MLP.down") :].partition("BACKWARD")[0]
print(re.sub(r"(?m)^ {8}", "", section).rstrip())

# %%
# Look at the ``sharding`` of ``aten.mm``. Its left input is split by columns,
# ``Shard(dim=1)``, and its right input by rows, ``Shard(dim=0)``. Both are cut
# along the dimension that the product sums over, so each rank ends with one
# term of the sum. That is the picture above, in DTensor's words.
#
# Browse the JSON dump
# --------------------
# For a real model, the JSON dump is easier to explore than the table. Open a
# module below to see its placements and operations. On the website you can
# also filter the tree, or drop your own dump on it, as in :doc:`the
# stand-alone viewer </docs/viewer>`. The file stays in your browser.

comm.read_dump(f"{folder}/dump.json")

# %%
# The trap: a plan that is right, and slow
# ----------------------------------------
# Suppose that some code between the two layers wants to see all the hidden
# units. The quick fix is to have ``up`` return a full tensor and ``down``
# accept one. The numbers stay right, so no test will object.

GATHERED = {
    "up": tp.ColwiseParallel(output_layouts=Replicate()),
    "down": tp.RowwiseParallel(input_layouts=Replicate()),
}
gathered = comm.run_ranks(lambda rank: debug_step(GATHERED)[1], RANKS)[0]
assert sum(gathered.values()) == 4
print(*(f"{n} {op}" for op, n in sorted(gathered.items())), sep="\n")

# %%
# Twice the collectives, for the same gradient. The new ones gather the hidden
# layer and its gradient, the widest tensors in the model. The fix is the first
# plan: keep the hidden units sharded from ``up`` to ``down``, and let only
# elementwise code stand between them.
#
# What CommDebugMode does not show
# --------------------------------
# It gives no bytes, no process group and no line of source. :doc:`The next
# recipe <find_extra_collectives>` records those, and is free of these limits,
# which we found on torch 2.13:
#
# - It does not count ``send``, ``recv`` or ``barrier``, so a pipeline-parallel
#   model can look silent.
# - A compiled model runs eagerly under it, and ``fullgraph=True`` raises.
# - Calling one module twice in a step raises ``IndexError``, and the hooks
#   left behind break the model afterwards. ``ReLU(inplace=True)`` raises too.
# - A collective that checkpointing runs again is listed under the backward
#   pass. The optimizer's are listed under some module's forward pass.
#
# On your own model
# -----------------
# Put your model, input and plan in the first lines of the function. Assert on
# the totals, and it is a test that fails when a change adds a collective.
# Under ``torchrun``, the ``with`` block works as it stands.

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel as tp
from torch.distributed.tensor.debug import CommDebugMode

from perfrecipes import comm


def my_step(rank):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(2)))
    x = torch.randn(32, 64, requires_grad=True)
    plan = {"0": tp.ColwiseParallel(), "1": tp.RowwiseParallel()}
    tp.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    with CommDebugMode() as mode:
        model(x).sum().backward()
    return mode.get_total_counts()


print("collectives on each rank:", comm.run_ranks(my_step, world_size=2))

# %%
# Takeaways
# ---------
# - A column-parallel layer and a row-parallel layer cost one all-reduce in
#   each direction. Predict the count first, so that you notice an extra one.
# - Level 0 says where a collective is, and level 1 says why.
# - A wasteful plan gives the right numbers. Only counting finds it.
#
# .. dropdown:: Try this: what if the input does not require a gradient?
#
#    The backward all-reduce goes, since it only sums the gradient of ``x``.
#    Each rank's weight gradients are already complete. A first layer is often
#    in this position, so profile a block with an input that requires a
#    gradient, or you will count too few.
#
#    .. code-block:: python
#
#       def as_first_layer(rank):
#           model, x = model_and_input()
#           mesh = dist.init_device_mesh("cpu", (RANKS,))
#           tp.parallelize_module(model, mesh, PLAN)
#           with CommDebugMode() as mode:
#               model(x.detach()).sum().backward()
#           return mode.get_total_counts()
#
#       assert comm.run_ranks(as_first_layer, RANKS)[0] == 1
#
# Sources: PyTorch's `CommDebugMode recipe
# <https://docs.pytorch.org/tutorials/recipes/distributed_comm_debug_mode.html>`_
# and its `tensor parallelism reference
# <https://pytorch.org/docs/stable/distributed.tensor.parallel.html>`_.
