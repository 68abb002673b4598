"""What changed between two traces, and the command's reports."""

import json
import time
from importlib import metadata

import matplotlib.pyplot as plt
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from perfrecipes import trace
from support.kineto import event, in_a_row, load

BF16 = "c10::BFloat16"


def run(folder, steps, *more, rows=64, **header):
    events = []
    for step in range(steps):
        product = "aten::mm", "gemm", 100, ((rows, 64), BF16), ((64, 64), BF16)
        events += in_a_row(product, *more, start=1000 * step)
        events += [event("user_annotation", f"ProfilerStep#{step}", 1000 * step, 1000)]
    return load(folder, events, **header)


def test_a_planted_change_comes_first_however_many_steps_were_recorded(tmp_path):
    cast = "aten::copy_", "direct_copy_kernel", 70
    found = trace.diff(run(tmp_path, 3), run(tmp_path, 5, cast, cast))
    assert {k.name: k.change_ns for k in found.kinds} == {
        "elementwise": 140_000,
        "idle": -140_000,
        "matmul": 0,
    }
    assert found.operators[0] == trace.Change("aten::copy_", 0, 140_000, 0, 2)
    assert found.kernels[0] == trace.Change("direct_copy_kernel", 0, 140_000, 0, 2)
    assert found.host_calls[0] == trace.Change("cudaLaunchKernel", 2000, 6000, 1, 3)
    assert found.differences == {} and "+140 µs" in repr(found)
    found.plot().figure.canvas.draw()
    plt.close("all")


def test_a_slow_host_call_shows_as_idle_time_and_by_name():
    slow = trace.simulate([50] * 4, 60, calls_us={"cudaGetDeviceProperties": 700}, steps=7)
    found = trace.diff(trace.simulate([50] * 4, 60, steps=7), slow)
    assert (found.kinds[0].name, found.host_calls[0].name) == ("idle", "cudaGetDeviceProperties")
    assert sum(kind.change_ns for kind in found.kinds) == pytest.approx(found.change_ns)
    assert found.change_ns == pytest.approx(700_000, rel=0.02)


def test_it_says_when_the_gpu_the_world_or_the_work_differs(tmp_path):
    def header(gpu, ranks):
        return {"deviceProperties": [{"name": gpu}], "distributedInfo": {"world_size": ranks}}

    found = trace.diff(
        run(tmp_path, 2, **header("T4", 2)), run(tmp_path, 2, rows=128, **header("L4", 8))
    )
    assert list(found.differences) == ["gpu", "world_size", "work"]
    assert "128×64" in found.differences["work"] and "T4, then L4" in repr(found)
    with pytest.raises(ValueError, match="the other has none"):
        trace.diff(run(tmp_path, 1), load(tmp_path, [event("cpu_op", "aten::mm", 0, 5)]))


def test_one_model_on_two_gpus_is_the_same_work(data):
    found = trace.diff(*(trace.load(data / f"{gpu}_qwen.json.gz") for gpu in ("h100", "mi300")))
    assert list(found.differences) == ["gpu"]
    assert [(k.name, k.change_ns > 0) for k in found.kinds[:2]] == [
        ("elementwise", False),
        ("matmul", True),
    ]


def test_two_files_are_called_eager_and_graph_only_when_they_are(data, cli):
    bert = data / "h100_bert_small.json.gz", data / "mi300_bert_small.json.gz"
    assert "eager" not in cli("trace", *bert)[1]
    report = json.loads(cli("trace", *bert, "--json")[1])
    assert "comparison" not in report and "gpu" in report["diff"]["differences"]
    pair = [data / "rtx5080_mlp_eager.json", data / "rtx5080_mlp_graph.json"]
    reports = [json.loads(cli("trace", *files, "--json")[1]) for files in (pair, pair[::-1])]
    assert reports[0]["comparison"] == reports[1]["comparison"]
    assert reports[0]["other"]["roofline"] == reports[1]["roofline"]
    assert reports[1]["unmodelled_share"] < 0.01


def test_the_commands_json_step_gpu_and_version(tmp_path, cli):
    run(tmp_path, 3)

    def report(*options):
        return json.loads(cli("trace", tmp_path / "trace.json", "--json", *options)[1])

    (row,) = report()["roofline"]
    expected = {
        "operator": "aten::mm",
        "shapes": [[64, 64], [64, 64]],
        "dtype": "bfloat16",
        "calls": 3,
    }
    expected |= {"flops": 6 * 64**3, "nbytes": 18 * 64**2, "gpu_ns": 300_000, "bound": None}
    assert {key: row[key] for key in expected} == expected
    assert sum(report()["breakdown"].values()) == 3_000_000
    assert report("--step", -1)["breakdown"]["matmul"] == 100_000
    assert report("--gpu", "A100")["roofline_gpu"].startswith("A100")
    assert report("--gpu", 0)["breakdown_device"] == "0"
    for options, message in [
        (("--step", 3), "no step 3"),
        (("--gpu", "Z9"), "no specification"),
        (("--gpu", 4), "no work on GPU 4"),
    ]:
        status, out, err = cli("trace", tmp_path / "trace.json", *options)
        assert (status, out) == (2, "") and message in err
    assert cli("--version")[:2] == (0, f"perfrecipes {metadata.version('perfrecipes')}\n")


def test_time_lost_in_python_is_named_by_its_function():
    def dawdle():
        time.sleep(0.02)

    x = torch.ones(8)
    before = trace.capture(lambda: x + x, with_stack=True)
    after = trace.capture(lambda: (dawdle(), x + x), with_stack=True)
    (found,) = [each for each in trace.diff(before, after).idle_lines if "dawdle" in each.name]
    assert found.before_ns == 0 and found.after_ns >= 20e6  # sleep never returns early


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_charged_to_the_module_that_is_recomputed(reentrant):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.nn.Tanh())
    x = torch.ones(4, 8, requires_grad=True)
    traced = trace.capture(
        lambda: checkpoint(model, x, use_reentrant=reentrant).sum().backward(), with_stack=True
    )
    assert list(traced.breakdown().by("module", kind="matmul")) == ["Sequential/Linear"]


def test_the_command_says_first_that_the_work_differs(cli, tmp_path):
    paths = [str(tmp_path / name) for name in ("before.json", "after.json")]
    run(tmp_path, 2).save(paths[0])
    run(tmp_path, 2, rows=128).save(paths[1])
    opening = cli("trace", *paths)[1].partition("\n\n")[0]
    assert "The work differs" in opening
