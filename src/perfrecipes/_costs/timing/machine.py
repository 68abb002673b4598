"""All that decides a forecast's figures besides the step: a GPU, its constants and its network."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import msgspec

from perfrecipes._costs import gpus
from perfrecipes._costs.gpus import Gpu
from perfrecipes._report.label import Label

CONSTANTS = Path(__file__).with_name("constants.json")  # ``make calibrate`` writes it
# NCCL's own figure for a step of a ring over the network, from its tuning model.
HOP_SECONDS = 14e-6
_CUDA_BYTES = _NCCL_BYTES = 0.75 * 2**30
_CLOCK_LAW = 0.5  # an assumption: a throttled GPU's speed goes as this power of its watts

Unit = Literal["tensor", "float32"]


@dataclass(frozen=True)
class Products:
    floor_seconds: float  # of the smallest kernel
    compute_share: float  # of the peak
    memory_share: float
    depth_seconds: float  # times the root of the shared dimension, which splits badly
    sharpness: float  # of the maximum of those three times


@dataclass(frozen=True)
class Curve:
    """A collective's time inside a node."""

    latency_seconds: float
    link_share: float  # of the peer bandwidth
    sharpness: float


@dataclass(frozen=True)
class Fitted:
    """Of one generation of GPUs."""

    products: Products  # on tensor cores
    float32_share: float  # of the peak, for a product outside them
    memory_share: float  # of the bandwidth, for an elementwise kernel


@dataclass(frozen=True)
class Family:
    """Of one family of kernels, on any GPU."""

    compute_share: float = 1  # of a product's speed
    traffic: float = 1  # its bytes take so many times as long as an elementwise kernel's
    element_cycles: float = 0  # of a multiprocessor
    row_cycles: float = 0
    ramp_depth: float = 0  # the length of its sums at which it reaches half of its speed
    serial_seconds: float = 0


@dataclass(frozen=True)
class Host:
    launch_seconds: float  # an operator that launches a kernel
    view_seconds: float  # one that does not
    malloc_seconds: float  # the allocator gets a segment from the driver
    free_seconds: float  # it gives one back
    pinned_share: float  # of the link to the host
    pageable_bandwidth: float


@dataclass(frozen=True)
class Constants:
    gpus: dict[str, Fitted]
    collectives: dict[str, dict[str, dict[int, Curve]]]  # by GPU, kind and number of ranks
    power_shares: dict[str, dict[Unit, float]]  # of a peak, which a GPU's power limit sustains
    families: dict[str, Family]
    sharpness: float  # of the maximum of a family's times
    host: Host
    calibrated: list[str]  # the GPUs on which whole runs were fitted


@functools.cache
def constants() -> Constants:
    return msgspec.json.decode(CONSTANTS.read_bytes(), type=Constants)


class Measurement(NamedTuple):
    """One run of nccl-tests on several nodes."""

    kind: str
    nodes: int
    sizes: tuple[int, ...]
    rates: tuple[float, ...]  # the bus bandwidth at each, over the GPUs of one node


@dataclass(frozen=True)
class Network:
    gpus_per_node: int
    bandwidth: float  # bytes a second in one direction, for each GPU
    hop_seconds: float
    measured: tuple[Measurement, ...] = ()  # where given, they take the place of both

    def nodes(self, ranks: Sequence[int]) -> Counter[int]:
        return Counter(rank // self.gpus_per_node for rank in ranks)


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    timed_as: Gpu  # the fitted GPU whose shares of its peaks this one reaches
    constants: Constants
    network: Network

    @property
    def fitted(self) -> Fitted:
        return self.constants.gpus[self.timed_as.name]

    @property
    def curves(self) -> dict[str, dict[int, Curve]]:
        """The first GPU's serve for all others. Its switch does no sums, as later ones do."""
        known = self.constants.collectives
        own = known.get(self.timed_as.name) if self.gpu.capability else None
        return own or next(iter(known.values()))

    @functools.cached_property
    def power_shares(self) -> dict[Unit, float]:
        return {unit: self._power_share(unit) for unit in get_args(Unit)}

    def _power_share(self, unit: Unit) -> float:
        """With no run to say otherwise, the ``timed_as`` GPU just reaches its peak at its limit."""
        known = self.constants.power_shares
        name = self.gpu.name if unit in known.get(self.gpu.name, ()) else self.timed_as.name
        share, like = known.get(name, {}).get(unit, 1), gpus.gpu(name)
        if not (self.gpu.power_watts and like.power_watts):
            return share
        peak = "half_flops" if unit == "tensor" else "float32_flops"
        watts = self.gpu.power_watts / like.power_watts
        return share * math.pow(watts * getattr(like, peak) / getattr(self.gpu, peak), _CLOCK_LAW)

    @property
    def is_calibrated(self) -> bool:
        """Whether it is a fitted GPU in all that decides its speed."""
        if self.gpu.name not in self.constants.calibrated:
            return False
        figures = ("bandwidth", "half_flops", "float32_flops", "peer_bandwidth", "power_watts")
        listed = gpus.gpu(self.gpu.name)
        return all(getattr(self.gpu, each) == getattr(listed, each) for each in figures)

    @property
    def label(self) -> Label:
        if self.is_calibrated:
            return Label.modelled(f"kernel times fitted on the {self.gpu.name}")
        return Label.modelled(f"the {self.gpu.name}'s specification, uncalibrated")

    @property
    def caveat(self) -> str:
        if self.gpu == self.timed_as:
            return (
                "Uncalibrated: this GPU's kernels were timed one by one, and the forecast was not "
                "fitted to any whole run on it."
            )
        return (
            f"Uncalibrated: times are scaled from the {self.timed_as.name} by this GPU's "
            "specification."
        )

    def usable_bytes(self, communicates: bool) -> int:
        """What the allocator can have. The rest is the driver's, CUDA's, cuBLAS's and NCCL's."""
        card = self.gpu.memory_gb * 2**30 * self.gpu._usable_share
        return round(card - min(_CUDA_BYTES + (_NCCL_BYTES if communicates else 0), 0.05 * card))


def bind(
    gpu: str | Gpu,
    network_bandwidth: float | None = None,
    network_latency: float = HOP_SECONDS,
    gpus_per_node: int | None = None,
) -> Machine:
    """Look everything up, once."""
    if not isinstance(gpu, str | Gpu):
        raise TypeError(f"gpu must be a name or a hardware.Gpu, not {type(gpu).__name__}")
    gpu = gpus.gpu(gpu) if isinstance(gpu, str) else gpu
    bandwidth = gpu._links.network_bandwidth if network_bandwidth is None else network_bandwidth
    if gpus_per_node is None:
        gpus_per_node = max(gpu._links.peer_group or 0, 8)
    if not isinstance(bandwidth, int | float) or not 1e6 <= bandwidth < math.inf:
        raise ValueError(
            f"network_bandwidth is in bytes a second, such as 50e9 for 400 Gb/s; not {bandwidth!r}"
        )
    if not isinstance(network_latency, int | float) or not 0 <= network_latency < 1:
        raise ValueError(f"network_latency is in seconds, such as 14e-6; not {network_latency!r}")
    if type(gpus_per_node) is not int or gpus_per_node < 1:
        raise ValueError(f"gpus_per_node must be a positive integer, not {gpus_per_node!r}")
    network = Network(gpus_per_node, bandwidth, network_latency)
    return Machine(gpu, gpus.gpu(gpu._architecture.timed_as), constants(), network)
