"""VRAM that no logged buffer includes. These figures come from public logs of real cards, not from formulas."""

from typing import NamedTuple

from ggplan.hardware.rig import Gpu, Host
from ggplan.units import GiB, MiB, pad

_CONTEXT_BASE = 64 * MiB
_CONTEXT_PER_THREAD = 1843  # the driver reserves local memory for every thread that can be resident
_KERNELS_AND_CUBLAS = 48 * MiB
_ALLOCATION_STEP = 2 * MiB
_BUFFERS = 6  # each is rounded up to that step


class Margin(NamedTuple):
    bytes: int
    reason: str = ""


def context_bytes(gpu: Gpu) -> int:
    """The CUDA context, and the kernels that load into it."""
    if gpu.remote and gpu.remote.cpu:
        return 0
    threads_per_sm = 1024 if gpu.capability == (7, 5) else 1536
    if gpu.capability < (7, 5) or gpu.capability in ((8, 0), (9, 0), (10, 0)):
        threads_per_sm = 2048
    modelled = _CONTEXT_BASE + gpu.sm_count * threads_per_sm * _CONTEXT_PER_THREAD
    return (modelled if gpu.context_bytes is None else gpu.context_bytes) + _KERNELS_AND_CUBLAS


def scratch_bytes(gpu: Gpu, pool_bytes: int, contexts: int = 1) -> int:
    """The pool, and cuBLAS's workspace, for each llama.cpp context on the card."""
    workspace = (32 if gpu.capability >= (9, 0) else 4) * MiB
    return pad(pool_bytes, _ALLOCATION_STEP) + contexts * (workspace + _BUFFERS * _ALLOCATION_STEP)


def default_margin(gpu: Gpu, host: Host) -> Margin:
    if gpu.integrated:
        return Margin(2 * GiB, "it shares its memory with the operating system")
    if host.system in ("windows", "wsl") and not gpu.remote:
        return Margin(GiB, "Windows moves an overflow to system memory with no error, and runs ten times slower")
    if gpu.display:
        return Margin(768 * MiB, "it drives a display, whose use of VRAM comes and goes")
    return Margin(256 * MiB)
