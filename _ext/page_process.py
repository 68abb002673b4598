"""The process in which sphinx-gallery executes one page: ``python -m _ext.page_process JOB``."""

import gc
import pickle
import sys
from pathlib import Path
from typing import Any

from sphinx_gallery import gen_rst, scrapers

from _ext import quiet  # noqa: F401
from _ext.run_record import library_in_use
from perfrecipes import hardware


def device_used() -> str:
    torch = sys.modules.get("torch")
    used_gpu = torch and torch.cuda.is_initialized() and torch.cuda.max_memory_reserved() > 0
    return hardware.describe("cuda" if used_gpu else "cpu")


def alt_text(figure: Any, titles: Any = scrapers._matplotlib_fig_titles) -> str:
    """The titles, which state what a plot shows, and then what is along its axes."""
    labels = ([ax.get_ylabel(), ax.get_xlabel()] for ax in figure.axes)
    axes = dict.fromkeys(" against ".join(filter(None, pair)) for pair in labels if any(pair))
    drawn = f"A plot of {'; '.join(axes)}" if axes else "A diagram"
    return " ".join(". ".join(filter(None, [titles(figure).strip(), drawn])).split())


def main(job: Path) -> None:
    name, target_dir, scratch, gallery_conf = pickle.loads(job.read_bytes())
    allowed = {name}

    def note_new_folder(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            allowed.add(Path(arguments[0]).name)

    scrapers._matplotlib_fig_titles = alt_text
    sys.addaudithook(note_new_folder)
    result = gen_rst.generate_file_rst(name, target_dir, scratch, gallery_conf)
    # In a reader's folder, any other name may be one of theirs.
    fixed_names = sorted({path.name for path in scratch.iterdir()} - allowed)
    # Written last: a page that exits early, even with status 0, leaves no result.
    outcome = result, device_used(), library_in_use(), fixed_names
    job.with_suffix(".result").write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    main(Path(sys.argv[1]))
    gc.freeze()  # or the interpreter walks them all once more as it exits
