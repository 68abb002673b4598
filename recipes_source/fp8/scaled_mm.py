"""
Multiply in FP8 with torch._scaled_mm
=====================================

``torch._scaled_mm`` multiplies matrices on the FP8 tensor cores, and has
strict rules for its arguments. This recipe calls it correctly, reproduces and
fixes its usual errors on a laptop, and works out the size below which FP8 is
*slower* than bf16.

It runs on any CPU. On a GPU with FP8 it also measures the speed-up.
"""

# sphinx_gallery_order = 1
# sphinx_gallery_vary = "M = 5"
# sphinx_gallery_vary = "K, N = 64, 32"
# sphinx_gallery_try = "+ quantizing", "+ 0"
# sphinx_gallery_try = "< 1 <", "< 1.01 <"
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.utils.benchmark import Timer

from perfrecipes import Label, Table, fp8, hardware, style

M, K, N = 32, 16 * 16, 16 * 8  # K and N are multiples of 16: see below

style.use()
torch.manual_seed(0)
x, w = torch.randn(M, K), torch.randn(N, K)  # w is laid out as in nn.Linear
E4M3 = torch.float8_e4m3fn

# %%
# The call
# --------
# Divide each operand by a scale, so that it fills e4m3's range. The kernel
# multiplies the FP8 values, sums in higher precision, and multiplies the
# scales back in.
#
# Rounding to e4m3 costs a value about 2.6% (32 dB). The two operands' errors
# are independent, so we predict :math:`2.6\sqrt{2} \approx 3.7` percent in the
# product, however long the sum.


def to_fp8(t, dim):
    scale = t.abs().amax(dim, keepdim=True) / 448
    return (t / scale).clamp(-448, 448).to(E4M3), scale


def error(y):
    return ((y - x @ w.T).norm() / (x @ w.T).norm()).item()


(x8, x_scale), (w8, w_scale) = to_fp8(x, (0, 1)), to_fp8(w, (0, 1))
y = torch._scaled_mm(x8, w8.T, x_scale, w_scale, out_dtype=torch.float32)
assert 0.02 < error(y) < 0.06
print(f"tensorwise error: {error(y):.1%}")

# %%
# A scale for each row
# --------------------
# A factor that is constant along the sum can come out of it. So each row of
# ``x`` and of ``w`` may have its own scale, and the kernel need only scale its
# output. On a GPU you pass them with the shapes ``(M, 1)`` and ``(1, N)``.
# Here we apply them by hand, and ``fp8.matmul`` agrees.

(x8, x_scale), (w8, w_scale) = to_fp8(x, 1), to_fp8(w, 1)
one = torch.ones(())
raw = torch._scaled_mm(x8, w8.T, one, one, out_dtype=torch.float32)
by_hand = raw * x_scale * w_scale.T
qx, qw = fp8.quantize(x, "rowwise"), fp8.quantize(w, "rowwise")
assert torch.allclose(fp8.matmul(qx, qw), by_hand, atol=1e-2)
print(f"rowwise error: {error(by_hand):.1%}")

# %%
# On well-behaved data the two errors are alike, since they come from the three
# fraction bits. More scales help only with outliers.
#
# The trap: it ran on my laptop
# -----------------------------
# The CPU accepts calls that a GPU refuses. This one makes the weight
# contiguous, as a careful person might. Tensors on the ``meta`` device apply
# the GPU's rules, so they show the error with no GPU.

tidy = w8.T.contiguous()
on_cpu = torch._scaled_mm(x8, tidy, one, one, out_dtype=torch.float32)
assert torch.allclose(on_cpu, raw, rtol=1e-3, atol=1e3)

arguments = [t.to("meta") for t in (x8, tidy, one, one)]
try:
    torch._scaled_mm(*arguments, out_dtype=torch.bfloat16)
except RuntimeError as refusal:
    print(refusal)

# %%
# The tensor cores need K, the dimension that is summed over, to have stride 1
# in *both* operands. An ``nn.Linear`` weight is already stored that way, so
# pass ``w.T`` and leave it alone.
#
# ``meta`` stops at the first fault, and misses some. ``fp8.preflight`` lists
# them all, for a GPU that you name. Here is a layer with four.

a, a_scale = to_fp8(torch.randn(8, 100), 1)
b, b_scale = to_fp8(torch.randn(48, 100), 1)
arguments = a, b.T.contiguous(), a_scale, b_scale
faults = fp8.preflight(*arguments, gpu="H100", out_dtype=None)
assert len(faults) == 4
faults

# %%
# Zeros add nothing to a sum, so padding K changes no result. ``fp8.matmul``
# does these repairs for you. No repair helps a T4 or an A100, which have no
# FP8.
#
# When does FP8 win?
# ------------------
# FP8 doubles the peak arithmetic and halves the weight's bytes, so 2× is about
# the most that it can give. Against that, every call must first quantize its
# input, which is one more kernel and one more pass over memory. Put both into
# a :doc:`roofline </beginner/timing>`, for an H100. Real kernels reach about
# 70% of its peak arithmetic, and 90% of its bandwidth.

KERNEL = 5e-6  # seconds for the smallest kernel


def speedup(m, side, name="H100"):
    gpu = hardware.gpu(name)
    flops, bandwidth = 0.7 * gpu.half_flops, 0.9 * gpu.bandwidth

    def seconds(width):  # of one product, with operands this many bytes wide
        compute = 2 * m * side**2 / (flops * 2 / width)
        memory = (width * side * (m + side) + 2 * m * side) / bandwidth
        return KERNEL + np.maximum(compute, memory)

    quantizing = KERNEL + (2 + 1) * m * side / bandwidth
    return seconds(2) / (seconds(1) + quantizing)


sides, BATCHES = np.arange(256, 16385, 16), (1, 512, 8192)
assert speedup(1, 256) < 1 < speedup(8192, 16384) < 2
assumed = Label.modelled("an H100's peaks, and 5 µs a kernel")
rows = [[m, sides[speedup(m, sides) > 1].min()] for m in BATCHES]
Table(["tokens (M)", "least width at which FP8 wins"], rows, label=assumed)

# %%
# Where the formula is wrong
# --------------------------
# NVIDIA's aiconfigurator project timed vLLM's FP8 and bfloat16 layers on an
# H100 and a B200. Lay those recordings over our curves, as dots.

figure, axes = plt.subplots(1, 2, sharey=True)
for ax, name in zip(axes, ("H100", "B200"), strict=True):
    timings = fp8.recorded_timings(name)
    seconds = {row[:4]: row[4] for row in timings.rows} if timings else {}
    for m, line in zip(BATCHES, (":", "--", "-"), strict=True):
        (curve,) = ax.semilogx(sides, speedup(m, sides, name), line, label=m)
        dots = {
            n: seconds["bfloat16", m, n, k] / eight
            for (kind, rows, n, k), eight in seconds.items()
            if (kind, rows, n) == ("fp8", m, k) and 256 <= n <= 16384
        }
        ax.plot(list(dots), list(dots.values()), ".", c=curve.get_color())
    ax.axhspan(0, 1, color=style.RED, alpha=0.08)
    ax.set(title=name, xlabel="layer width, K = N", ylim=(0, 2.3))
    ax.set_xticks(ticks := [300, 1000, 3000, 10000], map(str, ticks))
axes[0].set_ylabel("speed against bf16")
axes[0].legend(loc="upper left", title="tokens")
recorded = Label.recorded("NVIDIA (dots)", "each GPU; the lines are modelled")
style.stamp(figure, recorded if timings else assumed)

# %%
# In the red region, FP8 is slower. Every curve starts there: a small product
# costs one kernel's overhead, and FP8 pays it twice. With many tokens a curve
# climbs out because of the faster arithmetic. With one token, as in decoding,
# it does so because half as many bytes of weights are read.
#
# The curves have the right shape, and are too hopeful. On the H100 they are
# close for one token. With many tokens FP8 starts to win only at a width of
# about 3,000, where we said 1,000. On the B200 these kernels win later still,
# and not steadily. So time your own layers before you convert them.
#
# On a GPU with FP8, this cell measures the ratio. It runs the products as CUDA
# graphs, since our formula leaves out Python's overhead.


def replay_seconds(fn):
    fn()  # compiles the quantizer
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(10):
            fn()
    return Timer("graph.replay()", globals={"graph": graph}).timeit(5).median


def measure(m, side):
    x, w = (torch.randn(n, side, device=device).bfloat16() for n in (m, side))
    qw = fp8.quantize(w)
    eight = replay_seconds(lambda: fp8.matmul(fp8.quantize(x), qw, x.dtype))
    return replay_seconds(lambda: x @ w.T) / eight


# sphinx_gallery_output_varies = True
probe = fp8.quantize(w.to(device := hardware.pick_device()))
if (choice := fp8.choose_backend(probe, probe)).backend == "reference":
    print(f"Not run: the measurement, since {choice.reason}.")
else:
    assert error(fp8.matmul(fp8.quantize(x.to(device)), probe).cpu()) < 0.06
    rows = [[m, measure(m, 1024), measure(m, 8192)] for m in BATCHES]
    here = Label.measured(hardware.describe(device))
    print(Table(["tokens", "width 1,024", "width 8,192"], rows, label=here))

# %%
# On your own model
# -----------------
# Quantize a layer's weight once, and its input at each call.

import torch

from perfrecipes import fp8

layer, batch = torch.nn.Linear(1000, 250), torch.randn(4, 7, 1000)
qw = fp8.quantize(layer.weight)
out = fp8.matmul(fp8.quantize(batch), qw, bias=layer.bias)
exact = layer(batch)
print(f"error: {(out - exact).norm() / exact.norm():.0%}")
print(fp8.choose_backend(fp8.quantize(batch), qw))

# %%
# The last line names the back end that ran, and the reason.
#
# Takeaways
# ---------
# - Keep the weight as ``(N, K)`` and pass ``w.T``. Transpose its scale too.
# - K and N must be multiples of 16, and ``out_dtype`` must be given.
# - A call that runs on a CPU proves nothing. Try it on ``meta``.
# - Leave narrow layers in bf16.
#
# Fusing the quantizer into the kernel before it, as ``torch.compile`` can,
# makes FP8 win sooner. ``_scaled_mm`` is private, and its rules change between
# releases.
#
# .. dropdown:: Try this: what if quantizing were free?
#
#    Change ``+ quantizing`` to ``+ 0``, and ``< 1 <`` to ``< 1.01 <`` in the
#    assert below it. No curve enters the red region, but small layers still
#    gain nothing: they cost one kernel's overhead in either format.
#
# Source: the checks in PyTorch's `ScaledBlas.cpp
# <https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/cuda/ScaledBlas.cpp>`_.
