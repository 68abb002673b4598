"""
Will my model survive FP8?
==========================

FP8 rounds every input and weight of a linear layer to a few bits. That harms
most layers little, and a few a lot. This recipe plants such a layer in a small
model and finds it, then audits SmolLM2-135M-Instruct in the same way.

It needs ``transformers``, and no GPU, since rounding can be simulated
anywhere. It downloads the model (270 MB). With no network, a small random
model stands in.
"""

# sphinx_gallery_order = 4
# sphinx_gallery_vary = "WIDTH = 256"
# sphinx_gallery_vary = "TOKENS = 32"
# sphinx_gallery_try = "OUTLIER = 2.0**12"
# sphinx_gallery_thumbnail_number = 2
import copy
import math
from collections import OrderedDict

import torch
import transformers
from torch import nn

from perfrecipes import Label, Table, fp8, hardware, style

WIDTH = 512
OUTLIER = 2.0**20
TOKENS = 96

style.use()

# %%
# Predict a healthy layer
# -----------------------
# The *signal to quantization noise ratio* (SQNR) is a result's power over its
# error's power, in decibels. In e4m3, the numbers from 1 to 2 are 1/8 apart,
# and rounding to steps of that size adds noise of power :math:`(1/8)^2 / 12`.
# The numbers' own power, their mean square, is about 2. The ratio is the same
# between any power of two and the next. A product has two rounded operands,
# which doubles the noise.

torch.manual_seed(0)
parts = OrderedDict()
for name in ("first", "up", "down", "last"):
    parts[name] = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.kaiming_normal_(parts[name].weight)
    parts[f"{name}_relu"] = nn.ReLU()
healthy = nn.Sequential(parts)[:-1]
x = torch.randn(256, WIDTH)


def through_fp8(t):
    scale = t.abs().amax(-1, keepdim=True) / 448  # one for each row
    return (t / scale).to(torch.float8_e4m3fn).float() * scale


weight = healthy.first.weight.detach()
exact, rounded = x @ weight.T, through_fp8(x) @ through_fp8(weight).T
sqnr = 20 * math.log10(exact.norm() / (rounded - exact).norm())
predicted = 10 * math.log10(2 / (2 * (1 / 8) ** 2 / 12))
assert sqnr > predicted - 3
print(f"predicted {predicted:.0f} dB, found {sqnr:.0f} dB")

# %%
# That is an error of about 4%, and scaling does not remove it. A layer far
# below that figure has lost more than its last bits.
#
# ``fp8.audit`` makes this comparison for every ``nn.Linear``, under three
# scalings and a plain cast. It lists the layers to keep in high precision.

before = fp8.audit(healthy, x)
assert abs(before.layers["rowwise"]["first"].sqnr_db - sqnr) < 0.01
before.keep

# %%
# Plant an outlier
# ----------------
# Trained transformers grow a few channels far larger than the rest. Make one:
# multiply a row of ``up`` by a large number, and divide the matching column of
# ``down`` by it. In float32 this is the same function.

planted = copy.deepcopy(healthy)
with torch.no_grad():
    planted.up.weight[0] *= OUTLIER
    planted.down.weight[:, 0] /= OUTLIER
    assert torch.allclose(planted(x), healthy(x), atol=1e-3)

report = fp8.audit(planted, x)
ax = report.plot()

# %%
# Each column is a layer, given the inputs that it has in float32, so one
# layer's error is never blamed on the next. The plain cast fails at ``up``,
# whose planted row it clips at 448. The three scalings fail at ``down``. A
# scale must fit the outlier into 448, and the values that share that scale
# sink below the smallest e4m3 number. The fewer values share a scale, the
# fewer are lost, so blockwise is the best of the three. At ``down`` the plain
# cast clips only the outlier, and stays near the dashed line, below which the
# audit flags a layer.
#
# The trap: trusting SQNR alone
# -----------------------------
# In the plot, ``up`` looks healthy with one scale for the whole tensor. Now
# count how many of its weights became zero.

rows = [
    [name, e.sqnr_db > report.min_sqnr_db]
    + [f"{share:.1%}" for share in (e.input_underflow, e.weight_underflow)]
    for name, e in report.layers["tensorwise"].items()
]
columns = ["layer", "SQNR looks fine", "inputs zeroed", "weights zeroed"]
Table(columns, rows, "Tensorwise", Label.measured("the planted model"))

# %%
# All but the planted row are gone. That one row carries nearly all the
# output's power, so SQNR sees nothing else. The audit therefore keeps a layer
# in high precision if its SQNR is low, or if too many values become zero.

print("tensorwise:", report.keep["tensorwise"])
print("rowwise:   ", report.keep["rowwise"])

# %%
# Rowwise scaling gives the planted row a scale of its own, which saves ``up``.
# It cannot save ``down``, whose input has the outlier in one column, and so in
# every row.
#
# Check the cure at the output
# ----------------------------
# A layer's figures say where to look. The verdict comes from running every
# layer in FP8 at once, and taking the *KL divergence* of the new predictions
# from the original ones. Zero means no change.

keep = report.keep["rowwise"]
cured = fp8.audit(planted, x, scalings="rowwise", skip=keep)
assert cured.outputs["rowwise"].kl <= report.outputs["rowwise"].kl
print(f"healthy: KL {before.outputs['rowwise'].kl:.3f}")
print(f"planted: KL {report.outputs['rowwise'].kl:.2f}")
print(f"cured:   KL {cured.outputs['rowwise'].kl:.3f}, keeping {keep}")

# %%
# Keeping one layer in high precision removes the outlier's damage.
#
# Audit a real model
# ------------------
# Use text like your traffic, because outliers depend on the input.

TEXT = (
    "The night train left the coast an hour late. In the dining car, a "
    "retired surveyor explained to two students how the valley had been "
    "mapped: you measure one line very carefully, and after that you only "
    "measure angles. A small error in that first line grows with every "
    "triangle, so the crew walked it four times. The students asked how far "
    "off the last peak had been. About three metres, he said, in 180 "
    "kilometres, and he still knew which morning was to blame."
)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
model, tokenizer, label = fp8.example_model()
ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, :TOKENS]

# %%
# The audit measures the model that ``fp8.convert`` would make. That leaves the
# head, the layer that gives the logits, in high precision.

# sphinx_gallery_output_varies = True
device = hardware.pick_device()
real = fp8.audit(model.to(device), ids.to(device))
assert not real.not_run
print(label)
real

# %%
# Read down the KL column. For SmolLM2 the plain cast is clearly the worst, and
# the three scalings are close: one short text is too little to rank them.
# "Same top" is how often the most likely next token is unchanged. Even when
# every layer passes the audit, their small errors add up and change some top
# tokens.

ax = real.plot()

# %%
# Most layers lie near the predicted figure or above it, whatever the scaling.
# For SmolLM2, the red crosses far below are the plain cast. Ask what happened
# to them:

# sphinx_gallery_output_varies = True
worst = real.worst("unscaled", top=4)
assert set(real.keep["unscaled"][:1]) <= {row[0] for row in worst.rows}
worst

# %%
# SmolLM2's worst layers have inputs far beyond 448, which the cast clips. Only
# a tiny share of the values is clipped, but those few carry most of the
# signal. These outliers are milder than the planted one, so a scale is enough
# to bring these layers back.
#
# On your own model
# -----------------
# Pass a tensor, a tuple of arguments or a tokenizer's output, with ``labels``
# for an encoder-decoder. The model is left as it was. Then give the names in
# ``keep`` to ``fp8.convert``, as in :doc:`Ship a model in FP8 <ship_a_model>`.
# The KL is measured on your inputs, with FP8 simulated.

import torch
from torch import nn

from perfrecipes import fp8

torch.manual_seed(0)
my_model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
my_inputs = torch.randn(128, 64)

mine = fp8.audit(my_model, my_inputs, scalings="rowwise")
print("keep in high precision:", mine.keep["rowwise"])
print("not audited:", mine.not_run)
print(f"KL before the audit's advice: {mine.outputs['rowwise'].kl:.0e}")

# %%
# The second list names layers that your inputs never reached, such as an
# unused expert of a mixture-of-experts model. Read the KL even if both are
# empty. If it is above ``max_kl``, 0.1 by default, the audit finds the layers
# that cause it, and adds them to ``keep``. That is often the last layer: large
# logits can have a good SQNR and still change their order.
#
# Takeaways
# ---------
# - A healthy e4m3 layer has an SQNR near 29 dB. Look for those far below it.
# - Scales prevent clipping, and an outlier then pushes its neighbours to zero.
#   Count the zeros too, because SQNR can hide them.
# - Judge by the KL at the output, and audit again with the worst layers kept.
#
# The audit covers linear layers and experts: not attention's own products or
# the KV cache. It sums in float32, so it leaves out any error of a GPU's
# accumulator. Confirm the result on your own task.
#
# .. dropdown:: Try this: does ``OUTLIER = 2.0**12`` need any layer kept?
#
#    Only for the plain cast, which still clips the planted row. From its
#    smallest number to its largest, e4m3 spans nearly 18 powers of two. The
#    other values lie 12 powers below the outlier, so most of them still fit.
#
# Dettmers and others describe outlier features in `LLM.int8()
# <https://huggingface.co/papers/2208.07339>`_.
