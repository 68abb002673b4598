"""
What will compiling gain?
=========================

``torch.compile`` takes minutes to start, and you want to know first whether it
is worth it, and whether FP8 is. Compiling seldom makes a matrix product
faster. It makes the work *between* the products move fewer bytes, and bytes
can be counted. This recipe counts them for one norm, and then for a Llama.

It needs ``transformers`` and a C++ compiler, and no GPU. **All timings are
modelled**, except the published runs at the end.
"""

# sphinx_gallery_order = 7
# sphinx_gallery_vary = "TOKENS, WIDTH = 4096, 2048"
# sphinx_gallery_vary = "TOKENS, WIDTH = 16384, 4096"
# sphinx_gallery_try = "WIDTH = 1024"
import re

import matplotlib.pyplot as plt
import torch
from torch._inductor.utils import run_and_get_code
from transformers import LlamaConfig, LlamaForCausalLM

from perfrecipes import Table, comm, fp8, plan, style

TOKENS, WIDTH = 8192, 4096

# %%
# Count an eager norm's bytes
# ---------------------------
# This is Llama's RMSNorm, with one operation to a line. Eagerly each line is a
# kernel of its own, which reads its input from the GPU's memory and writes its
# result back. The comments count the bytes for one element of ``x``: a
# bfloat16 has 2, and a float32 has 4.


def norm(x, weight):
    wide = x.float()  # reads 2, writes 4
    squares = wide.pow(2)  # reads 4, writes 4
    mean = squares.mean(-1, keepdim=True)  # reads 4
    scaled = wide * torch.rsqrt(mean + 1e-6)  # reads 4, writes 4
    narrow = scaled.bfloat16()  # reads 4, writes 2
    return weight * narrow  # reads 2, writes 2


EAGER = 6 + 8 + 4 + 8 + 6 + 4
FUSED = 2 + 2  # one kernel: it reads x, and writes the result
print(f"{EAGER} bytes an element, where {FUSED} would do")

# %%
# Read the fused kernel
# ---------------------
# The compiler's backend, *Inductor*, writes such a kernel: in Triton for a
# GPU, and in C++ for a CPU. Here are the lines of the C++ one that touch
# memory. ``TORCH_LOGS=output_code`` prints all of it.

# sphinx_gallery_output_varies = True
x, weight = torch.randn(64, 256).bfloat16(), torch.ones(256).bfloat16()
y, (source,) = run_and_get_code(torch.compile(norm), x, weight)
torch.testing.assert_close(y, norm(x, weight))
assert source.count("async_compile.cpp") == 1
for line in source.splitlines():
    if re.search(r"for\(|_ptr\d (\+|\[)|_ptr\d\[", line):
        print(re.sub(r"static_cast<\w+>|at::vec::", "", line.strip())[:79])

# %%
# There is one kernel, with one loop over the rows. For each row, a first inner
# loop sums the squares, and a second scales the row and stores it. That second
# loop finds the row in the cache. None of the four large tensors in between is
# ever written.
#
# A forecast runs the same compiler on tensors with no data, as if they were on
# a GPU, and estimates each kernel's time. It should be somewhat above our
# count, since real kernels do not reach the full bandwidth.


def forecast_norm(function):
    with comm.fake_tensors(nothing := torch.nn.Module()):
        x = torch.empty(TOKENS, WIDTH, dtype=torch.bfloat16)
        return plan.forecast(lambda: function(x, x[0]), nothing, "H100")


eager, fused = forecast_norm(norm), forecast_norm(torch.compile(norm))
for each, nbytes in (eager, EAGER), (fused, FUSED):
    ideal = nbytes * TOKENS * WIDTH / each.gpu.bandwidth
    assert ideal < each.gpu_seconds < 2 * ideal
    print(f"{1e6 * ideal:3.0f} µs at the H100's full bandwidth,", end=" ")
    print(f"{1e6 * each.gpu_seconds:3.0f} µs forecast")

# %%
# A whole model
# -------------
# A ninth of the bytes takes about a tenth of the time. A model gains far less,
# since most of its time is in products. We train a Llama of four layers, and
# compile each by itself. They are alike, so the compiler works only once.


def forecast(compiled=False, narrow=False):
    config = LlamaConfig(
        num_hidden_layers=4,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 7 // 2,
        num_attention_heads=WIDTH // 128,
        use_cache=False,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16().model
    if narrow:
        fp8.convert(model, "tensorwise", training=True)
    for layer in model.layers if compiled else []:
        layer.compile()
    with comm.fake_tensors(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        ids = torch.randint(1000, (TOKENS // 4096, 4096))

        def step():
            model(ids).last_hidden_state.sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return plan.forecast(step, model, "H100", tokens=TOKENS)


runs = {"eager": forecast()}
runs["eager"].time

# %%
# Compiling works on the elementwise kernels, the reductions and the copies, so
# their share is the most that it can save here.
#
# The trap: FP8 without compiling
# -------------------------------
# FP8 products run up to twice as fast, so FP8 looks like the larger gain. But
# each operand's largest value must first be found, and the operand scaled and
# cast, in several more passes through memory. We forecast all four
# combinations.

runs["eager, FP8"] = forecast(narrow=True)
runs["compiled"] = forecast(compiled=True)
runs["compiled, FP8"] = forecast(compiled=True, narrow=True)
assert runs["eager, FP8"].step_seconds > runs["eager"].step_seconds
assert runs["compiled"].step_seconds < runs["eager"].step_seconds

style.use()
fig, ax = plt.subplots(figsize=(7.2, 2.9))
for name, run in runs.items():
    products, attention = run.time["matmul"], run.time["attention"]
    parts = products, attention, run.step_seconds - products - attention
    starts = 0, products, products + attention
    bars = ax.barh(
        name,
        [1e3 * each for each in parts],
        left=[1e3 * each for each in starts],
        color=[style.BLUE, style.SKY, style.ORANGE],
    )
ax.legend(bars, ["products", "attention", "all the rest"], loc="lower right")
ax.set(title="FP8 cuts products; compiling cuts the rest", xlabel="ms")
ax.invert_yaxis()
style.stamp(fig, run.label)

# %%
# Compare the first bar with the third: the products stay, and the orange part
# shrinks. In the second bar FP8 has cut the products, and its casts cost more
# than that saves. Only in the last bar are the casts fused into kernels that
# had to read those tensors anyway.

plan.compare(runs)

# %%
# For FP8 runs, MFU is a share of the FP8 peak, which is twice as high. So it
# can fall while the step gets faster.
#
# Beside published runs
# ---------------------
# The makers of torchao trained Llama 3 8B on eight H100s, compiled by layer.
# We forecast the same runs, and fitted nothing to them. The gains are over
# compiled bfloat16.

published = plan.accuracy().throughput
rows = [
    (name.rpartition(" ")[2], recorded, ours)
    for source, name, gpus, recorded, ours, _ in published.rows
    if source.startswith("torchao") and "H100" in gpus
]
_, base, our_base = rows[0]
Table(
    ["precision", "recorded", "forecast", "recorded gain", "forecast gain"],
    [[name, a, b, a / base - 1, b / our_base - 1] for name, a, b in rows],
    "Tokens a second a GPU",
    published.label,
    formats=dict.fromkeys(["recorded", "forecast"], "{:,.0f}")
    | dict.fromkeys(["recorded gain", "forecast gain"], "{:+.0%}"),
)

# %%
# *Tensorwise* FP8 has one scale for a tensor, and *rowwise* one for each row.
# The forecast has the order right, and is too hopeful, most of all for rowwise
# FP8: it prices every FP8 product alike. So use it to choose what to try, and
# then measure. :doc:`The manual </docs/accuracy>` has every run that we
# compared.
#
# On your own model
# -----------------
# Compile as you would for the real run. A whole script works too, with
# ``perfrecipes forecast train.py``.

import torch

from perfrecipes import comm, plan

with torch.device("meta"):
    model = torch.nn.TransformerEncoderLayer(1024, 16, batch_first=True)
with comm.fake_tensors(model.bfloat16()):
    x = torch.randn(32, 512, 1024, dtype=torch.bfloat16)
    both = {
        name: plan.forecast(lambda m=each: m(x).sum().backward(), model)
        for name, each in [
            ("eager", model),
            ("compiled", torch.compile(model)),
        ]
    }
print(plan.compare(both))

# %%
# Takeaways
# ---------
# - Compiling saves bytes, and not FLOPs. It saves at most the time outside
#   products and attention. The exception is a product of unaligned size, which
#   it can pad to run faster.
# - Compile one layer and not the whole model, and it starts much sooner. For a
#   layer of ``torch.nn``'s own, ``layer.compile()`` does nothing: call
#   ``torch.compile(layer)``.
# - FP8 training pays only when it is compiled, and its products are large.
#
# A forecast does not time the compiling itself, nor what ``max-autotune`` may
# find. If the real gain is smaller, :doc:`look for graph breaks
# <why_not_compiled>`.
#
# .. dropdown:: Try this: does a narrow model gain more, or less?
#
#    Set ``WIDTH = 1024``. A product's work falls with the square of the width,
#    and the other kernels' only with the width. So compiling gains more, and
#    FP8 less.
#
# Sources: the `float8 benchmarks of torchao
# <https://github.com/pytorch/ao/tree/main/torchao/float8>`_, and Inductor's
# scheduler, in ``torch/_inductor``.
