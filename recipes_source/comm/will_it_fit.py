"""
Will it fit, and how fast will it run?
======================================

You want to fine-tune an 8B Llama on eight H100s, and to know before you pay
for them whether it fits and which batch is fastest. This recipe runs the real
training step on *fake tensors*, which have shapes and no data, and forecasts
its memory and its time. The real job would stop with "CUDA out of memory"
(OOM), and you will find why.

It needs ``transformers``, and no GPU or download. **Every figure is
modelled**, and the last plot shows how far such forecasts are from real runs.
"""

# sphinx_gallery_order = 4
# sphinx_gallery_vary = "GPUS = 16"
# sphinx_gallery_vary = "BATCH, LENGTH = 2, 4096"
# sphinx_gallery_try = "GPU = 'A100 40GB'"
# sphinx_gallery_thumbnail_number = 2
from functools import partial

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

from perfrecipes import comm, plan

GPU, GPUS = "H100", 8
BATCH, LENGTH = 4, 8192  # sequences on each GPU; tokens in each
GIB = 2**30

config = LlamaConfig(  # Llama 3.1 8B; 32 layers of width 4,096 are the default
    intermediate_size=14336,
    num_key_value_heads=8,
    vocab_size=128256,
    use_cache=False,
)

# %%
# Predict
# -------
# The usual sum is 16 bytes for each parameter: 4 for the weight, 4 for its
# gradient, and 8 for AdamW's two averages. FSDP2, torch's ``fully_shard``,
# splits these evenly among the GPUs. On the ``meta`` device a model has no
# storage, so we can build it to count.

with torch.device("meta"):
    parameters = LlamaForCausalLM(config).num_parameters()
print(f"{16 * parameters / GPUS / GIB:.1f} GiB on each {GPU}")

# %%
# Forecast the step
# -----------------
# That seems to leave plenty of room. This is the real job, but for three
# lines. ``comm.fake_mesh`` stands in for the other ranks,
# ``comm.fake_tensors`` for the memory, and ``plan.forecast`` calls the step.
# It prices each operator and allocation for the GPU that you name.

BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)


def forecast(batch, checkpointed=False, build=LlamaForCausalLM):
    with comm.fake_mesh(dp=GPUS) as mesh:
        with torch.device("meta"):
            model = build(config)
        for m in model.model.layers if checkpointed else []:
            m.forward = partial(checkpoint, m.forward, use_reentrant=False)
        for unit in [*model.model.layers, model]:
            fully_shard(unit, mesh=mesh, mp_policy=BF16)
        with comm.fake_tensors(model):
            optimizer = torch.optim.AdamW(model.parameters())
            ids = torch.randint(config.vocab_size, (batch, LENGTH))

            def step():
                model(ids, labels=ids)[0].backward()
                optimizer.step()
                optimizer.zero_grad()

            return plan.forecast(step, model, GPU, tokens=GPUS * ids.numel())


plain = forecast(BATCH)
plain

# %%
# It does not fit, by far. The sum left out the *activations*, which each layer
# keeps for its backward pass. For a token, that is about 21 bytes times the
# width, and four bfloat16 tensors of the MLP's width.

state = plain.memory["parameters"] + plain.memory["optimizer state"]
assert abs(state / (12 * parameters / GPUS) - 1) < 0.01
a_token = 32 * (21 * config.hidden_size + 8 * config.intermediate_size)
assert abs(plain.memory["activations"] / (a_token * BATCH * LENGTH) - 1) < 0.1
ax = plain.plot()

# %%
# The weights and the optimizer's state are the thin floor of this plot, as
# predicted. The activations climb through the forward pass, far past the
# dashed line, and drain away in the backward pass.

plain.findings()

# %%
# The first trap: the logits
# --------------------------
# *Checkpointing* keeps only each layer's input, and runs the layer again when
# the backward pass reaches it. That fits, and yet leaves the card nearly full.

checkpointed = forecast(BATCH, checkpointed=True)
ax = checkpointed.plot()

# %%
# Most of the activations have gone. The peak is now a narrow spike: the memory
# that computes the loss. The model scores every word of the vocabulary for
# every token, in float32, and the backward pass holds three such tensors at
# once.

logits = BATCH * LENGTH * config.vocab_size * 4
costs = {each.code: each.cost for each in checkpointed.findings()}
is_small = 3 * logits < 0.1 * max(checkpointed.peak_allocated, 80 * GIB)
assert is_small or round(costs["float32-logits"] / logits) == 3
print(f"3 × {logits / GIB:.1f} GiB")
checkpointed.findings()

# %%
# The second trap: allocated is not reserved
# ------------------------------------------
# The dot is well under the dashed line, so there seems to be room. But the dot
# counts only tensors, as ``torch.cuda.max_memory_allocated()`` does. Torch
# takes memory from the driver in large segments, and keeps them for reuse.
# That is the *reserved* memory, the solid line, and it is what must fit.
#
# The two differ because a freed piece may be too small for the next tensor.
# Here the solid line reaches the limit and drops: torch has run out, emptied
# its cache and tried again. A slightly longer batch would fail.
#
# Fix the loss
# ------------
# The loss is a sum over tokens, so it can be taken a chunk at a time. Under
# ``checkpoint``, only one chunk's logits exist at once, in both passes.


class ChunkedLlama(LlamaForCausalLM):
    def forward(self, ids, labels):
        hidden = self.model(ids).last_hidden_state[:, :-1].flatten(0, 1)
        targets = labels[:, 1:].flatten()
        chunks = hidden.split(2048), targets.split(2048)
        losses = [
            checkpoint(self.chunk_loss, *chunk, use_reentrant=False)
            for chunk in zip(*chunks, strict=True)
        ]
        return (sum(losses) / len(targets),)

    def chunk_loss(self, hidden, targets):
        logits = self.lm_head(hidden).float()
        return F.cross_entropy(logits, targets, reduction="sum")


# %%
# A forecast cannot tell if the loss is still the same. A tiny real model can.

small = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
tiny, ids = ChunkedLlama(small), torch.randint(100, (2, 16))
scores = LlamaForCausalLM.forward(tiny, ids).logits[:, :-1]
expected = F.cross_entropy(scores.transpose(1, 2), ids[:, 1:])
torch.testing.assert_close(tiny(ids, ids)[0], expected)

# %%
# Choose a batch
# --------------
# There are now two ways to fit. Keep the large batch and pay for
# checkpointing, or give each GPU one sequence and keep its activations.

runs = {f"{BATCH}": plain, f"{BATCH}, checkpointed": checkpointed}
runs[f"{BATCH}, checkpointed, chunked"] = forecast(BATCH, True, ChunkedLlama)
runs["1, chunked"] = forecast(1, False, ChunkedLlama)
plan.compare(runs)

# %%
# The largest batch that fits is not the fastest. One sequence of 8,192 tokens
# already keeps an H100 computing while FSDP2 sends the weights. So a larger
# batch gains little, and it needs checkpointing, which runs the forward pass
# twice. Take the batch of 1, and accumulate gradients if you need more.
#
# *MFU* is the share of the GPU's peak that goes into the model's own
# arithmetic, and *exposed* the share of the step spent waiting for other GPUs.
#
# How far can you trust it?
# -------------------------
# We forecast runs that others published, from vision models on one card to a
# 70B model on 64. None of these model families was used to calibrate the
# forecasts.

ax = plan.accuracy().plot()

# %%
# A point on the line is a perfect forecast, and most lie inside the band. The
# farthest are torchao's runs on an MI300X, which we have not calibrated, and a
# few vision models. :doc:`The manual </docs/accuracy>` has the error of each
# kind of work, in time and in memory.
#
# On your own model
# -----------------
# Replace the model and the step with yours. For one GPU, no mesh is needed.
# Create the optimizer and the inputs under ``fake_tensors``, since that
# replaces the parameters. Leave out whatever reads a value, such as
# ``loss.item()``, or :doc:`forecast your whole script <fine_tune_fit>`.

import torch

from perfrecipes import comm, plan

with torch.device("meta"):
    model = torch.nn.TransformerEncoderLayer(1024, 16, batch_first=True)
with comm.fake_tensors(model):
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(32, 512, 1024, device="cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    mine = plan.forecast(step, model, gpu="A100")
print(mine, mine.memory.by("module"), mine.findings(), sep="\n\n")

# %%
# Takeaways
# ---------
# - Sixteen bytes a parameter is the floor. Activations usually decide.
# - After checkpointing, look at the logits: tokens × vocabulary × 12 bytes.
# - Reserved memory must fit, not allocated. Leave room between them.
# - Choose the fastest batch that fits, which may not be the largest.
#
# This step is eager, and :doc:`compiling it
# </recipes/trace/what_compiling_gains>` would save time and memory.
#
# .. dropdown:: Try this: would it fit on 40 GB cards?
#
#    Set ``GPU = "A100 40GB"``. One sequence's activations no longer fit, so
#    the table's order changes: only the checkpointed, chunked step is left.
#
# Sources: PyTorch's notes on `CUDA memory management
# <https://pytorch.org/docs/stable/notes/cuda.html#memory-management>`_, and
# the benchmarks of `torchtitan <https://github.com/pytorch/torchtitan>`_ and
# `llm-foundry <https://github.com/mosaicml/llm-foundry>`_.
