"""Each guard that failed, in plain words."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from perfrecipes._instrument.lines import Line, is_machinery
from perfrecipes._report.findings import Finding
from perfrecipes.trace._compile import codes
from perfrecipes.trace._compile.dynamo import Recompile

_TENSOR = re.compile(
    r"tensor '(.*)' (size|stride|dtype|rank|requires_grad|dispatch key set|device)\b.*mismatch"
    r"(?: at index (\d+))?\. expected (.*?)(?:, actual (.*))?$"
)
_ONE_KIND = "Keep it the same in every call, or accept one graph for each case."
_SIZE = (
    "Pad it to one size or a few, or call torch._dynamo.mark_dynamic on it before the first call. "
    "With dynamic=False, each new size is compiled."
)
_NUMBER = "Keep it in a tensor and update that in place, or use it only outside the compiled code."


class _Change(NamedTuple):
    subject: str
    how: str
    remedy: str
    spreads: bool = False  # to every function that the tensor is passed on to


def findings(recompiles: list[Recompile]) -> Iterator[Finding]:
    """One for each thing that changes."""
    first: dict[object, tuple[Line, _Change, Recompile]] = {}
    counts: dict[object, int] = {}
    keys_by_change: dict[str, object] = {}
    for each in recompiles:
        change = _explain(each)
        key: object = (each.function.filename, each.function.function, change.subject)
        if change.spreads:
            key = keys_by_change.setdefault(change.how, key)
        first.setdefault(key, (_line(each), change, each))
        counts[key] = counts.get(key, 0) + 1
    for key, (line, change, each) in first.items():
        is_torchs = is_machinery(line.filename)  # as the wrapper around one of its own modules is
        what = "The module" if is_torchs else each.function.function
        yield codes.RECOMPILE(
            f"{what} was compiled again, since {change.subject} {change.how}. {change.remedy}",
            counts[key],
            source=None if is_torchs else line.source,
        )


def _line(recompile: Recompile) -> Line:
    """That which uses the value, if the guard names it. Otherwise the function's."""
    found = re.search(r"# (\S+):(\d+) in \S+", recompile.guard)
    is_same_file = found and recompile.function.filename.endswith(found[1])
    if found and is_same_file:
        return Line(recompile.function.filename, int(found[2]))
    return recompile.function


def _explain(recompile: Recompile) -> _Change:
    guard = re.split(r"\s+# ", recompile.guard)[0].strip()
    if found := _TENSOR.match(guard):
        name, what, index, before, after = found.groups()
        how = f"from {_dtype(before)} to {_dtype(after)}" if after else f"from {before}"
        where = f" in dimension {index}" if index else ""
        remedy = {"size": _SIZE, "stride": "Call .contiguous() on it first."}.get(what, _ONE_KIND)
        return _Change(_name(name), f"changed its {what}{where} {how}", remedy, spreads=True)
    if found := re.search(r"(\S+)\.size\(\)\[(\d+)\]", guard):
        how = f"took a size in dimension {found[2]} that the graph does not allow ({guard})"
        return _Change(_name(found[1]), how, "Pad it to one size or a few.", spreads=True)
    if found := re.match(r"GLOBAL_STATE changed: (.*)", guard):
        return _Change(
            "torch's own setting", f"{found[1].strip()} changed", _ONE_KIND, spreads=True
        )
    if found := re.match(r"len\((.*)\) == (\d+)", guard):
        remedy = "Give it a fixed length, or keep it out of the compiled code."
        return _Change(_name(found[1]), f"no longer has a length of {found[2]}", remedy)
    if found := re.match(r"___check_(obj|type)_id\(([^,]*),", guard):
        if found[1] == "type":
            return _Change(_name(found[2]), "has another type", _ONE_KIND)
        return _Change(_name(found[2]), "is another object", "Create it once, outside the step.")
    if found := re.match(r"(\S+) (?:==|is) (.*)", guard):
        how = (
            f"changed from {found[2]} to {recompile.now}"
            if recompile.now
            else f"is no longer {found[2]}"
        )
        is_number = re.fullmatch(r"[-\d.e]+", found[2])
        return _Change(_name(found[1]), how, _NUMBER if is_number else _ONE_KIND)
    return _Change("this no longer holds:", guard or "(Dynamo names no guard)", _ONE_KIND)


def _name(source: str) -> str:
    """As the reader spells it."""
    if source.startswith("___stack"):
        return "a result of the previous graph"
    if place := re.fullmatch(r"args\[(\d+)\]", source):
        return f"argument {int(place[1]) + 1}"
    name = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", name)


def _dtype(text: str) -> str:
    names = {"Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Double": "float64"}
    return names.get(text, text)
