"""Sphinx extension: say under each page's title what it ran on, and offer its downloads."""

import re
from html import escape

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective, SphinxRole
from sphinx.util.typing import ExtensionMetadata

from _ext.addresses import Addresses
from _ext.downloads import ZIP, extras_of, notebook_path, script_path, wheel_name
from _ext.pages import Page, all_pages, closing_line
from _ext.run_record import SUFFIX, RunRecord

_GO_TO_THE_END = re.compile(r"^\.\. only:: html\n\n +\.\. note::\n.*?(?=^\S)", re.M | re.S)
_DOWNLOAD_FOOTER = re.compile(r"^\.\. _sphx_glr_download_.*", re.M | re.S)
_WORDS_A_MINUTE = 120  # of prose and code together
_TITLE_UNDERLINE = re.compile(r"(?<=\S\n)={4,}\n")


def page_named(docname: str) -> Page | None:
    return next((page for page in all_pages() if page.docname == docname), None)


class PageHeader(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        page = page_named(self.env.docname)
        assert page is not None
        # Sphinx reads the page again when one of these changes, or for as long as it is missing.
        self.env.note_dependency(page.generated(SUFFIX))
        self.env.note_dependency(page.notebook)

        if record := RunRecord.current(page):
            torch = record.environment["torch"]
            status = f"Ran on {record.device} with torch {torch} in {record.seconds:.1f} s"
        else:
            status = "Not run in this build, so it shows no output"
        header = nodes.container(classes=["page-header"])
        words = len(page.source.read_text(encoding="utf-8").split())
        status += f". About {max(round(words / _WORDS_A_MINUTE), 1)} minutes to read."
        status += f" Needs: {', '.join(['perfrecipes', *extras_of(page)])}."
        header += nodes.paragraph(text=status, classes=["page-run"])
        buttons = nodes.paragraph()
        for text, address in self.buttons(page).items():
            buttons += link(text, address, self.env.docname)
            buttons += nodes.Text(" ")
        buttons += link("Script", script_path(page), self.env.docname)
        header += buttons
        return [header]

    def buttons(self, page: Page) -> dict[str, str]:
        if not page.notebook.exists():
            return {}
        colab = Addresses(*self.config.recipes_addresses).colab(notebook_path(page))
        first = {"Open in Colab": colab} if colab else {"Use in Colab": "docs/setup.html#colab"}
        return first | {"Notebook": notebook_path(page)}


class SiteFile(SphinxRole):
    """``:site-file:`wheel``` or ``:site-file:`zip```: a link to what ``downloads`` publishes."""

    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        name = {"wheel": wheel_name(), "zip": ZIP}[self.text]
        return [link(name, name, self.env.docname)], []


def link(text: str, address: str, docname: str) -> nodes.Node:
    """To a full address, or a path under the site. A notebook is saved, not shown as JSON."""
    href = address if "://" in address else "../" * docname.count("/") + address
    save = (
        " download" * address.endswith((".ipynb", ".py", ".whl", ".zip")) * ("://" not in address)
    )
    html = f'<a class="reference" href="{escape(href)}"{save}>{escape(text)}</a>'
    return nodes.raw("", html, format="html")


def replace_gallery_chrome(app: Sphinx, docname: str, source: list[str]) -> None:
    """Swap sphinx-gallery's links, which lead to an unexecuted notebook, for the header."""
    if page := page_named(docname):
        text = _DOWNLOAD_FOOTER.sub("", _GO_TO_THE_END.sub("", source[0], count=1))
        text += f"\n\n.. rst-class:: read-next\n\n{closing_line(page)}\n"
        source[0] = _TITLE_UNDERLINE.sub("\\g<0>\n.. page-header::\n", text, count=1)


def setup(app: Sphinx) -> ExtensionMetadata:
    app.setup_extension("_ext.downloads")
    app.add_role("site-file", SiteFile())
    app.add_directive("page-header", PageHeader)
    app.connect("source-read", replace_gallery_chrome)
    return {"parallel_read_safe": True}
