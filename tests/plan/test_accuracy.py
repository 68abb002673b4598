import statistics
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import gpu_plan
from perfrecipes import hardware, plan
from perfrecipes._costs.timing.machine import constants
from perfrecipes.plan._accuracy import figures
from support.forecasts import run, stack, train
from tools.calibrate.observations import Design, Observation
from tools.calibrate.runs import vision
from tools.calibrate.runs.every import every_run

RUNS = {(each.source, each.name, each.gpu.name, each.gpus): each for each in every_run()}
PUBLISHED = {(row.source, row.run, row.gpu, row.gpus): row for row in figures().runs}


def errors(source, figure="seconds"):
    pairs = (getattr(row, figure) for row in PUBLISHED.values() if row.source == source)
    return [abs(pair.error) for pair in pairs if pair]


def test_every_run_that_was_set_aside_is_published_and_no_other():
    assert PUBLISHED.keys() == {key for key, each in RUNS.items() if not each.fitted}
    for key, row in PUBLISHED.items():
        recorded = row.seconds.recorded if row.seconds else 0
        assert recorded == pytest.approx(RUNS[key].seconds or 0, rel=1e-4)
    accuracy = plan.accuracy()
    drawn = sum(len(points.get_offsets()) for points in accuracy.plot().collections[1:])
    assert drawn == len(accuracy.steps.rows) > 300


def test_the_published_errors_keep_their_bounds():
    assert statistics.median(errors("timm")) <= 0.12
    assert statistics.median(errors("torchtitan")) <= 0.07
    assert max(errors("torchtitan", "reserved")) <= 0.08
    assert statistics.median(errors("timm, compiled")) <= 0.15
    assert statistics.median(errors("torchtitan, compiled")) <= 0.1
    assert max(errors("torchtitan, compiled", "reserved")) <= 0.1
    theirs = [
        abs(r.peer_seconds / r.seconds.recorded - 1) for r in figures().runs if r.peer_seconds
    ]
    assert statistics.median(errors("NeuSight")) <= statistics.median(theirs) + 0.005
    assert statistics.median(errors("fms-acceleration")) <= 0.1
    assert max(errors("fms-acceleration", "allocated")) <= 0.05
    assert not any(row.fits == (False, True) for row in PUBLISHED.values())


def check_again(key):
    each, row = RUNS[key], PUBLISHED[key]
    forecast = each.step.forecast(each.gpu)
    assert forecast.fits == row.fits[1] and not forecast.unpriced
    assert forecast.step_seconds == pytest.approx(row.seconds.forecast, rel=0.02), "make calibrate"
    for pair, nbytes in (
        (row.allocated, forecast.peak_allocated),
        (row.reserved, forecast.peak_reserved),
    ):
        assert not pair or nbytes / 2**30 == pytest.approx(pair.forecast, rel=0.02)
    assert forecast.notes[-1].startswith("Our error") and f"of {row.work} (" in forecast.notes[-1]


@pytest.mark.parametrize(
    "key",
    [
        ("NeuSight", "gpt2_large, 4×1024, inf", "L4", 1),
        pytest.param(("NeuSight", "gpt2_large, 1×1024, train", "H100", 1), marks=pytest.mark.slow),
        pytest.param(
            ("torchtitan", "Llama 8B, 2×8192, selective", "H100", 8), marks=pytest.mark.slow
        ),
        pytest.param(
            ("torchao, compiled", "Llama 8B, 1×8192, selective, tensorwise", "H100", 8),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ("fms-acceleration", "PowerLM-3b, lora, 4×4096", "A100", 1), marks=pytest.mark.slow
        ),
    ],
)
def test_the_published_forecasts_are_what_the_code_gives_now(key):
    check_again(key)


def vgg13(_):
    """As timm has it, so that the test needs no timm."""
    layers, inputs = [], 3
    for width in 64, 128, 256, 512, 512:
        for each in inputs, width:
            layers += [nn.Conv2d(each, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(True)]
        layers.append(nn.MaxPool2d(2))
        inputs = width
    layers += [nn.Conv2d(512, 4096, 7), nn.ReLU(True), nn.Conv2d(4096, 4096, 1), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4096, 1000))


@pytest.mark.parametrize(
    "key",
    [
        ("timm", "vgg13_bn, 1024×224², nchw, torch 2.9.1", "RTX 5090", 1),
        ("timm", "vgg13_bn, 512×224², nhwc, torch 2.4.0", "RTX 4090", 1),
        ("timm, training", "vgg13_bn, 256×224², nchw, torch 1.12", "RTX 3090", 1),
    ],
)
def test_so_are_those_of_a_convolutional_model(key, monkeypatch):
    monkeypatch.setattr(vision.Step, "build", vgg13)
    check_again(key)


def test_the_fit_prices_kernels_as_a_forecast_does():
    forecast = train(stack(), 4096, "RTX 4090")
    kernels = Counter(call.kernel for call in forecast._evidence.timeline.kernels)
    design = Design([Observation("", forecast.gpu, kernels, forecast.gpu_seconds)])
    assert design.ratios(constants(), {}) == pytest.approx([1])


def test_a_forecast_quotes_only_runs_like_it():
    def note(gpu, dtype=torch.float32, tokens=2**15):
        return train(stack(dtype=dtype), tokens, gpu).notes[-1]

    alike = [r for r in figures().runs if (r.work, r.gpu) == ("float32 training", "H100")]
    median = statistics.median(abs(row.seconds.error) for row in alike)
    assert note("H100").startswith(f"Our error on {len(alike)} published runs of float32 training")
    assert f"a median of {median:.0%}" in note("H100")
    assert "no published run of float32 training on the B300. On " in note("B300")
    assert "not known" in note("H100", torch.float64)
    assert "that waits for the host" in note("H100", torch.bfloat16, tokens=64)


def test_a_gpu_with_borrowed_constants_is_not_called_calibrated():
    forecasts = {gpu: run(torch.neg, 8, gpu=gpu) for gpu in ("H100", "RTX 4090", "B200", "H200")}
    assert [each.calibrated for each in forecasts.values()] == [True, True, False, False]
    assert "any whole run" in repr(forecasts["B200"]) and "from the H100" in repr(forecasts["H200"])


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["A100", "H100", "B200"])
def test_products_that_the_fit_never_saw(gpu):
    pytest.importorskip("pyarrow")
    from support.recordings import Folder
    from tools.calibrate import timings

    assert Folder() / f"timings/{gpu.lower()}_gemm.parquet"
    assert timings.fit_products(gpu)[0].compute_share == pytest.approx(
        constants().gpus[gpu].products.compute_share, rel=0.01
    )
    _, rows = timings.halves(gpu)
    misses, unlimited = [], hardware.gpu(gpu, power_watts=10_000)  # these were timed in bursts
    for index in np.random.default_rng(1).choice(len(rows["m"]), 40, replace=False):
        m, n, k = (int(rows[size][index]) for size in "mnk")
        forecast = run(F.linear, (m, k), (n, k), gpu=unlimited, steps=1)
        misses.append(abs(forecast.gpu_seconds * 1e3 / rows["latency"][index] - 1))
    assert statistics.median(misses) <= 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", gpu_plan.CASES)
def test_the_steps_of_the_gpu_check_fit_a_small_card(name):
    forecast = gpu_plan.forecast(gpu_plan.CASES[name], hardware.gpu("T4"))
    assert forecast.fits and not forecast.unpriced
