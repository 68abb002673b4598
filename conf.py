"""Sphinx configuration. The pipeline behind it is in _ext/."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from _ext.pages import GALLERIES, TOPICS

project = "PyTorch Performance Recipes"
author = "The PyTorch Performance Recipes contributors"
copyright = f"2026, {author}"

extensions = [
    "sphinx.ext.autodoc",
    "sphinx_copybutton",
    "sphinx_design",
    "_ext.isolation",
    "_ext.header",
    "_ext.mathml",
    "_ext.search",
    "_ext.sections",
    "_ext.tables",
]
# The source folder is the repository, so name what belongs to the site.
include_patterns = ["index.rst", "docs/**", *(f"{gallery}/**" for gallery in GALLERIES.values())]
exclude_patterns = [".venv*", "_build", "**/GALLERY_HEADER.rst"]

sphinx_gallery_conf = {
    "examples_dirs": list(GALLERIES),
    "gallery_dirs": list(GALLERIES.values()),
    "filename_pattern": r"\.py$",
    "within_subsection_order": "_ext.pages.reading_order",
    "minigallery_sort_order": "_ext.pages.reading_order",
    "subsection_order": [f"recipes_source/{topic}" for topic in TOPICS] + ["*"],
    "backreferences_dir": "_build/backreferences",  # unused, but a minigallery warns without it
    "capture_repr": ("_repr_html_", "__repr__"),
    "ignore_repr_types": r"matplotlib\.",
    "remove_config_comments": True,
    "reset_modules": (),  # each page has a fresh process
    "download_all_examples": False,  # these archives would hold unexecuted notebooks
    "write_computation_times": False,  # that page loads scripts from other hosts
    "min_reported_time": sys.maxsize,  # the page header gives the time
    "show_signature": False,
    "thumbnail_size": (480, 300),
}

autodoc_member_order = "bysource"
autodoc_typehints = "signature"
python_maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"
copybutton_exclude = ".linenos, .gp, .go"
linkcheck_ignore = [r"\.\./"]  # files of the site itself, which the browser tests follow

html_theme = "pydata_sphinx_theme"
html_title = project
templates_path = ["_ext/templates"]
html_static_path = ["_static"]
html_css_files = ["site.css", "comm_viewer.css"]
html_js_files = [
    (script.name, {"defer": "defer"}) for script in sorted(Path("_static").glob("*.js"))
]
html_favicon = "_static/favicon.svg"
html_context = {"default_mode": "auto"}
html_show_sourcelink = False
html_copy_source = False
html_theme_options = {
    "navbar_align": "left",
    "secondary_sidebar_items": ["page-toc"],
    "show_nav_level": 2,
    "show_prev_next": False,  # it would follow the galleries, and not the reading order
    "footer_start": ["copyright"],
    "footer_end": [],
}
