"""The CommDebugMode viewer in Chromium, opened from file://, on real dumps."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from perfrecipes.comm._dump.reading import read_dump
from support import real_dump

STATIC = Path(__file__).resolve().parents[2] / "_static"
ASSETS = (
    f'<link rel="stylesheet" href="{STATIC.as_uri()}/comm_viewer.css">'
    f'<script src="{STATIC.as_uri()}/comm_viewer_dump.js"></script>'
    f'<script src="{STATIC.as_uri()}/comm_viewer.js"></script>'
)
BLOCK = ["up", "act", "down"]
MODULES = ["Global", "Model", "blocks.0", *BLOCK, "blocks.1", *BLOCK]


@pytest.fixture
def visit(page, tmp_path):
    """Open a page that holds the notebook HTML of each dump."""

    def visit(*texts, head=ASSETS):
        body = ""
        for text in texts:
            (tmp_path / "dump.json").write_text(text)
            body += read_dump(tmp_path / "dump.json")._repr_html_()
        path = tmp_path / "page.html"
        path.write_text(f'<!doctype html><meta charset="utf-8">{head}<body>{body}', "utf-8")
        page.goto(path.as_uri())

    return visit


def pick(page, name, content):
    buffer = content if isinstance(content, bytes) else content.encode()
    file = {"name": name, "mimeType": "application/json", "buffer": buffer}
    page.locator("input[type=file]").set_input_files(file)


def drag(page, selector, event, **files):
    transfer = page.evaluate_handle(
        """files => {
            const transfer = new DataTransfer();
            for (const name in files) transfer.items.add(new File([files[name]], name));
            return transfer;
        }""",
        files,
    )
    page.dispatch_event(selector, event, {"dataTransfer": transfer})


def modules(page):
    return page.locator(".cv-module .cv-name")


def row(page, name):
    return page.locator(".cv-row", has=page.get_by_text(name, exact=True)).first


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def elements(page):
    return page.evaluate("document.querySelectorAll('*').length")


@pytest.mark.parametrize("level", real_dump.NOISE_LEVELS)
def test_opens_on_the_pages_dump(page, visit, level):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    visit(real_dump.dump_text(level))
    expect(modules(page)).to_have_text(MODULES)
    for name, forward, backward in [
        ("Global", "forward 2 all_reduce", "backward 2 all_reduce"),
        ("up", "", "backward 1 all_reduce"),
        ("down", "forward 1 all_reduce", ""),
    ]:
        expect(row(page, name).locator(".cv-forward")).to_have_text(forward)
        expect(row(page, name).locator(".cv-backward")).to_have_text(backward)
    placements = ["weight Shard(1)", "bias Replicate()"] if level else []
    expect(row(page, "down").locator(".cv-tag")).to_have_text(placements)

    page.get_by_role("button", name="Expand").click()
    text = page.get_by_role("tree").text_content()
    assert ("[32, 64] Replicate() [64, 256] Shard(1) DeviceMesh(" in text) == (level >= 1)
    assert ("aten.relu.default" in text) == (level >= 2)
    assert ("aten.t.default" in text) == (level == 3)
    page.get_by_role("button", name="Collapse").click()
    expect(modules(page)).to_have_text(["Global", "Model"])
    assert all(url.startswith("file:") for url in requests)


def test_clicks_fold_and_unfold(page, visit):
    visit(real_dump.checkpointed_text())
    row(page, "up").click()
    row(page, "Recomputed operations").click()
    expect(page.locator(".cv-operation")).to_contain_text(["aten.addmm.default"])
    row(page, "blocks.0").click()
    expect(modules(page)).to_have_text(["Global", "Model", "blocks.0", "blocks.1", *BLOCK])
    row(page, "blocks.0").click()
    expect(page.locator(".cv-operation")).to_have_count(1)


def test_keyboard(page, visit):
    visit(real_dump.dump_text(0))
    page.get_by_role("button", name="Collapse").focus()
    for key, name, expanded in [
        ("Tab", "Global", "true"),
        ("ArrowUp", "Global", "true"),
        ("ArrowDown", "Model", "true"),
        ("ArrowRight", "blocks.0", "true"),
        ("ArrowLeft", "blocks.0", "false"),
        ("ArrowDown", "blocks.1", "true"),
        ("End", "down", None),
        ("ArrowRight", "down", None),
        ("ArrowLeft", "blocks.1", "true"),
        ("Enter", "blocks.1", "false"),
        ("Space", "blocks.1", "true"),
        ("Home", "Global", "true"),
        ("ArrowLeft", "Global", "false"),
        ("ArrowLeft", "Global", "false"),
        ("ArrowRight", "Global", "true"),
    ]:
        page.keyboard.press(key)
        focused = page.locator("[role=treeitem][tabindex='0']:focus")
        expect(focused.locator(".cv-name")).to_have_text(name)
        assert focused.get_attribute("aria-expanded") == expanded, key
    expect(page.locator("[role=treeitem][tabindex='0']")).to_have_count(1)


def test_filter(page, visit):
    visit(real_dump.dump_text(1))
    top = ["Global", "Model"]
    for text, names in [
        ("blocks.1.up", [*top, "blocks.1", "up"]),
        ("RELU", [*top, "blocks.0", "act", "blocks.1", "act"]),
        ("blocks.0 all_reduce", [*top, "blocks.0", "up", "down"]),
        ("bias replicate()", [*top, "blocks.0", "down", "blocks.1", "down"]),
        ("blocks.0 all-reduce", [*top, "blocks.0", "up", "down"]),
        ("blocks.0 AllReduce", [*top, "blocks.0", "up", "down"]),
        ("blocks.0.act blocks.1.up", [*top, "blocks.0", "act", "blocks.1", "up"]),
        ("blocks.1 backward all_reduce", [*top, "blocks.1", "up"]),
        ("all_reduce Forward", [*top, "blocks.0", "down", "blocks.1", "down"]),
        ("MLP", [*top, "blocks.0", "blocks.1"]),
    ]:
        search(page, text)
        expect(modules(page)).to_have_text(names)
    row(page, "blocks.0").click()
    expect(modules(page)).to_have_text([*top, "blocks.0", *BLOCK, "blocks.1"])

    page.get_by_role("searchbox").fill("addmm")
    expect(page.locator(".cv-operation mark")).to_have_text(["addmm"] * 4)
    expect(page.get_by_role("status")).to_have_text("Matches: 4 operations.")
    search(page, "[.*(")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    expect(page.get_by_role("tree")).to_be_hidden()
    search(page, "")
    expect(modules(page)).to_have_text(MODULES)


def test_picker_drop_and_the_way_back(page, visit):
    text = real_dump.dump_text()
    visit(text)
    back = page.get_by_role("button", name="Back to this page's dump")
    expect(back).to_be_hidden()
    search(page, "relu")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Open a dump").press("Enter")
    buffer = text.replace("Model", "Picked").encode()
    chooser.value.set_files({"name": "a.json", "mimeType": "application/json", "buffer": buffer})
    expect(modules(page)).to_have_text(["Global", "Picked", *MODULES[2:]])

    drag(page, ".cv-tree", "dragover", dropped="")
    expect(page.locator(".cv-dragging")).to_have_count(1)
    drag(page, ".cv-tree", "drop", dropped=text.replace("Model", "Dropped"))
    expect(modules(page).nth(1)).to_have_text("Dropped")
    expect(page.locator(".cv-dragging")).to_have_count(0)
    drag(page, ".cv-tree", "drop", one=text, two=text)
    expect(page.get_by_role("alert")).to_have_text("Drop one file at a time.")

    back.click()
    expect(modules(page)).to_have_text(MODULES)
    expect(back).to_be_hidden()
    expect(page.locator(".cv-error")).to_be_empty()


def test_a_bad_file_keeps_the_tree(page, visit):
    visit(real_dump.dump_text())
    for name, (content, cause) in real_dump.bad_files().items():
        pick(page, name, content)
        expect(page.get_by_role("alert")).to_contain_text(f"{name} is")
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(modules(page)).to_have_text(MODULES)


def test_standalone_page_reads_resaved_files(page):
    page.goto((STATIC / "comm_viewer.html").as_uri())
    expect(page.get_by_text("Drop a CommDebugMode dump here")).to_be_visible()
    drag(page, "h1", "drop", dropped=real_dump.dump_text())
    expect(modules(page)).to_have_text(MODULES)
    expect(page.get_by_role("button", name="Back")).to_be_hidden()
    for encoding in ["utf-8", "utf-16-le", "utf-16-be"]:
        for bom in ["", "\ufeff"]:
            name = f"Modèle {encoding} {len(bom)}"
            text = bom + real_dump.dump_text().replace("Model", name).replace("\n", "\r\n")
            pick(page, "dump.json", text.encode(encoding))
            expect(modules(page).nth(1)).to_have_text(name)


def test_names_stay_text(page, visit):
    name = "\"'><img src=x onerror=alert(1)>&amp;"
    text = json.dumps(real_dump.named(name))
    visit(text)
    expect(modules(page)).to_have_text([name])
    pick(page, "<img src=y>", text)
    expect(page.locator(".cv-source")).to_have_text("<img src=y>")
    search(page, "<img")
    expect(page.locator(".cv-operation .cv-name")).to_have_text(name)
    pick(page, "<img src=z>", "")
    expect(page.get_by_role("alert")).to_have_text("<img src=z> is empty.")
    expect(page.locator("img")).to_have_count(0)


def test_many_parameters_get_a_list_of_their_own(page, visit):
    placement = "(Replicate(), Shard(dim=0))"
    visit(json.dumps(real_dump.named("m") | {"parameters": [[c, placement] for c in "abcde"]}))
    row(page, "Parameters").click()
    expect(page.locator(".cv-parameter")).to_have_text(
        [f"{c} (Replicate(), Shard(0))" for c in "abcde"]
    )


@pytest.mark.parametrize("shape", ["modules", "operations"])
def test_a_5_mb_dump_keeps_the_dom_small(page, tmp_path, shape):
    root = real_dump.large_dump(shape)
    path = tmp_path / "large.json"
    path.write_text(json.dumps(root))
    assert path.stat().st_size > 5_000_000
    page.goto((STATIC / "comm_viewer.html").as_uri())
    page.locator("input[type=file]").set_input_files(path)
    expect(row(page, "blocks.0")).to_be_visible(timeout=30_000)
    assert elements(page) < 3_000
    page.get_by_role("button", name="Expand").click()
    assert elements(page) < 10_000
    search(page, "e")
    assert elements(page) < 10_000

    rows = page.locator(".cv-row")
    before = rows.count()
    page.locator(".cv-more").first.press("Enter")
    assert rows.count() == before + 100
    expect(page.locator(":focus")).to_have_attribute("aria-posinset", "101")

    # The filter reaches rows that were never drawn.
    blocks = root["children"][0]["children"]
    last = f"blocks.{len(blocks) - 1}" if shape == "modules" else "aten.needle.default"
    search(page, last)
    expect(row(page, last)).to_be_visible()


def test_light_and_dark(page, visit):
    visit(real_dump.dump_text())
    light, dark = "rgb(255, 255, 255)", "rgb(20, 24, 30)"
    for system, theme, colour in [
        ("light", None, light),
        ("dark", None, dark),
        ("dark", "light", light),
        ("light", "dark", dark),
    ]:
        page.emulate_media(color_scheme=system)
        if theme:
            page.evaluate("theme => document.documentElement.dataset.theme = theme", theme)
        expect(page.locator(".comm-dump")).to_have_css("background-color", colour)


def test_fits_a_phone(page, visit):
    page.set_viewport_size({"width": 375, "height": 700})
    visit(real_dump.dump_text().replace("all_reduce", "reduce_scatter_tensor_coalesced" * 2))
    page.get_by_role("button", name="Expand").click()
    for selector in ["html", ".comm-dump", ".cv-scroll"]:
        assert page.locator(selector).evaluate("node => node.scrollWidth <= node.clientWidth")


def test_viewers_are_independent_and_optional(page, visit):
    visit()
    assert page.inner_html("body") == ""
    visit(real_dump.dump_text(0), real_dump.dump_text(1))
    page.get_by_role("button", name="Collapse").first.click()
    expect(modules(page)).to_have_text(["Global", "Model", *MODULES])


def test_deferred_scripts_load_in_either_order(page, visit):
    names = ["comm_viewer.js", "comm_viewer_dump.js"]
    for order in [names, names[::-1]]:
        head = "".join(f'<script defer src="{STATIC.as_uri()}/{name}"></script>' for name in order)
        visit(real_dump.dump_text(), head=head)
        expect(modules(page)).to_have_text(MODULES)


def test_the_notebook_tree_needs_no_script(page, visit):
    visit(real_dump.dump_text(), head="")
    expect(page.get_by_text("weight: Shard(0), bias: Shard(0)").first).to_be_visible()
    operation = page.get_by_text("aten.addmm.default").first
    expect(operation).to_be_hidden()
    page.get_by_text("up", exact=True).first.click()
    page.get_by_text("Forward operations").first.click()
    expect(operation).to_be_visible()
