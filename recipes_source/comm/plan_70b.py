"""
Plan a 70B run on 512 GPUs from a laptop
========================================

You have 512 GPUs booked, and must choose how to spread a 70B Llama over them.
This recipe predicts the bytes that a step sends, and checks them on fake
ranks. Then it predicts the best layout, and checks that by a search.

It needs ``transformers``, and no GPU. The bytes sent are measured; **every
time and every peak of memory on this page is modelled**.
"""

# sphinx_gallery_order = 5
# sphinx_gallery_vary = "GPUS, TP = 256, 4"
# sphinx_gallery_vary = "LAYERS = 8"
# sphinx_gallery_try = "NETWORK = 12.5e9"
# sphinx_gallery_thumbnail_number = 2
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import parallel
from transformers import LlamaConfig, LlamaModel

from perfrecipes import Label, Table, comm, hardware, plan

GPUS, TP = 512, 8  # whole nodes of 8; TP is 2, 4 or 8, to divide the key heads
TOKENS, SEQUENCES = 8192, 256  # in a sequence; in a step of the whole job
LAYERS, WIDTH, HIDDEN, VOCABULARY = 80, 8192, 28672, 128256

config = LlamaConfig(  # the shapes of Llama 3 70B
    hidden_size=WIDTH,
    intermediate_size=HIDDEN,
    num_hidden_layers=LAYERS,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=VOCABULARY,
    use_cache=False,
)
with torch.device("meta"):  # shapes, and no storage
    model = LlamaModel(config)  # all but the head
PARAMETERS = model.num_parameters() + VOCABULARY * WIDTH
print(f"{PARAMETERS:,} parameters")

# %%
# Predict the bytes
# -----------------
# We arrange the GPUs in a grid, the *mesh*, whose two axes send different
# things. Nearly all of that is in the layers, so we count only theirs.
#
# **Tensor parallelism, on the axis** ``tp``, **sends activations.** A rank
# holds ``1 / tp`` of each matrix. It all-reduces the output of each attention
# and each MLP. In the backward pass it all-reduces the input's gradient for
# each of five matrices: q, k, v, gate and up. These bytes grow with the
# tokens.
#
# **FSDP2, on the data-parallel axis** ``dp``, **sends weights.** It gathers a
# rank's part of each layer in bfloat16 for the forward pass, and again for the
# backward pass. Then it reduce-scatters the gradients in float32. It pads each
# tensor's rows until they divide among its ranks. The batch plays no part.

values = 0  # of the layers, on one rank
for name, p in model.layers.named_parameters():
    ways = TP if p.ndim == 2 else 1  # every rank has the whole of a norm
    rows = len(p) if "o_proj" in name or "down" in name else len(p) // ways
    values += p.numel() // ways // rows * (rows + -rows % (GPUS // TP))
predicted = {
    ("tp", "all_reduce"): (2 + 5) * LAYERS * TOKENS * WIDTH * 2,
    ("dp", "all_gather"): (2 + 2) * values,
    ("dp", "reduce_scatter"): 4 * values,
}

# %%
# Record a step on 512 ranks
# --------------------------
# This is the real job's sharding code, with the plan that Hugging Face ships.
# ``comm.fake_mesh`` stands in for the other 511 ranks, and
# ``comm.fake_tensors`` for the memory. One sequence is enough to count bytes.

styles = {
    "colwise": parallel.ColwiseParallel(),
    "rowwise": parallel.RowwiseParallel(),
}
policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
with comm.fake_mesh(dp=GPUS // TP, tp=TP) as mesh:
    stock = {name: styles[s] for name, s in config.base_model_tp_plan.items()}
    parallel.parallelize_module(model, mesh["tp"], stock)
    for unit in [*model.layers, model]:
        fully_shard(unit, mesh=mesh["dp"], mp_policy=policy)
    with comm.fake_tensors(model), comm.record(model) as log:
        ids = torch.zeros(1, TOKENS, dtype=torch.long)
        model(ids).last_hidden_state.sum().backward()

rows = []
for (axis, kind), nbytes in predicted.items():
    found = log.select(mesh_dim=axis, kind=kind, module="layers.*")
    assert found.nbytes == nbytes
    rows.append([axis, kind, len(found.events), nbytes, found.nbytes])
columns = ["axis", "kind", "calls", "predicted bytes", "counted bytes"]
Table(columns, rows, label=log.label)

# %%
# The formulas hold, to the byte. Here are those calls, in the order that they
# ran.

ax = log.select(module="layers.*").plot_timeline()

# %%
# The two ``dp`` lanes are FSDP2: a gather for each layer in the forward pass,
# and a gather and a reduce-scatter twice its size in the backward pass. The
# ``tp`` lane has smaller messages, and more of them. :doc:`A better plan
# <find_extra_collectives>` removes three of its seven in each layer, and the
# search below assumes that they are gone.
#
# Predict the best layout
# -----------------------
# A *layout* says how many GPUs each kind of parallelism gets. Three figures
# come close to choosing one.
#
# - **Compute.** A token costs six FLOPs a parameter, and an H100 sustains
#   about 60% of its peak. Checkpointing repeats the forward pass, which adds a
#   third.
# - **Memory.** For each token, a compiled layer keeps about six vectors of the
#   model's width and three of the MLP's. With checkpointing it keeps one. If
#   several GPUs share a sequence, each holds only its own tokens.
# - **The network.** A step runs its batch in parts, called *microbatches*. For
#   each, FSDP2 sends 2 + 2 + 4 bytes a parameter, shared among a node's eight
#   network cards. That is free while it takes less time than the compute.

NETWORK = 50e9  # bytes a second for each GPU: one 400 Gb/s card. Use yours
gpu, tokens = hardware.gpu("H100"), SEQUENCES * TOKENS // GPUS  # on each GPU
compute = 6 * PARAMETERS * tokens / (0.6 * gpu.half_flops)
traffic = 8 * PARAMETERS / (8 * NETWORK)

rows = []
for ways in (2, 4, 8):
    for again in (False, True):
        held = TOKENS // ways
        saved = WIDTH if again else 6 * WIDTH + 3 * HIDDEN
        seconds = max(compute * (1 + again / 3), traffic * tokens / held)
        rows.append([ways, again, 2 * saved * LAYERS * held / 2**30, seconds])
columns = ["GPUs a sequence", "checkpointed", "activations (GiB)", "step (s)"]
formats = dict.fromkeys(columns[2:], "{:.1f}")
Table(columns, rows, label=Label.modelled("arithmetic"), formats=formats)

# %%
# With two GPUs to a sequence, the activations alone overflow the card, unless
# we pay for checkpointing. With eight, a GPU takes fewer tokens at a time, so
# it needs four microbatches. Each gathers the weights again, and that takes
# longer than the compute. So we expect four GPUs to a sequence, and no
# checkpointing.
#
# Search every layout
# -------------------
# ``plan.Job`` records a Hugging Face model's real layers once. It then prices
# each rank's share of them in any layout. That includes pipelines, and
# *context parallelism* (``cp``), which gives each GPU a part of a sequence.

job = plan.Job(config, length=TOKENS, compile=True, network_bandwidth=NETWORK)
assert job.parameters == PARAMETERS
search = job.search(GPUS, SEQUENCES * TOKENS, price=2.50)
best = job.forecast(**search.best)
assert best.fits and best.step_seconds > 0.9 * compute
search

# %%
# In the first row ``tp`` times ``cp`` is four, and nothing is checkpointed.
# ``2×1`` means two microbatches of one sequence. The step is longer than our
# arithmetic said, which left out attention and the smaller kernels. The
# forecast cannot tell apart the layouts that have a yes under ``tie``.

ax = search.plot()

# %%
# Each dot is a layout that fits. Those at the upper left, with no pipeline,
# use checkpointing. They need far less memory than the best layout, and are
# only somewhat slower. Pipelines lose here, since this batch has too few
# microbatches to fill them.
#
# The trap: tensor parallelism as wide as the node
# ------------------------------------------------
# A node's fast links suggest ``tp=8``, the mesh that we recorded. Its one
# large microbatch then needs checkpointing. And after each tensor-parallel
# collective, the next kernel needs its result. So the GPU waits, however fast
# the link.

dp = GPUS // 8
wide = job.forecast(dp=dp, tp=8, microbatch=SEQUENCES // dp, checkpoint=True)
plan.compare({"the best": best, "tp 8": wide})

# %%
# *Exposed* is the share of the step in which the GPU only waits for a
# collective. Here is the best layout's mesh, to paste into your script.
# ``search.torchtitan`` has the same layout as torchtitan's settings.

print(search.mesh_code)

# %%
# On your own model
# -----------------
# Give it a config, or the path of a ``config.json``. The same search is
# ``perfrecipes layouts config.json --gpus 8``.

from transformers import Qwen3Config

from perfrecipes import plan

mine = Qwen3Config(hidden_size=2048, intermediate_size=6144)
print(plan.Job(mine, "H100", length=2048).search(gpus=8, tokens=2**16))

# %%
# Takeaways
# ---------
# - FSDP2's bytes follow the parameters, and tensor parallelism's the tokens.
# - FSDP2's collectives run while the GPU computes, so they are free if there
#   is enough to compute. Tensor parallelism's make the GPU wait.
# - Share a sequence among just enough GPUs for its activations to fit.
#
# The forecast has no congestion and no slow rank, and :doc:`some published
# runs </docs/layouts>` took several times as long as it says. Use it to rule
# layouts out, and then measure the ties.
#
# .. dropdown:: Try this: does the choice hold on a slow network?
#
#    No. Set ``NETWORK = 12.5e9``, which is 100 Gb/s. Gathering the weights for
#    each microbatch now takes longer than the compute. The best layout has one
#    checkpointed microbatch, and keeps its gathered weights for the backward
#    pass.
#
# Sources: PyTorch's `tensor parallelism reference
# <https://pytorch.org/docs/stable/distributed.tensor.parallel.html>`_, and the
# `nccl-tests notes on bandwidth
# <https://github.com/NVIDIA/nccl-tests/blob/master/doc/PERFORMANCE.md>`_.
