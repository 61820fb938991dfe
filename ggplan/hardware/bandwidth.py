"""Measures how fast all the cores together read host RAM, which is what bounds decoding on the CPU."""

import ctypes
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import psutil

from ggplan.hardware.rig import Host
from ggplan.units import GiB, MiB

_PASSES = 6


def measure_host_bandwidth(host: Host) -> float:
    """Bytes per second, at the best of a few passes over a buffer that is larger than the CPU's caches."""
    # memchr reads at full speed and writes nothing, and ctypes lets go of the interpreter's lock around it.
    memchr = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).memchr
    memchr.argtypes, memchr.restype = (ctypes.c_char_p, ctypes.c_int, ctypes.c_size_t), ctypes.c_void_p
    threads = _usable_cores()
    share = max(MiB, min(GiB, host.free_bytes // 4) // threads)
    together = Barrier(threads)

    def read(_: int) -> list[tuple[float, float]]:
        try:
            block = b"\x01" * share  # written by the thread that reads it, so that it lies in that NUMA node
        except MemoryError:
            together.abort()
            raise
        spans = []
        for _ in range(_PASSES):
            together.wait()
            start = time.perf_counter()
            memchr(block, 0, share)
            spans.append((start, time.perf_counter()))
        return spans

    with ThreadPoolExecutor(threads) as pool:
        passes = zip(*pool.map(read, range(threads)), strict=True)
        fastest: float = min(max(end for _, end in spans) - min(start for start, _ in spans) for spans in passes)
    return threads * share / fastest


def _usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
