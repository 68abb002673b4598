import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from perfrecipes import comm, hardware, plan
from perfrecipes._costs.tensors import Tensor
from perfrecipes._costs.timing.kernels import describe, transfer
from perfrecipes._costs.timing.machine import bind
from perfrecipes._step import pricing
from perfrecipes._step.kinds import KINDS
from perfrecipes._step.tape import Call, Place
from perfrecipes._step.timeline import Timeline
from support.forecasts import findings, run, stack, train


def test_the_kinds_are_a_traces_and_add_up_to_the_step():
    forecast = train(stack(), 2**16)
    assert tuple(forecast.time) == tuple(KINDS)
    assert sum(forecast.time.values()) == pytest.approx(forecast.step_seconds)
    assert forecast.gpu_seconds == pytest.approx(forecast.step_seconds - forecast.time["idle"])
    for key in ("module", "line", "operator", "phase"):
        assert sum(forecast.time.by(key).values()) == pytest.approx(forecast.gpu_seconds)
    phases = forecast.time.by("phase")
    assert 1.5 < phases["backward"] / phases["forward"] < 2.5
    flops = 6 * 2**16 * 4 * 8 * 1024**2
    assert forecast.mfu == pytest.approx(flops / 989.5e12 / forecast.step_seconds, rel=1e-3)


def test_a_small_model_is_launch_bound_on_any_gpu_and_a_large_one_is_not():
    small = [train(stack(width=64), 8, gpu) for gpu in ("A100", "B200")]
    assert small[0].step_seconds == pytest.approx(small[1].step_seconds, rel=0.01)
    assert small[0].step_seconds > 3 * small[0].gpu_seconds
    assert "launch-bound" in findings(small[0])
    a100, h100, b200 = (train(stack(), 2**16, gpu) for gpu in ("A100", "H100", "B200"))
    assert a100.step_seconds > 1.5 * h100.step_seconds > 2 * b200.step_seconds
    assert "launch-bound" not in findings(h100)


def test_memory_bounds_an_addition_and_a_lookup_reads_only_its_rows():
    n = 2**28
    assert 1 < run(torch.add, n, n).gpu_seconds / (6 * n / 3.35e12) < 1.25
    lookup = run(lambda table: table[torch.randint(10, (8,))], (2**20, 1024))
    assert lookup.gpu_seconds < 1e-5


def test_an_odd_vocabulary_slows_a_product():
    odd, even = (run(torch.mm, (8192, 768), (768, n)).gpu_seconds for n in (50257, 50304))
    assert odd > 2 * even


def product(gpu, dtype=torch.bfloat16, repeats=1):
    return run(lambda a: [a @ a for _ in range(repeats)], (8192, 8192), gpu=gpu, dtype=dtype)


def test_a_product_costs_the_same_alone_and_among_fifty():
    assert product("H100", repeats=50).gpu_seconds == pytest.approx(
        50 * product("H100").gpu_seconds
    )


def test_a_lower_power_limit_slows_products_and_not_additions():
    capped = hardware.gpu("H100", power_watts=350)
    assert product(capped).gpu_seconds > 1.3 * product("H100").gpu_seconds
    assert run(torch.neg, 2**28, gpu=capped).gpu_seconds == run(torch.neg, 2**28).gpu_seconds
    assert product("H100").calibrated and not product(capped).calibrated


@pytest.mark.parametrize(("gpu", "least", "most"), [("L4", 20, 80), ("A100", 0.9, 1.1)])
def test_float64_runs_at_its_own_rate(gpu, least, most):
    wide, narrow = (product(gpu, dtype).gpu_seconds for dtype in (torch.float64, torch.float32))
    assert least < wide / narrow < most


@pytest.mark.parametrize(("gpu", "gain"), [("H100", 595 / 370), ("A100", 1)])
def test_cudnns_attention_gains_what_was_published(gpu, gain):
    def seconds(backend):
        step = sdpa_kernel(backend)(lambda q: F.scaled_dot_product_attention(q, q, q))
        return run(step, (1, 16, 16384, 128), gpu=gpu).gpu_seconds

    flash, cudnn = map(seconds, (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION))
    assert flash / cudnn == pytest.approx(gain, rel=0.1)


def convolve(layout=torch.contiguous_format, groups=1, gpu="RTX 4090"):
    def step():
        x = torch.empty(256, 256, 28, 28, dtype=torch.half, memory_format=layout)
        F.conv2d(x, torch.empty(256, 256 // groups, 3, 3, dtype=torch.half), None, 1, 1, 1, groups)

    return run(step, gpu=gpu)


def test_a_convolution_is_priced_by_its_layout_and_its_groups():
    first, last = convolve(), convolve(torch.channels_last)
    assert last.gpu_seconds < 0.95 * first.gpu_seconds
    assert last.mfu > 0.7 > 0.25 > convolve(groups=64).mfu
    bytes_alone = 2 * 256 * 256 * 28 * 28 * 2 / 1008e9
    assert 1 < convolve(groups=256).gpu_seconds / bytes_alone < 3


def test_a_change_of_layout_has_a_workspace_only_if_there_is_room():
    plain = convolve(torch.channels_last).peak_allocated
    assert convolve().peak_allocated == 2 * plain
    tight = convolve(gpu=hardware.gpu("RTX 4090", memory_gb=0.3))
    assert tight.fits and tight.peak_allocated == plain


def test_an_allocator_that_empties_its_cache_stalls_the_step():
    side = torch.cpu.Stream()

    def step():  # no stream can use the other's free segment
        torch.zeros(2**28)
        with torch.cpu.stream(side):
            torch.zeros(2**28)

    roomy, tight = (run(step, gpu=hardware.gpu("H100", memory_gb=gb)) for gb in (80, 2))
    assert tight.fits and tight.gpu_seconds == roomy.gpu_seconds
    assert tight.step_seconds > 2 * roomy.step_seconds
    assert "cudaFree" in {call.name for call in tight.trace().calls}
    assert "launch-bound" not in findings(tight) and "fragmentation" in findings(tight)


def test_a_copy_from_the_host_takes_its_link_and_overlaps_on_another_stream():
    def seconds(pinned, stream):
        x = Tensor((2**30,), "float32")
        step = [
            Call(Place("aten::copy_"), stream, transfer(2**27, to_gpu=True, pinned=pinned)),
            Call(Place("aten::neg"), 0, describe("aten::neg", [x])),
        ]
        pricing.price(step, bind("A100"))
        return Timeline.of(step).seconds, step[0].gpu_ns / 1e9

    (in_turn, pinned), (beside, _), (_, pageable) = (
        seconds(True, 0),
        seconds(True, 1),
        seconds(False, 0),
    )
    assert 2**27 / 32e9 < pinned < pageable / 2
    assert beside == pytest.approx(pinned, rel=0.01) and in_turn > 1.5 * pinned


def test_an_operator_with_no_formula_is_listed_and_not_free():
    forecast = run(lambda x: x.sort().values.sort(), 2**24)
    assert forecast.unpriced == {"aten::sort": 2}
    assert "aten::sort (2 calls)" in repr(forecast)
    assert forecast.time["other"] > 0


def test_a_read_makes_the_host_wait():
    def step(x, reads):
        for _ in range(50):
            torch.mm(x, x)
            total = torch.arange(4).sum()
            assert not reads or total.item() == 6

    free, waiting = (run(lambda x, r=r: step(x, r), (4096, 4096)) for r in (False, True))
    assert free.time["idle"] < 1e-4 < 50 * 1e-5 < waiting.time["idle"]


def collective(ranks, nbytes=2**30, **options):
    with comm.fake_mesh(dp=ranks):
        return run(lambda x: dist.all_reduce(x.mul_(2)), nbytes // 2, **options)


def test_a_collective_follows_the_slowest_link():
    assert collective(1).time["communication"] == 0
    inside = collective(8).time["communication"]
    assert 2**30 / inside == pytest.approx(254e9, rel=0.1)  # nccl-tests' figure for 8 H100s
    assert collective(8, network_bandwidth=1e9).time["communication"] == inside
    wire = 2 * 15 / 16 * 2**30
    for per_node in (1, 8):  # the ranks of a node share the crossing
        slow = collective(16, network_bandwidth=1e9, gpus_per_node=per_node)
        assert slow.time["communication"] == pytest.approx(wire / per_node / 0.9e9, rel=0.01)
        assert "assumes" not in repr(slow)
    assert "assumes 50 GB/s" in repr(collective(16))
    assert collective(8, gpu="L40S").time["communication"] > 10 * inside


def test_a_collective_follows_how_the_links_are_wired():
    def rate(gpu, ranks):
        wire = 2 * (ranks - 1) / ranks * 2**30
        return wire / collective(ranks, gpu=gpu).time["communication"] / 1e9

    assert rate("H100 NVL", 4) < 64 < 150 < rate("H100 NVL", 2)  # a bridge joins a pair
    assert rate("MI300X", 2) < 64 < rate("MI300X", 4) < 3 * 64 < rate("MI300X", 8) < 7 * 64
    assert rate("MI250", 8) < 100 < rate("MI250", 2)
    assert rate("GB200", 64) > 1.5 * rate("B200", 64)  # NVLink joins the rack


def sharded(tokens, by_layer=True, **options):
    with comm.fake_mesh(dp=8) as mesh:
        model = stack(8, 4096)
        for unit in [*model, model] if by_layer else [model]:
            fully_shard(unit, mesh=mesh)
        return train(model, tokens, **options)


def test_fsdp_hides_its_traffic_behind_enough_work_on_another_layer():
    busy, idle, whole = sharded(16384), sharded(256), sharded(16384, by_layer=False)
    assert busy.time.hidden_communication > 5 * busy.time["communication"] > 0
    assert "exposed-communication" not in findings(busy)
    assert idle.time["communication"] > 3 * busy.time["communication"]
    assert "Collectives on dp" in findings(idle)["exposed-communication"].message
    assert whole.time.hidden_communication < 0.02 * whole.time["communication"]
    assert sum(idle.time.values()) == pytest.approx(idle.step_seconds)


def test_ddp_hides_all_but_its_last_bucket_and_holds_a_copy_of_the_gradients():
    def replicated(**options):
        with comm.fake_mesh(dp=8):
            wrap = lambda model: DistributedDataParallel(model, **options)  # noqa: E731
            return train(stack(8, 2048), 32768, wrap=wrap)

    bucketed, at_once = replicated(), replicated(bucket_cap_mb=10**5)
    assert bucketed.time.hidden_communication > 10 * bucketed.time["communication"]
    alone = collective(8, at_once.memory["parameters"]).time["communication"]
    assert at_once.time["communication"] == pytest.approx(alone, rel=0.15)
    assert bucketed.memory["communication"] == bucketed.memory["parameters"]


def test_tensor_parallelism_waits_for_its_collectives():
    with comm.fake_mesh(tp=8) as mesh:
        model = stack(4, 4096)
        parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})
        forecast = train(model, 16384, gpu=hardware.gpu("H100"))
    alone = collective(8, 16384 * 4096 * 2).time["communication"]
    assert forecast.time["communication"] == pytest.approx(8 * alone, rel=0.05)
    assert "at any batch size" in findings(forecast)["exposed-communication"].message
    assert "foreach=False" in repr(forecast)
    whole = train(stack(4, 4096), 16384)
    assert math.isclose(
        forecast.memory["parameters"] / whole.memory["parameters"], 1 / 8, rel_tol=0.01
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_experts_with_no_token_are_not_read(dtype):
    def seconds(experts):
        def product(x, weights):
            ends = torch.full((experts,), 2, dtype=torch.int32)
            assert torch._grouped_mm(x, weights.mT, ends).dtype is dtype

        return run(product, (2, 4096), (experts, 4096, 4096), dtype=dtype).gpu_seconds

    assert seconds(64) == pytest.approx(seconds(2), rel=0.01)


def test_a_table_costs_its_lookups_and_not_its_height():
    def forecast(rows):
        bag = torch.nn.EmbeddingBag(rows, 64, sparse=True, device="meta")
        with comm.fake_tensors(bag):
            ids = torch.randint(rows, (512, 8))
            return plan.forecast(lambda: bag(ids), bag)

    small, large = forecast(10**4), forecast(10**8)
    assert large.gpu_seconds == small.gpu_seconds
