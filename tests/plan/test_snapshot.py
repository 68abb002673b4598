"""A forecast as a memory snapshot, with faults planted in real steps."""

import inspect
import pickle

import pytest
import torch
from torch.cuda import _memory_viz

from perfrecipes import comm, hardware, memory, plan
from support.forecasts import findings, stack, train, training
from support.snapshots import GIB, MIB, codes

pytestmark = pytest.mark.usefixtures("own_heap")


def test_it_has_the_forecasts_figures_and_torchs_viewer_reads_it(tmp_path):
    forecast = train(stack(), 4096, steps=4)
    found = forecast.snapshot()
    assert found.peak_reserved == forecast.peak_reserved == found.replay().peak_reserved
    assert 0 <= forecast.peak_allocated - found.peak_requested < 100 * 512
    for cause, nbytes in found.by("cause").items():
        assert nbytes == pytest.approx(forecast.memory[cause], abs=2**15)
    assert found.fits and codes(found) == [] and found.capacity == forecast.usable_bytes

    found.save(path := tmp_path / "forecast.pickle")
    assert memory.load(path).to_dict() == found.to_dict()
    assert found.label.kind == "modelled"
    data = pickle.loads(path.read_bytes())
    assert f"total_reserved: {_memory_viz.Bytes(found.peak_reserved)}" in _memory_viz.segsum(data)
    assert "cudaMalloc" in _memory_viz.trace(data) and "<html>" in _memory_viz.trace_plot(data)
    assert "forecasts.py" in _memory_viz.memory(data, format_flamegraph=str)


def test_a_step_that_does_not_fit_is_full_and_names_a_card():
    forecast = train(stack(), 2**20, "A100 40GB")
    found = forecast.snapshot()
    assert not found.fits and found.peak_reserved == forecast.peak_reserved
    (finding,) = found.findings()
    card = finding.message.partition("the same allocations fit on the ")[2][:-1]
    assert finding.code == "full" and found.replay(gpu=card).fits
    assert found.replay().peak_requested == found.peak_requested


def test_a_list_of_losses_holds_their_graphs():
    model, losses = stack(2), []
    with comm.fake_tensors(model):
        x = torch.randn(1024, 1024, dtype=torch.bfloat16)
        forecast = plan.forecast(lambda: losses.append(model(x).sum()), model, steps=4)
    (finding,) = forecast.snapshot().findings()
    # Each layer saves its norm's output and the ReLU's, and the second also its input.
    assert finding.cost == pytest.approx((2 * (2 + 8) + 2) * MIB, rel=0.001)
    line = inspect.getsourcelines(model[0].forward)[1] + 1
    assert finding.source.endswith(f"forecasts.py:{line}")
    assert findings(forecast)["growing"] == finding


@pytest.mark.parametrize("memory_gb", [80, 6])
def test_growing_lengths_fragment_the_cache(memory_gb):
    model, lengths = stack(), iter(range(2**15, 2**16, 2**12))
    with comm.fake_tensors(model):
        step = training(model, lambda: model(torch.ones(next(lengths), 1024).bfloat16()).sum())
        forecast = plan.forecast(step, model, hardware.gpu("H100", memory_gb=memory_gb), steps=8)
    found = forecast.snapshot()
    assert codes(found) == ["fragmented"]
    assert findings(forecast)["fragmentation"].message.startswith(found.findings()[0].message)
    cured = found.replay(expandable_segments=True)
    assert (
        cured.fits and codes(cured) == [] and cured.peak_reserved < found.peak_requested + GIB / 2
    )
