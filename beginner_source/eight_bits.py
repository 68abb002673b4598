"""
What eight bits can hold
========================

An FP8 number is one of at most 256 values, few enough to draw them all. This
page does, for both formats, e4m3 and e5m2, and reads off the three things that
go wrong: rounding, underflow and overflow. The last two are why every FP8
tensor travels with a scale.

It runs on any CPU.
"""

# sphinx_gallery_order = 5
# sphinx_gallery_vary = "ROWS, COLUMNS = 8, 64"
# sphinx_gallery_vary = "ROWS, COLUMNS = 100, 300"
import math

import matplotlib.pyplot as plt
import torch

from perfrecipes import Label, Table, fp8, style

ROWS, COLUMNS = 64, 256

style.use()
torch.manual_seed(0)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
exact = Label.measured("the CPU, over all 256 bit patterns")
on_cpu = Label.measured("the CPU")

# %%
# Every value
# -----------
# One bit is the sign. **e4m3** spends four of the rest on the exponent and
# three on the fraction, and **e5m2** five and two. The exponent picks a power
# of two. The fraction picks one of the equal steps from there to the next
# power: 8 steps in e4m3, and 4 in e5m2. To list the values, read each possible
# byte as an FP8 number.

codes = torch.arange(256, dtype=torch.uint8)
values = {"e4m3": codes.view(E4M3).float(), "e5m2": codes.view(E5M2).float()}
positive = {n: v[v.isfinite() & (v > 0)] for n, v in values.items()}

# e4m3's top power is 2**8, and its last step is kept for NaN.
assert positive["e4m3"].max() == 2**8 * (1 + 6 / 8)
assert positive["e5m2"].max() == 2**15 * (1 + 3 / 4)
rows = []
for name, v in positive.items():
    has_infinity = values[name].isinf().any().item()
    rows.append([name, len(v), v.min().item(), int(v.max()), has_infinity])
columns = ["format", "positive values", "smallest", "largest", "has infinity"]
Table(columns, rows, label=exact)

# %%
# The negative values mirror these.

fig, (wide, near) = plt.subplots(2, figsize=(7.2, 3.8))
for ax in (wide, near):
    colours = [style.BLUE, style.ORANGE]
    ax.eventplot(list(positive.values()), linelengths=0.7, colors=colours)
    ax.set(yticks=[0, 1], yticklabels=list(positive), ylim=(1.6, -0.6))
    ax.grid(visible=False)
wide.set(xscale="log", title="Every positive value, on a log scale")
near.set(xlim=(0, 16.2), title="Those up to 16, on a linear scale")
style.stamp(fig, exact)

# %%
# The upper panel shows the trade: e5m2 reaches much further each way, and
# e4m3's values are twice as close together. The lower panel shows what
# "floating" means: the gaps double at each power of two. From 8 to 16, e4m3
# holds only the integers. Weights and activations usually take e4m3, for its
# precision, and gradients e5m2, for its range.
#
# Rounding
# --------
# A number goes to the nearest value. With eight steps to a doubling, it is off
# by at most half a step, which is at most one part in 16. A tie goes to the
# value whose last bit is even.

x = torch.tensor([0.3, 1.0625, 1.1875, 3.14159, 100.0, 300.0])
rounded = x.to(E4M3).float()
error = (rounded - x).abs() / x
assert error.max() <= 1 / 16
Table(
    ["number", "as e4m3", "error"],
    [
        [f"{a:g}", f"{b:g}", f"{e:.1%}"]
        for a, b, e in zip(x, rounded, error, strict=True)
    ],
    label=on_cpu,
)

# %%
# The two ends
# ------------
# That promise holds only in the middle of the range. Sweep a number across it.

sweep = torch.logspace(-4.5, 4, 6000)
stored = sweep.clamp(max=448).to(E4M3).float()
error = (stored - sweep).abs() / sweep
assert error[(sweep >= 2**-6) & (sweep <= 448)].max() <= 1 / 16

fig, ax = plt.subplots(figsize=(7.2, 3.2))
ax.semilogx(sweep, 100 * error, linewidth=1)
ax.axvspan(2**-6, 448, color=style.GREEN, alpha=0.12)
for place, text in [(2e-4, "becomes 0"), (3, "rounded"), (2e3, "clamped")]:
    ax.text(place, 106, text, ha="center")
ax.set(xlabel="number", ylabel="error (%)", ylim=(0, 118))
ax.set_title("e4m3 is accurate from 0.016 to 448")
style.stamp(fig, on_cpu)

# %%
# In the green band the error stays under 6.25%. To its left the steps stop
# shrinking, so the error climbs, until numbers **underflow** to zero. To its
# right they **overflow**.
#
# Notice the ``clamp``. e4m3 has no infinity, and what a bare cast makes of a
# number that is too large depends on your torch: NaN on 2.11, and 448 from
# 2.13. Always clamp first.
#
# Why scales exist
# ----------------
# The trap is to cast a tensor as it is. Weights of around 0.002 are nothing
# unusual, and they lie to the left of the band. Measure the damage as the
# signal-to-quantization-noise ratio (SQNR). Each 6 dB is worth one bit.


def sqnr(original, restored):
    noise = (original - restored).norm(dim=-1) / original.norm(dim=-1)
    return -20 * noise.log10()


weight = 0.002 * torch.randn(ROWS, COLUMNS)
cast = weight.to(E4M3).float()

# Stretch the tensor until its largest value is 448, and keep the factor.
scale = weight.abs().max() / 448
scaled = (weight / scale).clamp(-448, 448).to(E4M3).float() * scale
assert torch.equal(scaled, fp8.quantize(weight, "tensorwise").dequantize())

rows = [
    [
        name,
        f"{(t == 0).float().mean():.0%}",
        round(sqnr(weight, t).mean().item()),
    ]
    for name, t in [("cast as it is", cast), ("scaled first", scaled)]
]
Table(["weight", "lost to zero", "SQNR (dB)"], rows, label=on_cpu)

# %%
# That gain costs one float32, the scale. We can also predict the best SQNR,
# the *ceiling*. An error that is spread evenly over one step has a standard
# deviation of the step divided by :math:`\sqrt{12}`. A step is 1/16 to 1/8 of
# the value, and about 1/11 on average.

ceiling = 20 * math.log10(11 * math.sqrt(12))
assert abs(sqnr(weight.flatten(), scaled.flatten()) - ceiling) < 2
print(f"the best that e4m3 can do is about {ceiling:.0f} dB")

# %%
# One scale, or many?
# -------------------
# A scale slides the band along the axis, and cannot widen it. When a tensor's
# rows differ by more than the band is wide, one scale cannot serve them all.
# Give each row its own.

sizes = torch.logspace(0, -7, ROWS)
uneven = sizes[:, None] * torch.randn(ROWS, COLUMNS)

fig, ax = plt.subplots(figsize=(7.2, 3.2))
for scaling, line in [("tensorwise", "--"), ("rowwise", "-")]:
    quality = sqnr(uneven, fp8.quantize(uneven, scaling).dequantize())
    ax.semilogx(1 / sizes, quality, line, linewidth=2, label=scaling)
assert quality.min() > 24  # the last is rowwise, and no value is 1/16 off
ax.set(xlabel="how many times smaller than the first row", ylabel="SQNR (dB)")
ax.set_title("One scale abandons the small rows")
ax.legend()
style.stamp(fig, on_cpu)

# %%
# The lines agree for rows up to 1,000 times smaller than the first. So, unlike
# an integer format, FP8 stays accurate when some values are far larger than
# the rest. Past that, the tensorwise line falls to 0 dB, where the whole row
# is zero. The rowwise line stays at the ceiling. Blockwise scaling takes the
# idea further, with a scale for each piece of a row.
#
# On your own model
# -----------------
# See how each weight fares, and what it would take to store.

import torch

from perfrecipes import Label, Table, fp8

model = torch.nn.TransformerEncoderLayer(256, 1, 1024)
rows = []
for name, p in model.named_parameters():
    if p.ndim == 2:
        q = fp8.quantize(p, "rowwise")
        noise = (p - q.dequantize()).norm(dim=-1) / p.norm(dim=-1)
        each = (-20 * noise.log10()).nan_to_num(99, 99)  # exact, or all zero
        worst = round(each.min().item())
        rows.append([name, p.nbytes, q.data.nbytes + q.scale.nbytes, worst])
columns = ["weight", "bytes", "in FP8", "worst row (dB)"]
print(Table(columns, rows, label=Label.measured("the CPU")))

# %%
# A weight in FP8 takes a quarter of its float32 bytes, and a little more for
# the scales. A worst row near the ceiling has lost only its last bits. One far
# below it holds values too far apart to share a scale.
#
# Takeaways
# ---------
# - On varied values e4m3 gives about 32 dB, however well it is scaled.
# - A scale moves a tensor into the format's range. More scales help only when
#   its values span more than that range.
# - Clamp before you cast.
#
# Weights are the easy half. Activations hold the large outliers.
#
# .. dropdown:: Try this: what is the ceiling of e5m2?
#
#    It has one fraction bit fewer, so its steps are twice as large, and it
#    loses 6 dB: about 26.
#
#    .. code-block:: python
#
#       normal = torch.randn(256, 256)
#       restored = fp8.quantize(normal, dtype=E5M2).dequantize()
#       assert 25 < sqnr(normal, restored).mean() < 27
#
# Source: Micikevicius and others, `FP8 Formats for Deep Learning
# <https://arxiv.org/abs/2209.05433>`_.
