import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from _ext.pages import ROOT

# Two imports would be most of each build. The pipeline asks torch only about the machine, and
# nbformat never uses the grammar of URLs that jsonschema compiles if it finds rfc3987_syntax.
TORCH = """
from types import SimpleNamespace

__version__ = "2.0.0"
version = SimpleNamespace(cuda=None, hip=None)
cuda = SimpleNamespace(device_count=lambda: 0, is_initialized=lambda: False)
"""


class Project:
    """The real Makefile, pipeline and library, around pages that a test writes."""

    def __init__(self, root, real_torch=False):
        self.root = root
        for folder in ("_ext", "tools", "_static", "src"):
            ignore = shutil.ignore_patterns("__pycache__", "*.egg-info")
            shutil.copytree(ROOT / folder, root / folder, ignore=ignore)
        for file in ("conf.py", "Makefile", "pyproject.toml"):
            shutil.copy(ROOT / file, root)
        self.write("src/rfc3987_syntax.py", "raise ImportError\n")
        if not real_torch:
            self.write("src/torch.py", TORCH)
        self.write("index.rst", "Site\n====\n\n.. toctree::\n\n  beginner/index\n  recipes/index\n")
        for gallery in ("beginner_source", "recipes_source"):
            self.write(f"{gallery}/GALLERY_HEADER.rst", "Gallery\n=======\n")
        for name in ("api", "commands", "writing"):  # the last page ends with links to these
            self.write(f"docs/{name}.rst", ":orphan:\n\nManual\n======\n")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def page(self, name, code):
        docstring = '"""\nA page\n======\n\nIts introduction.\n"""\n'
        self.write(f"beginner_source/{name}.py", docstring + textwrap.dedent(code) + "\n")

    def make(self, *arguments, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "PYTEST"))}
        return subprocess.run(
            ["make", f"USE_PYTHON={sys.executable}", *arguments],
            cwd=self.root,
            env=inherited | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def html(self, name):
        return (self.root / f"_build/html/beginner/{name}.html").read_text()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def project_with_torch(tmp_path):
    return Project(tmp_path, real_torch=True)
