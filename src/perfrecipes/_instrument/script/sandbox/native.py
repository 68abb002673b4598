"""Redirect the libraries that open files in C++ or Rust, where Python does not see it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from perfrecipes._instrument.patching import Patch
from perfrecipes._instrument.script.sandbox.importing import when_imported
from perfrecipes._instrument.script.sandbox.overlay import Overlay

# By module: a function, the place and the name of its path, and whether it writes.
_FUNCTIONS: dict[str, list[tuple[str, int, str, bool | None]]] = {
    "torch": [("save", 1, "f", True)],
    "torch.jit": [("save", 1, "f", True), ("load", 0, "f", False)],
    "torch.jit._script": [("RecursiveScriptModule.save", 1, "f", True)],
    "torch.profiler.profiler": [("_KinetoProfile.export_chrome_trace", 1, "path", True)],
    "safetensors": [("serialize_file", 1, "filename", True)],
    "safetensors.torch": [
        ("serialize_file", 1, "filename", True),
        ("load_file", 0, "filename", False),
    ],
    "pyarrow": [("memory_map", 0, "path", None), ("OSFile", 0, "path", None)],
    "pyarrow.csv": [("write_csv", 1, "output_file", True)],
    "pyarrow.parquet.core": [("ParquetWriter.__init__", 1, "where", True)],
    "pyarrow.parquet": [("read_table", 0, "source", False)],
    "sqlite3": [("connect", 0, "database", True)],
    "h5py._hl.files": [("File.__init__", 1, "name", None)],  # its mode tells
    "cv2": [("imwrite", 0, "filename", True), ("imread", 0, "filename", False)],
}
# These return a path in a cache, which a tokenizer then opens in Rust or C++.
_HUB = {
    "huggingface_hub.file_download": ("hf_hub_download", "try_to_load_from_cache"),
    "huggingface_hub._snapshot_download": ("snapshot_download",),
}
_REPLACES = ("save", "serialize_file", "imwrite", "export_chrome_trace")


def redirect(overlay: Overlay) -> None:
    for name, functions in _FUNCTIONS.items():
        when_imported(name, functools.partial(_patches, overlay, functions))

    def where_it_lies(download: Callable[..., str]) -> Callable[..., str]:
        return functools.wraps(download)(lambda *a, **k: overlay.to_read(download(*a, **k)))

    for name in _HUB:
        when_imported(name, lambda hub: [(hub, each, where_it_lies) for each in _HUB[hub.__name__]])


def _patches(overlay: Overlay, functions: list[Any], module: Any) -> Iterator[Patch]:
    for dotted, *how in functions:
        *owners, name = dotted.split(".")
        owner = functools.reduce(lambda each, part: getattr(each, part, None), owners, module)
        if hasattr(owner, name):
            yield owner, name, functools.partial(_redirected, overlay, name, *how)


def _redirected(
    overlay: Overlay, name: str, place: int, keyword: str, writes: bool | None, original: Any
) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        path = args[place] if len(args) > place else kwargs.get(keyword)
        mode = args[place + 1] if len(args) > place + 1 else kwargs.get("mode", "r")
        if path != ":memory:" and (mode not in ("r", "rb") if writes is None else writes):
            path = overlay.to_write(path, keep=name not in _REPLACES)
        else:
            path = overlay.to_read(path)
        if len(args) > place:
            return original(*args[:place], path, *args[place + 1 :], **kwargs)
        return original(*args, **kwargs | {keyword: path})

    if isinstance(original, type):
        return type(
            name, (original,), {"__new__": lambda cls, *args, **kwargs: call(*args, **kwargs)}
        )
    return call
