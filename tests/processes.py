"""Runs ggplan as a user would: in its own process."""

import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from tests.conftest import Result

GGPLAN = (sys.executable, "-m", "ggplan")
PATIENCE = 240  # seconds; a bound on a stuck test, and no measure of speed


def free_port():
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        return spare.getsockname()[1]


def wait_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_ggplan(*args, env):
    done = subprocess.run([*GGPLAN, *map(str, args)], env=env, capture_output=True, text=True, timeout=PATIENCE)
    return Result(done.returncode, done.stdout, done.stderr)


class Run:
    """A `ggplan run` in the background. With `--json` it prints one line each time it is ready."""

    def __init__(self, *args, env, folder, as_json=True):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        command = [*GGPLAN, "run", "--port", str(self.port), *["--json"] * as_json, *map(str, args)]
        with open(self._folder / "out", "w") as out, open(self._folder / "err", "w") as err:
            self.process = subprocess.Popen(command, env=env, stdout=out, stderr=err)

    @property
    def out(self):
        return (self._folder / "out").read_text()

    @property
    def err(self):
        return (self._folder / "err").read_text()

    def _ready_lines(self):
        return [line for line in self.out.splitlines(keepends=True) if line.endswith("}\n") and '"url"' in line]

    def ready(self, count=1):
        """The plan, with its url, pid and comparisons, once the server has been ready `count` times."""
        wait_until(lambda: len(self._ready_lines()) >= count or self.process.poll() is not None)
        assert len(self._ready_lines()) >= count, self.err
        return json.loads(self._ready_lines()[count - 1])

    def post(self, path, headers=None, **body):
        return httpx.post(self.url + path, json=body, headers=headers, timeout=PATIENCE, trust_env=False)

    def get(self, path, headers=None):
        return httpx.get(self.url + path, headers=headers, timeout=PATIENCE, trust_env=False)

    def fill_context(self, tokens):
        """Sends a prompt that nearly fills a sequence of `tokens`."""
        reply = self.post("/v1/completions", prompt=[1000] * (tokens - 8), max_tokens=2, temperature=0)
        assert reply.status_code == 200, reply.text
        assert reply.json()["usage"]["prompt_tokens"] >= tokens - 8

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait(self):
        return self.process.wait(PATIENCE)

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.wait()
