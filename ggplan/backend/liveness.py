"""Tells a backend that hangs from one that is slow."""

import time
from collections.abc import Hashable
from contextlib import suppress

import psutil

from ggplan.units import MiB

_SAMPLE_SECONDS = 1.0
_BUSY_CORES = 0.05  # answering ggplan's health checks takes far less
_SPIN_FACTOR = 30


def process_tree(pid: int) -> list[psutil.Process]:
    """`pid` and its descendants: llama-server may be a wrapper script."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


class Liveness:
    """A backend hangs when it owes an answer and neither advances, computes nor reads for `patience` seconds.

    CUDA spins while it waits, so computing without advancing also counts, after many times as long.
    """

    def __init__(self, pid: int, patience: float) -> None:
        self._pid, self._patience = pid, patience
        self._progress: Hashable = None
        self._work = (0.0, 0)
        self._sampled = self._advanced = self._worked = time.monotonic()

    def reset(self) -> None:
        self._advanced = self._worked = time.monotonic()

    def hangs(self, progress: Hashable) -> bool:
        """`progress` is any value that changes when the backend advances."""
        now = time.monotonic()
        if progress != self._progress:
            self._progress = progress
            self.reset()
        if now - self._sampled >= _SAMPLE_SECONDS:
            cpu_seconds, read_bytes = self._measure()
            if cpu_seconds - self._work[0] > _BUSY_CORES * (now - self._sampled) or read_bytes - self._work[1] > MiB:
                self._worked = now
            self._sampled, self._work = now, (cpu_seconds, read_bytes)
        idle = self._sampled - self._worked  # only a fresh sample can show idleness
        return idle > self._patience or now - self._advanced > self._patience * _SPIN_FACTOR

    def _measure(self) -> tuple[float, int]:
        cpu_seconds, read_bytes = 0.0, 0
        for process in process_tree(self._pid):
            with suppress(psutil.Error, AttributeError, NotImplementedError):  # not every system counts reads
                cpu_seconds += sum(process.cpu_times()[:2])
                counters = process.io_counters()
                read_bytes += counters.read_bytes + getattr(counters, "read_chars", 0)
        return cpu_seconds, read_bytes
