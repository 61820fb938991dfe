"""Runs every scenario beside llama.cpp's --fit on the simulator, and rewrites the figures in docs/benchmarks.md."""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import ggplan
from ggplan.units import KiB, MiB
from scripts.figures import markdown_table, rewrite
from scripts.simgpu.probe import probe
from scripts.simgpu.rigs import SIMULATOR, simulated_rig, simulator_env
from scripts.splits import roofline
from scripts.splits.scenarios import LARGEST, SCENARIOS, Scenario
from scripts.write_fixtures import first_shard

_RUNS, _LONG_SECONDS = 3, 2


class Scores(NamedTuple):
    """Modelled tokens per second."""

    served: bool
    proved: bool
    ggplan: float
    fit: float
    fit_at_equal_margin: float | None  # None if it ran out of memory
    limit: float


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int
    out: str


def model_args(scenario: Scenario) -> list[str]:
    return ["-m", str(first_shard(SIMULATOR / "zoo", scenario.model)), "-c", str(scenario.context), "-np", "1"]


def timed(command: list[str], scenario: Scenario) -> Timing:
    """The wall time and the peak RSS of a whole process, with nothing cached by an earlier one."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as out:
        env = simulator_env(scenario.cards) | {"SIMGPU_STATE": folder, "GGPLAN_CACHE_DIR": folder}
        start = time.perf_counter()
        process = subprocess.Popen(command, env=env, stdout=out, stderr=subprocess.DEVNULL)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        return Timing(seconds, usage.ru_maxrss * KiB, out.read())


def run_plan(scenario: Scenario, *flags: str) -> Timing:
    # The host is described, so that the result does not depend on this machine's RAM.
    return timed([sys.executable, "-m", "ggplan", "plan", *model_args(scenario), "--ram", "1TiB", *flags], scenario)


def best_of(run: Callable[[], Timing]) -> Timing:
    """Noise matters only to a short run, so a long one is not repeated."""
    timings = [run()]
    while len(timings) < _RUNS and min(timings).seconds < _LONG_SECONDS:
        timings.append(run())
    return min(timings)


def score(scenario: Scenario) -> Scores:
    env, gpus = simulator_env(scenario.cards), simulated_rig(scenario.cards).gpus
    items = roofline.items_of(ggplan.inspect(model_args(scenario)[1]), scenario.context)
    plan = json.loads(run_plan(scenario, "--json").out)
    ours = probe(plan["llama_server"]["args"], env=env | plan["llama_server"]["env"])
    by_model = {gpu.model: gpu.bandwidth for gpu in gpus}
    bandwidths = {device["name"]: by_model[device["model"]] for device in plan["devices"]}

    def fit(*flags: str) -> float | None:
        result = probe([*model_args(scenario), *flags], True, env)
        in_order = {f"CUDA{index}": gpu.bandwidth for index, gpu in enumerate(gpus)}
        rate = roofline.tokens_per_second(items, result["slots"], result["overridden"], in_order)
        return rate if result["outcome"] == "loaded" else None

    scores = Scores(
        ours["outcome"] == "served",
        plan["speed"]["optimality_gap"] == 0,
        roofline.tokens_per_second(items, ours["slots"], ours["overridden"], bandwidths),
        fit() or float("nan"),
        fit("--fit-target", str(plan["devices"][0]["margin_bytes"] // MiB)),
        roofline.limit(items, scenario.cards),
    )
    print(*scenario, scores, file=sys.stderr)
    return scores


def quality() -> None:
    results = [score(scenario) for scenario in SCENARIOS]
    ratios = {
        "ggplan against the limit": [each.ggplan / each.limit for each in results],
        "`--fit` against the limit": [each.fit / each.limit for each in results],
        "ggplan against `--fit`": [each.ggplan / each.fit for each in results],
        "ggplan against `--fit` at an equal margin": [
            each.ggplan / each.fit_at_equal_margin for each in results if each.fit_at_equal_margin
        ],
    }
    rows = [(name, len(r), f"{geometric_mean(r):.3f}", f"{min(r):.3f}", f"{max(r):.3f}") for name, r in ratios.items()]
    counts = (
        f"{sum(each.served for each in results)} of {len(results)} plans served a full context. "
        f"The search proved {sum(each.proved for each in results)} of them the fastest in its own model."
    )
    table = markdown_table(("Modelled speed", "Scenarios", "Geometric mean", "Worst", "Best"), rows)
    rewrite("benchmarks.md", "quality", f"{table}\n\n{counts}")


def speed() -> None:
    compileall.compile_dir(Path(ggplan.__file__).parent, quiet=1)  # as pip does when it installs
    ours = [best_of(partial(run_plan, scenario)) for scenario in SCENARIOS]
    theirs = [best_of(partial(timed, ["llama-fit-params", *model_args(s)], s)) for s in SCENARIOS]
    columns = [[timing.seconds for timing in ours], [timing.seconds for timing in theirs]]
    ratios = [fit / plan for plan, fit in zip(*columns, strict=True)]
    rows = [
        (name, *(f"{pick(values):.2f}" for pick in (min, median, max)))
        for name, values in zip(
            ("`ggplan plan`, s", "`llama-fit-params`, s", "Times faster"), (*columns, ratios), strict=True
        )
    ]
    largest = [best_of(partial(run_plan, scenario)) for scenario in LARGEST]
    notes = [
        f"ggplan is the slower in {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} scenarios. "
        f"Its peak memory is {max(timing.peak_bytes for timing in ours + largest) / MiB:.0f} MiB.",
        markdown_table(
            ("Largest rigs", "GPUs", "`ggplan plan`, s"),
            ((s.model, len(s.cards), f"{timing.seconds:.2f}") for s, timing in zip(LARGEST, largest, strict=True)),
        ),
    ]
    rewrite(
        "benchmarks.md",
        "speed",
        "\n\n".join((markdown_table(("Whole process", "Least", "Median", "Most"), rows), *notes)),
    )


if __name__ == "__main__":
    parts = {"quality": quality, "speed": speed}
    parser = argparse.ArgumentParser(prog="python -m scripts.splits", description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
