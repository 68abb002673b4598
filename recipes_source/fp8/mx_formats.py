"""
MXFP8 and NVFP4
===============

Blackwell GPUs multiply *microscaled* formats, in which every 16 or 32 values
have a scale of their own. Small blocks sound like a pure gain in accuracy, but
to keep so many scales cheap, each is stored in one byte. This recipe draws the
formats, and measures what they cost SmolLM2-135M-Instruct in quality.

It needs no GPU. It needs ``transformers``, and downloads the model (270 MB).
With no network, a small random model stands in.
"""

# sphinx_gallery_order = 7
# sphinx_gallery_vary = "ROWS = 32"
# sphinx_gallery_vary = "COLUMNS = 256"
# sphinx_gallery_try = '"mxfp4", {}', '"mxfp4", {"scale_rounding": "up"}'
# sphinx_gallery_thumbnail_number = 1
import copy

import matplotlib.pyplot as plt
import torch
import transformers

from perfrecipes import Label, Table, fp8, style

ROWS, COLUMNS = 256, 32 * 32
FORMATS = {  # bits in a value, values in a block, and what a scale is
    "mxfp8": (8, 32, "a power of two"),
    "mxfp4": (4, 32, "a power of two"),
    "nvfp4": (4, 16, "e4m3"),
}

style.use()
torch.manual_seed(0)
x = torch.randn(ROWS, COLUMNS)

# %%
# The formats
# -----------
# Here are the bytes of 32 values in each format, drawn to scale.

figure, ax = plt.subplots(figsize=(7.2, 2.4))
for row, (bits, block, scale) in enumerate(FORMATS.values()):
    left = 0
    for width in ([8] + [bits] * block) * (32 // block):
        is_scale = left % (8 + bits * block) == 0
        colour = style.ORANGE if is_scale else style.BLUE
        ax.barh(row, width, 0.6, left, color=colour, edgecolor="white")
        left += width
    ax.text(0, row - 0.36, f"scale: {scale}", fontsize=8)
ax.set_yticks(range(len(FORMATS)), FORMATS)
ax.set(xlabel="bits", ylim=(len(FORMATS) - 0.5, -0.7))
ax.set_title("One byte of scale (orange) for each block of values (blue)")
ax.grid(False)
style.stamp(figure, Label.modelled("the definitions"))

# %%
# MXFP8's values are e4m3. The four-bit values are *e2m1*, which has just eight
# magnitudes: 0, 0.5, 1, 1.5, 2, 3, 4 and 6. NVFP4 also has one float32 scale
# for the whole tensor, which brings its block scales into e4m3's range.
#
# Here is MXFP8 by hand. A block's scale is the smallest power of two that
# brings its largest value within e4m3's 448.

blocks = x.view(ROWS, -1, 32)
scale = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
by_hand = (blocks / scale).to(torch.float8_e4m3fn).float() * scale
assert torch.equal(by_hand.view_as(x), fp8.quantize(x, "mxfp8").dequantize())

# %%
# Predict the size and the error
# ------------------------------
# A value costs its own bits, plus its share of a byte. Each bit of fraction is
# worth 6 dB. e2m1 has one where e4m3 has three, so it should lose about 12 dB.


def sqnr(q):
    return float(20 * (x.norm() / (q.dequantize() - x).norm()).log10())


rows = []
for name, (bits, block, _) in FORMATS.items():
    q = fp8.quantize(x, name)
    stored = 8 * (q.data.nbytes + q.scale.nbytes) / x.numel()
    assert stored == bits + 8 / block
    rows.append([name, stored, round(sqnr(q))])
assert 9 < rows[0][2] - rows[2][2] < 15
label = Label.measured("normal random numbers")
Table(["format", "bits a value", "SQNR (dB)"], rows, label=label)

# %%
# The trap: a scale that is rounded down
# --------------------------------------
# A power of two cannot put a block's largest value exactly at the top of
# e4m3's range, 448. We rounded the scale up, which never clips. The MX
# standard rounds it down, which puts that value between 256 and 512. Anything
# above 448 is then *clipped*.

largest = torch.linspace(1, 4, 1000)
blocks = torch.nn.functional.pad(largest[:, None], (0, 31))
figure, ax = plt.subplots(figsize=(7.2, 3))
lost = {}
for rounding, line in (("down", "-"), ("up", "--")):
    q = fp8.quantize(blocks, "mxfp8", scale_rounding=rounding)
    lost[rounding] = 1 - q.dequantize()[:, 0] / largest
    ax.plot(largest, 100 * lost[rounding], line, label=f"rounded {rounding}")
assert lost["up"].max() < 1 / 16 < lost["down"].max() < 1 - 448 / 512
ax.set(xlabel="a block's largest value", ylabel="lost from it (%)")
ax.set_title("Just under a power of two, the standard's scale clips")
ax.legend(loc="upper center")
style.stamp(figure, Label.measured("single blocks"))

# %%
# The small teeth are ordinary rounding, which errs both ways. The tall ones
# are clipping, which cuts a block's largest value by up to an eighth. Clipping
# always shrinks it, so these errors add up, while rounding errors cancel.
# ``fp8.quantize`` rounds MXFP8's scale up unless you ask otherwise.
#
# The cost on a real model
# ------------------------
# The *KL divergence* says how far a model's predictions move, and zero means
# not at all. The first row, with an exact float32 scale for each 32 values, is
# what one might hope for from small blocks. No GPU multiplies that format.

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
model, tokenizer, label = fp8.example_model()
text = (
    "A lighthouse keeper's day began at dusk. He trimmed the wick, wound the "
    "clockwork that turned the lens, and wrote the weather in the log. Every "
    "four hours the weight reached the foot of the tower, and had to be "
    "wound up again, so he never slept for longer than that."
)
inputs = tokenizer(text, return_tensors="pt")
TRIALS = {
    "exact scales": ("blockwise", {"block": (1, 32), "weight_block": (1, 32)}),
    "rowwise FP8": ("rowwise", {}),
    "MXFP8, rounded up": ("mxfp8", {}),
    "MXFP8, rounded down": ("mxfp8", {"scale_rounding": "down"}),
    "NVFP4, weights only": ("nvfp4", {"weight_only": True}),
    "NVFP4": ("nvfp4", {}),
    "MXFP4": ("mxfp4", {}),
}
kl = {}
with torch.no_grad():
    p = model(**inputs).logits.log_softmax(-1)
    for name, (scaling, options) in TRIALS.items():
        converted = fp8.convert(copy.deepcopy(model), scaling, **options)
        q = converted(**inputs).logits.log_softmax(-1)
        kl[name] = (p.exp() * (p - q)).sum(-1).mean().item()
assert kl["MXFP8, rounded up"] < min(kl["NVFP4"], kl["MXFP4"])
if label.kind == "measured":  # on the random stand-in, these two are level
    assert kl["NVFP4"] < kl["MXFP4"]

figure, ax = plt.subplots(figsize=(7.2, 3.2))
bars = ax.barh(list(kl), list(kl.values()), log=True)
ax.bar_label(bars, fmt="%.2g", padding=3)
ax.set(xlabel="KL from float32 (lower is better)", ylim=(len(kl) - 0.5, -0.5))
ax.set_xlim(min(kl.values()) / 3, 2 * max(kl.values()))
ax.set_title("What each format costs in quality")
style.stamp(figure, label)

# %%
# On SmolLM2, MXFP8 is worse than exact scales would suggest, and rounding its
# scales down makes it worse again. NVFP4's KL is about ten times MXFP8's, and
# MXFP4's is several times higher again. NVFP4 owes that lead to smaller blocks
# and finer scales, which cost a quarter of a bit for each value.
#
# On your own model
# -----------------
# Audit the format that your GPU will really use. ``fp8.convert`` takes the
# same names.

import torch
from torch import nn

from perfrecipes import fp8

torch.manual_seed(0)
mine = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
formats = ["rowwise", "mxfp8", "nvfp4"]
report = fp8.audit(mine, torch.randn(128, 64), scalings=formats)
for name, output in report.outputs.items():
    print(f"{name}: {output.sqnr_db:.0f} dB at the output")

# %%
# Takeaways
# ---------
# - MXFP8 is about as accurate as rowwise FP8. Its merit is that Blackwell
#   applies its scales in hardware, and that an outlier spoils only 32 values.
# - Round MXFP8's scales up.
# - At four bits prefer NVFP4, and try it on the weights alone first.
#
# This is plain rounding of a small model, on one short text. Methods that
# calibrate or retrain lose less at four bits. Our quantized values match
# torchao's byte for byte, and the products are simulated in float32.
#
# .. dropdown:: Try this: round MXFP4's scales up
#
#    Give the last trial ``{"scale_rounding": "up"}``. Nothing is clipped now,
#    but with only eight magnitudes a larger scale turns more small values into
#    zeros. It stays well behind NVFP4.
#
# Sources: torchao's `MX formats
# <https://github.com/pytorch/ao/tree/main/torchao/prototype/mx_formats>`_.
