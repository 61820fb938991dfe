"""What this machine was measured to do. It is a cache: a missing, corrupt or read-only file changes no outcome."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ggplan.hardware.rig import GB_PER_S, Rig
from ggplan.storage import cache_folder, write_atomically
from ggplan.units import GiB

VERSION = 1
_SAMPLES_KEPT = 5  # the largest is used, so one odd load is forgotten in the end
_BUILDS_KEPT = 16
_LARGEST_CONTEXT = 3 * GiB  # more than this is another program's doing


@dataclass
class LearnedBuild:
    reserves_all_logits: bool = False
    context_bytes: dict[str, list[int]] = field(default_factory=dict)  # by card model, newest last

    def add_context(self, card: str, size: int) -> None:
        if _is_context(size):
            self.context_bytes[card] = [*self.context_bytes.get(card, ()), size][-_SAMPLES_KEPT:]


@dataclass
class Learned:
    host_bandwidth: float | None = None
    builds: dict[str, LearnedBuild] = field(default_factory=dict)  # by the backend's key, newest last

    def build(self, key: str) -> LearnedBuild:
        self.builds[key] = self.builds.pop(key, LearnedBuild())
        return self.builds[key]

    def apply(self, rig: Rig, key: str | None) -> Rig:
        """`rig`, which is this machine, with the measured figures in place of the assumed ones."""
        build = self.builds.get(key or "", LearnedBuild())
        contexts = {card: max(sizes) for card, sizes in build.context_bytes.items() if sizes}
        gpus = tuple(
            replace(gpu, context_bytes=contexts.get(gpu.model)) if gpu.context_bytes is None and not gpu.remote else gpu
            for gpu in rig.gpus
        )
        host = replace(rig.host, bandwidth=self.host_bandwidth or rig.host.bandwidth)
        all_logits = rig.reserves_all_logits or build.reserves_all_logits
        return replace(rig, gpus=gpus, host=host, reserves_all_logits=all_logits)

    def save(self) -> None:
        builds = {key: vars(build) for key, build in list(self.builds.items())[-_BUILDS_KEPT:]}
        document = {"version": VERSION, "cpus": os.cpu_count(), "host_bandwidth": self.host_bandwidth, "builds": builds}
        with suppress(OSError):
            write_atomically(learned_path(), json.dumps(document, indent=1).encode())


def learned_path() -> Path:
    return cache_folder() / "learned.json"


def load_learned() -> Learned:
    try:
        document = json.loads(learned_path().read_bytes())
        if document["version"] != VERSION:
            return Learned()
        bandwidth = document["host_bandwidth"] or 0
        # A home folder can be shared between machines, and the count of CPUs tells most of them apart.
        usable = document["cpus"] == os.cpu_count() and 0.1 * GB_PER_S < bandwidth < 1e4 * GB_PER_S
        builds = {key: _read_build(entry) for key, entry in document["builds"].items()}
        return Learned(bandwidth if usable else None, builds)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Learned()


def _read_build(entry: Any) -> LearnedBuild:
    contexts = {card: list(filter(_is_context, sizes)) for card, sizes in entry["context_bytes"].items()}
    return LearnedBuild(entry["reserves_all_logits"] is True, contexts)


def _is_context(size: object) -> bool:
    return type(size) is int and 0 < size < _LARGEST_CONTEXT
