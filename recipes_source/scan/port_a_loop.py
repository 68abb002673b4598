"""
Port a loop to scan, and prove its gradients
============================================

``torch.compile`` unrolls a Python loop, so a long recurrence takes a long time
to compile. ``scan`` compiles one step. But it is a prototype, and it can
return the right output with the wrong gradient. This recipe ports a small
recurrent model, trains it to the same loss curve, and catches such a gradient.
Then it ports the recurrence of Hugging Face's Mamba.

It runs on any CPU. It needs a C++ compiler and ``transformers`` 5.15 or newer.
"""

# sphinx_gallery_order = 3
# sphinx_gallery_vary = "T = 5"
# sphinx_gallery_vary = "BATCH, WIDTH = 8, 24"
# sphinx_gallery_try = ", impl=scan.run", ""
import copy
import logging
from functools import partial

import matplotlib.pyplot as plt
import torch
import transformers
from torch import nn
from torch._higher_order_ops import scan as torch_scan
from transformers.models.mamba.modeling_mamba import mamba_selective_scan

from perfrecipes import Label, scan, style

T, BATCH, WIDTH, UPDATES = 16, 32, 16, 60

style.use()
torch.manual_seed(0)
transformers.logging.set_verbosity_error()  # or it says that it has no kernel
# torch 2.11 would print every graph that scan makes.
logging.getLogger("torch._higher_order_ops.partitioner").disabled = True

# %%
# The loop
# --------
# The model reads ``T`` numbers, and must predict their weighted sum, in which
# older ones count for less. Its prediction is ``h.sum(-1)`` of the last state.


class RNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.read = nn.Linear(1, WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, xs):
        h = xs.new_zeros(xs.shape[1], WIDTH)
        for x in xs:
            h = torch.tanh(self.mix(h) + self.read(x))
        return h


model = RNN()
batches = torch.randn(UPDATES, T, BATCH, 1) / 4
targets = batches[..., 0].mT @ 0.8 ** torch.arange(T).flip(0)
xs = batches[0]

# %%
# The port
# --------
# ``scan(body, init, xs)`` calls ``carry, y = body(carry, x)`` for each slice
# of ``xs``, and returns the last carry and the stacked ``y``. So the loop's
# variable becomes the carry, and the loop's inside becomes the body. The
# comments in the code give scan's own rules.
#
# Take the scan as an argument. Then one function runs on torch's scan or on
# ``scan.loop``, a Python loop with the same signature.


def last_state(scan_impl, model, h0, xs):
    def body(h, x):
        h = torch.tanh(model.mix(h) + model.read(x))
        # Clone: backward keeps tanh's result, and scan allows no aliases.
        # For no y, return [] and not None.
        return h.clone(), []

    return scan_impl(body, h0, xs)[0]


# On torch 2.11, gradients cross steps only if init requires one.
h0 = torch.zeros(BATCH, WIDTH, requires_grad=True)
assert torch.equal(last_state(scan.loop, model, h0, xs), model(xs))
print(f"{T} steps give the same state, bit for bit")

# %%
# Prove it
# --------
# Equal outputs prove only the forward graph. scan builds its own backward, so
# compare each parameter's gradient too, in the compiled form that will train.

compiled = torch.compile(last_state, fullgraph=True)  # scan needs fullgraph


def ported(model, xs):
    return compiled(torch_scan, model, h0, xs)


def train(forward):
    student, losses, gradients = copy.deepcopy(model), [], []
    optimizer = torch.optim.Adam(student.parameters(), lr=0.2 / WIDTH)
    for batch, target in zip(batches, targets, strict=True):
        loss = (forward(student, batch).sum(-1) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        gradients.append([p.grad.clone() for p in student.parameters()])
    return losses, gradients[0]


(by_loop, wanted), (by_scan, found) = train(RNN.forward), train(ported)
for want, got in zip(wanted, found, strict=True):
    assert (got - want).norm() < 1e-5 * T * want.norm()  # float32's rounding
torch.testing.assert_close(by_scan, by_loop, rtol=0.01, atol=1e-4)

fig, ax = plt.subplots()
ax.semilogy(by_loop, label="Python loop")
ax.semilogy(by_scan, "o", markersize=4, label="compiled scan")
ax.set(xlabel="update", ylabel="loss", title="The port trains like the loop")
ax.legend()
style.stamp(fig, Label.measured("the CPU"))

# %%
# Every dot sits on the line, through every bump. That is the standard to hold
# a port to. A loss that merely falls is weak evidence, since a wrong gradient
# can still point roughly downhill.
#
# The trap: one more operation inside
# -----------------------------------
# So far the sum of the last state has run outside the compiled function. It is
# natural to move it in.
#
# ``scan.check`` makes the proof one line. It calls a function with the loop
# and with torch's compiled scan, and compares the outputs and every gradient.


def answer(scan_impl, model, h0, xs):
    return last_state(scan_impl, model, h0, xs).sum(-1)


# sphinx_gallery_output_varies = True
result = scan.check(answer, model, h0, xs)
assert all(row.ok for row in result.comparisons if row.kind == "output")
assert result.ok or result.findings[-1].code == "summed-carry"
result

# %%
# The output agrees, so a test of the forward pass would be content. A relative
# error of 1 is as large as the gradient itself. Torch 2.11 to 2.16 get these
# gradients wrong, and raise no error.
#
# The gradient of a sum is one number repeated, which autograd passes on as a
# broadcast view with a stride of 0. The fault appears when that view reaches
# the compiled scan's backward. With the sum outside, as we trained it, the
# gradient is made dense on its way in.
#
# A real loop: Mamba
# ------------------
# Without its CUDA kernels, Hugging Face's Mamba runs a Python loop over the
# tokens. Each step multiplies the state by a decay and adds an input. Hugging
# Face first builds both for *every* step, as two large tensors. The port
# builds them inside the body, where Inductor fuses them.
#
# Use ``scan.run`` now: torch's scan, with guards for the known faults. It
# needs no clones, and gets the sum right. Mamba's sequence runs along
# ``dim=2``.


def ported_mamba(scan_impl, x, dt, A, B, C):
    def body(h, step):
        x, dt, B, C = step
        h = (dt[..., None] * A).exp() * h + (dt * x)[..., None] * B[:, None]
        return h, (h * C[:, None]).sum(-1)

    h0 = x.new_zeros(len(x), *A.shape)
    return scan_impl(body, h0, (x, dt, B, C), dim=2)[1]


selective_scan = partial(torch.compile(ported_mamba, fullgraph=True), scan.run)
CHANNELS, STATE, TOKENS = 1536, 16, 128  # one layer of Mamba-130M
x, dt = torch.randn(1, CHANNELS, TOKENS), torch.rand(1, CHANNELS, TOKENS)
A, (B, C) = -torch.rand(CHANNELS, STATE), torch.randn(2, 1, STATE, TOKENS)
inputs = [each.clone().requires_grad_() for each in (x, dt, A, B, C)]


def step(recurrence):
    y = recurrence(*inputs)
    return y, *torch.autograd.grad(y.square().sum(), inputs)


pairs = zip(step(mamba_selective_scan), step(selective_scan), strict=True)
assert all((got - want).norm() < 1e-5 * want.norm() for want, got in pairs)
print("the output and all five gradients agree")

# %%
# :doc:`The manual </docs/benchmarks>` times this port. On a GPU, use Mamba's
# own kernels. scan is for the variant that has no kernel yet.
#
# On your own model
# -----------------
# Give your function the scan as its first argument. The check compiles it. For
# a quick first try, pass ``backend="eager"``.

import torch
from torch import nn

from perfrecipes import scan

cell = nn.Linear(3 + 8, 8)


def encode(scan_impl, xs):
    def body(h, x):
        h = cell(torch.cat([h, x], -1)).tanh()
        return h, h

    return scan_impl(body, torch.zeros(4, 8), xs)


xs = torch.randn(10, 4, 3)
print(scan.check(encode, xs, impl=scan.run))

# %%
# Takeaways
# ---------
# - Pass the scan in as an argument, and the loop stays as your reference.
# - Compare every parameter's gradient, not only the output or the loss.
# - Check the function that you compile, whole. The code around a scan matters.
# - Check again when you upgrade torch.
#
# A check is evidence for the shapes, device and release that it ran on, and no
# others. It checks only first derivatives, unless your function takes
# gradients itself. A right port can still be a costly one: see :doc:`Cut
# scan's memory </recipes/scan/memory>`.
#
# .. dropdown:: Try this: check torch's own scan on the last example
#
#    Remove ``impl=scan.run``. The result has two findings: ``scan-error``,
#    with torch's message, and ``aliased-output``, since the body returns ``h``
#    twice. Return ``h.clone(), h.clone()`` and check again.
#
# Source: the docstring and restrictions in PyTorch's `scan.py
# <https://github.com/pytorch/pytorch/blob/main/torch/_higher_order_ops/scan.py>`_.
