"""Finds the placement for one configuration: which searches run, and which of equal splits is taken."""

from bisect import bisect_left
from math import inf
from typing import NamedTuple

from ggplan.solver.fixed_shares import runs_for_shares, solve_fixed_shares
from ggplan.solver.problem import Problem, Run
from ggplan.solver.room import Room
from ggplan.solver.search import Scope, Search

# Bounds that the exhaustive pass may evaluate. A count, unlike a clock, gives every machine the same plan.
EXHAUSTIVE_WORK = 12_000


class Split(NamedTuple):
    runs: tuple[Run, ...]  # empty if the host holds everything
    fits: bool  # on the GPUs; the host is checked with the whole estimate
    pipeline: bool = False
    gap: float = 0.0


def quick_split(problem: Problem, on_gpu: bool, checked: bool = True) -> tuple[Run, ...] | None:
    """A good split that fits, without the proof. With `on_gpu`, the first that is found."""
    pins = problem.pins
    if not pins.gpus:
        return None if on_gpu else ()
    if pins.complete:
        runs = runs_for_shares(problem, pins.host_slots or 0)
        return runs if problem.shortfall(runs, _pipelines(problem, runs)) <= 0 else None
    if pins.shares:
        return solve_fixed_shares(problem, on_gpu)
    search = Search(problem, Scope(on_gpu, checked=checked))
    search.narrow(1, whole_layers=True, tries=1)
    if problem.parts.count and not (on_gpu and search.best):
        search.narrow(2 if on_gpu and len(pins.gpus) <= 4 else 1, whole_layers=False, tries=1)
    return search.best


def best_split(
    problem: Problem, on_gpu: bool, known: tuple[Run, ...] | None = None, work: float = EXHAUSTIVE_WORK
) -> Split:
    """The fastest split; or, if none fits, the one to show in a refusal. `known` is one that is known to fit."""
    pins = problem.pins
    if not pins.gpus:
        return Split((), True)
    if pins.complete:
        runs = runs_for_shares(problem, pins.host_slots or 0)
        return Split(runs, problem.shortfall(runs, _pipelines(problem, runs)) <= 0, _pipelines(problem, runs))
    gap = 0.0
    if pins.shares:
        found = solve_fixed_shares(problem, on_gpu)
    else:
        search = Search(problem, Scope(on_gpu))
        if (
            not on_gpu
            and pins.host_slots is None
            and not pins.required
            and problem.host_holds(problem.slot_count, problem.parts.count)
        ):
            search.offer((), problem.host_time(problem.slot_count))
        search.narrow(3, whole_layers=True, tries=2)
        if problem.parts.count:
            search.narrow(1, whole_layers=False, tries=3)
            search.narrow(4, whole_layers=False, tries=2)
        if known:
            search.offer(known, problem.speed.decode_time(problem.placement(known)))
        least = search.exhaust(work)
        found, gap = search.best, search.best_time / least - 1 if least < search.best_time < inf else 0.0
    if found is None:
        runs = _nearest_miss(problem, on_gpu)
        return Split(runs, problem.shortfall(runs) <= 0)
    if not pins.shares:
        found = _balance(problem, found)
    pipelined = _pipelined(problem, found)
    return Split(pipelined or found, True, pipelined is not None, gap)


def _pipelines(problem: Problem, runs: tuple[Run, ...]) -> bool:
    """Whether llama.cpp turns pipeline parallelism on for `runs`, unless an override stops it."""
    settings, first = problem.estimator.settings, problem.parts.first
    overridden = settings.overrides or settings.n_cpu_moe or settings.n_cpu_ffn
    whole = all(run.part == first[run.slot] for run in runs)
    return len(runs) > 1 and not runs[0].slot and whole and settings.kv_offload and not overridden


def _pipelined(problem: Problem, runs: tuple[Run, ...]) -> tuple[Run, ...] | None:
    """A split that is as fast and has room for the pipeline's copies, which speed up prompts."""
    if not _pipelines(problem, runs):
        return None
    if problem.shortfall(runs, pipeline=True) <= 0:
        return runs
    if problem.pins.shares:
        return None
    search = Search(problem, Scope(on_gpu=True, pipeline=True))
    search.best_time = problem.speed.decode_time(problem.placement(runs)) * (1 + 1e-6)
    search.narrow(3, whole_layers=True, tries=1)
    return search.best and _balance(problem, search.best, pipeline=True)


def _balance(problem: Problem, runs: tuple[Run, ...], pipeline: bool = False) -> tuple[Run, ...]:
    """Among GPUs of one speed any cut is as fast, so leave each the same share of its room."""
    first = problem.parts.first
    if len({problem.speed.rates[run.gpu] for run in runs}) != 1 or any(run.part != first[run.slot] for run in runs):
        return runs
    even = _proportional(
        problem,
        sorted(run.gpu for run in runs) if _interchangeable(problem, runs) else [run.gpu for run in runs],
        runs[0].slot,
    )
    as_fast = problem.speed.decode_time(problem.placement(even)) <= problem.speed.decode_time(
        problem.placement(runs)
    ) * (1 + 1e-9)
    return even if as_fast and problem.shortfall(even, pipeline) <= 0 else runs


def _interchangeable(problem: Problem, runs: tuple[Run, ...]) -> bool:
    return not problem.pins.ordered and len({problem.likeness[run.gpu] for run in runs}) == 1


def _proportional(problem: Problem, gpus: list[int], host_slots: int) -> tuple[Run, ...]:
    """Whole layers in proportion to each GPU's room."""
    room, first, end = Room(problem), problem.parts.first, problem.slot_count
    rooms = [max(1.0, room.likely(gpu)) for gpu in gpus]
    sizes = [problem.size(Run(0, host_slots, slot, first[host_slots], first[slot])) for slot in range(end + 1)]
    middles = [(sizes[slot] + sizes[slot + 1]) / 2 for slot in range(end)]
    edges = [bisect_left(middles, sizes[end] * sum(rooms[:at]) / sum(rooms), host_slots) for at in range(1, len(gpus))]
    spans = zip(gpus, [host_slots, *edges], [*edges, end], strict=True)
    runs = [Run(gpu, slot, slot_end, first[slot], first[slot_end]) for gpu, slot, slot_end in spans]
    return tuple(run for run in runs if run.slot < run.slot_end or run.gpu in problem.pins.required) or (runs[0],)


def _nearest_miss(problem: Problem, on_gpu: bool) -> tuple[Run, ...]:
    pins = problem.pins
    if pins.host_slots is None and not on_gpu and not pins.required:
        return ()
    host_slots = pins.host_slots or 0
    return runs_for_shares(problem, host_slots) if pins.shares else _proportional(problem, list(pins.gpus), host_slots)
