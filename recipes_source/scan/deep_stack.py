"""
Compile a deep stack once
=========================

``torch.compile`` unrolls a model's layers, and compiles the same code once for
each. There are two ways to compile it only once: compile each layer apart, or
scan over the layers. This recipe times all three on Hugging Face's Llama
layers. **Compiling each layer is the quickest to compile**, and you will see
why scan is not.

It runs on any CPU, and needs ``transformers`` and a C++ compiler.
"""

# sphinx_gallery_order = 5
# sphinx_gallery_vary = "DEPTH, WIDTH = 2, 64"
# sphinx_gallery_vary = "DEPTH, LENGTH = 3, 17"
# sphinx_gallery_try = "DEPTH = 24"
import os
import time
import timeit
import warnings

import matplotlib.pyplot as plt
import torch
import transformers

from perfrecipes import Label, hardware, scan, style

DEPTH, WIDTH, BATCH, LENGTH = 8, 256, 2, 64

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
style.use()
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=8,
    hidden_size=WIDTH,
    intermediate_size=2 * WIDTH,
    num_hidden_layers=DEPTH,
    num_attention_heads=4,
)
model = transformers.LlamaModel(config)
layers = model.layers
x = torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)
rotary = {
    "position_embeddings": model.rotary_emb(x, torch.arange(LENGTH)[None])
}

# %%
# Three ways
# ----------
# **Unrolled** is what ``torch.compile(model)`` does with this loop.


def stack(layers, h):
    for layer in layers:
        h = layer(h, **rotary)
    return h


unrolled = torch.compile(stack, fullgraph=True)

# %%
# **Each layer** keeps the loop in Python. The compiler treats a layer's
# weights as inputs. So the second layer passes the checks, or *guards*, on the
# first one's compiled code, and reuses it.

each = [torch.compile(layer, fullgraph=True) for layer in layers]

# %%
# **Scan** makes the hidden state the carry, and the weights the ``xs``. Stack
# each weight over the layers, and let one layer run with a slice of them.
# The stacks are copies: they are now the parameters to train and to save.
#
# Every step runs the *first* layer's code, so the layers may differ only in
# their tensors. ``check_layers`` compares their settings and the operators
# that they run. It raises if a layer uses its own index, has its own window or
# its own rate of stochastic depth, or is checkpointed.

scan.check_layers(layers, x, **rotary)
weights, buffers = torch.func.stack_module_state(list(layers))


@torch.compile(fullgraph=True)
def scanned(weights, h):
    def body(h, own):
        return torch.func.functional_call(layers[0], own, h, rotary), None

    return scan.run(body, h, weights | buffers)[0]


ways = {
    "eager": lambda: stack(layers, x),
    "unrolled": lambda: unrolled(layers, x),
    "each layer": lambda: stack(each, x),
    "scan": lambda: scanned(weights, x),
}

# %%
# Llama's layers pass. Gemma 2's also look identical, but they alternate
# between a sliding window and full attention. A scan would give them all layer
# 0's window.

with torch.device("meta"):
    gemma = transformers.Gemma2Model(transformers.Gemma2Config())
try:
    scan.check_layers(gemma.layers, x, **rotary)
except ValueError as error:
    print(*str(error).split(". "), sep=".\n")

# %%
# The trap: a warm cache
# ----------------------
# When we time compiling, the second method would find the first one's kernels
# on disk, and the first would include the compiler's start-up. So compile
# something else first, and then turn the caches off. Include the backward
# pass, which is compiled only when it first runs.

warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
name = "mlp.up_proj.weight"


def step(way):
    model.zero_grad()
    for weight in weights.values():
        weight.grad = None
    ways[way]().square().mean().backward()
    if way == "scan":
        return weights[name].grad
    return torch.stack([layer.get_parameter(name).grad for layer in layers])


first_call, expected = {}, step("eager")
torch.compile(lambda x: (x @ x.mT).sin().sum())(x).backward()
with torch.compiler.config.patch(force_disable_caches=True):
    for way in ways:
        start = time.perf_counter()
        found = step(way)
        first_call[way] = time.perf_counter() - start
        assert (found - expected).norm() < 1e-4 * expected.norm()
print(f"all {len(ways)} give the same gradient for {name}")

# %%
# What each costs
# ---------------
# Take turns when timing, so that a busy moment does not fall on one way alone.

# sphinx_gallery_output_varies = True
times = {way: [] for way in ways}
for _ in range(4):
    for way in ways:
        times[way].append(timeit.timeit(lambda w=way: step(w), number=1))
peaks = [
    scan.measure(lambda run=run: run().sum()).peak_bytes / 1e6
    for run in ways.values()
]
assert peaks[3] > peaks[2]

panels = {
    "first call (s)": list(first_call.values()),
    "a step (ms)": [1e3 * min(each) for each in times.values()],
    "peak memory (MB)": peaks,
}
colours = [style.GREY, style.GREY, style.BLUE, style.ORANGE]
fig, axes = plt.subplots(1, 3, sharey=True, figsize=(7.2, 2.8))
for ax, (title, values) in zip(axes, panels.items(), strict=True):
    bars = ax.barh(list(ways), values, color=colours)
    ax.bar_label(bars, fmt="%.0f", padding=3)
    ax.set(xlabel=title, xlim=(0, 1.3 * max(values)))
axes[0].invert_yaxis()
fig.suptitle(f"{DEPTH} Llama layers, forward and backward")
style.stamp(fig, Label.measured(f"{hardware.describe()}, with Inductor"))

# %%
# Compare the blue bars with the orange ones. Both ways compile one layer, so
# neither one's first call grows with the depth, as the unrolled one's does.
# But scan traces the layer several times, and compiles a loop around it in
# each direction. At this depth that can take as long as unrolling, or longer.
#
# Scan's training step is also slower, and its peak memory higher. Its backward
# pass is a second scan, which runs forwards over *reversed copies* of its
# inputs, and here those are all the weights. Their gradients are stacked, and
# then reversed again. A plain loop copies neither.
#
# Which to choose
# ---------------
# - **Compile each layer.** It keeps the model's own parameters and
#   checkpoints, and works with FSDP2 and activation checkpointing.
# - **Unroll** if the model is shallow, or a run is long enough to repay the
#   wait. Only then can the compiler fuse across two layers.
# - **Scan** when the whole model has to be one small graph, as for export, or
#   when the layers share their weights. Shared weights are not ``xs``, so
#   nothing copies them.
#
# On your own model
# -----------------
# Compile the repeated block in place, and count the graphs. One graph for many
# layers is the aim. If there is one for each, run with
# ``TORCH_LOGS=recompiles``: the usual cause is code that reads a layer's
# index, as a key-value cache does.

import torch
from torch import nn

graphs = []


def counting(graph, example_inputs):
    graphs.append(graph)
    return graph.forward


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, h):
        return h + self.linear(h).relu()


blocks = nn.Sequential(*(Block() for _ in range(12)))
for block in blocks:
    block.compile(backend=counting)  # drop the backend once you have counted
blocks(torch.randn(4, 16, requires_grad=True))
print(f"{len(blocks)} layers, {len(graphs)} graph")

# %%
# Takeaways
# ---------
# - To compile a deep stack quickly, compile each layer.
# - scan copies its ``xs`` in the backward pass, so keep weights out of them.
# - Time a compiler with its caches off, and with the backward pass.
#
# The times are a CPU's, where Inductor compiles C++. On a GPU it compiles
# Triton, and the seconds differ. The copies are the same.
#
# .. dropdown:: Try this: three times the depth
#
#    Set ``DEPTH = 24``. Of the first calls, only the unrolled one grows much.
#    Every step and every peak grows about threefold.
#
# Source: PyTorch's recipe on `regional compilation
# <https://docs.pytorch.org/tutorials/recipes/regional_compilation.html>`_.
