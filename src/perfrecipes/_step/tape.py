"""What a step asks of a GPU, in the order of asking. It holds no tensor."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perfrecipes._costs.tensors import Tensor
from perfrecipes._costs.timing.kernels import Kernel
from perfrecipes._report.units import starred
from perfrecipes._step.collective import Event, Phase

# A block that has been several of these counts as the first.
CAUSES = (
    "parameters",
    "optimizer state",
    "gradients",
    "activations",
    "communication",
    "inputs",
    "temporaries",
    "untouched",
)
MAIN_STREAM = 0
# The allocator's pools: its own, and that which all of Inductor's CUDA graphs share.
MAIN_POOL, COMPILER_POOL = 0, 1
# A tape's notes
COMPILED = (
    "Compiled code is forecast with Inductor's own kernels and buffers. Compiling itself is not "
    "timed."
)
COMPILED_NOTHING = "The step calls torch.compile's wrapper, but no graph of Inductor's runs."
GRAPH_BREAKS = (
    "The compiled code has graph breaks, and the forecast includes them. To find them, run "
    "trace.check_compile on a small model with real tensors."
)
GRAPHED = (
    "Compiled code is replayed as CUDA graphs. They keep a pool, and a copy of each input whose "
    "address changes, which is counted under inputs in the table of memory."
)
NOT_GRAPHED = (
    "Inductor uses no CUDA graph for code that changes an argument in place, as with a cache "
    "whose address is not marked static."
)
AUTOTUNED = "Autotuning is not modelled: products are priced as cuBLAS's, with nothing fused in."
ROUTED = "Each topk is taken to spread its choices evenly, as a balanced router does."
GENERATED = "generate is taken to run to its limit, with no end-of-sequence token."
ON_THE_HOST = (
    "The host's work on offloaded tensors is taken to move 20 GB/s. Yours may differ widely."
)
_HOST_BYTES_A_NS = 20


class Place(NamedTuple):
    """Where an entry comes from. Backward work has the module and line of its forward operator."""

    operator: str = ""
    phase: Phase = "forward"
    module: str | None = None
    source: str | None = None  # file:line
    function: str | None = None  # around that line, as the profiler spells it: "file(first): name"

    @property
    def layers(self) -> str:
        """Its module, with a star for each index, as in ``layers.*.mlp``."""
        return starred(self.module or "")


@dataclass(eq=False, slots=True)
class Block:
    """One request to the allocator."""

    nbytes: int
    stream: int
    place: Place
    tensor: Tensor | None  # the first that lay in it
    cause: str
    # In the forward pass: the modules that read it, and the last call that did.
    readers: set[str | None] = field(default_factory=set)
    last_read: "Call | None" = None
    pool: int = MAIN_POOL  # any other is private to CUDA graphs, and is never given back

    def count_as(self, cause: str) -> None:
        self.cause = min(self.cause, cause, key=CAUSES.index)


class Workspace(Block):
    """A convolution's. Where there is no room for it, cuDNN takes a kernel that needs none."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class Allocate:
    block: Block


@dataclass(slots=True, eq=False)
class Free:
    block: Block


@dataclass(slots=True, eq=False)
class Call:
    """An operator: the host works, and then queues its kernel. A view has none.

    With no operator in its place, the kernel is queued by the ``HostWork`` before it, as a graph's
    kernels are.
    """

    place: Place
    stream: int = MAIN_STREAM
    kernel: Kernel | None = None
    host_ns: float = 0
    gpu_ns: float = 0
    delay_ns: float = 0  # from its launch until an idle GPU starts it
    gap_ns: float = 0  # after the kernel before it, when it is queued already
    delays_main_stream: bool = False  # though it runs on another
    reads: Sequence[Block] = ()
    may_reuse: Block | None = None  # its first input, if nothing else holds that
    is_captured: bool = False  # a CUDA graph's launch has queued it


@dataclass(slots=True, eq=False)
class Collective:
    place: Place
    stream: int
    event: Event
    host_ns: float = 0
    gpu_ns: float = 0  # from when its last rank arrives
    is_captured: bool = False
    tag: str = ""  # a send meets the receives that have the same one, in order


@dataclass(slots=True, eq=False)
class HostWork:
    """A call of the runtime, or with no name, Python."""

    ns: float
    name: str = ""
    synchronizes: bool = False  # it first waits for all that the GPU has been given
    until: "Mark | None" = None  # or only for this


@dataclass(slots=True, eq=False)
class EmptyCache(HostWork):
    """The allocator gives back every segment that is wholly free."""

    ns: float = 0
    name: str = "cudaFree"
    synchronizes: bool = True


@dataclass(slots=True, eq=False)
class Mark:
    """A CUDA event: all that its stream was given before."""

    stream: int


@dataclass(slots=True, eq=False)
class Wait:
    stream: int
    mark: Mark


Entry = Allocate | Free | Call | Collective | HostWork | Mark | Wait
SYNCHRONIZE = HostWork(0, "cudaDeviceSynchronize", synchronizes=True)
# The host turns a call on a DTensor into calls on its shard. Its time is an assumption.
UNWRAP = HostWork(10_000)
# So are these. Dynamo checks its guards, and AOTAutograd unpacks the arguments.
ENTER_COMPILED = HostWork(60_000)
GRAPH_LAUNCH = HostWork(30_000, "cudaGraphLaunch")


def host_work(nbytes: int) -> HostWork:
    """An operator on tensors in the host's memory."""
    return HostWork(nbytes / _HOST_BYTES_A_NS)


@dataclass
class Tape:
    steps: list[list[Entry]] = field(default_factory=list)
    before: list[Entry] = field(default_factory=list)  # all that came before the first step
    after: list[Entry] = field(default_factory=list)  # all that followed the last step
    notes: set[str] = field(default_factory=set)
    rank: int = 0
    world_size: int = 1
    neighbours: set[int] = field(default_factory=set)  # the ranks of other stages of its pipeline
    # For each field of an ``Event``, the values that the recording covers, and what it did not see.
    covered: dict[str, set[Any]] = field(default_factory=dict)
    unseen: Counter[str] = field(default_factory=Counter)

    @property
    def entries(self) -> list[Entry]:
        return [entry for part in (self.before, *self.steps, self.after) for entry in part]
