"""The built site, in a real browser."""

import json
import zipfile
from urllib.parse import quote, urldefrag

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from _ext import search
from _ext.pages import ROOT, all_pages
from tools.loopback import serving

SITE = ROOT / "_build/html"
RECIPES = {page.docname: page for page in all_pages()}
DOCNAMES = [
    "index",
    "beginner/index",
    "recipes/index",
    *(f"docs/{path.stem}" for path in sorted(ROOT.glob("docs/*.rst"))),
    *RECIPES,
]


@pytest.fixture(scope="module")
def site():
    if not (SITE / "index.html").exists():
        pytest.skip("needs the built site: run make html")
    with serving(SITE) as url:
        yield url


def overflowing(page, selector):
    script = "nodes => nodes.filter(n => n.scrollWidth > n.clientWidth + 1).map(n => n.innerText)"
    return [text[:200] for text in page.eval_on_selector_all(selector, script)]


def check_header(page, recipe):
    """It gives the run, the script and the executed notebook."""
    header = page.locator("h1 + .page-header")
    assert "with torch 2." in header.inner_text()

    def download(name):
        address = header.get_by_role("link", name=name).evaluate("a => a.href")
        return page.request.get(address).body()

    assert recipe.title in download("Script").decode()
    set_up, *cells = json.loads(download("Notebook"))["cells"]
    assert "def set_up" in "".join(set_up["source"])
    committed = json.loads(recipe.notebook.read_bytes())["cells"]
    assert all(a == b for a, b in zip(cells, committed, strict=True) if a["cell_type"] == "code")
    with zipfile.ZipFile(SITE / "notebooks.zip") as archive:
        zipped = json.loads(archive.read(f"perfrecipes-notebooks/{recipe.notebook.name}"))
        assert len(zipped["cells"]) == 1 + len(cells)
        assert recipe.title in archive.read("perfrecipes-notebooks/README.md").decode()
    assert page.locator("img.sphx-glr-single-img, img.sphx-glr-multi-img").count() > 0


@pytest.mark.parametrize("docname", DOCNAMES)
def test_page_is_whole_and_self_contained(site, page, docname):
    foreign = []

    def refuse(route):
        foreign.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(site), refuse)
    page.set_viewport_size({"width": 1366, "height": 900})
    assert page.goto(f"{site}{docname}.html").ok
    assert foreign == []
    assert page.evaluate("[...document.images].filter(i => !i.naturalWidth).map(i => i.src)") == []
    links = {urldefrag(link).url for link in page.evaluate("[...document.links].map(a => a.href)")}
    assert [a for a in links if a.startswith(site) and not (SITE / a[len(site) :]).exists()] == []
    assert overflowing(page, "html, div.highlight pre") == []
    if docname in RECIPES:
        check_header(page, RECIPES[docname])
    for width in 1280, 375, 320:
        page.set_viewport_size({"width": width, "height": 800})
        assert overflowing(page, "html, div.highlight pre") == [], width


@pytest.mark.parametrize(
    "docname",
    ["index", "search", "docs/api_fp8", "recipes/trace/idle_gpu", "recipes/comm/comm_debug_mode"],
)
def test_axe_finds_nothing_serious(site, page, docname):
    page.goto(f"{site}{docname}.html")
    found = Axe().run(page, options={"preload": False}).response["violations"]
    assert [
        (v["id"], v["nodes"][0]["html"]) for v in found if v["impact"] in ("serious", "critical")
    ] == []


def test_a_phone_is_told_what_scrolls_and_can_enlarge_a_plot(site, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{site}recipes/embedding/place_tables.html")
    expect(page.locator(".pr-table.scrolls").first).to_be_visible()
    expect(page.locator("pre .tabular.scrolls")).to_be_visible()
    plot = page.get_by_role("link", name="load factor that it needs against rows")
    assert plot.get_attribute("href").endswith(".png")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("CommDebugMode", "comm_debug_mode"),
        ("out of memory", "out_of_memory"),
        ("OOM", "will_it_fit"),
        ("CUDA out of memory", "out_of_memory"),
        ("low GPU utilization", "idle_gpu"),
        ("slow dataloader", "idle_gpu"),
        ("allreduce", "find_extra_collectives"),
        ("e4m3", "eight_bits"),
    ],
)
def test_search_leads_to_the_right_page_with_a_sentence(site, page, words, name):
    page.goto(f"{site}search.html?q={words}")
    result = page.locator(f"#search-results h2:has(a[href*={name}])")
    expect(result).to_be_visible()
    assert page.locator("#search-results h2").all_inner_texts().index(result.inner_text()) < 4
    assert words.split()[-1].lower() in result.locator("+ p").inner_text().lower().replace("-", "")


def first_result(site, page, query):
    page.goto(f"{site}search.html?q={quote(query)}")
    return page.locator("#search-results h2 a").first.get_attribute("href")


def test_search_finds_each_card_first(site, page):
    found = {
        name: first_result(site, page, card[0].lower()) for name, card in search.cards().items()
    }
    assert found == {docname: f"/{docname}.html" for docname in RECIPES}


@pytest.mark.parametrize(
    ("pasted", "name"),
    [
        ((ROOT / "docs/examples/oom.txt").read_text(), "out_of_memory"),
        (
            "[rank3]:[E ProcessGroupNCCL.cpp:616] [Rank 3] Watchdog caught collective operation "
            "timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE) ran for 600041 milliseconds",
            "hung_rank",
        ),
        ("CUDA error: operation not permitted when stream is capturing", "make_capturable"),
        ("RuntimeError: mat2 must be col_major, got stride (128, 1)", "scaled_mm"),
        ("torch._dynamo hit config.recompile_limit (8)", "why_not_compiled"),
        ("perfrecipes.trace.diff(a, b)", "what_made_it_slower"),
        ("training gets stuck at the end of an epoch", "hung_rank"),
        ("one gpu slower than the others", "slow_rank"),
        ("vram keeps going up", "growing_memory"),
        ("launch-bound", "idle_gpu"),
        ("check_capture", "make_capturable"),
        ("torch.func.stack_module_state", "deep_stack"),
    ],
    ids=lambda text: text[:20],
)
def test_search_finds_a_pasted_error_or_call_first(site, page, pasted, name):
    assert first_result(site, page, pasted).endswith(f"/{name}.html")


def test_the_entry_that_a_link_jumps_to_can_be_read_in_dark_mode(site, page):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{site}docs/api_fp8.html#perfrecipes.fp8.quantize")
    found = Axe().run(page, "dt:target", {"runOnly": ["color-contrast"], "preload": False}).response
    assert found["passes"] and not found["violations"]


def test_wrapped_code_hangs_and_is_copied_whole(site, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{site}recipes/comm/slow_rank.html")
    line = page.locator(".listing-line", has_text="model = DistributedDataParallel")
    lefts = line.evaluate(
        "line => [...line.children].map(token => token.getClientRects()[0].toJSON())"
    )
    wrapped = [box["x"] for box in lefts if box["y"] > lefts[0]["y"] + 5]
    assert wrapped and min(wrapped) > lefts[0]["x"] + 10
    selected = line.evaluate(
        "line => (getSelection().selectAllChildren(line.parentNode), getSelection().toString())"
    )
    assert selected.strip() in RECIPES["recipes/comm/slow_rank"].source.read_text()
    # Only a table scrolls, and not the sentences that are printed with it.
    assert all(
        "Rank 7 came last" not in text for text in page.locator(".tabular").all_inner_texts()
    )
    assert page.locator(".listing-line", has_text="Rank 7 came last").count() == 1


def test_the_copy_button_takes_a_command_without_its_output(site, page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(site)
    page.locator("div.highlight", has_text="perfrecipes hang").locator(".copybtn").click()
    assert page.evaluate("navigator.clipboard.readText()").strip() == "perfrecipes hang dumps/"


def test_the_front_page_leads_to_every_page(site, page):
    page.goto(site)
    links = page.eval_on_selector_all("article a", "links => links.map(a => a.href)")
    assert {f"{site}{each.docname}.html" for each in all_pages()} <= {
        urldefrag(a).url for a in links
    }


def test_the_viewer_opens_on_the_dump_of_this_build(site, page):
    page.goto(f"{site}recipes/comm/comm_debug_mode.html")
    tree = page.get_by_role("tree").inner_text()
    assert "down" in tree
    assert "all_reduce" in tree
