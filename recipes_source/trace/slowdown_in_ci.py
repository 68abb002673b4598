"""
Catch a slowdown in CI, with no GPU
===================================

Somebody adds one line to log a metric, and a week later the job runs out of
memory. No test noticed, since CI has no GPU. This recipe saves a forecast of a
training script, plants such a line, and has the check fail and name it.

It needs ``transformers``, and no GPU. **Every figure is modelled.**
"""

# sphinx_gallery_order = 8
# sphinx_gallery_vary = "BATCH = 4"
# sphinx_gallery_vary = "LENGTH = 1500"
import contextlib
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

from perfrecipes import plan, style, trace

BATCH, LENGTH, VOCABULARY = 8, 1024, 32000
style.use()

# %%
# Save today's figures
# --------------------
# A test that times a step is noisy, and needs the hardware. A forecast counts
# the step's bytes and kernels on a fake GPU, so the same code always gives the
# same figures. That makes a change of one percent visible.

SCRIPT = f"""\
import torch
from transformers import LlamaConfig, LlamaForCausalLM

sizes = dict(hidden_size=1024, intermediate_size=2816, num_hidden_layers=4)
config = LlamaConfig(**sizes, vocab_size={VOCABULARY}, use_cache=False)
model = LlamaForCausalLM(config).to("cuda", torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for step in range(1000):
    ids = torch.randint({VOCABULARY}, ({BATCH}, {LENGTH}), device="cuda")
    out = model(ids, labels=ids)
    out.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
folder = Path(tempfile.mkdtemp(prefix="slowdown_in_ci_", dir="."))
saved = folder / "forecast.json"


def forecast(text):
    with contextlib.chdir(folder):
        Path("train.py").write_text(text)
        return plan.forecast_script(["train.py"], "H100", quiet=True)


before = forecast(SCRIPT)
before.save(saved)
assert before.against(saved, fail_above=0).passed

# %%
# Plant a regression
# ------------------
# The new line computes the model's probabilities, to log how sure it is.
# Predict its cost. The result has one float32 for each token and each entry of
# the vocabulary. The variable ``sure`` keeps it alive through the backward
# pass, where memory peaks.

METRIC = "    sure = out.logits.detach().float().softmax(-1)\n"
backward = "    out.loss.backward()\n"
after = forecast(SCRIPT.replace(backward, METRIC + backward))

predicted = BATCH * LENGTH * VOCABULARY * 4
grown = after.peak_allocated - before.peak_allocated
assert abs(grown / predicted - 1) < 0.01
print(f"predicted {predicted / 2**20:.0f} MiB, forecast {grown / 2**20:.0f}")

fig, axes = plt.subplots(2, sharex=True, sharey=True, figsize=(7.2, 6.4))
for ax, name, each in (axes[0], "Before", before), (axes[1], "After", after):
    each.plot(ax)
    ax.set_title(f"{name}. {ax.get_title('left')}")

# %%
# In the lower picture the whole step has risen by that amount, since each
# step's tensor lives until the next one replaces it.
#
# Let the check find it
# ---------------------
# A check in CI needs only that difference between the two peaks. ``against``
# also compares the time, the kernels and any collectives, and then finds the
# line to blame.

check = after.against(saved, fail_above=0.02)
assert not check.passed and check.findings()[0].source == "train.py:11"
check

# %%
# The peak has moved into the new line, where three such tensors are alive for
# a moment: the float32 copy, the result, and the last step's result. The new
# line has also renumbered every line below it. So the check matches the two
# steps by module and operator, and not by line number.
#
# In CI, these two commands do the same. Commit ``forecast.json``, and save it
# again when you mean to accept a change.
#
# .. code-block:: console
#
#    $ perfrecipes forecast --save forecast.json train.py
#    $ perfrecipes forecast --against forecast.json train.py  # 1 if it grew
#
# The trap: a forecast does not see the host
# ------------------------------------------
# A slower data loader, or a slow call to the driver, changes no kernel. Only a
# trace of a real run shows those. If a nightly job has a GPU, keep its trace,
# and compare the next one with it. Here two modelled traces stand in for them.

query = {"cudaGetDeviceProperties": 700}
yesterday = trace.simulate([90] * 6, host_us=60, steps=10)
today = trace.simulate([90] * 6, host_us=60, steps=10, calls_us=query)
change = trace.diff(yesterday, today)
assert change.changed and "cudaGetDeviceProperties" in change.cause
print(change.cause)

# %%
# Real steps differ from each other. A diff measures that spread, and ignores
# any smaller difference. So this command fails only on a slowdown that is
# beyond both the spread and your limit:
#
# .. code-block:: console
#
#    $ perfrecipes trace yesterday.json today.json --fail-above 10%
#
# On your own model
# -----------------
# If your step is a function and not a script, put this in a test. Its first
# run saves the file. Give it a path in your repository.

import tempfile
from pathlib import Path

import torch

from perfrecipes import comm, plan

file = Path(tempfile.mkdtemp(), "forecast.json")
model = torch.nn.TransformerEncoderLayer(1024, 16, device="meta")
with comm.fake_tensors(model):
    x = torch.randn(512, 16, 1024)
    mine = plan.forecast(lambda: model(x).sum().backward(), model)
if not file.exists():
    mine.save(file)
print(mine.against(file))

# %%
# Takeaways
# ---------
# - A forecast has no noise, so it can guard memory and kernels on every
#   commit.
# - Guard the host's time with traces, and set the limit above their spread.
# - Pin torch and transformers in CI. A new version may run other kernels, and
#   the check's notes then say which package has changed.
#
# The forecast's time has :doc:`an error </docs/accuracy>`. Much of that is the
# same in both forecasts, but a change that only swaps one kernel for another
# may be misjudged.
#
# .. dropdown:: Try this: log the metric more cheaply
#
#    End the new line with ``.amax()``. The variable then holds one number, and
#    the peak is back where it was. The step is still slower, since the kernels
#    still run.
#
#    .. code-block:: python
#
#       cheaper = METRIC.replace("(-1)", "(-1).amax()")
#       text = SCRIPT.replace(backward, cheaper + backward)
#       print(forecast(text).against(saved))
