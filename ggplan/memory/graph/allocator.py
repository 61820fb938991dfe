"""ggml_gallocr: places each tensor in the tightest gap. The buffer is as large as the highest address used."""

from bisect import bisect
from collections.abc import Sequence

from ggplan.memory.graph.node import Node
from ggplan.memory.weights import CUDA_ALIGNMENT

_MASK = CUDA_ALIGNMENT - 1


class _Buffer:
    def __init__(self) -> None:
        self.peak = 0
        self._top = 0
        self._starts: list[int] = []
        self._sizes: list[int] = []

    def allocate(self, node: Node) -> None:
        size = (node.size + _MASK) & ~_MASK
        best, best_size = -1, 1 << 80
        for index, gap in enumerate(self._sizes):
            if size <= gap <= best_size:
                best, best_size = index, gap
        node.held = True
        if best < 0:
            node.offset = self._top
            self._top += size
            if self._top > self.peak:
                self.peak = self._top
            return
        node.offset = self._starts[best]
        if best_size == size:
            del self._starts[best], self._sizes[best]
        else:
            self._starts[best] += size
            self._sizes[best] -= size

    def free(self, node: Node) -> None:
        node.held = False
        start, size = node.offset, (node.size + _MASK) & ~_MASK
        starts, sizes = self._starts, self._sizes
        at = bisect(starts, start)
        if at and starts[at - 1] + sizes[at - 1] == start:
            at -= 1
            start, size = starts.pop(at), size + sizes.pop(at)
        if start + size == self._top:
            self._top = start
        elif at < len(starts) and starts[at] == start + size:
            starts[at] = start
            sizes[at] += size
        else:
            starts.insert(at, start)
            sizes.insert(at, size)


def peak_bytes(order: Sequence[Node], backend: int, inputs: Sequence[Node], resident: set[Node]) -> int:
    """The buffer that `backend` needs to run `order`. `resident` nodes have their memory elsewhere."""
    for node in order:
        for source in node.sources:
            source.base.users += 1
    buffer = _Buffer()
    for node in inputs:
        if node.backend == backend and node not in resident:
            buffer.allocate(node)
    for node in order:
        if node.backend == backend and node.size and node not in resident:
            for source in node.sources if node.inplace else ():
                if source.held and source.users == 1 and source.size == node.size:
                    node.offset, node.held, source.held = source.offset, True, False
                    break
            else:
                buffer.allocate(node)
        for source in node.sources:
            base = source.base
            base.users -= 1
            if base.held and not base.users:
                buffer.free(base)
    return buffer.peak
