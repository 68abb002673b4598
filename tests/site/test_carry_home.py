"""What a reader takes away from a page works away from it."""

import ast
import itertools
import json
import re
import subprocess
import sys
import tomllib

import pytest

from _ext import downloads, search
from _ext.addresses import Addresses
from _ext.pages import ROOT, all_pages, in_reading_order, select_pages
from _ext.scripts import script_from
from support import programs
from support.recordings import RECORDINGS
from tools import variations
from tools.cells import notebook_from

each_page = pytest.mark.parametrize("page", all_pages(), ids=lambda page: page.name)


@each_page
def test_the_readers_block_runs_alone_prints_and_asserts_nothing(page, tmp_path):
    block = own_block(page.name)
    assert not any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(block)))
    (tmp_path / "mine.py").write_text(block)
    status, out, error = programs.run(tmp_path / "mine.py", tmp_path)
    assert status == 0 and out.strip(), error


def own_block(name):
    text = select_pages(name)[0].source.read_text()
    return text[text.index("# On your own model\n") : text.index("# Takeaways\n")]


TRACES = [name for name in RECORDINGS if name.endswith((".json", ".json.gz", ".sqlite"))]
SNAPSHOTS = [name for name in RECORDINGS if name.endswith(".pickle")]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *itertools.product(
            ["first_trace", "idle_gpu", "where_time_goes", "what_made_it_slower"], TRACES
        ),
        *itertools.product(["caching_allocator", "out_of_memory"], SNAPSHOTS),
    ],
)
def test_the_readers_block_takes_any_recording(name, file, data, capsys):
    topic = "memory" if file in SNAPSHOTS else "trace"
    made = r"= (trace\.capture|memory\.example)\(.*"
    code, count = re.subn(made, f"= {topic}.load(path)", own_block(name))
    exec(code, {"path": data / file})
    assert count and capsys.readouterr().out.strip()


@each_page
def test_a_page_declares_two_sizes_and_its_try_this(page):
    varied = variations.programs(page)
    assert "Try this" in varied
    assert len({ast.dump(ast.parse(code)) for code in varied.values()}) == 3


@each_page
def test_a_notebooks_links_lead_somewhere(page):
    cells = [cell.source for cell in notebook_from(page).cells if cell.cell_type == "markdown"]
    is_last = page == in_reading_order()[-1]
    assert cells[-1].startswith("**Where to go next:**" if is_last else "**Read next:** [")
    assert not re.search(r"<summary>[^\n]*`", "".join(cells))
    links = re.findall(r"\]\((?!http)([^)]+\.(?:ipynb|rst))\)", "".join(cells))
    assert [link for link in links if not (page.notebook.parent / link).exists()] == []

    def links_for_readers(site, zipped):
        notebook = json.loads(downloads.for_readers(page, Addresses(site, None), zipped))
        prose = "".join(
            "".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "markdown"
        )
        return set(re.findall(r"\]\(((?:https://s/|(?!http))[^)]+\.\w+)\)", prose))

    assert links_for_readers(None, False) == set()
    assert links_for_readers(None, True) <= {each.notebook.name for each in all_pages()}
    docnames = {each.docname for each in all_pages()} | {
        f"docs/{p.stem}" for p in ROOT.glob("docs/*.rst")
    }
    assert links_for_readers("https://s/", False) <= {f"https://s/{name}.html" for name in docnames}


def test_jupyterlab_can_reach_the_manual_that_the_notebooks_link_to():
    command = subprocess.check_output(
        ["make", "-n", "lab", "USE_PYTHON=python"], cwd=ROOT, text=True
    )
    assert (ROOT / "docs").is_relative_to((ROOT / re.search(r"_dir=(\S+)", command)[1]).resolve())


@each_page
def test_a_page_is_short(page):
    assert len(page.source.read_text().splitlines()) <= 250


def test_a_call_that_the_search_sends_to_a_page_is_on_it():
    for name, signs in tomllib.loads(search.SIGNS.read_text()).items():
        text = select_pages(name)[0].source.read_text()
        assert [c for c in signs.get("calls", []) if c.rpartition(".")[2] not in text] == []


def test_the_cards_are_in_reading_order():
    cards = re.findall(r":link: (\S+)", (ROOT / "index.rst").read_text())
    assert cards == [page.docname for page in in_reading_order()]


def test_a_script_shows_its_findings_and_plots(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    (tmp_path / "page.py").write_text(script_from(select_pages("idle_gpu")[0], ["wheel"]))
    out = subprocess.check_output([sys.executable, "page.py"], cwd=tmp_path, text=True)
    assert "launch-bound" in out and "Axes" not in out
    assert len(list(tmp_path.glob("plots_*/*.png"))) == 3


def test_an_edit_that_breaks_a_page_is_reported():
    code = variations.varied(select_pages("idle_gpu")[0].source.read_text(), "KERNELS = None")
    assert "TypeError" in variations.failure(code, {})
