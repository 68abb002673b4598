"""
Write an FP8 kernel in Triton, and check it without a GPU
=========================================================

A kernel can give the right answer and never touch the FP8 tensor cores that
you wrote it for. This recipe writes an FP8 matrix product, checks its numbers
on a CPU, and reads its machine code for three GPUs. That finds two slow tile
sizes.

It needs Triton, which runs on Linux, and no GPU.
"""

# sphinx_gallery_order = 2
# sphinx_gallery_vary = "M, N, K = 17, 32, 64"
# sphinx_gallery_vary = "M = 300"
import math
import re
import subprocess
import tempfile

import matplotlib.pyplot as plt
import torch

from perfrecipes import Label, Table, fp8, hardware, style

try:
    import triton
    import triton.language as tl
    from triton.language import constexpr
except ImportError:
    triton = constexpr = None
    print("Triton is not installed: the kernel is shown, but not run.")

M, N, K = 150, 208, 272
style.use()

# %%
# The kernel
# ----------
# We want ``x @ w.T``, where each row of ``x`` and of ``w`` is FP8 with its own
# scale. A scale is constant along K, so it moves outside the sum: multiply the
# raw FP8 values, and scale once at the end.
#
# Triton starts many copies of a kernel, called *programs*. Each of ours owns
# one tile of the output, ``BM`` rows by ``BN`` columns, and walks along K.


def kernel(
    x, w, sx, sw, out, M, N, K: constexpr, BM: constexpr, BN: constexpr
):
    # In 32 bits, rows * K would overflow in a tensor of over 2**31 elements.
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1).to(tl.int64) * BN + tl.arange(0, BN)[None, :]
    total = tl.full((BM, BN), 0, tl.float32)
    for start in range(0, K, 64):
        across = start + tl.arange(0, 64)[None, :]
        down = start + tl.arange(0, 64)[:, None]
        # A tensor arrives as a pointer. Where a mask is false, we get 0.
        a = tl.load(x + rows * K + across, (rows < M) & (across < K), 0.0)
        b = tl.load(w + cols * K + down, (cols < N) & (down < K), 0.0)
        total = tl.dot(a, b, total)  # FP8 in, float32 out
    total *= tl.load(sx + rows, rows < M)
    total *= tl.load(sw + cols, cols < N)
    tl.store(out + rows * N + cols, total, (rows < M) & (cols < N))


def launch(jitted, qx, qw, bm=64, bn=64):
    (m, k), n = qx.data.shape, len(qw.data)
    out = torch.full((m, n), torch.nan, device=qx.data.device)
    grid = math.ceil(m / bm), math.ceil(n / bn)
    jitted[grid](qx.data, qw.data, qx.scale, qw.scale, out, m, n, k, bm, bn)
    return out


# %%
# We chose sizes that are not multiples of the tile. Without the masks, the
# programs on the edge would write into the next row, or into another tensor.
#
# Check the numbers
# -----------------
# Triton's interpreter runs the programs one by one in NumPy. Both sides below
# start from the same FP8 bytes, so quantizing adds no error between them.
# Predict that they differ only as a float32 sum rounds: far under 1 in 10,000.

torch.manual_seed(0)
x, w = torch.randn(M, K), torch.randn(N, K)
qx, qw = fp8.quantize(x), fp8.quantize(w)
expected = qx.dequantize().double() @ qw.dequantize().double().T


def error(out):
    return float((out.cpu() - expected).abs().max() / expected.abs().max())


if triton:
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        interpreted = triton.jit(kernel)
    assert all(error(launch(interpreted, qx, qw, m)) < 1e-4 for m in (32, 64))
    print("tiles of 32 and of 64 rows match the reference")

# %%
# .. note::
#
#    We switch the interpreter on for one function, so that this process can
#    compile too. That fails for a kernel that calls another jitted function,
#    such as ``tl.zeros`` or ``tl.max``. In your tests, write ``@triton.jit``
#    as usual and set ``TRITON_INTERPRET=1`` before Python starts.
#
# The tile size that loses FP8
# ----------------------------
# Tiles of 32 and of 64 rows both give the right answer. When decoding, M is
# small, so the shorter tile looks the better one. Ask the compiler: it needs
# only the name of a GPU and the types of the arguments, and Triton ships
# NVIDIA's disassembler.


def machine_code(sm, bm, bn, warps=4):
    types = 2 * ["*fp8e4nv"] + 3 * ["*fp32"] + 2 * ["i32"] + 3 * ["constexpr"]
    jitted = triton.JITFunction(kernel)
    source = triton.compiler.ASTSource(
        jitted,
        dict(zip(jitted.arg_names, types, strict=True)),
        {"K": 4096, "BM": bm, "BN": bn},
        # What a launch would find: aligned pointers, and N divisible by 16.
        {(i,): [["tt.divisibility", 16]] for i in (0, 1, 2, 3, 4, 6)},
    )
    target = triton.backends.compiler.GPUTarget("cuda", sm, 32)
    built = triton.compile(source, target, {"num_warps": warps})
    with tempfile.NamedTemporaryFile(buffering=0) as cubin:
        cubin.write(built.asm["cubin"])
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name]
        done = subprocess.run(command, capture_output=True, check=True)
    return done.stdout.decode()


def multiplies_with(code):
    return " ".join(sorted(set(re.findall(r"\b[A-Z]+MMA\b", code))))


GPUS = {89: "L4, RTX 4090", 90: "H100", 100: "B200"}
rows = []
for sm, name in GPUS.items() if triton else []:
    short, tall = (multiplies_with(machine_code(sm, m, 64)) for m in (32, 64))
    assert "Q" in tall and (short == "HMMA") == (sm >= 90)
    rows.append([f"sm_{sm} ({name})", short, tall])
compiled = Label("measured", "in compiled code, which was not run")
Table(["GPU", "32 rows", "64 rows"], rows, "Multiplies with", compiled)

# %%
# An instruction with a Q multiplies FP8. ``HMMA`` multiplies FP16. On the two
# newer GPUs the FP8 instruction needs 64 rows, so for a shorter tile Triton
# converts both operands to FP16, with no warning. The kernel still reads half
# as many bytes, but it multiplies at FP16's speed. The fix is to keep 64 rows,
# and let the mask hide those that you do not have.
#
# The tile size that spills
# -------------------------
# So go large, since a large tile reuses more of what it loads? On an H100,
# ``total`` is held in registers, divided among the program's threads. Threads
# come in groups of 32, called *warps*. A thread has 255 registers, and the
# rest *spills* to memory. A 128 × 256 tile on 4 warps asks for 128 × 256 / (4
# × 32) = 256 each. Predict a spill there and nowhere else, and look for
# ``STL``, a store to the stack.

tiles = [(64, 64, 4), (128, 128, 4), (128, 256, 4), (128, 256, 8)]
names = [f"{bm} × {bn}\n{warps} warps" for bm, bn, warps in tiles]
needed = [bm * bn // (32 * warps) for bm, bn, warps in tiles]

fig, ax = plt.subplots()
ax.bar(names, needed, 0.5, label="for the tile (modelled)", zorder=2)
label = Label.modelled("one register for each float32 of the tile")
if triton:
    codes = [machine_code(90, *tile) for tile in tiles]
    spills = ["STL" in code for code in codes]
    assert spills == [count > 255 for count in needed]
    used = [1 + max(map(int, re.findall(r"\bR(\d+)", c))) for c in codes]
    bars = ax.bar(names, used, 0.7, color=style.ORANGE, label="in all")
    ax.bar_label(bars, ["spills" if s else "" for s in spills], padding=4)
    label = compiled
ax.axhline(255, color=style.RED, linestyle="--", label="the limit")
ax.set(ylabel="registers a thread", title="Registers on sm_90", ylim=(0, 330))
ax.legend(ncols=3, loc="upper left")
style.stamp(fig, label)

# %%
# Blue is our estimate for the tile. Orange is what the compiler used, with
# pointers and masks, and it cannot pass the limit. The third tile alone is
# over the limit, and spills. On twice the warps it fits. The counts vary with
# Triton's version, so test for spills.
#
# Run it for real
# ---------------
# On a GPU with FP8, the same function runs compiled. The bound is looser,
# because FP8 tensor cores keep fewer bits of a sum than float32 does.

# sphinx_gallery_output_varies = True
device = hardware.pick_device()
has_fp8 = device.type == "cuda" and not torch.version.hip
has_fp8 = has_fp8 and torch.cuda.get_device_capability(device) >= (8, 9)
if triton and has_fp8:
    on_gpu = fp8.quantize(x.to(device)), fp8.quantize(w.to(device))
    worst = error(launch(triton.JITFunction(kernel), *on_gpu))
    assert worst < 1e-2
    print(f"error {worst:.1e}, measured on {hardware.describe(device)}")
else:
    print("Not run: this needs Triton and a GPU of sm_89 or newer.")

# %%
# On your own model
# -----------------
# Edit ``machine_code`` to use your own kernel, types and constants. For a
# linear layer, the library has :doc:`this kernel </docs/fp8_kernels>`, with
# tile sizes that passed both checks. ``backend="triton"`` needs a GPU with
# FP8, or a Python that started with ``TRITON_INTERPRET=1``.

import torch

from perfrecipes import fp8, hardware

device, backend = hardware.pick_device(), "auto"
layer = torch.nn.Linear(512, 384, device=device)
inputs = torch.randn(32, 512, device=device)
weight = fp8.quantize(layer.weight)  # once, ahead of time
y = fp8.matmul(fp8.quantize(inputs), weight, backend=backend, bias=layer.bias)
print(f"{(y - layer(inputs)).norm() / y.norm():.0%} from float32")

# %%
# Takeaways
# ---------
# - Check the numbers in the interpreter, on sizes that leave partial tiles.
# - Check the machine code as well: a Q in the multiply, and no ``STL``.
# - From sm_90, keep 64 rows in a tile. When a tile spills, add warps.
#
# Neither check measures speed, and the interpreter cannot show a race. Its
# casts to FP8 and bfloat16 round wrongly, so this kernel writes float32.
#
# .. dropdown:: Try this: will a 256 × 256 tile fit on 8 warps?
#
#    No: 256 × 256 / (8 × 32) is 256 again. More warps cannot save this one,
#    as the tile alone would fill all 65,536 registers of a multiprocessor.
#
#    .. code-block:: python
#
#       assert "STL" in machine_code(90, 256, 256, warps=8)
#
# Triton documents `its interpreter
# <https://triton-lang.org/main/programming-guide/chapter-3/debugging.html>`_
# and `tl.dot
# <https://triton-lang.org/main/python-api/generated/triton.language.dot.html>`_.
