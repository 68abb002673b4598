"""
Where does the step's time go?
==============================

The GPU is busy, and the step is still slow. This recipe splits a step's time
among kinds of work, compares each operator with the fastest that the GPU could
run it, and finds the Python code that wastes the time. On a real H100 trace of
Qwen it ends at the functions that are worth fusing.

It needs ``transformers``, and no GPU. It profiles a small model live, and then
reads a public trace, or a modelled stand-in if there is no network.
"""

# sphinx_gallery_order = 4
# sphinx_gallery_vary = "BATCH, LAYERS = 1, 1"
# sphinx_gallery_vary = "LENGTH = 50"
# sphinx_gallery_thumbnail_number = 2
import os
import tempfile

import torch
from torch.profiler import profile, supported_activities
from transformers import AutoModel, Qwen2Config

from perfrecipes import Label, hardware, style, trace

BATCH, LENGTH, LAYERS = 2, 128, 2

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
style.use()

# %%
# Record shapes and stacks
# ------------------------
# A plain trace says which kernels ran. Two options make it say why.
# ``record_shapes=True`` keeps each operator's input sizes, from which follow
# its floating-point operations (FLOPs) and the bytes that it must move.
# ``with_stack=True`` keeps Python's frames, which give the module and the
# line. Warm up first, or you profile start-up.

device = hardware.pick_device()
config = Qwen2Config(
    vocab_size=1000,
    hidden_size=256,
    intermediate_size=704,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
    num_key_value_heads=4,
)
model = AutoModel.from_config(config).to(device).requires_grad_(False)
ids = torch.randint(1000, (BATCH, LENGTH), device=device)
model(ids)

with profile(
    activities=supported_activities(), record_shapes=True, with_stack=True
) as profiler:
    model(ids)
    torch.get_device_module(device).synchronize()

folder = tempfile.mkdtemp(prefix="where_time_goes_", dir=".")
profiler.export_chrome_trace(f"{folder}/live.json")
here = Label.measured(hardware.describe(device))
live = trace.load(f"{folder}/live.json", label=here)

# %%
# Predict the arithmetic
# ----------------------
# A linear layer multiplies and adds once for each weight and each token, so it
# costs 2 × weights × tokens FLOPs. ``roofline()`` lists the FLOPs of each
# operator and shape, so we add up its rows for matrix products.

linears = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
predicted = 2 * sum(m.weight.numel() for m in linears) * BATCH * LENGTH
rows = live.roofline()
counted = sum(row.flops for row in rows if row.kind == "matmul")
assert abs(counted / predicted - 1) < 0.01
print(f"predicted {predicted / 1e9:.2f} GFLOP, traced {counted / 1e9:.2f}")

# %%
# A real step on an H100
# ----------------------
# This is one forward pass of Qwen1.5-0.5B in bfloat16, on 16 sequences of 559
# tokens. It is the code that we have just run, at its full size. Nearly all
# its FLOPs are in the products, and the trap is to expect its time to be there
# too. Add up the kernels with "elementwise" in their names. Leave out those
# with no launch: they are the end of the step before, which was still in the
# GPU's queue. ``breakdown()`` does this for every kind of work.

# sphinx_gallery_output_varies = True
qwen = trace.example("qwen_h100")
own = [e for e in qwen.gpu if e.launch and "elementwise" in e.name]
spent = qwen.breakdown()
assert abs(sum(e.duration_ns for e in own) / spent["elementwise"] - 1) < 0.01
assert spent["elementwise"] > spent["matmul"] > spent["idle"]
ax = spent.plot()

# %%
# The GPU is idle for a small part of the step, so a CUDA graph has little to
# win. But the longest bar is not the products. It is *elementwise* work:
# casts, additions and multiplications that treat each number alone, and do
# almost none of the FLOPs.
#
# Read the roofline
# -----------------
# A kernel can go no faster than the GPU computes, nor than its memory delivers
# the bytes. Which limit applies depends on the kernel's FLOPs for each byte,
# its *arithmetic intensity*. The two limits together are the *roofline*.

h100, roofline = hardware.gpu("H100"), qwen.roofline()
m, k, n = 16 * 559, 1024, 2816  # the MLP's first product, in bfloat16
flops, nbytes = 2 * m * k * n, 2 * (m * k + k * n + m * n)
least_ns = 1e9 * max(flops / h100.half_flops, nbytes / h100.bandwidth)
row = next(each for each in roofline if each.shapes == ((m, k), (k, n)))
assert abs(row.roof_ns / row.calls / least_ns - 1) < 0.001
print(f"{flops / nbytes:.0f} FLOPs a byte; at least {least_ns / 1e3:.0f} µs")
ax = roofline.plot()

# %%
# The products are at the upper right, near the flat part of the roof. They are
# *compute-bound*. The elementwise operators do less than one FLOP a byte, so
# they are at the far left, under the slope. They are *memory-bound*.
#
# The table's last column is how much longer a row took than it would at the
# roof. That is the most that a better kernel could save: about a third of a
# product's time, and more of attention's and of an elementwise row's. But an
# elementwise row can be removed altogether, since it writes a tensor only for
# the next one to read. Below the table is the *model FLOPs utilisation* (MFU),
# the share of the peak that the step used.

# sphinx_gallery_output_varies = True
assert roofline[0].bound == "compute" and roofline.mfu < 0.5
roofline

# %%
# Follow it back to Python
# ------------------------
# "Too many multiplications" is not something that you can edit.
# ``spent.by("line")`` groups the time by the function that asked for it. The
# first finding does so for the kernels that could be fused.

# sphinx_gallery_output_varies = True
finding = qwen.findings()[0]
assert finding.code == "unfused-elementwise" and finding.gain < finding.cost
finding

# %%
# A line here is where its function begins, since the profiler records no more.
# The first is the RMS norm's ``forward``. The other two are the rotary
# position embedding and its helper, so there are two things to fuse above all.
#
# What would fusing gain?
# -----------------------
# Count the bytes that the norm moves for each element of its input. It is cast
# up to float32, squared, averaged, scaled, cast back and weighted, and each of
# those reads its input and writes its output. One *fused* kernel would read
# the element once and write it once. If that is the whole story, those bytes
# divided by the norms' time should be a fair share of the memory's bandwidth.

# sphinx_gallery_output_varies = True
unfused, fused = (2 + 4) + (4 + 4) + 4 + (4 + 4) + (4 + 2) + (2 + 2), 2 + 2
modules = spent.by("module")
norm_ns = sum(ns for name, ns in modules.items() if name.endswith("RMSNorm"))
elements = 16 * 559 * 1024 * (2 * 24 + 1)  # two norms a layer, and a last one
reached = elements * unfused / (norm_ns / 1e9) / h100.bandwidth
assert 0.4 < reached < 1
saved = norm_ns * (1 - fused / unfused) / spent.total_ns
print(f"The norms take {norm_ns / 1e6:.3g} ms. {qwen.label}")
print(f"That is {reached:.0%} of the bandwidth.")
print(f"Modelled: fused at that speed, they save {saved:.0%} of the step.")

# %%
# ``predict`` replays the trace with every such chain fused, not only the
# norms.

# sphinx_gallery_output_varies = True
fused_step = trace.predict(qwen, fix=finding)
assert fused_step.after_ns < (1 - saved) * fused_step.before_ns
fused_step

# %%
# So fuse, and leave the products alone. ``layer.compile()`` on each of the
# model's layers does it. The gain is less than the finding's cost, since each
# fused kernel must still read and write once. After the fix, record again and
# check the gain with :doc:`a diff <what_made_it_slower>`.
#
# On your own model
# -----------------
# Put your step in the lambda, or read a file with ``trace.load``. This
# command writes all of this page's tables and plots into one file for a
# colleague:
#
# .. code-block:: console
#
#    $ perfrecipes trace my_trace.json --html report.html

# sphinx_gallery_output_varies = True
import torch

from perfrecipes import hardware, trace

device = hardware.pick_device()
layer = torch.nn.TransformerEncoderLayer(256, 4, device=device)
x = torch.randn(128, 8, 256, device=device)
mine = trace.capture(lambda: layer(x).sum().backward(), with_stack=True)
spent = mine.breakdown()
print(spent, spent.by("module"), mine.roofline(), sep="\n\n")

# %%
# Takeaways
# ---------
# - Split the time by kind before you tune anything. FLOPs do not predict it.
# - Far under the roof, look for a better kernel or shape. Near the sloping
#   roof, move fewer bytes, which means fusing.
# - Group by line to find the code, and count its bytes to price the fix.
#
# Bytes are modelled as the least that an operator could move, so data that
# stay in a cache can beat the roof. Custom kernels have no model, and the
# roofline says how much time that leaves out. Recording stacks slows the host,
# so judge idle time from a trace without them.
#
# .. dropdown:: Try this: is a product always compute-bound?
#
#    No. With one token, a product reads each bfloat16 weight to do two FLOPs,
#    which is one FLOP a byte. That is why decoding is bound by memory, and
#    why it takes a batch of some hundreds of tokens to reach the flat roof.
#
#    .. code-block:: python
#
#       weight = torch.randn(1024, 1024, device=device).bfloat16()
#       (row,) = trace.capture(lambda: weight[:1] @ weight).roofline()
#       print(f"{row.flops / row.nbytes:.2f} FLOPs a byte")
#
# The recording is from AMD's `TraceLens
# <https://github.com/AMD-AGI/TraceLens>`_, under the MIT licence. The roofline
# is due to Williams, Waterman and Patterson (2009).
