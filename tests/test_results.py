import json
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

from perfrecipes import Finding, Findings, Label, Table, hardware, style

MARKUP = "<img src=x onerror=alert(1)> & $a$"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text.append(data)


def test_table_formats_and_aligns_numbers():
    rows = [["007", np.int64(1234567), 0.123456], ["b", None, 1234.6]]
    lines = repr(Table(["name", "n", "x"], rows, "Title", Label.modelled("a guess"))).splitlines()
    assert lines[0] == "Title"
    assert lines[3].split() == ["007", "1,234,567", "0.123"]
    assert lines[4].split() == ["b", "1,235"]
    assert len(lines[3]) == len(lines[4])
    assert lines[5] == "Modelled from a guess"


def test_names_stay_text():
    table = Table([MARKUP], [[MARKUP]], MARKUP, Label.measured(MARKUP))
    findings = Findings([Finding(MARKUP, MARKUP, 1, MARKUP, MARKUP)])
    for result in (table, findings):
        parsed = Parsed(result._repr_html_())
        assert "img" not in parsed.tags
        assert "".join(parsed.text).count(MARKUP) == 4


def test_a_quoted_line_is_set_as_code_and_keeps_its_own_backticks():
    parsed = Parsed(Finding("a", f"`print('` {MARKUP}')` waits.")._repr_html_())
    assert "code" in parsed.tags
    assert f"print('` {MARKUP}')" in parsed.text


def test_names_cannot_drive_a_terminal():
    assert "\x1b" not in repr(Table(["a"], [["\x1b[2J"]])) + str(Finding("a", "\x1b[2J"))


def test_to_dict_keeps_exact_values():
    table = Table(["x"], [[0.123456]], label=Label.recorded("Ada", "an H100"))
    assert json.loads(json.dumps(table.to_dict())) == {
        "title": "",
        "label": {"kind": "recorded", "detail": "by Ada on an H100"},
        "rows": [{"x": 0.123456}],
    }


def test_empty_results_are_shown():
    assert "name" in repr(Table(["name"], []))
    assert "<table>" in Table(["name"], [])._repr_html_()
    assert repr(Findings()) == "No findings."


def test_finding_gives_cost_and_place():
    finding = Finding("extra", "Remove it.", 8192, "bytes", "model.py:7")
    assert repr(finding) == "extra: 8,192 bytes, at model.py:7\n  Remove it."
    assert str(finding) == "extra: 8,192 bytes, at model.py:7\n  Remove it."


def test_bad_tables_and_labels_are_refused():
    with pytest.raises(ValueError, match="row 1 has 1 cells for 2 columns"):
        Table(["a", "b"], [[1, 2], [3]])
    with pytest.raises(ValueError, match="must differ"):
        Table(["a", "a"], [])
    with pytest.raises(ValueError, match="not 'guessed'"):
        Label("guessed", "")


def test_a_required_gpu_is_not_replaced_by_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("PERFRECIPES_REQUIRE_GPU", raising=False)
    assert hardware.pick_device() == torch.device("cpu")
    monkeypatch.setenv("PERFRECIPES_REQUIRE_GPU", "1")
    with pytest.raises(RuntimeError, match="sees no GPU"):
        hardware.pick_device()


def test_hardware_is_described():
    machine = hardware.detect()
    assert machine.torch == torch.__version__
    assert hardware.describe("cpu").startswith(f"{machine.cpu} (CPU, {machine.cores} core")
    assert json.loads(json.dumps(machine.to_dict())) == machine.to_dict()


def test_stamp_draws_a_label_that_is_not_valid_mathtext():
    figure, ax = plt.subplots()
    style.stamp(ax, Label.measured(r"$\nosuch$"))
    figure.canvas.draw()
    assert [text.get_text() for text in ax.texts] == [r"Measured on $\nosuch$"]
    plt.close(figure)


def test_importing_loads_no_torch_and_changes_no_style():
    code = """
import sys, perfrecipes, perfrecipes.hardware
assert not {"torch", "matplotlib"} & set(sys.modules)
import matplotlib
import perfrecipes.style
assert not matplotlib.rcParams["axes.grid"]
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
