"""Gains, against closed forms and against pairs of recorded runs."""

import itertools
import json
import statistics
from pathlib import Path

import pytest

from perfrecipes import trace
from perfrecipes.trace._analysis.scope import scope_of
from perfrecipes.trace._analysis.steps import count_of
from support.kineto import codes, event, in_a_row, launched, load, text

POINTWISE = "void at::native::vectorized_elementwise_kernel<4>()"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def by_code(loaded):
    return {each.code: each for each in loaded.findings()}


def saved_us(loaded, *fixes):
    found = trace.predict(loaded, fix=fixes)
    return (found.before_ns - found.after_ns) / 1000


def test_a_call_that_the_gpu_does_not_wait_for_gains_nothing():
    hidden = trace.simulate([900] * 6, 60, calls_us={"cudaGetDeviceProperties": 700})
    (finding,) = hidden.findings()
    assert (finding.cost, finding.gain) == (5 * 700, 0) and "off the critical path" in str(finding)
    exposed = trace.simulate([90] * 6, 60, calls_us={"cudaGetDeviceProperties": 700})
    finding = exposed.findings()[0]
    assert finding.gain == 5 * (6 * 60 + 700 - 6 * 91) == 5 * saved_us(exposed, finding)
    assert "costs 700 µs a step; fixing it saves about 514 µs" in finding.message


def test_without_a_synchronization_the_host_runs_ahead():
    synchronized = trace.simulate([90] * 6, 60, calls_us={"cudaStreamSynchronize": 120})
    finding = by_code(synchronized)["sync-stall"]
    assert trace.predict(synchronized, fix=finding).after_ns == 6 * 91_000


def training(steps=4):
    """A loader of 5 ms, then ten small kernels 200 µs apart, then one of 3 ms. Nothing waits."""
    events = []
    for step in range(steps):
        at = 7000 * step
        events += [event("user_annotation", f"ProfilerStep#{step}", at, 7000)]
        events += [event("user_annotation", LOADER, at, 5000)]
        for n in range(10):
            start = at + 5000 + 200 * n
            events += launched(start, start + 2, 3000 if n == 9 else 10)
    return events


def test_gains_do_not_add(tmp_path):
    loaded = load(tmp_path, training())
    loader, launches = (by_code(loaded)[code] for code in ("host-busy", "launch-bound"))
    # With workers the GPU's 3.1 ms bound the step, so a graph has nothing more to give.
    assert trace.predict(loaded, fix=loader).after_ns == pytest.approx(3_100_000, rel=0.001)
    assert saved_us(loaded, launches) > 0
    assert saved_us(loaded, loader, launches) == pytest.approx(saved_us(loaded, loader), rel=0.001)


def test_a_fused_chain_lasts_as_long_as_its_slowest_kernel(tmp_path):
    chain = [(f"aten::{op}", POINTWISE, us) for op, us in [("mul", 100), ("add", 300), ("neg", 50)]]
    loaded = load(tmp_path, in_a_row(("aten::mm", "gemm", 500), *chain, ("aten::mm", "gemm", 400)))
    assert by_code(loaded)["unfused-elementwise"].gain == 150


def test_fused_attention_keeps_the_time_of_its_products(tmp_path):
    product, softmax = ("aten::bmm", "gemm", 200), ("aten::_softmax", "softmax_warp_forward", 700)
    loaded = load(tmp_path, in_a_row(product, ("aten::mul", POINTWISE, 100), softmax, product))
    assert by_code(loaded)["unfused-attention"].gain == 800


@pytest.mark.parametrize("stream", [7, 20], ids=["in line", "on its own stream"])
def test_overlapped_communication_hides_behind_the_next_kernel(stream, tmp_path):
    events = [
        *launched(0, 2, 1000, "gemm", stream=7),
        *launched(10, 1002, 600, NCCL, stream=stream),
        *launched(20, 1602, 400, "gemm_next", stream=7),
        event("cuda_runtime", "cudaDeviceSynchronize", 30, 1972),
    ]
    loaded = load(tmp_path, events)
    finding = by_code(loaded)["exposed-communication"]
    assert (finding.cost, finding.gain) == (600, 400)


def test_a_dependency_that_did_not_bind_does_once_the_other_stream_is_quicker(tmp_path):
    def gain(*wait):
        chain = in_a_row(*[(f"aten::{op}", POINTWISE, 500) for op in ("mul", "add")])
        side = launched(11, 13, 900, "gemm", stream=20)
        last = [
            *launched(20, 1010, 100, "gemm"),
            event("cuda_runtime", "cudaDeviceSynchronize", 30, 1080),
        ]
        return by_code(load(tmp_path, [*chain, *side, *wait, *last]))["unfused-elementwise"].gain

    # With one launch less, the other stream ends at 908. The step ended at 1,110.
    assert gain(event("cuda_runtime", "cudaStreamWaitEvent", 15, 1)) == 1110 - (908 + 100)
    assert gain() == 1110 - 908


def test_a_blocking_copy_can_be_hidden(tmp_path):
    call, copy = launched(0, 5, 600, "Memcpy HtoD (Pageable -> Device)", "cudaMemcpy", "gpu_memcpy")
    wait = event("cuda_runtime", "cudaDeviceSynchronize", 620, 992)
    loaded = load(tmp_path, [call | {"dur": 605}, copy, *launched(610, 612, 1000, "gemm"), wait])
    (finding,) = loaded.findings()
    assert (finding.code, finding.cost, finding.gain) == ("exposed-copy", 600, 605)
    assert "Pin it" in finding.message


def test_a_fault_of_the_recording_is_passed_over_among_others():
    loaded = trace.simulate([900] * 6, 60, unrecorded_steps=2, calls_us={"cudaMalloc": 700})
    call, fault = sorted(loaded.findings(), key=lambda each: each.gain is None)
    assert trace.predict(loaded, fix=[fault, call]).change == "no slow cudaMalloc"
    with pytest.raises(ValueError, match="no model of a fix for launched-before-recording"):
        trace.predict(loaded, fix=fault)


def test_a_finding_of_another_trace_is_refused():
    one, other = trace.simulate([5] * 4, 50), trace.simulate([6] * 4, 50)
    with pytest.raises(ValueError, match="of this trace"):
        trace.predict(one, fix=other.findings()[0])
    with pytest.raises(TypeError, match="not str"):
        trace.predict(one, fix=["launch-bound"])
    assert trace.predict(one, fix=one.findings(step=1)).after_ns == 30_000


@pytest.mark.slow
def test_with_no_edit_the_replay_is_the_recorded_step(data):
    names = json.loads(Path(__file__).with_name("trace_figures.json").read_text())
    others = "v100_resnet50_workers0_a mi300_resnet_ddp h100_timesformer a100_operators_large"
    for name in [*names, *(f"{each}.json.gz" for each in others.split())]:
        loaded = trace.load(data / name)
        recorded = loaded.breakdown().total_ns / count_of(scope_of(loaded))
        assert trace.predict(loaded, fix=[]).after_ns == pytest.approx(recorded, rel=0.03), name


def test_the_loaders_gain_against_the_recorded_pair(data):
    pair = [trace.load(data / f"v100_resnet50_workers{n}_a.json.gz") for n in (0, 4)]
    slow, quick = (statistics.median(s.end_ns - s.start_ns for s in each.steps) for each in pair)
    assert saved_us(pair[0], pair[0].findings()[0]) == pytest.approx((slow - quick) / 1000, rel=0.1)


def test_the_graphs_gain_against_the_recorded_pair(data):
    eager, graph = (trace.load(data / f"rtx5080_mlp_{each}.json") for each in ("eager", "graph"))
    found = trace.diff(eager, graph)
    assert saved_us(eager, *eager.findings()) == pytest.approx(-found.change_ns / 1000, rel=0.15)
    assert "work" not in found.differences


def test_the_edges_of_a_recording_are_no_findings(tmp_path):
    busy = in_a_row(*[("aten::mm", "gemm", 100)] * 20, start=9000)
    edges = [event("cpu_op", "aten::empty", at, 5) for at in (0, 30_000)]
    assert codes(load(tmp_path, [*busy, *edges])) == []


def test_a_decode_graph_is_told_its_two_kernels(data):
    loaded = trace.load(data / "amd_vllm_decode_graph.json.gz")
    (finding,) = loaded.findings()
    assert (finding.code, round(finding.cost, -2)) == ("dominant-kernels", 7000)
    assert finding.source == "vllm/compilation/cuda_graph.py:208"
    assert loaded.breakdown()["idle"] < 0.01 * loaded.breakdown().total_ns


def test_few_but_large_start_up_costs_are_named(data):
    found = trace.load(data / "resnet_data_loader.json.gz").findings()
    assert len(found) == 4 and "DataLoader" in found[0].message


def test_an_empty_trace_says_why(tmp_path):
    assert codes(load(tmp_path, [event("Trace", "PyTorch Profiler (0)", 0, 5)])) == ["empty-trace"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("void deep_ep::intranode::dispatch<8, 768, 8192>(int4*, float*)", "communication"),
        ("void deep_ep::internode_ll::combine<false, 3, 7168>(void*)", "communication"),
        ("void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)", "other"),
    ],
)
def test_deepeps_kernels(name, kind, tmp_path):
    assert load(tmp_path, launched(0, 5, 100, name)).breakdown()[kind] == 100_000


def test_mtia_waits_for_its_launches_and_its_host_for_it(tmp_path):
    def run(at, dur):
        call, kernel = launched(at, at + 8, dur, "fc", "runFunction", "mtia_ccp_events")
        return [call | {"cat": "mtia_runtime"}, kernel]

    transfers = [
        event("mtia_ccp_events", "dma", at, 8, 801, device=0) for at in range(1500, 60_000, 3000)
    ]
    idle = [each for at in range(0, 60_000, 3000) for each in run(at, 1000)]
    loaded = load(tmp_path, [*idle, *transfers])
    assert sum(each.cost for each in loaded.findings()) == 19 * 1500  # after each transfer
    waits = [event("mtia_runtime", "synchronizeStream", 5020 * n + 6, 5005) for n in range(5)]
    assert (
        codes(load(tmp_path, [*waits, *(e for n in range(5) for e in run(5020 * n, 5000))])) == []
    )


def test_a_slow_rank_that_changes_every_step(tmp_path):
    details = {"Collective name": "allreduce", "In msg nelems": 9, "Out msg nelems": 9}
    for rank in range(4):
        events = []
        for step in range(4):
            at, late = 20_000 * step, 8000 * (step == rank)
            events += [event("user_annotation", f"ProfilerStep#{step}", at, 20_000)]
            events += [event("python_function", "Python GC", at + 5, late)] * bool(late)
            events += launched(at + late + 10, at + late + 20, 10_000, "gemm")
            begun = at + late + 10_020
            events += launched(at + late + 15, begun, 9000 - late, NCCL, stream=20, **details)
        header = {"distributedInfo": {"rank": rank, "world_size": 4}}
        (tmp_path / f"{rank}.json").write_text(text(events, **header))
    finding = trace.load(tmp_path).findings()[0]
    assert (finding.code, sorted(finding.ranks)) == ("straggler", [0, 1, 2, 3])
    assert finding.cost == finding.gain == 4 * 8000 and "gc.collect()" in finding.message


def steps_of(path, lengths, gpu="H100"):
    events = []
    for n, (at, us) in enumerate(zip(itertools.accumulate([0, *lengths]), lengths, strict=False)):
        events += [event("user_annotation", f"ProfilerStep#{n}", at, us)]
        events += [event("cpu_op", "aten::mm", at, 4), *launched(at + 1, at + 5, us - 5, "gemm")]
    path.write_text(text(events, deviceProperties=[{"name": gpu}]))
    return path


@pytest.mark.parametrize(
    ("lengths", "limit", "status", "words"),
    [
        (
            [1300, 1310, 1290, 1300, 1300],
            "10%",
            1,
            "is matmul time, +300 µs. The largest single change is +300 µs in aten::mm",
        ),
        ([1300, 1310, 1290, 1300, 1300], "40%", 0, "Passed, with a limit of 40%"),
        ([1100, 800, 1400, 900, 1400], "10%", 0, "so the difference is within the noise"),
        ([1000, 4000] * 10, "10%", 1, "Failed"),
        ([700] * 5, "0%", 0, "-300 µs"),
    ],
)
def test_the_gate(lengths, limit, status, words, cli, tmp_path):
    pair = steps_of(tmp_path / "a.json", [1000] * 5), steps_of(tmp_path / "b.json", lengths)
    found, out, _ = cli("trace", *pair, "--fail-above", limit)
    assert found == status and words in out.splitlines()[-1]
    found, out, _ = cli("trace", *pair, "--fail-above", limit, "--json")
    assert found == status and json.loads(out)["diff"]["changed"] == ("the noise" not in words)


def test_the_gate_refuses_what_it_cannot_judge(cli, tmp_path):
    one, other = steps_of(tmp_path / "a.json", [99]), steps_of(tmp_path / "b.json", [99], "A100")
    for arguments, cause in [
        ([one, other, "--fail-above", "5%"], "The GPU differs"),
        ([one, "--fail-above", "5%"], "takes two files"),
        ([one, one, "--fail-above", "0.1"], "such as 10%"),
    ]:
        status, _, error = cli("trace", *arguments)
        assert status == 2 and cause in error
