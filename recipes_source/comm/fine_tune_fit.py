"""
Will my fine-tune fit?
======================

You have a script that fine-tunes a 7B model, and you can rent one card with 24
GB. This recipe forecasts that script as it is, on a laptop. Full fine-tuning
needs several such cards. You will see which bytes LoRA, checkpointing and
QLoRA each remove, and how many of the three you need.

It needs ``transformers``, ``peft`` and ``bitsandbytes``, and no GPU or
download. **Every forecast is modelled**, and the last plot sets them beside
runs that torchtune recorded.
"""

# sphinx_gallery_order = 3
# sphinx_gallery_vary = "BATCH, LENGTH = 1, 512"
# sphinx_gallery_vary = "GPU = 'A100'"
# sphinx_gallery_try = "BATCH, LENGTH = 4, 4096"
# sphinx_gallery_thumbnail_number = 2
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch._subclasses import FakeTensorMode
from transformers import MistralConfig, MistralForCausalLM

from perfrecipes import Label, plan, style

GPU = "RTX 4090"
BATCH, LENGTH = 2, 2048  # sequences in a step; tokens in each
GIB = 2**30

# %%
# Count the bytes without having them
# -----------------------------------
# Under PyTorch's ``FakeTensorMode`` a tensor has a shape and a dtype, and no
# data. Operators only work out the shapes of their results. So a laptop can
# build all of Mistral 7B, take a training step, and count what is left.

config = MistralConfig(use_cache=False)  # its defaults are the 7B model's
with FakeTensorMode():
    model = MistralForCausalLM._from_config(config, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(config.vocab_size, (1, 8))
    model(ids, labels=ids).loss.backward()
    optimizer.step()

weights = sum(p.nbytes for p in model.parameters())
gradients = sum(p.grad.nbytes for p in model.parameters())
averages = sum(
    each["exp_avg"].nbytes + each["exp_avg_sq"].nbytes
    for each in optimizer.state.values()
)
assert weights + gradients + averages == 8 * model.num_parameters()
held = {"weights": weights, "gradients": gradients, "averages": averages}
print(", ".join(f"{name} {n / GIB:.1f} GiB" for name, n in held.items()))

# %%
# That is 8 bytes for each parameter: 2 for the weight in bfloat16, 2 for its
# gradient, and 4 for AdamW's two running averages. It is over twice the card,
# and we have not yet counted the *activations*, the tensors that the forward
# pass keeps for the backward pass. Those come and go, so to find their peak
# something has to note every allocation and release. A forecast does that.
#
# An ordinary script
# ------------------
# This script knows nothing of forecasts. It loads a model, moves it to the
# GPU, draws batches from a ``DataLoader``, prints its loss and saves the
# result. Its flags switch on the three usual ways to save memory.

SCRIPT = """
import sys, torch, transformers

folder, batch, length, *flags = sys.argv[1:]
four_bits = transformers.BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.bfloat16,
) if "--4bit" in flags else None
model = transformers.AutoModelForCausalLM.from_pretrained(
    folder, dtype="bfloat16", device_map=0, quantization_config=four_bits
).train()
if "--checkpoint" in flags:
    model.gradient_checkpointing_enable()
if "--lora" in flags:
    from peft import LoraConfig, get_peft_model
    model = get_peft_model(model, LoraConfig(r=16))

optimizer = torch.optim.AdamW(model.parameters(), fused=True)
texts = torch.randint(32000, (1000, int(length)))
for ids in torch.utils.data.DataLoader(texts, int(batch), shuffle=True):
    ids = ids.cuda()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
model.save_pretrained("tuned")
"""
folder = Path(tempfile.mkdtemp(prefix="fine_tune_", dir="."))
(folder / "train.py").write_text(SCRIPT)
config.save_pretrained(folder)  # a forecast needs no weights beside it

# %%
# ``plan.forecast_script`` runs it on fake tensors, in a process that seems to
# have the GPU, and stops it once its steps repeat. We forecast four set-ups,
# each with one more flag than the last. Two forecasts run at once, to save
# time.

SETUPS = {
    "full": [],
    "LoRA": ["--lora"],
    "+ checkpointing": ["--lora", "--checkpoint"],
    "+ 4 bits (QLoRA)": ["--lora", "--checkpoint", "--4bit"],
}


def forecast(flags):
    command = [folder / "train.py", folder, BATCH, LENGTH, *flags]
    tokens = BATCH * LENGTH
    return plan.forecast_script(command, GPU, tokens=tokens, quiet=True)


with ThreadPoolExecutor(2) as pool:
    forecasts = list(pool.map(forecast, SETUPS.values()))
full, lora, checkpointed, qlora = forecasts
assert abs(full.memory["parameters"] / weights - 1) < 0.001
assert abs(full.memory["optimizer state"] / averages - 1) < 0.001
full

# %%
# The forecast agrees with our count, and adds the activations to it.
#
# The trap: LoRA alone is not enough
# ----------------------------------
# *LoRA* freezes the weights, and trains two thin matrices beside some of them.
# A frozen weight has no gradient and no running averages, so 6 of the 8 bytes
# go. It is tempting to conclude that 13.5 GiB of weights now fit with ease.

assert lora.memory["optimizer state"] < 0.01 * averages
ax = lora.plot()

# %%
# The blue floor is indeed under the dashed line. But the orange activations
# climb far past it. The gradient must still travel back through every frozen
# layer to reach the first layer's matrices, so each layer still keeps most of
# what it kept before.

lora.findings()

# %%
# Checkpointing and QLoRA
# -----------------------
# *Checkpointing* keeps only each layer's input, and runs the layer again when
# the backward pass reaches it. After that the weights are most of what is
# left. *QLoRA* stores the frozen weights in 4 bits, and converts each back to
# bfloat16 only while it uses it.

assert checkpointed.memory["activations"] < lora.memory["activations"] / 5
assert qlora.memory["parameters"] < 0.3 * weights
plan.compare(dict(zip(SETUPS, forecasts, strict=True)))

# %%
# The two that fit are slower than LoRA alone: checkpointing runs the forward
# pass twice, and QLoRA also converts each weight at every use. So use the
# fewest flags that fit. (*MFU* is the share of the GPU's peak that does the
# model's arithmetic, and *exposed* the time spent waiting for other GPUs.)
#
# Beside real runs
# ----------------
# torchtune's authors measured similar set-ups on real cards. They ran an 8B
# Llama on 2 sequences of 2,048 tokens, and a 3B on twice as many.

ours = {
    n: f.peak_allocated / GIB for n, f in zip(SETUPS, forecasts, strict=True)
}
same_card = {"LoRA, checkpointed": 16.2, "+ 4 bits (QLoRA)": 7.4}
longer = {"full": 60.0, "+ compile, chunked loss": 42.9}
longer |= {"+ checkpointing": 24.9, "+ LoRA, and more": 8.5}
longer |= {"+ 4 bits (QLoRA)": 4.6}
panels = [
    ("Our 7B script", ours, full.label),
    ("Their 8B", same_card, Label.recorded("torchtune", "an RTX 4090")),
    ("Their 3B, 2× tokens", longer, Label.recorded("torchtune", "an A100")),
]

style.use()
fig, axes = plt.subplots(
    3, figsize=(7.2, 6.4), sharex=True, height_ratios=[4, 2, 5]
)
for ax, (title, peaks, label) in zip(axes, panels, strict=True):
    colour = style.BLUE if peaks is ours else style.GREY
    ax.bar_label(ax.barh([*peaks], peaks.values(), color=colour), fmt=" %.1f")
    ax.axvline(full.usable_bytes / GIB, color="black", linestyle="--")
    ax.set(title=title, xlabel="peak GiB", ylim=(len(peaks) - 0.5, -0.5))
    style.stamp(ax, label)

# %%
# The dashed line is what our card can give. Our last two bars are close to
# torchtune's on the same card. They need not be equal: its model has 1.5 GiB
# more weights, and it compiles the step and takes the loss in chunks. The
# bottom panel shows the same pattern: each technique removes a different kind
# of byte, and their gains add up. :doc:`The manual </docs/accuracy>` gives our
# error on runs that we could rebuild exactly.
#
# On your own model
# -----------------
# Give your script and its own arguments in place of this small one. From a
# terminal, that is ``perfrecipes forecast --gpu L4 train.py --its-flags``. Add
# ``--gpus 8`` for a script that ``torchrun`` starts.

import pathlib
import tempfile

from perfrecipes import plan

script = pathlib.Path(tempfile.mkdtemp(dir="."), "train.py")
script.write_text("""import torch
model = torch.nn.Linear(20000, 20000).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for step in range(1000):
    model(torch.randn(64, 20000).cuda()).sum().backward()
    optimizer.step(), optimizer.zero_grad()""")
mine = plan.forecast_script([script], gpu="L4")
print(mine, mine.memory.by("module"), mine.findings(), sep="\n\n")

# %%
# Takeaways
# ---------
# - Full fine-tuning in bfloat16 takes 8 bytes a parameter before activations.
# - LoRA removes gradients and optimizer state, and leaves the activations.
# - Checkpointing removes the activations, and QLoRA most of the weights.
# - Checkpointing works only in training mode, and ``from_pretrained`` gives a
#   model in evaluation mode. The script calls ``train()`` for that reason.
#
# A forecast computes no values, so it cannot say what 4 bits do to your
# model's quality. :doc:`The manual </docs/scripts>` has its other limits.
#
# .. dropdown:: Try this: four times the tokens
#
#    Set ``BATCH, LENGTH = 4, 4096``. Only QLoRA fits. With bfloat16 weights
#    there is no room even for the checkpointed inputs and the loss.
#
# Sources: `LoRA <https://arxiv.org/abs/2106.09685>`_ (Hu et al., 2021), `QLoRA
# <https://arxiv.org/abs/2305.14314>`_ (Dettmers et al., 2023), and the tables
# in `torchtune's README <https://github.com/pytorch/torchtune>`_.
