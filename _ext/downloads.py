"""Sphinx extension: publish the executed notebooks, a zip of them, and the wheel they install."""

import json
import posixpath
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import nbformat
from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

from _ext.addresses import Addresses
from _ext.pages import ROOT, Page, in_reading_order
from _ext.run_record import digest
from _ext.scripts import script_from

ZIP, FOLDER = "notebooks.zip", "perfrecipes-notebooks"
_LINK = re.compile(r"\[([^]]+)\]\(([\w./]+)\.(ipynb|rst)\)")
_README = """# PyTorch Performance Recipes

Start JupyterLab in this folder. Each notebook's first cell installs the library from the wheel
beside it, and keeps your torch, which must be 2.11 or newer. Read them in this order:

"""
# A package to install, and the sign in a page that it is needed.
_EXTRAS = {
    "numba": r"^from perfrecipes import .*\bembedding\b",
    "transformers": r"^\s*(from|import) transformers\b",
    "peft": r"^\s*(from|import) peft\b",
    "bitsandbytes": r"\bBitsAndBytesConfig\b",
    "torchao": r"^\s*(from|import) torchao\b",
    "accelerate": r"\bfp8\.save\(",
    "compressed_tensors": r"\bfp8\.save\(",
    "triton": r"^\s*(from|import) triton\b|find_spec\(\"triton\"\)",
}


def wheel_name() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return f"{project['name']}-{project['version']}-py3-none-any.whl"


def notebook_path(page: Page) -> str:
    """Where a page's notebook is, under the site."""
    return f"notebooks/{page.docname}.ipynb"


def script_path(page: Page) -> str:
    return f"scripts/{page.name}.py"


def extras_of(page: Page) -> list[str]:
    source = page.source.read_text(encoding="utf-8")
    return [name for name, sign in _EXTRAS.items() if re.search(sign, source, re.M)]


def _relinked(markdown: str, page: Page, site: str | None, zipped: bool) -> str:
    """In the zip all the notebooks are in one folder. A lone one has only the site, if that."""

    def link(match: re.Match[str]) -> str:
        text, path, suffix = match.groups()
        folder = posixpath.dirname(page.docname)
        docname = posixpath.normpath(f"/{folder}/{path}")[1:]
        if site and (suffix == "rst" or not zipped):
            return f"[{text}]({site}{docname}.html)"
        if suffix == "rst":
            return f"{text} (in the site's manual)"
        name = f"{posixpath.basename(path)}.ipynb"
        return f"[{text}]({name})" if zipped else f"{text} (`{name}`, in the site's {ZIP})"

    return _LINK.sub(link, markdown)


def for_readers(page: Page, addresses: Addresses, zipped: bool = False) -> str:
    """The committed notebook, behind a cell that installs what it needs."""
    extras = extras_of(page)
    sources = addresses.install_sources(wheel_name())
    code = (ROOT / "_ext/setup_cell.py").read_text(encoding="utf-8")
    code += f"\n\nset_up({json.dumps(sources)}, {json.dumps(extras)})"
    folded = {"jupyter": {"source_hidden": True}}
    notebook = nbformat.read(page.notebook, 4)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _relinked(cell.source, page, addresses.site, zipped)
    notebook.cells.insert(
        0, nbformat.v4.new_code_cell(code, id="set-up", execution_count=0, metadata=folded)
    )
    if page.has_gpu_branch:
        notebook.metadata["accelerator"] = "GPU"  # Colab then offers one
    return str(nbformat.writes(notebook))


def built_wheel(cache: Path) -> Path:
    inputs = ["pyproject.toml", "README.md", "LICENSE", "src/perfrecipes"]
    folder = cache / "".join(digest(ROOT / name)[:8] for name in inputs)
    if not (folder / wheel_name()).exists():
        shutil.rmtree(cache, ignore_errors=True)
        with tempfile.TemporaryDirectory() as copy:  # setuptools leaves files where it builds
            for name in inputs:
                if (ROOT / name).is_dir():
                    shutil.copytree(ROOT / name, Path(copy, name))
                else:
                    shutil.copy(ROOT / name, copy)
            build = "import sys, setuptools.build_meta as b; b.build_wheel(sys.argv[1])"
            command = [sys.executable, "-c", build, str(folder)]
            result = subprocess.run(command, cwd=copy, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"The wheel did not build:\n{result.stderr}")
    return folder / wheel_name()


def publish(app: Sphinx, exception: Exception | None) -> None:
    pages, site = [page for page in in_reading_order() if page.notebook.exists()], Path(app.outdir)
    shutil.rmtree(site / "notebooks", ignore_errors=True)
    for page in in_reading_order():
        (site / "scripts").mkdir(parents=True, exist_ok=True)
        script = script_from(page, [f"./{wheel_name()}", *extras_of(page)])
        (site / script_path(page)).write_text(script, encoding="utf-8")
    if exception or not pages:
        return
    wheel = shutil.copy(built_wheel(Path(app.doctreedir, "wheel")), site)
    addresses = Addresses(*app.config.recipes_addresses)
    with zipfile.ZipFile(site / ZIP, "w", zipfile.ZIP_DEFLATED) as archive:
        # Flat, so that each notebook finds the wheel beside it.
        archive.write(wheel, f"{FOLDER}/{wheel_name()}")
        order = (f"{n}. [{page.title}]({page.notebook.name})\n" for n, page in enumerate(pages, 1))
        archive.writestr(f"{FOLDER}/README.md", _README + "".join(order))
        for page in pages:
            path = site / notebook_path(page)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(for_readers(page, addresses), encoding="utf-8")
            archive.writestr(f"{FOLDER}/{path.name}", for_readers(page, addresses, zipped=True))


def setup(app: Sphinx) -> ExtensionMetadata:
    found = Addresses.find()
    app.add_config_value("recipes_addresses", (found.site, found.repository), "env")
    app.connect("build-finished", publish)
    return {"parallel_read_safe": True}
