"""Times `ggplan run` on the simulator: how soon the load starts, how soon it stops, and 200 concurrent requests.

Usage: python -m scripts.bench_run      (after scripts/test-live has run once)
"""

import os
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.live.machine import Machine, smollm2_file, zoo_file
from tests.processes import Run, is_alive, wait_until

REPEATS, REQUESTS, CLIENTS, TOKENS = 3, 200, 8, 16


def backend_started(run: Run) -> bool:
    with suppress(psutil.Error):
        return any("--port" in process.cmdline() for process in run.descendants())
    return False


def time_start_and_stop(box: Machine, backend: str, number: signal.Signals) -> tuple[float, float]:
    start = time.perf_counter()
    run = box.run(zoo_file("llama-3.3-70b-Q4_K_M"), "-c", 4096, "--backend", backend)
    wait_until(lambda: backend_started(run))
    started = time.perf_counter() - start
    run.ready()
    descendants, start = run.descendants(), time.perf_counter()
    run.stop(number)
    wait_until(lambda: not any(map(is_alive, descendants)))
    return started, time.perf_counter() - start


def count_whole_answers(box: Machine, backend: str) -> tuple[int, float]:
    run = box.run(smollm2_file(), "--cpu", "-c", 1024, "--backend", backend)
    run.ready()

    def is_whole(number: int) -> bool:
        reply = run.post("/v1/completions", prompt=f"{number}, {number + 1},", temperature=0, max_tokens=TOKENS)
        return reply.is_success and reply.json()["usage"]["completion_tokens"] == TOKENS

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        return sum(clients.map(is_whole, range(REQUESTS))), time.perf_counter() - start


def main() -> None:
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; simulated RTX 3090 and RTX 4090")
    for backend in ("llama-server", "python"):
        with tempfile.TemporaryDirectory() as folder, closing(Machine("3090,4090", Path(folder), os.environ)) as box:
            numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL] * REPEATS
            starts, stops = zip(*(time_start_and_stop(box, backend, n) for n in numbers), strict=True)
            whole, seconds = count_whole_answers(box, backend)
        print(f"{backend}:")
        print(f"  until the backend starts: median {statistics.median(starts):.2f} s, worst {max(starts):.2f} s")
        print(f"  from a signal until every process is gone: worst {max(stops):.2f} s")
        print(f"  {whole} of {REQUESTS} answers whole, from {CLIENTS} clients, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
