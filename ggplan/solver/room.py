"""How many bytes of weights and cache each GPU can take, before its own run is known."""

from functools import cached_property

from ggplan.memory import overhead
from ggplan.memory.estimator import Role
from ggplan.solver.problem import Problem, Run

_LEAST_COMPUTE_SHARE = 0.7  # of a reference run's; gaps in the buffer account for the rest
_LONGEST_PATTERN = 8  # slots in which every kind of layer appears


class Room:
    def __init__(self, problem: Problem, pipeline: bool) -> None:
        self._problem, self._pipeline = problem, pipeline
        self._likely: dict[object, float] = {}

    def likely(
        self, gpu: int, first: bool = False, drafts: bool = False, host_slots: int = 0, spills: bool = False
    ) -> float:
        """A close guess, from a reference run in the same role."""
        key = (gpu, first, drafts, bool(host_slots), spills)
        if key not in self._likely:
            problem, parts = self._problem, self._problem.parts
            slot = problem.slot_count // 2 if host_slots else 0
            part = max(parts.first[slot], parts.first[problem.slot_count // 2] if spills else 0)
            role = Role(first, first and not problem.estimator.rig.gpus[gpu].remote, drafts, not slot, self._pipeline)
            self._likely[key] = self._left(Run(gpu, slot, problem.slot_count, part, parts.count), role)
        return self._likely[key]

    @cached_property
    def at_most(self) -> dict[int, float]:
        """A bound that no run can exceed."""
        return {gpu: self._at_most(gpu) for gpu in self._problem.pins.gpus}

    def _at_most(self, gpu: int) -> float:
        problem, parts = self._problem, self._problem.parts
        card = problem.estimator.rig.gpus[gpu]
        fixed = overhead.context_bytes(card) + card.correction_bytes + problem.estimator.margins[gpu]
        bare = card.free_bytes - fixed - parts.pinned_sizes[gpu]
        roomiest = self.likely(gpu)
        if parts.count:  # a GPU with parts and no slots runs no attention
            run = Run(gpu, 0, 0, 0, parts.count)
            roomiest = max(roomiest, self._left(run, Role(False, False, False, True, False)))
        # A run too short to hold every kind of layer may need next to no compute buffer.
        return max(bare - _LEAST_COMPUTE_SHARE * (bare - roomiest), min(bare, self._short_run_bytes))

    @cached_property
    def _short_run_bytes(self) -> float:
        problem, first = self._problem, self._problem.parts.first
        kinds = {(layer.cache, layer.state, len(layer.tensors)) for layer in problem.estimator.layout.blocks}
        length = 2 if len(kinds) == 1 else _LONGEST_PATTERN
        starts = range(max(1, problem.slot_count - length + 1))
        ends = (min(problem.slot_count, start + length) for start in starts)
        return max(problem.size(Run(0, a, b, first[a], first[b])) for a, b in zip(starts, ends, strict=True))

    def _left(self, run: Run, role: Role) -> float:
        return self._problem.usage(run, role, run.slot, run.part).headroom_bytes + self._problem.size(run)
