import functools
import inspect

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from perfrecipes import trace
from support.lint_snippets import ASSIGNMENTS, SAFE, UNSAFE, expected_outcome, lint, outcome

pytestmark = pytest.mark.usefixtures("own_heap")


@pytest.fixture(autouse=True)
def distributions_validate(monkeypatch):
    """torch's default, which the first torch.compile in a process turns off for good."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("snippet", UNSAFE)
def test_an_unsafe_line_is_named_once(snippet, mode):
    with mode():
        found = lint(snippet)
    assert [(f.code, f.source) for f in found] == [(UNSAFE[snippet], "snippet.py:2")]


@pytest.mark.parametrize("snippet", ASSIGNMENTS)
def test_assigning_a_number_is_named_if_this_torch_copies_it_from_the_host(snippet):
    with torch.profiler.profile() as profiler:
        exec(snippet, {"x": torch.ones(4, 4), "ids": torch.arange(2)})
    # torch 2.16 fills instead, which a graph can capture.
    copies = any(event.name in ("aten::copy_", "aten::index_put_") for event in profiler.events())
    assert [finding.code for finding in lint(snippet)] == ["host-copy"] * copies


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("snippet", SAFE)
def test_a_safe_line_passes(snippet, mode):
    with mode():
        assert not lint(snippet)


CAPTURED = [*SAFE, *(snippet for snippet, code in UNSAFE.items() if code.startswith("frozen-"))]
# make_fx refuses any read, even one that only a CPU makes or one of a tensor on the host.
READ_BY_A_CPU = ("F.one_hot", "x.quantile", "x * torch.tensor(2.0).item")
CAPTURED = [snippet for snippet in CAPTURED if not snippet.startswith(READ_BY_A_CPU)]


@pytest.mark.parametrize("snippet", CAPTURED)
def test_a_recording_of_the_operators_replays_as_labelled(snippet):
    """make_fx freezes what a CUDA graph does. Only a GPU can say which captures fail."""
    found, error = outcome(snippet, "cpu", lambda step: make_fx(step)())
    assert found == expected_outcome(snippet, UNSAFE.get(snippet)), error


@pytest.mark.parametrize(
    ("snippet", "rewrite"),
    [
        ("x[mask]", "torch.where"),
        ("F.one_hot(ids)", "num_classes"),
        ("ids.repeat_interleave(ids)", "output_size"),
        ("torch.linalg.inv(torch.eye(2))", "_ex"),
        ("x.masked_fill(mask, x.min())", "torch.where"),
        ("x.histc(4)", "min and max"),
        ("torch.linalg.eigh(square)", "no variant of the routine"),
        ("torch.distributions.Normal(x, x.exp())", "validate_args=False"),
    ],
)
def test_the_rewrite_fits_the_line(snippet, rewrite):
    (finding,) = lint(snippet)
    assert rewrite in finding.message


def training(optimizer_class, model=None, **settings):
    model = model or nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(4), nn.Dropout())
    optimizer, x = optimizer_class(model.parameters(), **settings), torch.randn(2, 4, 8)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step, optimizer


def codes(step):
    return [finding.code for finding in trace.check_capture(step)]


def test_whole_training_steps_pass():
    assert codes(training(torch.optim.SGD, momentum=0.9)[0]) == []
    assert codes(training(torch.optim.AdamW, fused=True, capturable=True)[0]) == []
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert codes(training(torch.optim.SGD, layer)[0]) == []


def test_adam_is_judged_by_its_settings():
    (finding,) = trace.check_capture(training(torch.optim.Adam)[0])
    assert finding.code == "optimizer"
    assert finding.message.startswith("`optimizer.step()`")


def test_a_closure_is_not_excused_with_its_optimizer():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    assert codes(lambda: optimizer.step(lambda: weight.sum().item())) == ["host-read"]


def test_a_scheduled_learning_rate_would_freeze():
    step, optimizer = training(torch.optim.SGD)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    (finding,) = trace.check_capture(lambda: (step(), schedule.step()))
    assert finding.code == "frozen-value" and "learning rate" in finding.message


@pytest.mark.parametrize(("cache", "expected"), [(True, ["autocast-cache"]), (False, [])])
def test_autocast(cache, expected):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(4)
    assert codes(torch.autocast("cpu", cache_enabled=cache)(lambda: model(x))) == expected


def test_a_mask_is_not_blamed_again_in_the_backward_pass():
    weight = torch.ones(2, requires_grad=True)

    def step():
        loss = weight[weight > 0].sum()
        loss.backward()

    assert codes(step) == ["dynamic-shape"]


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda w: w.prod(), "host-read"),
        (lambda w: w.prod(0), "host-read"),
        (lambda w: w.cumprod(0), "host-read"),
        (lambda w: w.trace(), "host-read"),
        (lambda w: torch.zeros(2, 2).masked_scatter(w > 0, w), "dynamic-shape"),
    ],
)
def test_a_wait_in_a_gradient_is_blamed_on_the_forward_line(forward, expected):
    weight = torch.ones(2, 2, requires_grad=True)
    assert codes(lambda: forward(weight)) == []
    (finding,) = trace.check_capture(lambda: forward(weight * 2).sum().backward())
    assert finding.code == expected
    assert finding.source.endswith(f"test_lint.py:{forward.__code__.co_firstlineno}")


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_judged_as_the_forward_pass_is(reentrant):
    weight, ids = torch.ones(4, requires_grad=True), torch.arange(4)

    def checked(block):
        return codes(lambda: checkpoint(block, weight, use_reentrant=reentrant).sum().backward())

    assert checked(lambda w: (nn.functional.one_hot(ids, 4) * w).sin()) == []
    assert checked(lambda w: w[w > 0].sin()) == ["dynamic-shape"]


def test_packing_by_a_tensor_of_lengths_is_one_finding():
    lstm, x, lengths = nn.LSTM(2, 2), torch.ones(3, 2, 2), torch.tensor([3, 2])

    def step():
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths)
        return nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])

    assert codes(step) == ["dynamic-shape"]


def test_a_host_number_that_takes_in_a_result_is_on_the_device():
    x = torch.ones(2)
    assert codes(lambda: torch.tensor(0.0).add_(x.sum()).item()) == ["host-read"]


def test_a_custom_operator_is_opened_only_if_a_gpu_runs_the_same_body():
    def body(x: torch.Tensor) -> torch.Tensor:
        return x * x.tolist()[0]

    define, x = functools.partial(torch.library.custom_op, mutates_args=()), torch.ones(2)
    portable = define("lint::portable", body)
    (finding,) = trace.check_capture(lambda: portable(x))
    assert finding.message.startswith("`return x * x.tolist()[0]`")
    cpu_only = define("lint::cpu_only", body, device_types="cpu")
    assert codes(lambda: cpu_only(x)) == []
    tagged = define("lint::tagged", body, device_types="cpu", tags=[torch.Tag.cudagraph_unsafe])
    assert codes(lambda: tagged(x)) == ["host-read"]


def test_a_gradient_hook_is_seen():
    weight = torch.ones(2, requires_grad=True)
    weight.register_hook(lambda grad: grad / grad.norm().item())
    weight.register_hook(lambda grad: grad / grad.tolist()[0])
    assert codes(lambda: weight.sum().backward()) == ["host-read", "host-read"]


def test_a_line_in_a_compiled_module_is_named():
    class Model(nn.Module):
        def forward(self, x):
            return x[x > 0]

    line = inspect.currentframe().f_lineno - 2
    model, x = torch.compile(Model(), backend="eager"), torch.randn(4)
    (finding,) = trace.check_capture(lambda: model(x))
    assert finding.source.endswith(f"test_lint.py:{line}")
    assert finding.message.startswith("`return x[x > 0]`")


def test_sparse_tensors_are_no_obstacle():
    sparse, x = torch.eye(4).to_sparse(), torch.ones(4, 4)
    assert codes(lambda: sparse @ x) == []


def test_an_error_in_the_step_leaves_nothing_installed():
    calls = iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        trace.check_capture(lambda: 1 / next(calls))
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_a_result_is_not_a_step():
    with pytest.raises(TypeError, match="function of no arguments, not Tensor"):
        trace.check_capture(torch.ones(1))


def test_a_draw_on_the_host_is_frozen_and_waits_for_nothing():
    x = torch.ones(4)
    found = trace.check_capture(lambda: x if torch.rand([]) < 0 else x + 1)
    assert [finding.code for finding in found] == ["frozen-value"]
    found = trace.check_capture(lambda: x if torch.rand([], device=x.device) < 0 else x + 1)
    assert [finding.code for finding in found] == ["host-read"]
