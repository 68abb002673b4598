"""The front page and the README show real outputs, and figures that their sources have."""

import re
import shlex
import statistics
import textwrap

import pytest

from _ext.pages import ROOT
from perfrecipes.plan import _accuracy

README = (ROOT / "README.md").read_text()
CONSOLES = [
    *re.findall(r"```console\n(.*?)```", README, re.S),
    *re.findall(r"code-block:: console\n\n((?:   .*\n)+)", (ROOT / "index.rst").read_text()),
]


@pytest.mark.parametrize("name", ["forecast", "trace", "memory", "hang"])
def test_a_command_prints_what_both_show(name, cli, data, monkeypatch):
    sessions = [s for each in CONSOLES for s in textwrap.dedent(each).split("$ perfrecipes ")]
    shown = [each.splitlines() for each in sessions if each.startswith(f"{name} ")]
    assert len(shown) == 2 and shown[0][0] == shown[1][0]
    *arguments, file = shlex.split(shown[0][0])
    monkeypatch.chdir(ROOT / "docs/examples")
    if name == "trace":
        file = data / file
    elif name == "hang":
        file = min(data / f"hangs/lock_gil/_dump_{rank}" for rank in range(16)).parent
    status, out, _ = cli(*arguments, file)
    assert status == 0
    for _, *lines in shown:
        pattern = "".join("(.*\n)*" if x == "..." else re.escape(x) + "\n" for x in lines)
        assert re.match(pattern, out), out


def benchmark(row, section="Benchmarks"):
    text = (ROOT / "docs/benchmarks.rst").read_text().partition(f"{section}\n")[2]
    line = next(each for each in text.splitlines() if each.startswith(row))
    return re.split(" {2,}", line)[1:]


def worst(rows, figure=lambda row: row.seconds):
    return max(abs(figure(row).error) for row in rows if figure(row))


def test_the_headline_figures_are_those_of_their_sources():
    runs = [row for row in _accuracy.figures().runs if row.seconds or _accuracy.memory_of(row)]
    errors = [abs(row.seconds.error) for row in runs if row.seconds]
    vision = [row for row in runs if row.source.startswith("timm")]
    language = [r for r in runs if r not in vision and not r.work.startswith("float32")]
    amd = [row for row in language if "MI300X" in row.gpu]
    nvidia = [row for row in language if row not in amd]
    time = benchmark("``perfrecipes trace`` / ``json.load``")
    memory = benchmark("The same, peak memory  ", "Traces")
    expected = [
        f"{len(errors)} recorded runs",
        f"error in time of {statistics.median(errors):.0%}",
        f"at most {worst(nvidia):.0%}",
        f"memory within {worst(nvidia, _accuracy.memory_of) + 0.005:.0%}",  # rounded up
        f"{worst(amd):.0%} on an MI300X",
        f"{worst(vision):.0%} for vision",
        f"ranks in {benchmark('One 70B step on 512 ranks, time')[0]}",
        f"{time[0]} and {time[1]} times the time",
        f"{memory[0]} and {memory[1]} times the memory",
        f"holds {benchmark('RNN, bytes held')[0]} of",
    ]
    headline = " ".join(README.split("## Headline figures")[1].split("##")[0].split())
    assert [words for words in expected if words not in headline] == []
