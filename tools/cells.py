"""Turn a page into the cells of its notebook."""

import itertools
import posixpath
import re
import textwrap
from collections import defaultdict

from nbformat import NotebookNode, v4
from sphinx_gallery.notebook import rst2md
from sphinx_gallery.py_source_parser import remove_config_comments, split_code_and_text_blocks

from _ext.pages import Page, closing_line

VARIES_TAG = "nbval-ignore-output"
RECORDED_TAG = "reads-a-recording"
_TAGS = {
    "# sphinx_gallery_output_varies = True": VARIES_TAG,
    "# sphinx_gallery_output_recorded = True": RECORDED_TAG,
}
_DROPDOWN = re.compile(r"^\.\. dropdown:: (.*)\n((?:\n|   .*\n)*)", re.M)
_LITERAL, _AS_CODE = re.compile(r"``(.+?)``"), r"<code>\1</code>"  # a summary takes no Markdown
_SITE_LINK = re.compile(r":doc:`([^`<]+?)\s*<([^`>]+)>`")


def notebook_from(page: Page) -> NotebookNode:
    """The page as a notebook that has not been executed."""
    _, blocks = split_code_and_text_blocks(page.source)[:2]
    levels = itertools.count(1)
    heading_levels: dict[tuple[str | None, str], int] = defaultdict(lambda: next(levels))
    cells = []
    for kind, content, _ in blocks:
        if kind == "text":
            cells.append(v4.new_markdown_cell(markdown_from(content, page, heading_levels)))
        elif code := remove_config_comments(content).strip():
            tags = [_TAGS[line] for line in content.splitlines() if line in _TAGS]
            cells.append(v4.new_code_cell(code, metadata={"tags": tags} if tags else {}))
    cells.append(v4.new_markdown_cell(markdown_from(closing_line(page), page, heading_levels)))
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"  # random ids would change the file on every run
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata_ = {"kernelspec": kernel, "language_info": {"name": "python"}}
    notebook: NotebookNode = v4.new_notebook(cells=cells, metadata=metadata_)
    return notebook


def _link(page: Page, text: str, target: str) -> str:
    """From the page's notebook to another, or to the manual's source."""
    folder = posixpath.dirname(page.docname)
    docname = posixpath.normpath(posixpath.join("/", folder, target))
    path = f"{docname}.rst" if docname.startswith("/docs/") else f"/notebooks{docname}.ipynb"
    return f"[{' '.join(text.split())}]({posixpath.relpath(path, f'/notebooks/{folder}')})"


def markdown_from(rst: str, page: Page, heading_levels: dict[tuple[str | None, str], int]) -> str:
    text = _DROPDOWN.sub(
        lambda match: (
            f"<details><summary>{_LITERAL.sub(_AS_CODE, match[1])}</summary>\n\n"
            f"{textwrap.dedent(match[2]).strip()}\n\n</details>\n\n"
        ),
        rst + "\n",
    )
    text = _SITE_LINK.sub(lambda match: _link(page, match[1], match[2]), text)
    markdown: str = rst2md(text, {"notebook_images": False}, "", heading_levels)
    return re.sub(r"(?<!`)``([^`]+)``(?!`)", r"`\1`", markdown).strip()
