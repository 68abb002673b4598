"""FLOPs and bytes, against TraceLens's tables, torch's own counter and closed forms."""

import ast
import csv
from dataclasses import replace

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from perfrecipes import hardware, trace
from perfrecipes._costs import operators
from perfrecipes._costs.operators import attention
from perfrecipes._costs.tensors import Tensor
from support.kineto import in_a_row, load
from support.recordings import RECORDINGS

TABLES = [name for name in RECORDINGS if name.endswith(("GEMM.csv", "_fwd.csv"))]


def table_rows(path):
    csv.field_size_limit(10**7)
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("table", TABLES)
def test_flops_and_times_equal_tracelens(data, table):
    loaded = trace.load(data / f"{table.split('/')[1]}.json.gz")
    if table == "tracelens/mi300_resnet_ddp/CONV_fwd.csv":
        # This table alone leaves out the fills that its operators launch, up to a tenth of their
        # time. The GPU runs them for the convolution, so we count them.
        loaded = replace(loaded, gpu=[event for event in loaded.gpu if event.kind != "memset"])
    roofline = loaded.roofline()
    expected = {}
    for row in table_rows(data / table):
        shapes = tuple(tuple(dims) for dims in ast.literal_eval(row["Input Dims_first"]) if dims)
        calls = int(row["name_count"])
        figures = (
            calls,
            calls * float(row["GFLOPS_first"]) * 1e9,
            float(row["Kernel Time (µs)_sum"]),
        )
        # It has a row for each stride too, and for forward and recomputation.
        known = expected.get((row["name"], shapes), (0, 0, 0))
        expected[row["name"], shapes] = [a + b for a, b in zip(known, figures, strict=True)]
    assert expected
    for (name, shapes), (calls, flops, micros) in expected.items():
        (ours,) = [
            r for r in roofline if (r.operator, tuple(filter(None, r.shapes))) == (name, shapes)
        ]
        assert ours.calls == calls
        assert ours.flops == pytest.approx(flops, rel=0.01)
        assert ours.gpu_ns == pytest.approx(micros * 1000, rel=0.03)


@pytest.mark.parametrize("name", ["h100_qwen", "mi300_qwen", "h100_timesformer", "mi300_compiled"])
def test_the_busy_time_equals_tracelens(data, name):
    times = {
        r["type"]: r["time ms"] for r in table_rows(data / f"tracelens/{name}/gpu_timeline.csv")
    }
    found = trace.load(data / f"{name}.json.gz").breakdown()
    assert (found.total_ns - found["idle"]) / 1e6 == pytest.approx(
        float(times["busy_time"]), rel=1e-3
    )


def tensor(*shape, grad=True):
    return torch.randn(*shape, requires_grad=grad)


PRODUCTS = {
    "linear": lambda: F.linear(tensor(3, 5, 16), tensor(8, 16)),
    "batched": lambda: tensor(2, 3, 5, 16) @ tensor(2, 3, 16, 7),
    "conv1d": lambda: F.conv1d(tensor(2, 4, 19), tensor(6, 4, 3), stride=2, dilation=2),
    "conv2d": lambda: F.conv2d(tensor(2, 4, 9, 11), tensor(6, 4, 3, 2), stride=(2, 1), padding=1),
    "first layer": lambda: F.conv2d(tensor(2, 3, 9, 9, grad=False), tensor(6, 3, 3, 3)),
    "conv3d": lambda: F.conv3d(tensor(1, 2, 5, 6, 7), tensor(3, 2, 2, 2, 2)),
    "transposed": lambda: F.conv_transpose2d(tensor(2, 4, 5, 5), tensor(4, 6, 3, 3), stride=2),
}


def live_rows(step):
    return trace.capture(step, steps=1, warmup=0).roofline()


@pytest.mark.parametrize("name", PRODUCTS)
def test_forward_and_backward_flops_equal_torchs_counter(name):
    def step():
        PRODUCTS[name]().sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    ours = sum(row.flops for row in live_rows(step) if row.kind in operators.COMPUTE_KINDS)
    assert ours == counter.get_total_flops() > 0


def test_a_grouped_convolution_does_its_share_three_times():
    rows = live_rows(
        lambda: F.conv2d(tensor(2, 8, 6, 6), tensor(8, 2, 3, 3), groups=4).sum().backward()
    )
    assert sum(r.flops for r in rows if r.kind == "convolution") == 3 * 2 * (2 * 8 * 4 * 4) * 2 * 9


@pytest.mark.parametrize("causal", [False, True])
def test_attention_forward_and_backward(causal):
    q, k, v = (tensor(2, 4, 32, 16) for _ in range(3))
    rows = live_rows(
        lambda: F.scaled_dot_product_attention(q, k, v, is_causal=causal).sum().backward()
    )
    found = sorted((row.flops, row.nbytes) for row in rows if row.kind == "attention")
    forward = 4 * 2 * 4 * 32 * 32 * 16 // (1 + causal)
    assert found == [(forward, 4 * q.nbytes), (forward * 5 // 2, 8 * q.nbytes)]


@pytest.mark.parametrize("name", attention.FORMULAS)
def test_attention_finds_its_arguments_where_torchs_schemas_have_them(name):
    names = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
    square = Tensor((2, 8, 8, 4), "float16")

    def cost(**given):
        given |= dict.fromkeys(("query", "key", "value"), square)
        return operators.cost(f"aten::{name}", [given.get(each) for each in names])

    assert 2 * cost(is_causal=True, custom_mask_type=1).flops == cost().flops
    masks = {"attn_mask", "attn_bias", "bias"} & set(names)
    assert cost(**dict.fromkeys(masks, square)).nbytes == cost().nbytes + len(masks) * square.nbytes


X, ROW, IDS = torch.ones(6, 10), torch.ones(10), torch.tensor([1, 2])
MOVED = {
    "aten::add": (lambda: X + ROW, 2 * X.nbytes + ROW.nbytes),
    "aten::sub": (lambda: X - ROW.expand(6, 10), 2 * X.nbytes + ROW.nbytes),
    "aten::mul": (lambda: X * 2.0, 2 * X.nbytes),
    "aten::gt": (lambda: X > 0, X.nbytes + X.numel()),
    "aten::where": (lambda: torch.where(X.bool(), X, ROW), 60 + 2 * X.nbytes + ROW.nbytes),
    "aten::copy_": (lambda: X.bfloat16(), X.nbytes * 3 // 2),
    "aten::sum": (lambda: X.sum(0), X.nbytes + ROW.nbytes),
    "aten::amax": (lambda: X.amax(-1), X.nbytes + 6 * 4),
    "aten::_softmax": (lambda: X.softmax(-1), 2 * X.nbytes),
    "aten::native_layer_norm": (
        lambda: F.layer_norm(X, [10], ROW, ROW),
        2 * (X.nbytes + ROW.nbytes),
    ),
    "aten::embedding": (lambda: F.embedding(IDS, X), IDS.nbytes + 4 * ROW.nbytes),
}


@pytest.mark.parametrize("name", MOVED)
def test_bytes_are_each_input_once_and_the_output(name):
    step, expected = MOVED[name]
    assert [row.nbytes for row in live_rows(step) if row.operator == name] == [expected]


def test_every_formula_is_of_an_operator_that_torch_has():
    newer = {"_scaled_mm_v2"}
    assert [
        n for n in operators._FORMULAS if not hasattr(torch.ops.aten, n) and n not in newer
    ] == []


def test_a_hugging_face_training_step_has_a_model_for_all_its_arithmetic():
    from transformers import AutoModelForCausalLM, GPT2Config

    model = AutoModelForCausalLM.from_config(
        GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0)
    )
    ids, optimizer = torch.randint(99, (2, 16)), torch.optim.AdamW(model.parameters())

    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    found = trace.capture(step, steps=1)
    kinds = found.breakdown()
    priced = {row.operator for row in found.roofline()}
    for kind in "matmul", "elementwise", "reduction":
        assert {
            name for name in kinds.by("operator", kind=kind) if operators.kind_of(name)
        } <= priced
    assert {"aten::native_layer_norm_backward", "aten::addcdiv_", "aten::tanh_backward"} <= priced


BF16 = "c10::BFloat16"
STEP = [
    ("aten::mm", "gemm", 400, ((4096, 4096), BF16), ((4096, 4096), BF16)),
    ("aten::relu", "elementwise_kernel", 90, ((4096, 4096), BF16)),
    ("aten::neg", "neg_kernel", 10, ((4,), BF16)),
    ("my::op", "mystery", 500),
]


def test_the_roof_the_bound_and_mfu_in_closed_form(tmp_path):
    loaded = load(tmp_path, in_a_row(*STEP), deviceProperties=[{"name": "NVIDIA H100 80GB HBM3"}])
    gpu = hardware.gpu("H100", half_flops=1e15, bandwidth=2e12)
    found = loaded.roofline(gpu=gpu)
    assert [row.bound for row in found] == ["compute", "memory", "latency"]
    assert found[0].above_roof_ns == pytest.approx(400_000 - 2 * 4096**3 / 1e6)
    assert found[1].above_roof_ns == pytest.approx(90_000 - 4 * 4096**2 / 2000)
    assert found.mfu == pytest.approx(2 * 4096**3 / 1e15 / 1010e-6)
    assert (found.unmodelled, found.unmodelled_share) == ({"my::op": 500_000}, 0.5)
    assert loaded.roofline().gpu.name == "H100"
    found.plot().figure.canvas.draw()
    plt.close("all")


def test_without_peaks_or_shapes_it_says_what_is_missing(tmp_path, data):
    unknown = load(tmp_path, in_a_row(*STEP), deviceProperties=[{"name": "Mystery 9"}]).roofline()
    assert (unknown.mfu, unknown[0].bound) == (None, None) and "Mystery 9" in repr(unknown)
    bare = trace.load(data / "a100_alexnet.json.gz").roofline()
    assert (len(bare), bare.unmodelled_share) == (0, 1) and "record_shapes=True" in repr(bare)


def test_a_replay_takes_its_shapes_from_an_eager_trace(data):
    data.require("rtx5080_mlp_eager.json", "rtx5080_mlp_graph.json")
    eager, graph = trace.example("mlp_eager"), trace.example("mlp_graph")
    assert graph.roofline().unmodelled_share > 0.9 and "eager=" in repr(graph.roofline())

    def products(roofline):
        return {(r.operator, r.shapes): (r.calls, r.flops) for r in roofline if r.kind == "matmul"}

    borrowed = graph.roofline(eager=eager)
    assert products(borrowed) == products(eager.roofline()) != {}
    assert borrowed.unmodelled_share < 0.01
    assert borrowed.mfu / eager.roofline().mfu == pytest.approx(
        trace.compare(eager, graph).speedup, rel=0.05
    )


def test_there_is_no_mfu_if_much_of_the_arithmetic_has_no_model(tmp_path):
    product = ("aten::mm", "gemm", 100, ((512, 512), "float"), ((512, 512), "float"))
    for unseen, known in (2, True), (50, False):
        events = in_a_row(product, ("custom::conv", "conv_fprop", unseen))
        assert (load(tmp_path, events).roofline(gpu="H100").mfu is not None) == known


def test_the_plot_names_an_operator_at_its_longest_row(data):
    rows = trace.load(data / "h100_qwen.json.gz").roofline()
    named = {text.get_text(): text.xy for text in rows.plot().texts}
    add = max((row for row in rows if row.operator == "aten::add"), key=lambda row: row.gpu_ns)
    assert named["add"] == pytest.approx((add.flops / add.nbytes, add.flops / add.gpu_ns / 1000))
    plt.close("all")
