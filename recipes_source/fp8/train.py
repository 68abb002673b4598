"""
Train in FP8
============

In training, a linear layer runs three matrix products: one for its output, and
one for each of two gradients. FP8 can speed up all three, but gradients are
tiny numbers, and a plain cast turns them into zeros. This recipe trains one
small Llama in high precision and in FP8, and shows what the scales are for.

It needs ``transformers``, and no GPU or download. FP8 is simulated, so the
losses are real and the speed is not.
"""

# sphinx_gallery_order = 6
# sphinx_gallery_vary = "STEPS = 40"
# sphinx_gallery_vary = "LENGTH = 16"
# sphinx_gallery_try = "BATCH = 64"
# sphinx_gallery_thumbnail_number = 2
import copy
import math

import matplotlib.pyplot as plt
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from perfrecipes import Label, Table, fp8, style

STEPS, BATCH, LENGTH = 80, 16, 32
WORDS, CHOICES = 256, 4

style.use()
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=WORDS,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
)
untrained = LlamaForCausalLM(config)
label = Label.measured("a small Llama, with FP8 simulated")

# %%
# One layer's three products
# --------------------------
# A layer computes ``y = x @ w.T``. Given ``g``, the gradient of ``y``, its
# backward pass computes ``g @ w`` for the input and ``g.T @ x`` for the
# weight. So three tensors are cast: ``x`` and ``w`` to e4m3, and ``g`` to
# e5m2, which has the wider range. Each is first scaled to fill its format.


def cast(t, dtype=torch.float8_e4m3fn):
    factor = torch.finfo(dtype).max / t.abs().max()
    return (t * factor).to(dtype).float() / factor


layer = torch.nn.Linear(64, 32, bias=False)
x, g = torch.randn(128, 64, requires_grad=True), 1e-6 * torch.randn(128, 32)
x8, w8, g8 = cast(x), cast(layer.weight), cast(g, torch.float8_e5m2)
by_hand = x8 @ w8.T, g8 @ w8, g8.T @ x8

y = fp8.convert(torch.nn.Sequential(layer), "tensorwise", training=True)(x)
found = y, *torch.autograd.grad(y, [x, layer.weight], g)
for ours, theirs in zip(by_hand, found, strict=True):
    assert (ours - theirs).norm() < 1e-4 * ours.norm()

# %%
# ``fp8.convert`` makes the same casts in every layer of a model. We train one
# on a language in which each word is followed by one of four others, at
# random. So no model can do better than a loss of about :math:`\ln 4`.

successors = torch.stack([torch.randperm(WORDS) for _ in range(CHOICES)], 1)


def sample():
    words = [torch.randint(WORDS, (BATCH,))]
    for _ in range(LENGTH - 1):
        words.append(successors[words[-1], torch.randint(CHOICES, (BATCH,))])
    ids = torch.stack(words, 1)
    return {"input_ids": ids, "labels": ids}


batches = [sample() for _ in range(STEPS)]

# %%
# Why the scales are needed
# -------------------------
# The loss is a mean over the tokens, so each token's gradient is divided by
# their number. It shrinks again each time that the backward pass multiplies it
# by a small weight. e5m2 holds nothing below :math:`2^{-16}`. Look at the
# gradient that arrives at one layer's output:

E5M2 = torch.finfo(torch.float8_e5m2)
smallest = E5M2.smallest_normal * E5M2.eps
assert smallest == 2**-16
model, arrived = copy.deepcopy(untrained), []
layer = model.model.layers[0].mlp.up_proj
layer.register_full_backward_hook(lambda _, __, out: arrived.append(out[0]))
model(**batches[0]).loss.backward()
sizes = arrived[0][arrived[0] != 0].abs()
scaled = sizes * (E5M2.max / sizes.max())

figure, ax = plt.subplots()
bins = torch.logspace(-10, 5, 90)
ax.hist(sizes, bins, color=style.RED, label="as it is")
ax.hist(scaled, bins, color=style.BLUE, label="scaled")
ax.axvspan(smallest, E5M2.max, color=style.GREY, alpha=0.15, label="e5m2")
ax.set(xscale="log", xlabel="size of a gradient's element", ylabel="elements")
ax.set_title("A gradient lies below e5m2's range, until it is scaled")
ax.legend(loc="upper center")
style.stamp(figure, label)

# %%
# The grey band is what e5m2 can hold. Most of the red heap lies to its left. A
# scale slides the whole heap to the right, until its largest element is the
# format's largest, and then it fits with room to spare.
#
# Given a loss, ``fp8.audit`` checks every layer. It gives the signal-to-noise
# ratio of the input's and the weight's gradients. At 0 dB nothing is left.

# sphinx_gallery_output_varies = True
SCALINGS = ["unscaled", "tensorwise", "rowwise"]
report = fp8.audit(
    untrained, batches[0], scalings=SCALINGS, loss=lambda output: output.loss
)
worst = {name: report.gradients(name).rows[0] for name in SCALINGS}
assert worst["unscaled"][3] > 0.5 > worst["tensorwise"][3]
Table(
    ["scaling", "input's gradient (dB)", "weight's (dB)", "zeroed"],
    [[name, *row[1:]] for name, row in worst.items()],
    "The worst layer under each scaling",
    label,
    formats={"zeroed": "{:.1%}"},
)

# %%
# Rowwise does best. Each row has its own scale, so gradients no longer need
# e5m2's range, and it casts them to the more exact e4m3.
#
# Train
# -----
# With ``training=True``, ``fp8.convert`` keeps each weight in high precision,
# since an update is far smaller than the gap between two FP8 values. It casts
# the operands of each product afresh. The optimizer and the loop do not
# change.


def train(scaling=None):
    model = copy.deepcopy(untrained)
    if scaling:
        fp8.convert(model, scaling, training=True)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


runs = {"float32": train()} | {name: train(name) for name in SCALINGS}

figure, ax = plt.subplots()
for name, line in zip(runs, ("-", "-.", "--", ":"), strict=True):
    ax.plot(runs[name], line, label=name)
ax.axhline(math.log(CHOICES), c=style.GREY, lw=1, label="the best possible")
ax.set(xlabel="step", ylabel="loss")
ax.set_title("The loss looks the same with and without scales")
ax.legend()
style.stamp(figure, label)

# %%
# The trap: the loss looks fine
# -----------------------------
# All three FP8 runs lie on top of float32, even the unscaled one. That is
# because the embeddings and the head stay in high precision, and this language
# is easy enough for them alone. Ask what the attention is being taught: how
# far does a query projection's first gradient agree with the true one?


def first_gradient(scaling=None):
    model = copy.deepcopy(untrained)
    if scaling:
        fp8.convert(model, scaling, training=True)
    model(**batches[0]).loss.backward()
    return model.model.layers[0].self_attn.q_proj.weight.grad.flatten()


# sphinx_gallery_output_varies = True
true = first_gradient()
rows = []
for name in SCALINGS:
    cosine = torch.cosine_similarity(first_gradient(name), true, 0)
    rows.append([name, sum(runs[name][-5:]) / 5, float(cosine)])
assert rows[0][2] < 0.9 < rows[2][2]
Table(["scaling", "final loss", "cosine with float32"], rows, label=label)

# %%
# Without a scale that layer gets little of its gradient, and nothing raises an
# error. A task that needs attention would suffer, so audit the gradients
# before a long run.
#
# On your own model
# -----------------
# Audit with your loss, convert, and train as before. Convert before or after
# ``fully_shard``.

from functools import partial

import torch
from torch import nn

from perfrecipes import fp8

torch.manual_seed(0)
mine = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
x, y = torch.randn(128, 64), torch.randint(10, (128,))
loss = partial(nn.functional.cross_entropy, target=y)

report = fp8.audit(mine, x, scalings="rowwise", loss=loss)
fp8.convert(mine, "rowwise", keep=report.keep["rowwise"], training=True)
loss(mine(x)).backward()
for name, of_input, of_weight, _ in report.gradients("rowwise").rows:
    print(f"layer {name}: gradients at {of_input:.0f} and {of_weight:.0f} dB")

# %%
# Takeaways
# ---------
# - Training casts three products, and keeps the weights in high precision. So
#   it saves time, and no memory.
# - Gradients underflow without a scale, and the loss may not show it.
# - Tensorwise scaling is cheaper, and rowwise more exact.
# - To ship the trained model, convert it again without ``training=True``, and
#   :doc:`save it <ship_a_model>`.
#
# Our tensorwise and rowwise casts give the same gradients as torchao's. For
# speed on a GPU, use ``torchao.float8.convert_to_float8_training`` under
# ``torch.compile``, with ``report.torchao_filter()``. Only wide layers gain:
# see :doc:`Multiply in FP8 <scaled_mm>`.
#
# .. dropdown:: Try this: a larger batch
#
#    Set ``BATCH = 64``. The red heap moves to the left, and more of the
#    unscaled run's gradient becomes zero. The scaled runs do not care, since
#    their scales move with it.
#
# Sources: torchao's `float8 training
# <https://github.com/pytorch/ao/tree/main/torchao/float8>`_.
