"""One backend process, from its start to its end."""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, Self

import psutil

from ggplan.backend.address import Address
from ggplan.backend.launch import Launch
from ggplan.backend.liveness import Liveness, process_tree
from ggplan.backend.log import BackendLog
from ggplan.backend.process import Child
from ggplan.solver.plan import Plan

if TYPE_CHECKING:
    from httpx import Response

_LOADING_POLL_SECONDS, _SERVING_POLL_SECONDS = 0.05, 0.5
_KEY_HINT = re.compile(r"(api_keys?\W+)\*{4}\S*")  # llama-server logs the end of the key


class Reporter(Protocol):
    def note(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...
    def retry(self, message: str) -> None: ...
    def progress(self, label: str, fraction: float) -> None: ...
    def backend_line(self, line: str) -> None: ...
    def planned(self, plan: Plan) -> None: ...
    def ready(self, plan: Plan, server: "Server") -> None: ...


class BackendFailure(Exception):
    """The backend ended, or has to. Its log may know more than `symptom`."""

    def __init__(self, symptom: str | None = None) -> None:
        self.symptom = symptom  # None when the process ended by itself


class Server:
    def __init__(self, plan: Plan, launch: Launch, address: Address, reporter: Reporter, patience: float) -> None:
        self.plan, self.address, self.log = plan, address, BackendLog()
        self.stage = "during the load"
        self._reporter, self._loaded_fraction, self._lines = reporter, 0.0, 0
        if plan.launch.rpc:  # while a remote device computes, this machine sees no work at all
            patience += (plan.launch.batch or 0) / max(plan.speed.prefill.low, 0.1)
        self._patience = patience
        self._child = Child(launch.command, launch.environ, self._take_line)
        self._liveness = Liveness(self.pid, patience)
        from ggplan.backend.client import Client  # httpx is imported while the backend already loads

        self._client = Client(address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is BackendFailure or self.stage == "during the load":
            self._child.kill()
        else:
            self._child.stop()

    @property
    def pid(self) -> int:
        return self._child.process.pid

    @property
    def exit_code(self) -> int | None:
        return self._child.process.poll()

    def wait_until_loaded(self) -> None:
        follower = None
        while (status := self._client.health()) != 200:
            if status and not follower:
                follower = _in_background(lambda: self._client.follow_progress(self._set_fraction))
            dots = self._child.unfinished_line  # older builds, and the embedded one, print one for each percent
            self._set_fraction(len(dots) / 100 if not dots.strip(b".") else 0)
            self._reporter.progress("Loading", min(self._loaded_fraction, 0.99))
            self._check(owes_answer=True)
            time.sleep(_LOADING_POLL_SECONDS)
        self._check(owes_answer=False)  # the answer must not be another program's
        self._reporter.progress("Loading", 1)
        self.log.forget_errors()
        self.stage = "in the rehearsal"

    def evaluate(self, prompt_tokens: int, new_tokens: int) -> "Response":
        reply = _in_background(lambda: self._client.evaluate(self.plan, prompt_tokens, new_tokens))
        while not reply.done():
            self._check(owes_answer=True)
            time.sleep(_LOADING_POLL_SECONDS)
        response: Response | None = reply.result()
        if response is None or (response.is_error and "Compute error" in response.text):
            time.sleep(0.5)  # a dying backend is still writing its reason
            raise BackendFailure(None if self.exit_code is not None else "failed a request")
        return response

    def watch(self) -> None:
        """Returns only by raising BackendFailure."""
        self.stage = "while serving"
        while True:
            time.sleep(_SERVING_POLL_SECONDS)
            # With every thread busy, a healthy server is silent too, so silence only starts the clock.
            self._check(owes_answer=bool(self.log.busy_slots) or self._client.health() is None)
            if self.log.failed_allocation:  # llama-server survives a failed graph allocation, and fails each request
                raise BackendFailure("failed a request")
            if self.plan.launch.rpc and self._lost_rpc_connection():
                raise BackendFailure("lost an RPC server")

    def _check(self, owes_answer: bool) -> None:
        if self.exit_code is not None:
            raise BackendFailure
        if not owes_answer:
            self._liveness.reset()
        elif self._liveness.hangs((self._lines, self._loaded_fraction)):
            raise BackendFailure(f"hung: it made no progress for {self._patience:.0f} s or more (--hang-timeout)")

    def _lost_rpc_connection(self) -> bool:
        """llama.cpp itself would notice only on the next request."""
        ports = {int(endpoint.rpartition(":")[2]) for endpoint in self.plan.launch.rpc}
        with suppress(psutil.Error):
            links = [link for process in process_tree(self.pid) for link in process.net_connections("tcp")]
            connected = {link.raddr[1] for link in links if link.raddr and link.status == psutil.CONN_ESTABLISHED}
            closed = {link.raddr[1] for link in links if link.raddr and link.status == psutil.CONN_CLOSE_WAIT}
            return bool(ports & closed) or (bool(links) and not ports <= connected and bool(ports & connected))
        return False

    def _set_fraction(self, fraction: float) -> None:
        self._loaded_fraction = max(self._loaded_fraction, fraction)

    def _take_line(self, line: str) -> None:
        if "GET /health" in line:  # ggplan's own checks are neither progress nor news
            return
        self._lines += 1
        self.log.feed(line)
        line = _KEY_HINT.sub(r"\1****", line)
        for key in self.address.keys:
            line = line.replace(key, "****")
        self._reporter.backend_line(line)


def _in_background(job: Callable[[], Any]) -> Future[Any]:
    """An executor would join its threads at exit, and a request to a hung backend never returns."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
