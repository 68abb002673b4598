"""Sphinx extension: the site's search.

Pagefind indexes the prose, so that its snippets are sentences. It needs every word of a query, and
so finds nothing for a pasted error. ``signs.json`` says which page deals with an error, a symptom
or a call, and the search page lists that one first.
"""

import ast
import json
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

from _ext.pages import ROOT, Page, in_reading_order

SIGNS = ROOT / "_ext/search_signs.toml"
_NOT_PROSE = (
    "pre, math, .headerlink, .page-header, .read-next, .output_subarea, .sphx-glr-thumbnails, "
    ".toctree-wrapper, .sig-param, .sig-paren, .sig-return, .bd-search-container, .sd-card"
)
_CARD = re.compile(r"grid-item-card:: (.+)\n +:link: (\S+)\n.+\n\n +(.+)")


def cards() -> dict[str, tuple[str, str]]:
    """The symptom and the sentence that the front page has for each page."""
    found = _CARD.findall((ROOT / "index.rst").read_text(encoding="utf-8").replace("``", ""))
    return {docname: (symptom, sentence) for symptom, docname, sentence in found}


def calls_in(page: Page) -> Counter[str]:
    nodes = ast.walk(ast.parse(page.source.read_text(encoding="utf-8")))
    names = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
    # A short plain name, such as step, is the page's own and also an ordinary word.
    return Counter(n for n in names if re.fullmatch(r"[\w.]+", n) and re.search(r"[._A-Z]", n))


def signs() -> list[dict[str, Any]]:
    declared, on_cards, found = tomllib.loads(SIGNS.read_text(encoding="utf-8")), cards(), []
    for page in in_reading_order():
        if page.docname in on_cards:
            own, (symptom, sentence) = declared.get(page.name, {}), on_cards[page.docname]
            found.append(
                {
                    "url": f"{page.docname}.html",
                    "title": page.title,
                    "symptom": symptom,
                    "sentence": sentence,
                    "words": own.get("words", ""),
                    "phrases": own.get("phrases", []),
                    "calls": calls_in(page),
                    "declared": own.get("calls", []),
                }
            )
    return found


def index(app: Sphinx, exception: Exception | None) -> None:
    if exception or app.builder.format != "html":
        return
    Path(app.outdir, "signs.json").write_text(json.dumps(signs()), encoding="utf-8")
    shutil.rmtree(Path(app.outdir, "pagefind"), ignore_errors=True)
    command = [sys.executable, "-m", "pagefind", "--silent", "--site", str(app.outdir)]
    command += ["--glob", "{index.html,beginner/*.html,recipes/**/*.html,docs/*.html}"]
    command += ["--root-selector", "article", "--exclude-selectors", _NOT_PROSE]
    subprocess.run([*command, "--force-language", "en"], check=True)


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("build-finished", index)
    return {"parallel_read_safe": True}
