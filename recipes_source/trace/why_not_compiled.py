"""
Why did torch.compile not help?
===============================

You wrapped your model in ``torch.compile``, and the step is no faster, or it
stalls again and again. The usual causes are silent: the compiler has cut your
model into pieces, or it starts over on every call. This recipe plants one of
each, finds them with torch's own tools, and fixes them.

It needs no GPU, and times nothing: every figure is a count.
"""

# sphinx_gallery_order = 6
# sphinx_gallery_vary = "STEPS = 4"
# sphinx_gallery_vary = "STEPS = 20"
# sphinx_gallery_try = "STEPS = 30"
import contextlib
import io
import logging

import matplotlib.pyplot as plt
import torch
from torch import nn

from perfrecipes import Label, hardware, style, trace

STEPS = 12

# %%
# A layer with two innocent lines
# -------------------------------
# This layer fades its output in over the first 1,000 calls, and rescales it if
# it grows too large. Both are common, and both are right in eager code.


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(64, 64), 0

    def forward(self, x):
        self.calls += 1
        y = self.linear(x).tanh() * min(self.calls / 1000, 1)
        if y.abs().max() > 0.002:
            y = y / 2
        return x + y


# %%
# Predict
# -------
# ``torch.compile`` has two halves. *Dynamo* reads your Python and writes the
# tensor operations down as a graph. A *backend*, by default Inductor, turns
# each graph into fused kernels. We hope for one graph, compiled once.
#
# A backend is just a function that is given a graph. So we can pass one that
# counts the graphs, and runs each as it is.

x = torch.linspace(-1, 1, 8 * 64).view(8, 64)


def graphs_after_each_step(layer):
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend)
    for _ in range(STEPS):
        compiled(x)
        counts.append(len(graphs))
    return counts


# %%
# While it runs, we also listen to two of torch's logs. From a terminal,
# ``TORCH_LOGS=graph_breaks,recompiles python train.py`` prints the same.

torch.manual_seed(0)
log = io.StringIO()
torch._logging.set_logs(graph_breaks=True, recompiles=True)
with contextlib.ExitStack() as stack:
    for handler in logging.getLogger("torch._dynamo").handlers:
        stack.callback(handler.setStream, handler.setStream(log))
    planted = graphs_after_each_step(Layer())
torch._logging.set_logs()

assert planted[0] == 2 and planted[-1] > planted[1]
print(planted)

# %%
# The first call already makes two graphs, and later calls keep adding more.
#
# Read the logs
# -------------
# They are long, and most of each entry is a stack. Two kinds of line matter.

lines = log.getvalue().splitlines()
for sign in "Graph Break Reason:", "self.calls == ":
    line = next(each for each in lines if sign in each)
    print(line[line.index(sign) :].partition("#")[0].strip())

# %%
# The first is a *graph break*. Dynamo traces with no values, so it cannot know
# which way the ``if`` will go. It ends the graph, lets Python decide, and
# starts another. Nothing is fused across that cut, and on a GPU the host must
# wait there for the value.
#
# The second is a *guard* that failed. Dynamo wrote the number ``self.calls``
# into the graph as a constant, and checks before each call that it still
# holds. It never does, so the function is *recompiled*. With Inductor each
# time takes seconds. After eight times Dynamo gives up, and runs the function
# eagerly from then on.
#
# ``trace.check_compile`` reads the same logs, and gives one finding for each
# cause, at its line.

compiled = torch.compile(Layer())
findings = trace.check_compile(lambda: compiled(x))
codes = [each.code for each in findings]
assert codes == ["recompile-limit", "recompile", "graph-break"]
findings

# %%
# Fix both
# --------
# Both fixes keep a value in a tensor. The graph reads it when it runs, so a
# new value needs no new graph. The counter becomes a buffer. The ``if``
# becomes ``torch.where``, which computes both sides and chooses on the device.


class FixedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls.add_(1)
        y = self.linear(x).tanh() * (self.calls / 1000).clamp(max=1)
        return x + torch.where(y.abs().max() > 0.002, y / 2, y)


old, new = Layer(), FixedLayer()
new.load_state_dict(old.state_dict())
for _ in range(STEPS):
    torch.testing.assert_close(new(x), old(x))

compiled = torch.compile(new)
assert not trace.check_compile(lambda: compiled(x))
fixed = graphs_after_each_step(new)
assert fixed == [1] * STEPS

style.use()
fig, ax = plt.subplots()
steps = range(1, STEPS + 1)
ax.plot(steps, planted, "o-", color=style.RED, label="as first written")
ax.plot(steps, fixed, "o-", color=style.BLUE, label="fixed")
ax.set(title="Graphs compiled so far", xlabel="step", ylim=0)
ax.locator_params(integer=True)
ax.legend()
style.stamp(ax, Label.measured(hardware.describe("cpu")))

# %%
# The blue line is what we hoped for. The red one climbs to ten: eight graphs
# for the code before the ``if``, and one for each branch after it. It then
# goes flat only because Dynamo has given up, and runs the function eagerly. A
# profile of a later step would show no compiler, and only eager kernels.
#
# On your own model
# -----------------
# Let the step draw a new batch each time, as your loop does, so that a size
# that changes is found too. Here the last batch is shorter.

import itertools

import torch

from perfrecipes import trace

model = torch.compile(torch.nn.Linear(16, 16))
batches = itertools.cycle(torch.randn(40, 16).split(16))


def step():
    model(next(batches)).sum().backward()


print(trace.check_compile(step))

# %%
# Takeaways
# ---------
# - A branch on a tensor's value cuts the graph. Choose with ``torch.where``.
# - A Python number that changes in a module recompiles. Keep it in a tensor.
# - After eight compilations a function runs eagerly, with only a warning.
# - Pass ``fullgraph=True`` once the breaks are gone, so that a new one raises.
#
# A size that changes costs one more compilation, after which torch treats it
# as a variable. A clean graph is no promise of speed: where matrix products
# take most of the time, there is little to fuse.
#
# .. dropdown:: Try this: does it ever recover?
#
#    Set ``STEPS = 30``. The red line stays flat, since Dynamo never tries that
#    function again.
#
# Sources: the messages of Dynamo itself, in ``torch/_dynamo``.
