"""
A large-vocabulary loss without the large logits
================================================

A language model often runs out of memory at its last tensor: one logit for
each token and each word of the vocabulary. The loss is a sum over tokens, so
nothing needs all of them at once. This recipe takes the loss of a Hugging Face
model a chunk at a time, gets the same gradients, and cuts the peak over
tenfold.

It runs on any CPU, and needs ``transformers`` and a C++ compiler. It builds
on :doc:`Cut scan's memory <memory>`.
"""

# sphinx_gallery_order = 4
# sphinx_gallery_vary = "BATCH, LENGTH = 3, 100"
# sphinx_gallery_vary = "VOCABULARY = 5000"
# sphinx_gallery_try = "CHUNK = 512"
import os

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from perfrecipes import Label, hardware, scan, style

BATCH, LENGTH, VOCABULARY, CHUNK = 8, 250, 32_000, 64

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiet the profiler's log
style.use()
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    use_cache=False,
)
model = transformers.LlamaForCausalLM(config)
ids = torch.randint(VOCABULARY, (BATCH, LENGTH))
labels = ids.clone()
labels[:, : LENGTH // 5] = -100  # a prompt, which is not trained on

# %%
# Where the memory goes
# ---------------------
# The model is a small Llama with random weights and Llama 2's vocabulary.
# Before you measure a training step, work out the size of its logits.


def whole():
    return model(ids, labels=labels).loss


logits_bytes = BATCH * LENGTH * VOCABULARY * 4
peak = scan.measure(whole).peak_bytes
print(f"the logits take {logits_bytes / 1e6:.0f} MB")
print(f"the step's peak is {peak / logits_bytes:.0f} times that")

# %%
# The backward pass holds the log-probabilities, their gradient and the logits'
# gradient together. At Llama 3's 128,256 words, one sequence of 8,192 tokens
# has 4.2 GB of float32 logits, whatever the size of the model.
#
# One chunk at a time
# -------------------
# Stop the model before its head. Cut the tokens into chunks, and let the carry
# be the running sum of the loss. Three details keep it equal to the model's
# own:
#
# - Each position predicts the *next* label.
# - scan needs chunks of one size, so pad the last with labels of -100.
# - Sum within a chunk, and divide once at the end. A mean of the chunks' means
#   is wrong when they hold different numbers of real labels.


def chunked_loss(run, head, hidden, labels, size=CHUNK):
    hidden, labels = hidden[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    padding = -len(labels) % size
    hidden = F.pad(hidden, (0, 0, 0, padding)).unflatten(0, (-1, size))
    labels = F.pad(labels, (0, padding), value=-100).view(-1, size)

    def body(total, chunk):
        logits = head(chunk[0]).float()
        return total + F.cross_entropy(logits, chunk[1], reduction="sum"), None

    zero = hidden.new_zeros((), dtype=torch.float32)
    return run(body, zero, (hidden, labels))[0] / (labels != -100).sum()


compiled_loss = torch.compile(chunked_loss, fullgraph=True)


def with_loss(loss, run):
    def step():
        hidden = model.model(ids).last_hidden_state
        return loss(run, model.lm_head, hidden, labels)

    return step


def recompute(body, init, xs):
    return scan.run(body, init, xs, save="recompute")


def loss_and_gradients(step):
    loss = step()
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


ours = with_loss(compiled_loss, recompute)
pairs = zip(loss_and_gradients(whole), loss_and_gradients(ours), strict=True)
errors = [(got - want).norm() / want.norm() for want, got in pairs]
assert max(errors) < 1e-4
print(f"the loss and all {len(errors) - 1} gradients agree")

# %%
# The trap: chunks alone are not enough
# -------------------------------------
# Each chunk still saves its log-probabilities for the backward pass, and
# together those are as large as the logits. ``"recompute"`` throws them away,
# and makes each chunk's again in its turn. Compare it with a plain loop, with
# ``scan.run``'s usual mode, ``"lean"``, and with the way that needs no
# compiler: a loop with a checkpoint at each step.

# sphinx_gallery_output_varies = True


def checkpointed(body, init, xs):
    def step(carry, x):
        return checkpoint(body, carry, x, use_reentrant=False)

    return scan.loop(step, init, xs)


steps = {
    "the model's own loss": whole,
    "loop": with_loss(chunked_loss, scan.loop),
    "compiled scan, lean": with_loss(compiled_loss, scan.run),
    "loop with checkpoints": with_loss(chunked_loss, checkpointed),
    "compiled scan, recompute": ours,
}
peaks = [scan.measure(step).peak_bytes / 1e6 for step in steps.values()]
assert peaks[-1] < peaks[2]

fig, ax = plt.subplots(figsize=(7.2, 2.8))
bars = ax.barh(list(steps), peaks, color=[style.GREY] * 3 + [style.BLUE] * 2)
ax.bar_label(bars, fmt="%.0f", padding=3)
ax.set(xlabel="peak memory (MB)", xmargin=0.1, ylim=(4.5, -0.5))
ax.set_title("Only the two that recompute drop the logits")
style.stamp(fig, Label.measured(hardware.describe()))

# %%
# The two blue bars hold one chunk's logits at a time. They run the head's
# matrix product again in the backward pass, which makes four products in place
# of three. The plain loop still holds one copy of the log-probabilities. The
# lean scan holds two, since its backward pass makes a copy in reverse order.
#
# **If you do not compile, take the loop with checkpoints.** Under
# ``torch.compile`` that loop is unrolled, one copy for each chunk. The scan
# compiles one step, and once more when the number of chunks first changes.
#
# How large a chunk?
# ------------------
# A smaller chunk has smaller logits. But every chunk, however small, makes a
# gradient for the head's whole weight, and adds it to the total. That gradient
# and the logits have the same size when a chunk has ``hidden_size`` tokens, so
# start there. For Llama 3.2 1B that is 2,048 tokens, whose logits take 1 GB. A
# batch with fewer tokens than a few such chunks gains nothing.
#
# On your own model
# -----------------
# Give it your head, the hidden states before it, and their targets. Unlike
# ``chunked_loss``, this block does not shift them. If your model scales or
# caps its logits, as Gemma 2 does, do the same in the body. In bfloat16 the
# chunks' gradients are summed in bfloat16, so keep the head's weight in
# float32 and use autocast.

import torch
import torch.nn.functional as F

from perfrecipes import scan

head = torch.nn.Linear(32, 1000, bias=False)
hidden = torch.randn(4, 50, 32, requires_grad=True)  # batch, length, width
targets = torch.randint(1000, (4, 50))


def my_loss(run, hidden, targets, size=32):
    padding = -targets.numel() % size
    hidden = F.pad(hidden.flatten(0, 1), (0, 0, 0, padding))
    targets = F.pad(targets.flatten(), (0, padding), value=-100)
    chunks = hidden.unflatten(0, (-1, size)), targets.view(-1, size)

    def body(total, chunk):
        logits = head(chunk[0]).float()
        return total + F.cross_entropy(logits, chunk[1], reduction="sum"), None

    zero = torch.zeros((), device=hidden.device)
    total, _ = run(body, zero, chunks)
    return total / (targets != -100).sum()


def recompute(body, init, xs):
    return scan.run(body, init, xs, save="recompute")


print(scan.check(my_loss, hidden, targets, impl=recompute))

# %%
# Once that passes, make ``fast = torch.compile(my_loss, fullgraph=True)``, and
# train with ``fast(recompute, hidden, targets).backward()``.
#
# Takeaways
# ---------
# - The loss peaks at about three times the logits.
# - Chunking alone still holds one copy of the logits. Recomputing each chunk
#   removes that too.
# - Sum over the chunks, and divide once by the number of real labels.
#
# On a GPU, fused kernels such as Liger's and Cut Cross-Entropy's do this job,
# and avoid the fourth product or the logits altogether. scan is for a loss
# that they do not cover.
#
# .. dropdown:: Try this: a chunk eight times as large
#
#    Set ``CHUNK = 512``. The two blue peaks grow several times, since each
#    holds one chunk's logits.
#
# Sources: `Liger Kernel <https://arxiv.org/abs/2410.10989>`_ and `Cut Your
# Losses <https://arxiv.org/abs/2411.09009>`_.
