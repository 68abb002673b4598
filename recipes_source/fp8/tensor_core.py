"""
How a tensor core sums FP8 products
===================================

An FP8 product is said to be summed in float32. On an H100 or an L40S it is
not: the *tensor core*, the GPU's matrix unit, keeps only 13 bits of fraction,
where float32 has 23, and cuts off the rest. This recipe reproduces that to the
bit, shows how the error grows with the length of the sum, and explains what
``use_fast_accum`` trades.

It needs no GPU. The recorded results are a download of 3 MB.
"""

# sphinx_gallery_order = 8
# sphinx_gallery_vary = "SUMS = 16"
# sphinx_gallery_vary = "LONGEST = 2**12"
import matplotlib.pyplot as plt
import torch

from perfrecipes import Label, Table, fp8, style

SUMS, LONGEST = 64, 2**14
E4M3 = torch.float8_e4m3fn
GPUS = ["L40S", "H100", "B200"]

style.use()
torch.manual_seed(0)
modelled = Label.modelled("the rule that matches recorded results")

# %%
# Predict: when is a 1 lost?
# --------------------------
# One instruction of an H100 multiplies 32 pairs of numbers, and adds these
# products to a running sum. It first shifts them all to the exponent of the
# largest, drops whatever lies more than 13 bits below that, and adds. So
# beside :math:`2^{13}` a product of 1 should still count, and beside
# :math:`2^{14}` it should vanish, however many there are.


def by_hand(a, b, c):
    terms = torch.cat([a.double() * b.double(), c.double()[None]])
    last_bit = 2 ** (terms.abs().max().log2().floor() - 13)
    return ((terms / last_bit).trunc() * last_bit).sum()


ones, rows = torch.ones(32).to(E4M3), []
for start in (2.0**13, 2.0**14):
    c = torch.tensor(start)
    sums = [fp8.tensor_core_dot(ones, ones, c, gpu) for gpu in GPUS]
    assert sums[1] == by_hand(ones, ones, c)
    rows.append([int(start), *(int(total - start) for total in sums)])
assert rows == [[2**13, 32, 32, 32], [2**14, 0, 0, 32]]
Table(["running sum", *GPUS], rows, "What 32 ones add to it", modelled)

# %%
# Float32 would add all 32 in both rows, and a B200 does.
# ``fp8.tensor_core_dot`` has two more details than our function: it takes a
# product's exponent to be the sum of its factors', and it cuts the result off
# at 13 bits too.
#
# Check it against real GPUs
# --------------------------
# Khattak and Mikaitis recorded 5,000 dot products on each of these GPUs. Count
# how many match ``fp8.tensor_core_dot`` bit for bit, and how many match the
# exact sum, rounded once to float32.

# sphinx_gallery_output_varies = True
rows = []
for gpu in GPUS:
    if recorded := fp8.recorded_dots(gpu):
        a, b, c, result = recorded
        exact = ((a.double() * b.double()).sum(-1) + c).float()
        ours = fp8.tensor_core_dot(a, b, c, gpu)
        assert torch.equal(ours, result)
        rows.append([gpu, *(int((t == result).sum()) for t in (ours, exact))])
if not rows:
    print("Not run: the comparison, since the recording is out of reach.")
label = Label.recorded("Khattak and Mikaitis", "those GPUs")
Table(["GPU", "simulated", "the exact sum"], rows, "Equal, of 5,000", label)

# %%
# The error against K
# -------------------
# A matrix product chains these instructions along K, its inner size. The
# running sum grows, and each new product loses more of its bits.
#
# There is a cure, *promotion*: every 128 products, move the running sum into a
# real float32 register and start again from zero. ``torch._scaled_mm`` does
# something of the kind by default, and ``use_fast_accum=True`` turns it off.


def fast(a, b):
    return fp8.tensor_core_dot(a, b, gpu="H100")


def promoted(a, b):
    return fast(a.view(SUMS, -1, 128), b.view(SUMS, -1, 128)).sum(-1)


def errors(draw, k):
    x, w = draw(SUMS, k), draw(SUMS, k)
    a, b = x.to(E4M3), w.to(E4M3)
    wide, exact = (x * w).sum(-1), (a.double() * b.double()).sum(-1)

    def distance(found, right):
        return float((found - right).norm() / right.norm())

    return {
        "fast accumulation": distance(fast(a, b), exact),
        "promoted": distance(promoted(a, b), exact),
        "rounding the operands": distance(exact, wide),
    }


lengths = [k for k in (2**n for n in range(7, 20)) if k <= LONGEST]
DATA = {"mixed signs": torch.randn, "all positive": torch.rand}
found = {name: [errors(d, k) for k in lengths] for name, d in DATA.items()}

figure, axes = plt.subplots(1, 2, sharey=True)
for ax, (name, by_length) in zip(axes, found.items(), strict=True):
    for kind, line in zip(by_length[0], ("-", "--", ":"), strict=True):
        values = [each[kind] for each in by_length]
        ax.loglog(lengths, values, line, label=kind)
    ax.set(title=name, xlabel="K")
axes[0].set_ylabel("relative error")
axes[0].legend(loc="center left", bbox_to_anchor=(0, 0.55))
style.stamp(figure, modelled)

# %%
# With promotion, the error stays level. Without it, the error grows with K.
#
# The trap: testing on random numbers
# -----------------------------------
# On the left the products have mixed signs, as in most tests. The running sum
# stays small, and the accumulator's error is far below that of rounding the
# operands to FP8. Fast accumulation looks free.
#
# On the right all the products are positive. Now the errors from rounding the
# operands cancel as K grows. The accumulator's do not, since dropping bits
# always makes the sum smaller.

mixed, positive = (by_length[-1] for by_length in found.values())
assert positive["fast accumulation"] >= positive["promoted"]
Table(
    ["error from", *DATA],
    [[kind, mixed[kind], positive[kind]] for kind in mixed],
    f"At K = {lengths[-1]:,}",
    modelled,
    formats=dict.fromkeys(DATA, "{:.2%}"),
)

# %%
# A weight's gradient is the product most at risk, since its K is the number of
# tokens in the batch. That is why torchao uses fast accumulation for a layer's
# output, and not for its gradients.
#
# On your own model
# -----------------
# Replace ``x`` and ``w`` with a layer's real input and weight. A few rows of
# each are enough.

import torch

from perfrecipes import fp8

torch.manual_seed(0)
x, w = torch.randn(8, 4096).relu(), torch.randn(16, 4096)
a, b = fp8.quantize(x).data, fp8.quantize(w).data
exact = a.double() @ b.double().T
on_gpu = fp8.tensor_core_dot(a[:, None], b[None], gpu="H100")
print(f"fast accumulation costs {(on_gpu - exact).norm() / exact.norm():.2%}")

# %%
# Takeaways
# ---------
# - The FP8 tensor cores of Ada (L40S) and Hopper (H100) keep 13 bits, and cut
#   off the rest.
# - The error grows with K, and fastest when the products share a sign.
# - Fast accumulation is usually safe for a forward pass. Keep promotion for
#   gradients and for very long sums.
#
# The recordings are of single instructions in e4m3. They say nothing of the
# order in which a library sums its tiles, or how often it promotes, so a real
# product's last bits may differ. On a GPU, this project's ``make gpu-check``
# compares a real product with the simulation.
#
# .. dropdown:: Try this: the same on a B200
#
#    Both errors fall to float32's own, and promotion has nothing left to mend.
#
#    .. code-block:: python
#
#       def fast(a, b):
#           return fp8.tensor_core_dot(a, b, gpu="B200")
#
#       print(errors(torch.rand, LONGEST))
#
# Source: Khattak and Mikaitis, `MATLAB Tensor Core
# <https://github.com/north-numerical-computing/MATLAB-tensor-core>`_.
