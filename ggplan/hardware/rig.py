"""The devices that a plan may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from ggplan.units import MiB

GB_PER_S = 1e9
DEFAULT_HOST_BANDWIDTH = 60 * GB_PER_S
_PCIE_LANE_BANDWIDTH = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.877}


def pcie_bandwidth(generation: int, lanes: int) -> float:
    return _PCIE_LANE_BANDWIDTH[min(max(generation, 1), 6)] * max(lanes, 1) * GB_PER_S


class Tenant(NamedTuple):
    """A process that holds a GPU's memory."""

    pid: int
    name: str
    used_bytes: int


class Remote(NamedTuple):
    """Where a device behind ggml-rpc-server is, and how far away."""

    endpoint: str  # HOST:PORT
    device: int = 0  # among that server's devices
    round_trip: float = 0.5e-3  # seconds
    bandwidth: float = 0.117 * GB_PER_S  # gigabit Ethernet
    cpu: bool = False  # the server offers its RAM, not a GPU


@dataclass(frozen=True, kw_only=True)
class Gpu:
    model: str
    total_bytes: int
    free_bytes: int  # as NVML reports it: before llama.cpp's CUDA context exists
    bandwidth: float  # peak, in bytes per second
    link_bandwidth: float = pcie_bandwidth(4, 16)
    capability: tuple[int, int] = (8, 6)
    sm_count: int = 82
    uuid: str | None = None  # None for a described card
    pci_index: int = 0
    display: bool = False
    integrated: bool = False  # its memory is the host's
    tenants: tuple[Tenant, ...] = ()
    context_bytes: int | None = None  # the CUDA context, where it was measured
    correction_bytes: int = 0  # what a load or a dry run showed this plan to need beyond the formulas
    remote: Remote | None = None


@dataclass(frozen=True, kw_only=True)
class Host:
    total_bytes: int
    free_bytes: int
    bandwidth: float = DEFAULT_HOST_BANDWIDTH
    system: str = "linux"  # or "windows", "wsl", "darwin"


@dataclass(frozen=True, kw_only=True)
class Rig:
    gpus: tuple[Gpu, ...]  # local ones in CUDA's order, then remote ones by server
    host: Host
    notes: tuple[str, ...] = ()  # why a GPU is missing, or what was assumed about one
    described: bool = False
    reserves_all_logits: bool = False  # as llama-server did before mid 2026: a row per ubatch token, not per slot

    @property
    def device_names(self) -> tuple[str, ...]:
        return self.names_among(self.gpus)

    def servers_of(self, used: Sequence[Gpu]) -> tuple[str, ...]:
        """What --rpc lists for a process that uses `used`."""
        wanted = {gpu.remote.endpoint for gpu in used if gpu.remote}
        return tuple(dict.fromkeys(g.remote.endpoint for g in self.gpus if g.remote and g.remote.endpoint in wanted))

    def names_among(self, used: Sequence[Gpu]) -> tuple[str, ...]:
        """llama.cpp's names in that process. It sees only the local GPUs in use, but every device of each server."""
        first_numbers, total = {}, 0
        for endpoint in self.servers_of(used):
            first_numbers[endpoint] = total
            total += 1 + max(gpu.remote.device for gpu in self.gpus if gpu.remote and gpu.remote.endpoint == endpoint)
        local = count()
        return tuple(
            f"RPC{first_numbers[gpu.remote.endpoint] + gpu.remote.device}" if gpu.remote else f"CUDA{next(local)}"
            for gpu in used
        )


def driver_reserve(total_bytes: int) -> int:
    """What the driver keeps for itself, on the safe side of the public reports (377 MiB of 12 GB, 640 of 96)."""
    return 400 * MiB + total_bytes // 200
