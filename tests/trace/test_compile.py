"""``check_compile`` names what torch's own logs name, once for each cause."""

import itertools
import re

import pytest
import torch
from torch import nn

from perfrecipes import trace
from support import programs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_heap")]


def codes(findings):
    return [each.code for each in findings]


def test_a_clean_model_gets_none_and_is_left_as_it_was_even_if_it_is_warm():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    compiled, optimizer = (
        torch.compile(model, backend="eager"),
        torch.optim.Adam(model.parameters()),
    )

    def step():
        compiled(torch.randn(2, 4)).square().sum().backward()
        optimizer.step()

    step()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    assert not trace.check_compile(step)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert optimizer.state[model[0].weight]["step"] == 1


BREAKS = {
    "torch.where": lambda x: x if x.sum() > 0 else -x,
    "Keep it a tensor": lambda x: x * x.max().item(),
    "masked_fill": lambda x: x[x > 0],
    "print it outside": lambda x: print(x) or x + 1,
}


@pytest.mark.parametrize("rewrite", BREAKS)
def test_a_break_in_each_layer_is_one_finding_at_its_line(rewrite):
    inner = BREAKS[rewrite]
    outer = torch.compile(lambda x: inner(inner(x.sin()).cos()))
    (found,) = (f for f in trace.check_compile(lambda: outer(torch.ones(3))) if f.cost is None)
    assert found.code == "graph-break" and rewrite in found.message
    assert found.source.endswith(f"test_compile.py:{inner.__code__.co_firstlineno}")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (lambda i: (torch.ones(2 + i), "a", [1]), "x changed its size in dimension 0 from 2 to 3"),
        (
            lambda i: (torch.ones(2).double() if i else torch.ones(2), "a", [1]),
            "float32 to float64",
        ),
        (lambda i: (torch.ones(2), "ab"[i % 2], [1]), "name changed from 'a' to 'b'"),
        (lambda i: (torch.ones(2), "a", [1] * min(i + 2, 3)), "items no longer has a length of 2"),
    ],
    ids=["size", "dtype", "string", "length"],
)
def test_a_recompile_says_what_changed_and_how(arguments, said):
    compiled = torch.compile(lambda x, name, items: x * (name == "a") + sum(items))
    calls = itertools.count()
    (found,) = trace.check_compile(lambda: compiled(*arguments(next(calls))))
    assert (found.code, found.cost) == ("recompile", 1) and said in found.message


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x / self.calls


def test_a_counter_is_followed_to_the_limit():
    compiled = torch.compile(model := Counting())
    limit, recompile = trace.check_compile(lambda: compiled(torch.ones(2)))
    assert limit.code == "recompile-limit" and "self.calls changed from 0 to 1" in recompile.message
    assert model.calls == 0


def test_only_an_argument_that_is_written_keeps_a_graph_from_cuda_graphs():
    norm, x = nn.BatchNorm1d(2), torch.ones(2, 2).add_(1)
    for function, mode, expected in [
        (lambda x: norm(x), "reduce-overhead", []),
        (lambda x: x.add_(1), "default", []),
        (lambda x: x.add_(1), "reduce-overhead", ["skips-cuda-graphs"]),
    ]:
        compiled = torch.compile(function, mode=mode)
        assert codes(trace.check_compile(lambda: compiled(x))) == expected  # noqa: B023


def test_a_step_with_nothing_compiled_is_refused():
    with pytest.raises(ValueError, match="ran no compiled code"):
        trace.check_compile(lambda: torch.ones(2))


SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
LOGGED = """
import itertools, torch, transformers
config = transformers.AutoConfig.for_model({kind!r}, **{sizes})
compiled = torch.compile(transformers.AutoModel.from_config(config), backend="eager")
lengths = itertools.count(8)
step = lambda: compiled(torch.ones(2, min(next(lengths), 9), dtype=torch.long))[0].sum().backward()
"""
WEEKLY = ["llama", "qwen2", "mistral", "gemma2", "phi", "gpt2", "bert", "gpt_neox"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "opt",
            {"word_embed_proj_dim": 32, "ffn_dim": 32, "layerdrop": 1e-9, "num_hidden_layers": 1},
        ),
        *(pytest.param(kind, {}, marks=pytest.mark.exhaustive) for kind in WEEKLY),
        pytest.param("mixtral", {"experts_implementation": "eager"}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_hugging_face_model_has_the_causes_that_torch_logs(kind, options, tmp_path):
    code, names = LOGGED.format(kind=kind, sizes=SIZES | options), {}
    exec(code, names)
    found = trace.check_compile(names["step"])
    logs = "torch._logging.set_logs(graph_breaks=True, recompiles=True)\n[step() for _ in range(4)]"
    (tmp_path / "logged.py").write_text(code + logs)
    logged = programs.run(tmp_path / "logged.py", tmp_path).error
    assert sum(f.cost for f in found if f.code == "recompile") == logged.count(
        "Recompiling function"
    )
    assert codes(found).count("graph-break") == len(
        set(re.findall(r"in user code at (\S+)", logged))
    )
    assert "Recompiling" in logged


@pytest.mark.parametrize(("names", "late"), [("abcd", 3), ("aaaa", 0)])
def test_a_trace_that_compiles_after_its_first_step_gets_a_finding(names, late, tmp_path):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, name: x * ord(name), backend="eager")
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=4, repeat=1)
    with torch.profiler.profile(schedule=schedule) as profiler:
        profiler.step()
        for name in names:
            compiled(torch.ones(3), name)
            profiler.step()
    profiler.export_chrome_trace(str(tmp_path / "t.json"))
    found = [f for f in trace.load(tmp_path / "t.json").findings() if f.code == "recompile"]
    assert [f"compiles {late} times" in each.message for each in found] == [True] * bool(late)
