"""Branch and bound over which GPUs to use, their order, and where to cut the slots and the parts.

GPUs are placed from the output backwards, and the host takes what the last one placed leaves. States that have the
same GPUs and the same cuts left are merged. Narrow passes, which try only the likely cuts, find a good split at once;
the exhaustive pass then improves it or proves it best.
"""

from bisect import bisect_left
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple

from ggplan.memory.estimator import Role
from ggplan.memory.placement import CPU
from ggplan.solver.bound import Bound
from ggplan.solver.cuts import every_cut, likely_cuts
from ggplan.solver.problem import Problem, Run
from ggplan.solver.room import Room
from ggplan.solver.speed import GPU_HOP

_TIE = 1 - 1e-9  # a later candidate must be faster, so the simpler one, which is found first, wins
_CHECK_WORK = 25  # an exact check takes about as long as this many bounds


class Scope(NamedTuple):
    """What one search may do."""

    on_gpu: bool = False  # nothing more may go to the host
    whole_layers: bool = False
    pipeline: bool = False
    checked: bool = True  # false trusts the likely room, which is enough for a curve


class _State(NamedTuple):
    bound: float
    time: float
    gpus: tuple[int, ...]  # still unplaced
    needs_stager: bool  # a local GPU is placed, and so the first local one is still to come
    runs: tuple[Run, ...]  # in llama.cpp's order


class OutOfWorkError(Exception):
    pass


class Search:
    def __init__(self, problem: Problem, scope: Scope) -> None:
        self.problem, self.scope = problem, scope
        self.best: tuple[Run, ...] | None = None
        self.best_time = inf
        self.work_left = inf
        self._room = Room(problem, scope.pipeline)
        self._gpus = problem.estimator.rig.gpus
        self._likely = {gpu: self._room.likely(gpu) for gpu in problem.pins.gpus}
        self._spills = not scope.on_gpu and not scope.whole_layers
        self._likely_bound = Bound(problem, self._likely, self._spills)

    def offer(self, runs: tuple[Run, ...], time: float) -> None:
        if time < self.best_time * _TIE:
            self.best, self.best_time = runs, time

    def narrow(self, width: int, whole_layers: bool, tries: int) -> None:
        """Follow the `width` best states, for the most promising counts of host slots."""
        bound = Bound(self.problem, self._likely, False) if whole_layers and self._spills else self._likely_bound
        for least, host_slots in self._roots(bound):
            if least >= self.best_time or (tries <= 0 and self.best is not None):
                return
            tries -= 1
            self._descend(host_slots, bound, width, whole_layers)

    def exhaust(self, work: float) -> float:
        """Search everything, for at most `work` bounds. Returns a time that no split can beat."""
        bound, self.work_left = Bound(self.problem, self._room.at_most, self._spills), work
        for least, host_slots in self._roots(bound):
            if least >= self.best_time * _TIE:
                break
            try:
                self._descend(host_slots, bound, None, self.scope.whole_layers)
            except OutOfWorkError:
                return min(least, self.best_time)
        return self.best_time

    def _roots(self, bound: Bound) -> list[tuple[float, int]]:
        problem, pins = self.problem, self.problem.pins
        counts = range(1 if self.scope.on_gpu else problem.slot_count) if pins.host_slots is None else [pins.host_slots]
        gpus, ends = pins.gpus, (problem.slot_count, problem.parts.count)
        roots = [
            (problem.host_time(count) + bound(gpus, count, *ends), count)
            for count in counts
            if problem.host_holds(count, problem.parts.first[count])
        ]
        return sorted(root for root in roots if root[0] < inf)

    def _descend(self, host_slots: int, bound: Bound, width: int | None, whole_layers: bool) -> None:
        level = [_State(0.0, self.problem.host_time(host_slots), self.problem.pins.gpus, False, ())]
        while level:
            children: list[_State] = []
            for state in level:
                if state.bound >= self.best_time * _TIE:
                    continue
                for gpu, rest in self._choices(state):
                    self._finish(state, gpu, rest, host_slots, width is None, whole_layers)
                    children += self._children(state, gpu, rest, host_slots, bound, width is None, whole_layers)
            level = self._select(children, host_slots, bound, width, whole_layers)

    def _choices(self, state: _State) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Each GPU that can come before the placed ones, and the GPUs left after it."""
        pins, seen = self.problem.pins, set()
        for at in reversed(range(len(state.gpus))):
            gpu = state.gpus[at]
            if pins.ordered:
                yield gpu, state.gpus[:at]
                if gpu in pins.required:
                    return
            elif (twin := self.problem.likeness[gpu]) not in seen:
                seen.add(twin)
                yield gpu, state.gpus[:at] + state.gpus[at + 1 :]

    def _ends(self, state: _State) -> tuple[int, int]:
        return (
            (state.runs[0].slot, state.runs[0].part)
            if state.runs
            else (self.problem.slot_count, self.problem.parts.count)
        )

    def _children(
        self,
        state: _State,
        gpu: int,
        rest: tuple[int, ...],
        host_slots: int,
        bound: Bound,
        exhaustive: bool,
        whole: bool,
    ) -> list[_State]:
        problem, remote = self.problem, bool(self._gpus[gpu].remote)
        slot_end, part_end = self._ends(state)
        if not rest or (remote and part_end != problem.parts.first[slot_end]):
            return []
        # A local GPU either has another before it, or is the one that stages, with only remote ones before it.
        remotes = tuple(other for other in rest if self._gpus[other].remote)
        variants = [(rest, state.needs_stager or not remote)] if remote or remotes != rest else []
        if remotes and not remote and problem.pins.required.isdisjoint(set(rest) - set(remotes)):
            variants.append((remotes, False))
        whole_run = Run(gpu, host_slots, slot_end, problem.parts.first[host_slots], part_end)
        drafts = problem.drafts(whole_run)
        room = self._room.at_most[gpu] if exhaustive else self._room.likely(gpu, drafts=drafts)
        faster = sum(self._likely[other] for other in rest if problem.speed.rates[other] < problem.speed.rates[gpu])
        children = []
        for gpus, needs_stager in variants:

            def child(run: Run, gpus: tuple[int, ...] = gpus, needs_stager: bool = needs_stager) -> float:
                """Keeps `run` if it could lead to a better split, and returns its bound less its crossings."""
                crossings = self._crossing_time(run)
                time = state.time + problem.run_time(run) + crossings
                least = time + bound(gpus, host_slots, run.slot, run.part)
                if least < self.best_time * _TIE and (run.slot < slot_end or run.part < part_end or required):
                    children.append(_State(least, time, gpus, needs_stager, (run, *state.runs)))
                return least - crossings

            required = gpu in problem.pins.required
            if exhaustive:
                self._spend(every_cut(problem, whole_run, room, faster, whole or remote, child, self.best_time))
            else:
                for run in likely_cuts(problem, whole_run, room, faster, whole or remote):
                    child(run)
        return children

    def _select(
        self, children: list[_State], host_slots: int, bound: Bound, width: int | None, whole: bool
    ) -> list[_State]:
        """The best children whose newest run really fits, one for each set of GPUs and cuts left."""
        heapify(children)
        kept: dict[object, _State] = {}
        while children and len(kept) != width:
            state = heappop(children)
            run = state.runs[0]
            key = (tuple(self.problem.likeness[gpu] for gpu in state.gpus), state.needs_stager, run.slot, run.part)
            if key in kept or state.bound >= self.best_time * _TIE:
                continue
            stages = not state.needs_stager and not self._gpus[run.gpu].remote
            short = self._shortfall(run, False, stages, host_slots, self.problem.parts.first[host_slots])
            if short <= 0:
                kept[key] = state
            elif width and (smaller := self._shrink(run, short, whole or bool(self._gpus[run.gpu].remote))):
                time = state.time + self._cost(smaller) - self._cost(run)
                least = time + bound(state.gpus, host_slots, smaller.slot, smaller.part)
                heappush(children, state._replace(bound=least, time=time, runs=(smaller, *state.runs[1:])))
        return list(kept.values())

    def _shrink(self, run: Run, short: float, whole_layers: bool) -> Run | None:
        parts = self.problem.parts
        part = bisect_left(parts.sizes, parts.sizes[run.part] + short)
        if not whole_layers and part <= run.part_end:
            return run._replace(part=part)
        if run.slot + 1 >= run.slot_end:
            return None
        return run._replace(slot=run.slot + 1, part=parts.first[run.slot + 1] if whole_layers else run.part_end)

    def _finish(
        self, state: _State, gpu: int, rest: tuple[int, ...], host_slots: int, exhaustive: bool, whole: bool
    ) -> None:
        """Make `gpu` the first: it takes every slot that is left, and as many parts as it can."""
        problem, parts = self.problem, self.problem.parts
        slot_end, part_end = self._ends(state)
        remote, least_part = bool(self._gpus[gpu].remote), parts.first[host_slots]
        if not problem.pins.required.isdisjoint(rest) or (
            remote and (state.needs_stager or part_end != parts.first[slot_end])
        ):
            return
        run = Run(gpu, host_slots, slot_end, least_part, part_end)
        last_part = part_end if self._spills and not (whole or remote) else least_part
        while run.part <= last_part:
            self._spend(1)
            short = problem.size(run) - (self._room.at_most[gpu] if exhaustive else self._likely[gpu])
            if short <= 0:
                time = state.time + self._cost(run) + problem.spill_time(gpu, host_slots, run.part)
                if not problem.host_holds(host_slots, run.part):
                    return
                if time >= self.best_time * _TIE:
                    if problem.speed.rates[gpu] < problem.speed.rates[CPU]:
                        return
                elif (short := self._shortfall(run, True, not remote, host_slots, run.part)) <= 0:
                    self.offer((run, *state.runs), time)
                elif exhaustive:
                    short = 0
            run = run._replace(part=max(run.part + 1, bisect_left(parts.sizes, parts.sizes[run.part] + short)))

    def _cost(self, run: Run) -> float:
        return self.problem.run_time(run) + self._crossing_time(run)

    def _crossing_time(self, run: Run) -> float:
        """Each layer that `run` is the first to take from, and does not take whole, sends a token there and back."""
        parts = self.problem.parts
        untouched = min(parts.layers_below[run.slot_end], parts.layers_down[run.part_end])
        whole_from = min(untouched, max(parts.layers_below[run.slot], parts.layers_up[run.part]))
        return 2 * GPU_HOP * (whole_from - min(parts.layers_below[run.slot], parts.layers_down[run.part]))

    def _shortfall(self, run: Run, first: bool, stages: bool, host_slots: int, host_parts: int) -> float:
        drafts = self.problem.drafts(run)
        if not self.scope.checked:
            spills = host_parts > self.problem.parts.first[host_slots]
            return self.problem.size(run) - self._room.likely(run.gpu, first, drafts, host_slots * first, spills)
        self._spend(_CHECK_WORK)
        role = Role(first, stages, drafts, not host_slots, self.scope.pipeline)
        return -self.problem.usage(run, role, host_slots, host_parts).headroom_bytes

    def _spend(self, work: int) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise OutOfWorkError
