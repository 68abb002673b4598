import importlib.util
import subprocess
from pathlib import Path

import pytest
import torch

from _ext import addresses, downloads, setup_cell
from _ext.addresses import Addresses
from _ext.pages import select_pages


@pytest.fixture
def find(monkeypatch):
    def find(remote="", **variables):
        for name in ("RECIPES_REPOSITORY", "RECIPES_SITE_URL", "GITHUB_REPOSITORY"):
            monkeypatch.setenv(name, variables.get(name, ""))
        monkeypatch.setattr(addresses, "_remote", lambda: remote)
        return Addresses.find()

    return find


def test_addresses_come_from_configuration_then_github_then_the_remote(find):
    expected = Addresses("https://ada.github.io/recipes/", "Ada/recipes")
    for remote in ("git@github.com:Ada/recipes.git", "https://x:secret@github.com/Ada/recipes/"):
        assert find(remote) == expected
    assert find("git@github.com:old/name", GITHUB_REPOSITORY="Ada/recipes") == expected
    assert find(GITHUB_REPOSITORY="old/name", RECIPES_REPOSITORY="Ada/recipes") == expected
    assert find(RECIPES_SITE_URL="http://127.0.0.1:8").install_sources("w") == [
        "http://127.0.0.1:8/w"
    ]
    assert expected.colab("n.ipynb").endswith("/github/Ada/recipes/blob/gh-pages/n.ipynb")


def test_with_no_address_there_is_no_link(find):
    for remote in ("", "../main", "clones/main", "https://example.org/a/b.git"):
        assert find(remote) == Addresses(None, None)
    assert (find().colab("n.ipynb"), find().install_sources("w")) == (None, [])


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("timing", ""),
        ("size_the_cache", "numba"),
        ("model_audit", "transformers"),
        ("triton_kernel", "triton"),
    ],
)
def test_a_notebook_asks_for_its_own_extras(name, extras):
    text = downloads.for_readers(select_pages(name)[0], Addresses(None, None))
    assert f"set_up([], [{extras}])" in text.replace('\\"', "")


@pytest.fixture
def failing_pip(monkeypatch, tmp_path):
    calls = []

    def run(command, **options):
        *_, constraints, wanted = command
        calls.append((wanted, Path(constraints).read_text()))
        return subprocess.CompletedProcess(command, 1, "", "no such file")

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.chdir(tmp_path)
    return calls


def test_the_first_cell_installs_only_what_is_missing(failing_pip):
    setup_cell.set_up(["wheel"], ["numpy"])
    assert failing_pip == []
    with pytest.raises(RuntimeError, match=r"(?s)Could not install absent.*no such file"):
        setup_cell.set_up([], ["numpy", "absent"])


def test_the_first_cell_keeps_torch_and_stops_when_every_source_fails(failing_pip, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "perfrecipes" else find_spec(n)
    )
    Path("perfrecipes-1-py3-none-any (1).whl").touch()
    with pytest.raises(RuntimeError, match="put it beside this notebook"):
        setup_cell.set_up(["site", "git"], [])
    assert [Path(wanted).name for wanted, _ in failing_pip] == [
        "perfrecipes-1-py3-none-any.whl",
        "site",
        "git",
    ]
    assert all(f"torch=={torch.__version__.partition('+')[0]}" in kept for _, kept in failing_pip)


def test_the_first_cell_says_what_it_is_doing_and_that_there_is_no_pip(
    failing_pip, monkeypatch, capsys
):
    with pytest.raises(RuntimeError):
        setup_cell.set_up([], ["absent"])
    assert capsys.readouterr().out.startswith("Installing absent.")
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "pip" else find_spec(n))
    with pytest.raises(RuntimeError, match=r"(?s)has no pip.*install absent.*ensurepip"):
        setup_cell.set_up([], ["absent"])
    assert len(failing_pip) == 1
