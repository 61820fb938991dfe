"""Runs commands on the simulator, and keeps what llama.cpp allocated."""

import json
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from ggplan import UsageError
from scripts.accuracy.cases import Case
from scripts.accuracy.compare import differences, predict
from scripts.simgpu.probe import fill_context, probe
from scripts.simgpu.rigs import SIMULATOR, simulator_env
from scripts.write_fixtures import first_shard

RECORDINGS = Path(__file__).parents[2] / "tests" / "recordings"
# What runs on the CPU is computed for real, which can take hours. Such a command counts as only loaded.
_FILL_SECONDS = 30
_TINY_COMMANDS = (
    (["h100"], "-dev CUDA0 -ngl 99 -c 16384 -np 1 -b 4096 -ub 4096 -fa on"),
    (["h100", "3090"], "-dev CUDA0,CUDA1 -ngl 99 -ts 1,2 -c 4096 -np 2 -no-kvu -ub 256 -fa off -ctk q8_0"),
)


def record(case: Case) -> dict[str, Any]:
    args = ["-m", str(first_shard(SIMULATOR / "zoo", case.model)), "-fit", "off", "-cram", "0", "-ctxcp", "0"]
    result = probe(
        [*args, *case.args], env=simulator_env(case.cards), work=partial(fill_context, patience=_FILL_SECONDS)
    )
    return case._asdict() | {key: result[key] for key in ("outcome", "buffers", "peak_mib")}


def record_all(name: str, cases: Iterable[Case], jobs: int) -> None:
    with ThreadPoolExecutor(jobs) as pool:
        lines = [json.dumps(recording, separators=(",", ":")) + "\n" for recording in pool.map(record, list(cases))]
    RECORDINGS.mkdir(exist_ok=True)
    (RECORDINGS / f"{name}.jsonl").write_text("".join(lines))


def recordings(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (RECORDINGS / f"{name}.jsonl").read_text().splitlines()]


def survey_architectures() -> dict[str, tuple[bool, str]]:
    """For each model of test-llama-archs: whether weights and cache are exact, and the plan's confidence."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["test-llama-archs", "-o", folder], env=simulator_env([]), capture_output=True, check=True)
        for path in sorted(Path(folder).glob("*.gguf")):
            exact, confidence = True, ""
            for cards, command in _TINY_COMMANDS:
                try:
                    plan = predict(path, cards, command.split())
                except UsageError:  # llama.cpp refuses that cache type for this model too
                    continue
                result = probe(["-m", str(path), "-fit", "off", *command.split()], True, simulator_env(cards))
                exact = exact and result["outcome"] == "loaded" and all(row.exact for row in differences(plan, result))
                confidence = plan.confidence
            found[path.stem] = exact and bool(confidence), confidence
    return found
