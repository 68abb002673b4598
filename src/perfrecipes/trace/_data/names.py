"""What the name of a call or a kernel says of it."""

import re
from collections import defaultdict
from collections.abc import Iterable

from perfrecipes._costs import collectives
from perfrecipes._report.table import Shortened

_GRAPH_LAUNCH = re.compile(r"(cuda|cu|hip)GraphLaunch")
_KERNEL_LAUNCH = re.compile(
    r"(cuda|cu|hip)\w*Launch\w*Kernel|(ur|pi)EnqueueKernelLaunch|zeCommandListAppendLaunchKernel"
)
_BLOCKING = re.compile(
    r"[Ss]ynchronize|^(cuda|cu|hip)Memcpy(?!.*Async)|^(ur|pi)(Events?Wait|QueueFinish)$"
)


def is_graph_launch(name: str) -> bool:
    return _GRAPH_LAUNCH.match(name) is not None


def is_launch(name: str) -> bool:
    return is_graph_launch(name) or _KERNEL_LAUNCH.match(name) is not None


def is_blocking(name: str) -> bool:
    return _BLOCKING.search(name) is not None


def is_collective_label(name: str) -> bool:
    return name.startswith(("nccl:", "gloo:", "xccl:"))


def labelled_kind(label: str) -> str | None:
    """The collective that a label such as ``nccl:all_to_all`` names."""
    name = label.partition(":")[2]
    return "barrier" if "barrier" in name else collectives.kind_of(name)


def short_name(kernel: str, width: int = 60) -> str:
    """A kernel's name without its return type, namespaces and arguments."""
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    if name != kernel or "::" in name:
        name = re.sub(r"\b(\w+::)+", "", name)
        name = name[: name.rfind(">(") + 1] if ">(" in name else name.partition("(")[0]
    return _cut(name, width)


def short_names(kernels: Iterable[str], width: int = 60) -> dict[str, str]:
    """Short names that differ. Kernels that would share one get the words that set them apart."""
    sharing = defaultdict(list)
    for kernel in dict.fromkeys(kernels):
        sharing[short_name(kernel, width)].append(kernel)
    names: dict[str, str] = {}
    for short, alike in sharing.items():
        words = [dict.fromkeys(re.findall(r"[^\W_]+(?:_[a-z]+)*", kernel)) for kernel in alike]
        common = set(words[0]).intersection(*words)
        for number, (kernel, own) in enumerate(zip(alike, words, strict=True), start=1):
            # The longer words say more: "MulFunctor" and not "128".
            telling = sorted((w for w in own if w not in common), key=lambda w: len(w) < 4)
            mark = _cut(" ".join(telling), width // 2)
            name = f"{_cut(short, width - len(mark) - 3)} [{mark}]" if mark else short
            names[kernel] = f"{name} #{number}" if name in names.values() else name
    return {kernel: Shortened.of(name, kernel) for kernel, name in names.items()}


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"
