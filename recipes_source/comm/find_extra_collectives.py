"""
Find the collective you did not ask for
=======================================

Your tensor-parallel model gives the right answers, and spends longer in
all-reduce (NCCL's AllReduce) than the arithmetic says it should. This recipe
finds and removes three kinds of unwanted collective: in a Hugging Face Llama,
in a loss and in an optimizer.

It needs ``transformers``, and no GPU or download.
"""

# sphinx_gallery_order = 2
# sphinx_gallery_vary = "RANKS = 2"
# sphinx_gallery_vary = "BATCH, HEAD = 3, 8"
# sphinx_gallery_try = "FUSED = True"
import torch
import torch.nn.functional as F
from torch.distributed import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaModel

from perfrecipes import comm

RANKS, BATCH, HEAD = 4, 2, 16
TOKENS, WIDTH, VOCABULARY = 4 * RANKS, HEAD * RANKS, 1024 * RANKS
config = LlamaConfig(
    hidden_size=WIDTH,
    intermediate_size=4 * WIDTH,
    num_attention_heads=RANKS,
    num_hidden_layers=1,
    vocab_size=128,
)
ids = torch.arange(BATCH * TOKENS).view(BATCH, TOKENS) % 128

# %%
# Five all-reduces where two would do
# -----------------------------------
# A column-parallel layer followed by a row-parallel one costs :doc:`an
# all-reduce in each direction <comm_debug_mode>`. A Llama layer has two such
# pairs, so we predict **two forward and two backward**. We take the plan that
# its configuration ships with, and count with a *dispatch mode*, which sees
# every operator that runs. ``comm.fake_mesh`` lets this process play rank 0,
# with collectives that move nothing. ``comm.record`` then finds the same
# calls, and more about each.

styles = {"colwise": tp.ColwiseParallel(), "rowwise": tp.RowwiseParallel()}
stock = {name: styles[s] for name, s in config.base_model_tp_plan.items()}


class Count(TorchDispatchMode):
    all_reduces = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # we then see the operators that it runs
        self.all_reduces += "all_reduce" in str(operator)
        return operator(*args, **(kwargs or {}))


def run(plan, watch):
    with comm.fake_mesh(tp=RANKS) as mesh:
        model = tp.parallelize_module(LlamaModel(config), mesh, plan)
        with watch(model) as seen:
            model(ids).last_hidden_state.sum().backward()
    return seen


counted = run(stock, lambda model: Count()).all_reduces
before = run(stock, comm.record)
assert counted == len(before.events) == 2 + 5
ax = before.plot()

# %%
# The forward pass is as predicted, and the backward pass has five. The
# queries, keys and values read the same input. Each makes a DTensor of its own
# from it, so each all-reduces its own term of that input's gradient, and only
# then does autograd add the three. Adding first would leave one all-reduce.
# The same goes for ``gate_proj`` and ``up_proj``.

before.findings()

# %%
# Fix the plan, and prove the gradients
# -------------------------------------
# ``PrepareModuleInput`` makes the input a DTensor once, as it enters the
# parent module. The three gradients are then ``Partial`` DTensors, which each
# rank adds locally before one all-reduce. Hugging Face passes the attention's
# input by keyword, so the plan names it.

whole = Replicate()
cured = stock | {
    "layers.*.mlp": tp.PrepareModuleInput(
        input_layouts=whole, desired_input_layouts=whole
    ),
    "layers.*.self_attn": tp.PrepareModuleInput(
        input_kwarg_layouts={"hidden_states": whole},
        desired_input_kwarg_layouts={"hidden_states": whole},
    ),
}
after = run(cured, comm.record)
after.assert_budget(calls=2, phase="backward")
assert not after.findings()
before.compare(after, "phase")

# %%
# Fake ranks compute nothing meaningful, so the proof needs real ones. Each
# compares every gradient with that of the unsharded model.


def gradients(plan=None):
    torch.manual_seed(0)
    model = LlamaModel(config)
    if plan:
        tp.parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    model(ids).last_hidden_state.sin().sum().backward()
    grads = [p.grad for p in model.parameters()]
    return [g.full_tensor() if isinstance(g, DTensor) else g for g in grads]


def check(rank):
    pairs = zip(gradients(cured), gradients(), strict=True)
    return all((got - want).norm() < 1e-4 * want.norm() for got, want in pairs)


assert all(comm.run_ranks(check, RANKS))

# %%
# The gather that an operator forces
# ----------------------------------
# When an operator cannot work on its input's shards, DTensor does not raise.
# It moves the data and says nothing. The classic case is the loss: the logits
# are sharded by vocabulary, and softmax wants a whole row.


def record_loss():
    head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False)
    keep_shards = tp.ColwiseParallel(use_local_output=False)
    with comm.fake_mesh(tp=RANKS) as mesh:
        tp.parallelize_module(head, mesh, keep_shards)
        labels = DTensor.from_local(ids.flatten(), mesh)
        with comm.record(head, mesh) as log:
            logits = head(torch.randn(BATCH * TOKENS, WIDTH))
            F.cross_entropy(logits, labels).backward()
    return log


gathered = record_loss()
assert gathered.select(origin="implicit").events
gathered.findings()

# %%
# The logits are a language model's largest activation, and ``F.cross_entropy``
# gathers them all. ``loss_parallel`` works on the shards. It all-reduces three
# numbers for each token: the row's maximum, its sum of exponentials, and the
# logit of the label.

with tp.loss_parallel():
    sharded = record_loss()
assert sharded.nbytes == 3 * BATCH * TOKENS * 4
gathered.compare(sharded, "kind")

# %%
# The all-reduces inside the optimizer
# ------------------------------------
# Under *sequence parallelism*, a norm sees only some of the tokens on each
# rank. So the gradient of its weight is ``Partial``, and nothing in
# ``backward()`` finishes that sum. AdamW uses a gradient three times, and
# all-reduces it each time. Redistributing it first leaves one all-reduce.

FUSED = False


def record_update(reduce_first):
    with comm.fake_mesh(tp=RANKS) as mesh:
        norm = torch.nn.RMSNorm(WIDTH)
        tp.parallelize_module(norm, mesh, tp.SequenceParallel())
        x = DTensor.from_local(torch.randn(BATCH, 4, WIDTH), mesh, [Shard(1)])
        with comm.record(norm, mesh) as log:
            norm(x).to_local().sum().backward()
            for p in norm.parameters() if reduce_first else []:
                p.grad = p.grad.redistribute(placements=p.placements)
            torch.optim.AdamW(norm.parameters(), fused=FUSED).step()
    return log


hidden, once = record_update(False), record_update(True)
assert len(hidden.select(phase="optimizer").events) == (1 if FUSED else 3)
assert len(once.events) == 1
hidden.compare(once, "kind")

# %%
# These are tiny, but there are two norms in every layer. Each all-reduce waits
# for every rank, and the GPU has nothing to compute meanwhile.
#
# On your own model
# -----------------
# Put in your model, plan and step. Each finding names a line and a remedy.

import torch
from torch.distributed.tensor import parallel as tp

from perfrecipes import comm

mine = torch.nn.ModuleDict({name: torch.nn.Linear(64, 64) for name in "qkv"})
x = torch.randn(8, 64, requires_grad=True)
with comm.fake_mesh(tp=4) as mesh:
    tp.parallelize_module(mine, mesh, {"*": tp.ColwiseParallel()})
    with comm.record(mine, mesh) as log:
        sum(layer(x) for layer in mine.values()).sum().backward()
print(log.findings())

# %%
# Takeaways
# ---------
# - Layers that share an input should share one DTensor of it.
# - DTensor adds a collective when an operator cannot work on shards. Avoid
#   that, or call ``redistribute()`` yourself, so that it shows in the code.
# - Record the whole step, optimizer included.
# - Keep a fix with ``log.assert_budget`` in a test. It needs no GPU.
#
# These are counts and bytes, not times. How much a collective costs depends on
# the network and on what overlaps it, which only a profile on the real machine
# can show.
#
# .. dropdown:: Try this: what does a fused AdamW change?
#
#    Set ``FUSED = True``. The fused optimizer is a single operator that takes
#    each gradient once, so the three all-reduces become one without the loop.
#
# Source: PyTorch's `tensor parallelism reference
# <https://pytorch.org/docs/stable/distributed.tensor.parallel.html>`_.
