import functools
import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from perfrecipes import comm, hardware, plan
from support.forecasts import findings, run, stack, train, training

pytestmark = pytest.mark.usefixtures("own_heap")

GIB = 2**30


def each_checkpointed(model):
    def forward(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    return forward


def under_autocast(dtype):
    def forward(model, x):
        with torch.autocast("cuda", getattr(torch, dtype)):
            return model(x)

    return lambda model: functools.partial(forward, model)


def test_checkpointing_is_advised_with_the_peak_and_the_time_that_it_then_has():
    gpu = hardware.gpu("H100", memory_gb=16)
    plain = train(stack(16), 2**17, gpu)
    cured = train(stack(16), 2**17, gpu, wrap=each_checkpointed)
    assert not plain.fits and cured.fits
    advice = findings(plain)["checkpointing"]
    assert plain.peak_allocated - advice.cost == pytest.approx(cured.peak_allocated, rel=0.05)
    assert "checkpointing" not in findings(cured) | findings(train(stack(16), 2**17))
    assert cured.time.by("phase")["recompute"] > 0 and cured.mfu < plain.mfu


def test_plain_layers_are_checkpointed_in_runs():
    def build():
        with torch.device("meta"):
            layers = [each for _ in range(32) for each in (nn.Linear(1024, 1024), nn.GELU())]
        return nn.Sequential(*layers).bfloat16()

    gpu = hardware.gpu("H100", memory_gb=8)
    assert "in groups of 8" in findings(train(build(), 2**17, gpu))["checkpointing"].message
    in_runs = lambda m: lambda x: checkpoint_sequential(m, 8, x, use_reentrant=False)  # noqa: E731
    assert train(build(), 2**17, gpu, wrap=in_runs).fits


def test_a_cure_that_would_not_do_is_not_advised():
    gpu = hardware.gpu("H100", memory_gb=4)
    assert set(findings(train(stack(8, 4096), 4096, gpu))) - {"optimizer-temporaries"} == {
        "model-state"
    }
    (advice,) = train(stack(2), 2**20, gpu).findings()
    assert advice.code == "activations"
    percent = int(re.search(r"(\d+)% of the step's tokens", advice.message)[1])
    assert train(stack(2), 2**20 * percent // 100, gpu).fits


def test_the_optimizers_temporaries_go_when_it_is_fused():
    model = stack(4, 4096)
    with comm.fake_tensors(model):
        x = torch.randn(8, 4096, dtype=torch.bfloat16)
        plain, fused = (
            plan.forecast(training(model, lambda: model(x).sum(), fused=fused), model)
            for fused in (None, True)
        )
    saved = plain.peak_allocated - fused.peak_allocated
    assert findings(plain)["optimizer-temporaries"].cost == pytest.approx(saved, rel=0.01)
    assert "optimizer-temporaries" not in findings(fused)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float32_logits(dtype):
    with torch.device("meta"):
        head = nn.Linear(256, 2**17, dtype=torch.bfloat16)
    with comm.fake_tensors(head):
        x, ids = torch.randn(8192, 256, dtype=torch.bfloat16), torch.randint(9, (8192,))
        forecast = plan.forecast(lambda: F.cross_entropy(head(x).to(dtype), ids).backward(), head)
    if dtype is torch.bfloat16:
        assert "float32-logits" not in findings(forecast)
    else:
        found = findings(forecast)["float32-logits"]
        assert found.cost == 3 * 8192 * 2**17 * 4
        assert "test_advice.py:" in found.source


def test_candidates_that_fit_rank_first_and_then_by_throughput():
    gpu = hardware.gpu("H100", memory_gb=16)
    sizes = {"tiny": 64, "too large": 2**20, "<b>good</b>": 2**16}
    forecasts = {name: train(stack(), n, gpu) for name, n in sizes.items()}
    table = plan.compare(forecasts)
    assert [row[0] for row in table.rows] == ["<b>good</b>", "tiny", "too large"]
    assert "<b>good" not in table._repr_html_()
    with pytest.raises(ValueError, match="give each forecast its tokens"):
        plan.compare(forecasts | {"other": train(stack(), 64, "A100")})

    def timed(gpu):
        return run(torch.mm, (4096, 4096), (4096, 4096), gpu=gpu, tokens=4096)

    a100, b200 = timed("A100"), timed("B200")
    assert a100.mfu > b200.mfu
    (first, _) = plan.compare({"a100": a100, "b200": b200}).to_dict()["rows"]
    assert (first["candidate"], first["tokens/s a GPU"]) == ("b200", 4096 / b200.step_seconds)


def test_the_faster_dtype_ranks_first_though_its_mfu_is_lower():
    wide, narrow = (train(stack(dtype=d), 4096, "T4") for d in (torch.float32, torch.float16))
    assert narrow.step_seconds < wide.step_seconds and narrow.mfu < wide.mfu
    first, second = plan.compare({"wide": wide, "narrow": narrow}).to_dict()["rows"]
    assert (first["candidate"], second["candidate"]) == ("narrow", "wide")
    products = 3 * 2 * 4096 * 4 * 2 * 4 * 1024**2  # without the biases
    assert first["TFLOP/s"] == pytest.approx(products / narrow.step_seconds / 1e12, rel=1e-3)


@pytest.mark.parametrize(
    ("gpu", "slow", "fast"),
    [("A100", "float32", "bfloat16"), ("T4", "float32", "float16"), ("T4", "bfloat16", "float16")],
)
def test_tensor_cores_are_advised_with_about_what_they_then_save(gpu, slow, fast):
    before = train(stack(dtype=getattr(torch, slow)), 8192, gpu)
    after = train(stack(dtype=getattr(torch, slow)), 8192, gpu, under_autocast(fast))
    found = findings(before)["no-tensor-cores"]
    assert f"in {slow}, which" in found.message and f"autocast in {fast}" in found.message
    assert found.cost / 1e6 == pytest.approx(before.step_seconds - after.step_seconds, rel=0.1)
    assert "no-tensor-cores" not in findings(after)


def test_tensor_cores_are_no_cure_for_a_gpu_that_waits_for_its_host():
    assert "no-tensor-cores" not in findings(train(stack(width=64, dtype=torch.float32), 8))


@pytest.mark.parametrize("tokens", [16, 64, 256, 1024])
def test_tensor_cores_are_advised_only_if_they_repay_the_casts_of_the_weights(tokens):
    before, after = (
        train(stack(2, 8192, torch.float32), tokens, "L4", wrap)
        for wrap in (lambda model: model, under_autocast("bfloat16"))
    )
    found = findings(before).get("no-tensor-cores")
    saved = 1 - after.step_seconds / before.step_seconds
    if found:
        assert found.cost / 1e6 / before.step_seconds == pytest.approx(saved, abs=0.05)
    else:
        assert saved < 0.15


def test_checkpointing_is_needless_only_where_the_step_fits_without_it():
    plain, again = train(stack(8), 2**15), train(stack(8), 2**15, wrap=each_checkpointed)
    found = findings(again)["needless-checkpointing"]
    assert found.cost / 1e6 == pytest.approx(again.step_seconds - plain.step_seconds, rel=0.1)
    assert "needless-checkpointing" not in findings(plain)
    small = hardware.gpu("H100", memory_gb=16)
    assert not train(stack(8), 2**18, small).fits
    needed = train(stack(8), 2**18, small, each_checkpointed)
    assert needed.fits and "needless-checkpointing" not in findings(needed)


def test_a_compiled_step_is_not_told_to_stop_checkpointing():
    def compiled(model):
        for layer in model:
            layer.compile()
        return each_checkpointed(model)

    forecast = train(stack(), 2**15, wrap=compiled)
    assert forecast.time.by("phase")["recompute"] > 0.1 * forecast.step_seconds
    assert "needless-checkpointing" not in findings(forecast)


def test_padding_is_advised_with_about_what_it_then_saves():
    def head(words):
        model = nn.Sequential(nn.Linear(768, words, device="meta", dtype=torch.bfloat16))
        with comm.fake_tensors(model):
            x = torch.randn(8192, 768, dtype=torch.bfloat16, requires_grad=True)
            return plan.forecast(lambda: model(x).sum().backward(), model)

    odd, padded = head(50_265), head(50_304)
    found = findings(odd)["unaligned-product"]
    assert found.cost / 1e6 == pytest.approx(odd.step_seconds - padded.step_seconds, rel=0.1)
    assert found.module == "0" and "unaligned-product" not in findings(padded)


def test_a_forecast_says_what_it_is():
    forecast = train(stack(), 64)
    assert forecast.calibrated and forecast.label.kind == "modelled"
    assert "no published run of 16-bit training that waits for the host" in repr(forecast)
    data = json.loads(json.dumps(forecast.to_dict(), allow_nan=False))
    assert data["memory"]["causes"] == dict(forecast.memory)
    assert data["findings"][0]["code"] == forecast.findings()[0].code
    assert forecast.plot().get_legend() and forecast.time.plot().patches
    for gpu in ("L40S", "MI300X", "H200", hardware.gpu("H100", bandwidth=2.4e12)):
        other = train(stack(), 64, gpu)
        assert not other.calibrated and "uncalibrated" in str(other.label)
    assert train(stack(), 64, hardware.gpu("H100", memory_gb=96)).calibrated


def test_unsynced_gradients_count_as_gradients_and_are_named():
    with comm.fake_mesh(dp=16) as mesh:
        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, False) for _ in range(16)))
        for unit in [*model, model]:
            fully_shard(
                unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float)
            )
        with comm.fake_tensors(model):

            def step():
                for is_last in False, True:
                    model.set_requires_gradient_sync(is_last)
                    model(torch.ones(8, 8192)).sum().backward()

            forecast = plan.forecast(step, model, hardware.gpu("H100", memory_gb=4))
    assert forecast.memory["gradients"] == pytest.approx(4 * 2**30, rel=0.07)
    assert forecast.findings()[0].code == "unsynced-gradients"


def test_a_step_that_no_cure_fits_is_told_what_it_would_fit_on():
    forecast = run(torch.neg_, 15 * 2**30, gpu="RTX 4090")
    assert "30.0 GiB of inputs" in findings(forecast)["too-large"].message
    named = re.search(r"would fit on the (.*?)\.", findings(forecast)["too-large"].message)[1]
    assert run(torch.neg_, 15 * 2**30, gpu=named).fits


def test_compressing_gradients_shortens_a_step_that_the_network_bounds():
    def seconds(hook):
        def wrap(model):
            wrapped = nn.parallel.DistributedDataParallel(model)
            if hook:
                wrapped.register_comm_hook(None, hook)
            return wrapped

        with comm.fake_mesh(dp=16):
            model = stack(6, 2048, torch.float32)
            return train(model, 2048, "A100", wrap, network_bandwidth=2e9).step_seconds

    assert seconds(fp16_compress_hook) < seconds(None)
