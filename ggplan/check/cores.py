"""Spreads many independent plans over the machine's cores."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_LEAST_PER_PROCESS = 5

# Forked workers inherit this, so the parsed headers are never sent to them.
_task: list[Callable[[int], Any]] = []


def map_on_cores(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`work` on each of `items`, in order. What it returns or raises must be picklable."""
    # Starting fresh interpreters would cost what it saves, and forking is safe only on Linux with no other thread.
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    processes = min(len(os.sched_getaffinity(0)), len(items) // _LEAST_PER_PROCESS) if can_fork else 1
    if processes < 2:
        return list(map(work, items))
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
    from multiprocessing import get_context

    try:
        pool = ProcessPoolExecutor(processes, get_context("fork"), signal.signal, (signal.SIGINT, signal.SIG_IGN))
    except (OSError, NotImplementedError):  # a sandbox with no semaphores
        return list(map(work, items))
    _task[:] = [lambda index: work(items[index])]
    try:
        return list(pool.map(_run, range(len(items))))
    except BrokenExecutor:  # a worker was killed, most likely for memory
        return list(map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
        _task.clear()


def _run(index: int) -> Any:
    return _task[0](index)
