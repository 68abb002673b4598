"""Where the time goes, against a walk over every microsecond."""

import functools
from collections import Counter

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from perfrecipes import trace
from support.kineto import event, in_a_row, launched, load

# In order of precedence. The first two share a rank.
WORK = {
    "matmul": ("sm90_xmma_gemm", "kernel"),
    "elementwise": ("vectorized_elementwise_kernel", "kernel"),
    "communication": ("ncclDevKernel_AllReduce", "kernel"),
    "copy": ("Memcpy HtoD", "gpu_memcpy"),
}
RANK = {"matmul": 0, "elementwise": 0, "communication": 1, "copy": 2}
pieces = st.tuples(st.sampled_from(list(WORK)), st.integers(5, 150), st.integers(1, 40))


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(pieces, min_size=1, max_size=8, unique_by=lambda piece: piece[1]))
def test_every_microsecond_is_counted_once(tmp_path_factory, work):
    events = [event("user_annotation", "ProfilerStep#0", 0, 100)]
    for stream, (kind, start, length) in enumerate(work):
        name, category = WORK[kind]
        events += launched(1, start, length, name, cat=category, stream=stream)
    expected, hidden = Counter(), 0
    for now in range(max(100, *(start + length for _, start, length in work))):
        running = sorted((RANK[k], start, k) for k, start, n in work if start <= now < start + n)
        expected[running[0][2] if running else "idle"] += 1000
        hidden += 1000 * (bool(running) and running[0][0] == 0 and 1 in [r[0] for r in running])
    found = load(tmp_path_factory.mktemp("work"), events).breakdown()
    assert +Counter(found) == expected and len(found) == 9
    assert (found.total_ns, found.hidden_communication_ns) == (expected.total(), hidden)
    assert sum(found.by("operator").values()) == found.total_ns - found["idle"]


def test_work_from_before_the_recording_and_from_other_steps_is_set_apart():
    backlog = trace.simulate([100, 100], 10, steps=3, unrecorded_steps=2)
    whole, second = backlog.breakdown(), backlog.breakdown(step=1)
    assert (whole["other"], whole.steps) == (600_000, 3) and whole.outside_ns == 300_000
    assert (second["other"], second.outside_ns) == (200_000, 500_000)
    assert "launched before recording" in repr(whole)
    with pytest.raises(ValueError, match="no step 3: this trace has 3 steps"):
        backlog.breakdown(step=3)


def test_a_kernel_whose_launch_went_unseen_is_not_from_before_the_recording(tmp_path):
    unseen = event("kernel", "triton_poi_fused_0", 20, 30, device=0)
    loaded = load(tmp_path, [*launched(0, 5, 10), unseen, *launched(30, 50, 10)])
    assert (loaded.breakdown()["elementwise"], loaded.findings()) == (30_000, [])


def test_each_gpu_has_its_own(tmp_path):
    loaded = load(tmp_path, [*launched(0, 5, 10), *launched(2, 5, 30, device=1)])
    assert [loaded.breakdown(device=each)["other"] for each in (None, 0)] == [30_000, 10_000]
    assert "1 other GPU" in repr(loaded.breakdown())
    with pytest.raises(ValueError, match="its GPUs are: 0, 1"):
        loaded.breakdown(device=2)


def test_an_operator_decides_the_kind_of_its_kernels(tmp_path):
    events = in_a_row(("aten::convolution", "sgemm", 50), ("my::op", "flash_fwd_kernel", 20))
    found = load(tmp_path, events).breakdown()
    assert (found["convolution"], found["attention"], found["matmul"]) == (50_000, 20_000, 0)
    assert dict(found.by("operator", kind="attention")) == {"my::op": 20_000}
    assert "with_stack=True" in repr(found.by("line"))
    with pytest.raises(ValueError, match="group by"):
        found.by("layer")


def test_on_a_cpu_a_label_is_not_work_and_an_operator_keeps_what_is_inside_it(tmp_path):
    events = [
        event("user_annotation", "forward", 0, 100),
        event("cpu_op", "aten::linear", 10, 50),
        event("cpu_op", "aten::addmm", 15, 40),
        event("cpu_op", "aten::copy_", 20, 10),
        event("cpu_op", "aten::relu", 70, 10),
        event("user_annotation", "gloo:all_reduce", 75, 15, tid=2),
    ]
    found = load(tmp_path, events).breakdown()
    expected = {"matmul": 40, "other": 10, "elementwise": 10, "communication": 10, "idle": 30}
    assert {kind: ns / 1000 for kind, ns in found.items() if ns} == expected
    assert (found.device, found.hidden_communication_ns) == (None, 5000)


class Gate(torch.nn.Module):
    def forward(self, x):
        return x.tanh()


def test_backward_work_counts_with_its_forward_module_and_line():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), Gate()), torch.ones(4, 8)
    found = trace.capture(lambda: model(x).sum().backward(), with_stack=True).breakdown()
    operators = found.by("operator")
    expected = operators["aten::tanh"] + operators["aten::tanh_backward"]
    assert found.by("module", kind="elementwise")["Sequential/Gate"] == expected
    line = f"test_breakdown.py:{Gate.forward.__code__.co_firstlineno})"
    lines = found.by("line", kind="elementwise")
    assert [ns for name, ns in lines.items() if name.endswith(line)] == [expected]


def test_an_optimizers_work_is_named_and_its_closure_is_not():
    model, x = torch.nn.Sequential(Gate(), torch.nn.Linear(8, 8)), torch.ones(4, 8)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.step(lambda: model(x).sum().backward())

    found = trace.capture(step, with_stack=True).breakdown()
    modules, operators = found.by("module"), found.by("operator")
    assert modules["(optimizer)"] >= operators["aten::sqrt"] + operators["aten::addcdiv_"]
    assert modules["Sequential/Gate"] >= operators["aten::tanh"]


def test_it_says_when_attention_ran_unfused():
    q = torch.ones(1, 2, 8, 8)
    for dropout in 0.0, 0.5:  # a CPU's fused kernel has no dropout
        attend = functools.partial(F.scaled_dot_product_attention, q, q, q, dropout_p=dropout)
        assert ("ran unfused" in str(trace.capture(attend, device="cpu").breakdown())) == (
            dropout > 0
        )


@pytest.mark.parametrize(("kernel_us", "steps"), [(8, 2), (8, 400), (97, 400)])
def test_the_timelines_ink_is_in_proportion_to_the_busy_time(kernel_us, steps):
    ax = trace.simulate([kernel_us] * 50, host_us=100, steps=steps).plot()
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1]
    lane = [label.get_text() for label in ax.get_yticklabels()].index("GPU")
    corners = [(0, lane + 0.3), (ax.get_xlim()[1], lane - 0.3)]
    (left, bottom), (right, top) = ax.transData.transform(corners).astype(int)
    ink = 1 - pixels[bottom + 1 : top, left + 1 : right, 0].mean() / 255  # the blue has no red
    assert ink == pytest.approx(kernel_us / 100, abs=0.04)
    plt.close("all")


def test_collectives_have_their_own_colour(tmp_path):
    ax = load(tmp_path, [*launched(0, 5, 9), *launched(3, 15, 9, "ncclKernel_AllReduce")]).plot()
    legend = ax.get_legend()
    colours = {
        t.get_text(): p.get_facecolor()
        for t, p in zip(legend.texts, legend.get_patches(), strict=True)
    }
    assert len(set(colours.values())) == 3 and "collective" in colours
    plt.close("all")
