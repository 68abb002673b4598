"""
What made it slower?
====================

Yesterday's step was faster, and nobody knows which change did it. Two traces
can say. This recipe plants a regression in a Hugging Face model and finds its
line, shows two ways in which such a comparison lies, and then compares one
model on an H100 and an MI300X.

It needs ``transformers``, and no GPU. It profiles a small model live, and then
reads two public traces, or modelled stand-ins if there is no network.
"""

# sphinx_gallery_order = 5
# sphinx_gallery_vary = "BATCH, LAYERS = 2, 1"
# sphinx_gallery_vary = "LENGTH = 50"
# sphinx_gallery_thumbnail_number = 2
import os
from collections import Counter

import torch
from transformers import AutoModel, LlamaConfig

from perfrecipes import hardware, style, trace

BATCH, LENGTH, LAYERS = 4, 128, 2
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
torch.set_num_threads(1)  # on a busy CPU, threads that wait spoil timings
style.use()

# %%
# Record the good run
# -------------------
# ``trace.capture`` warms a step up, and profiles a few calls of it with
# ``torch.profiler``. Record both runs with the same options, since recording
# itself takes time.

device = hardware.pick_device()
config = LlamaConfig(
    vocab_size=1000,
    hidden_size=256,
    intermediate_size=688,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
)
model = AutoModel.from_config(config).to(device).requires_grad_(False)


def record(batch=BATCH, steps=5):
    ids = torch.randint(1000, (batch, LENGTH), device=device)
    return trace.capture(lambda: model(ids), steps=steps, with_stack=True)


good = record()

# %%
# Plant a regression
# ------------------
# Someone chases a loss spike, logs the typical size of every linear layer's
# output, and forgets to take that out. It changes no result, so no test
# notices.

sizes = []


def log_size(module, inputs, output):
    sizes.append(output.abs().median().item())


linears = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
hooks = [m.register_forward_hook(log_size) for m in linears]
bad = record(steps=8)
for hook in hooks:
    hook.remove()

# %%
# Each layer has four linears in its attention and three in its MLP. So predict
# seven new calls of ``median`` a layer. At heart a diff is a subtraction:
# count the calls of each operator in a step of each trace. ``trace.diff`` does
# that for times too. Both average over the steps, so it does not matter that
# the second trace has more.


def calls_a_step(recorded):
    counts = Counter(operator.name for operator in recorded.operators)
    return Counter({n: c / len(recorded.steps) for n, c in counts.items()})


added = calls_a_step(bad) - calls_a_step(good)
changed = trace.diff(good, bad)
(new,) = [each for each in changed.operators if each.name == "aten::median"]
assert added["aten::median"] == new.after_calls == 7 * LAYERS
print(f"median: {new.before_calls:g} calls, then {new.after_calls:g}")

# %%
# Read a diff from the top down. First see which *kind* of time grew, since the
# kinds add up to the step.

ax = changed.plot()

# %%
# Each kind has a grey bar for before and a blue one for after. A median is a
# reduction, and that bar has grown. Idle time, which is in no operator, grows
# too. On a GPU, each ``item()`` makes the host wait. Next, see which operators
# changed.

# sphinx_gallery_output_varies = True
tables = changed.tables(top=4)
assert new.after_ns > new.before_ns == 0
tables["operators"]

# %%
# The next table leads to the function that called them.

# sphinx_gallery_output_varies = True
(hook,) = [each for each in changed.lines if "log_size" in each.name]
assert hook.before_ns == 0 < hook.after_ns
tables["lines"]

# %%
# The first trap: noise
# ---------------------
# Other rows of those tables changed too, and we did not touch them. No two
# runs take the same time. To learn how large a change must be before it means
# anything, compare the good run with itself, recorded again.

# sphinx_gallery_output_varies = True
noise = trace.diff(good, record())
assert all(each.before_calls == each.after_calls for each in noise.operators)
noise.tables(top=3)["operators"]

# %%
# Times move, and counts do not. So a change in the number of calls is always
# real. Trust a change in time only if it is much larger than those in this
# table.
#
# The second trap: different work
# -------------------------------
# Suppose that the slow run had a larger batch, or longer sequences. Every
# operator is then slower, and the top row blames the products. ``diff``
# compares the shapes in the two traces, and says so before any table. It also
# says when the GPU or the number of ranks differs.

assert "work" not in changed.differences
larger = trace.diff(good, record(batch=2 * BATCH))
assert list(larger.differences) == ["work"]
print(larger.differences["work"])

# %%
# One model on two GPUs
# ---------------------
# The same method answers "why is the new machine no faster?". These are
# forward passes of Qwen1.5-0.5B. On paper, an MI300X beats an H100 on both
# counts:

old, new = hardware.gpu("H100"), hardware.gpu("MI300X")
print(f"peak FLOP/s in bfloat16: {new.half_flops / old.half_flops:.2f}×")
print(f"memory bandwidth:        {new.bandwidth / old.bandwidth:.2f}×")

# %%
# So predict that products and elementwise work both shrink.

# sphinx_gallery_output_varies = True
h100, mi300x = trace.example("qwen_h100"), trace.example("qwen_mi300x")
moved = trace.diff(h100, mi300x)
assert list(moved.differences) == ["gpu"]  # the work is the same
ax = moved.plot()

# %%
# Grey is the H100, and blue the MI300X. The elementwise work shrinks, by
# somewhat less than the bandwidth promised. But in the recordings the products
# and attention *grow*, and take back most of the gain. (The stand-ins are made
# from the specifications, so offline you see the prediction instead.) Kernels
# have other names on another vendor's GPU, so compare by operator, and then by
# shape.

# sphinx_gallery_output_varies = True
assert moved.operators[0].before_calls == moved.operators[0].after_calls
moved.tables(top=4)["operators"]

# %%
# The roofline has a row for each shape of a product.

# sphinx_gallery_output_varies = True
products = [
    {row.shapes: row for row in each.roofline() if row.kind == "matmul"}
    for each in (h100, mi300x)
]
assert products[0].keys() == products[1].keys()
for shapes in list(products[0])[:3]:
    a, b = (each[shapes].flops / each[shapes].gpu_ns for each in products)
    print(f"{shapes[-2:]}: {a / 1e3:.0f} TFLOP/s, then {b / 1e3:.0f}")

# %%
# That leads to a decision. Where a GPU with the higher peak runs the same
# product more slowly, look at the library's choice of kernel before you blame
# the hardware. On ROCm, ``PYTORCH_TUNABLEOP_ENABLED=1`` makes torch try the
# candidates for each shape. Each trace is one step, with older software, so
# they do not show which GPU is faster today.
#
# On your own model
# -----------------
# Put your two steps in the lambdas. For two files, this command prints the
# same tables:
#
# .. code-block:: console
#
#    $ perfrecipes trace before.json after.json

# sphinx_gallery_output_varies = True
import torch

from perfrecipes import hardware, trace

device = hardware.pick_device()
layer = torch.nn.Linear(16, 1024, device=device)
x = torch.randn(256, 16, device=device)
before = trace.capture(lambda: layer(x))
after = trace.capture(lambda: layer(x).topk(100))
print(trace.diff(before, after))

# %%
# Takeaways
# ---------
# - Keep a trace of a good run. A regression is far easier to find with one.
# - Check that the work is the same. Then read kinds, operators and lines.
# - If idle time grew, the cause is on the host: see :doc:`Why is my GPU idle?
#   <idle_gpu>`.
# - Compare a run with itself to learn the noise.
#
# A diff gives means, so one slow step in many is diluted. Pass ``step=`` to
# compare one step of each trace. It sees one rank, so a slower neighbour shows
# only as more time in communication.
#
# .. dropdown:: Try this: keep the log, and make it cheap
#
#    A median must order the numbers, and a mean need not. Leave out
#    ``item()``, so that the host does not wait, and read the whole list once
#    in a hundred steps.
#
#    .. code-block:: python
#
#       def log_mean(module, inputs, output):
#           sizes.append(output.abs().mean())
#
#       hooks = [m.register_forward_hook(log_mean) for m in linears]
#       print(trace.diff(good, record()).tables(top=4)["operators"])
#
# The recordings are from AMD's `TraceLens
# <https://github.com/AMD-AGI/TraceLens>`_, under the MIT licence.
