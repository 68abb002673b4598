"""
Ship a model in FP8
===================

FP8 halves a model's weights, and on a recent GPU it can nearly double the
speed of its products. This recipe takes SmolLM2-135M-Instruct all the way:
audit it, convert it, save a checkpoint, load that with transformers alone, and
generate. Then it converts the model with torchao, PyTorch's quantization
library.

It needs no GPU. It needs ``transformers``, ``accelerate``,
``compressed-tensors`` and ``torchao``, and downloads the model (270 MB). With
no network, a small random model stands in.
"""

# sphinx_gallery_order = 5
# sphinx_gallery_vary = "NEW_TOKENS = 1"
# sphinx_gallery_vary = "NEW_TOKENS = 24"
# sphinx_gallery_try = "SCALING = 'tensorwise'"
import contextlib
import copy
import io
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import transformers
from safetensors import safe_open
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    Float8WeightOnlyConfig,
    PerRow,
    quantize_,
)

from perfrecipes import Table, fp8, style

SCALING, NEW_TOKENS = "rowwise", 16
TEXTS = [
    "The night train left the coast an hour late, and in the dining car a "
    "retired surveyor explained how the valley had been mapped.",
    "To reverse a list in Python, call its reverse method, or take a slice "
    "with a step of minus one.",
    "Simmer the onions for an hour, add the stock, and season to taste.",
]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
original, tokenizer, label = fp8.example_model()
batch = tokenizer(TEXTS, padding=True, return_tensors="pt")

# %%
# Audit, and choose what to keep
# ------------------------------
# Use text like your traffic. The audit rounds every linear layer, ignores the
# padding, and gives the *KL divergence* of the new predictions from the old.
# :doc:`Will my model survive FP8? <model_audit>` explains its figures.
#
# The head, the layer that gives the logits, stays in high precision by
# default. Rounding it can do more harm than all the rest, and saves nothing
# if it shares its weight with the embedding table.

# sphinx_gallery_output_varies = True
report = fp8.audit(original, batch, scalings=SCALING)
assert not report.not_run
keep = report.keep[SCALING]
report

# %%
# Convert one weight, and then all
# --------------------------------
# Divide a weight by a scale that brings its largest value to 448, and cast it.

name = "model.layers.0.mlp.down_proj.weight"
weight = original.get_parameter(name).detach()
scale = weight.abs().amax(1 if SCALING == "rowwise" else (), True) / 448
data = (weight / scale).to(torch.float8_e4m3fn)
assert 2 * data.nbytes == weight.bfloat16().nbytes

# %%
# So each audited weight goes from two bytes in bfloat16 to one, and a few
# scales. The rest, chiefly the embedding table, stays as it is. If the audit
# covers 80% of the parameters, the model shrinks by 40%. A larger model
# shrinks more, since less of it is embedding table.


def megabytes(model):
    in_16_bits = copy.deepcopy(model).bfloat16()
    tensors = [*in_16_bits.parameters(), *in_16_bits.buffers()]
    return sum(tensor.nbytes for tensor in tensors) / 1e6


# sphinx_gallery_output_varies = True
model = fp8.convert(copy.deepcopy(original), SCALING, keep)
predicted = megabytes(original) * (1 - report.coverage / 2)
assert keep or megabytes(model) < 1.03 * predicted
print(f"{megabytes(original):.0f} MB in bfloat16")
print(f"predicted {predicted:.0f} MB, found {megabytes(model):.0f} MB")

# %%
# ``fp8.convert`` stores each weight in FP8 with its scales, and rounds each
# input as it arrives. The audit simulated exactly that, so the two agree.


@torch.no_grad()
def kl_by_token(changed):
    p, q = (m(**batch).logits.log_softmax(-1) for m in (original, changed))
    return (p.exp() * (p - q)).sum(-1)[batch.attention_mask.bool()]


kl = {"fp8.convert": kl_by_token(model)}
audited = fp8.audit(original, batch, scalings=SCALING, skip=keep)
assert abs(kl["fp8.convert"].mean() / audited.outputs[SCALING].kl - 1) < 0.01

# %%
# Save it, and load it without us
# -------------------------------
# ``fp8.save`` writes the *compressed-tensors* format, here into a new folder
# whose name starts with ``fp8_model_``. The file holds the two tensors that we
# made by hand. The model's own ``save_pretrained`` knows nothing of scales, so
# it refuses.

folder = tempfile.mkdtemp(prefix="fp8_model_", dir=".")
fp8.save(model, folder)
tokenizer.save_pretrained(folder)
with safe_open(Path(folder, "model.safetensors"), "pt") as file:
    for key, by_hand in (name, data), (f"{name}_scale", scale):
        assert torch.allclose(file.get_tensor(key).float(), by_hand.float())
        print(key, file.get_tensor(key).dtype)

# %%
# Whoever serves the model needs only transformers and compressed-tensors. vLLM
# reads the same format. It joins the query, key and value layers into one
# product. So if you keep one in high precision, ``fp8.convert`` keeps all
# three. An encoder-decoder needs :doc:`one more step </docs/api_fp8_convert>`
# before it can generate.

with contextlib.redirect_stderr(io.StringIO()):  # its progress bars
    served = transformers.AutoModelForCausalLM.from_pretrained(folder)
    kl["reloaded"] = kl_by_token(served)

# %%
# The trap: judging by the text
# -----------------------------
# It is tempting to check a converted model by reading what it writes.


def continuation(model):
    prompt = tokenizer("The valley was mapped by", return_tensors="pt")
    out = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    return tokenizer.decode(out[0, prompt.input_ids.shape[1] :])


# sphinx_gallery_output_varies = True
models = {"original": original, "reloaded": served}
rows = [[name, repr(continuation(each))] for name, each in models.items()]
assert all(each.isfinite().all() for each in kl.values())
Table(["model", "The valley was mapped by…"], rows, label=label)

# %%
# If the texts part ways, that proves nothing: where two words are nearly tied,
# any rounding can swap them, and all that follows differs. If they agree, that
# proves little more. Compare the predictions at every position of one text.
#
# The same with torchao
# ---------------------
# torchao has tuned kernels. Its ``quantize_`` takes a config and a filter, and
# the audit gives the filter. The config that also rounds the inputs needs a
# GPU with FP8, so anywhere else we take the one that rounds only the weights.

theirs = copy.deepcopy(original)
weights_only = Float8WeightOnlyConfig()
quantize_(theirs, weights_only, report.torchao_filter(SCALING))
kl["torchao, weights only"] = kl_by_token(theirs)

if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9):
    both = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow())
    on_gpu = copy.deepcopy(original).to("cuda", torch.bfloat16)
    quantize_(on_gpu, both, report.torchao_filter(SCALING))
    assert on_gpu(batch.input_ids.cuda()).logits.isfinite().all()

# %%
# Here is the KL at each position, for all three.

style.use()
figure, ax = plt.subplots()
for (name, each), line in zip(kl.items(), ("-", "--", ":"), strict=True):
    text = f"{name}: mean {each.mean():.2g}"
    ax.semilogy(each.clamp(min=1e-6).sort().values, line, label=text)
ax.set(xlabel="positions, from the least changed to the most", ylabel="KL")
ax.set_title("Most predictions barely change, and a few change more")
ax.legend()
style.stamp(figure, label)

# %%
# The reloaded model's curve is close to ``fp8.convert``'s. It is not equal,
# since a tiny difference in one sum can change how a later value rounds.
# Rounding only the weights does less harm. It saves the same memory, but gets
# no FP8 arithmetic, so it suits decoding, where reading the weights is the
# cost.
#
# On your own model
# -----------------
# Replace the model and the inputs. A list of batches works too. The KL is
# measured on those inputs, with FP8 simulated. ``fp8.load`` reads the folder
# back, and also reads blockwise checkpoints such as DeepSeek's.

# sphinx_gallery_output_varies = True
import tempfile

import torch
from torch import nn

from perfrecipes import fp8

torch.manual_seed(0)
mine = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
report = fp8.audit(mine, torch.randn(128, 64), scalings="rowwise")
fp8.convert(mine, "rowwise", keep=report.keep["rowwise"])
folder = tempfile.mkdtemp(prefix="fp8_model_", dir=".")
fp8.save(mine, folder)
print("kept in high precision:", [*report.wide, *report.keep["rowwise"]])
print(f"KL before the audit's advice: {report.outputs['rowwise'].kl:.0e}")
print(mine, f"Saved in {folder}", sep="\n")

# %%
# Takeaways
# ---------
# - Audit on your own text, keep what it names, and then convert.
# - Each converted weight takes one byte in place of two.
# - Judge by the KL at every position, and then on your own task.
# - To serve it, save compressed-tensors. To tune its speed, use torchao.
#
# On a CPU an FP8 model is smaller and slower. Our layers choose FP8 kernels on
# a GPU that has them, but have not yet run on one.
#
# .. dropdown:: Try this: is one scale for each tensor enough?
#
#    Set ``SCALING = "tensorwise"``. For this model the KL rises only a little.
#    But all the tokens of a batch now share a scale, so one request's outlier
#    changes another's answer. Rowwise scales cost almost nothing, and avoid
#    that.
#
# Sources: `compressed-tensors
# <https://github.com/vllm-project/compressed-tensors>`_ and `torchao
# <https://github.com/pytorch/ao>`_.
