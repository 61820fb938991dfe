"""ggml_backend_sched: gives each node a backend, cuts the graph into splits, and copies their inputs."""

from collections.abc import Iterable, Sequence

from ggplan.memory.graph.node import UNASSIGNED, Node
from ggplan.memory.site import HERE, HOST


def schedule(nodes: Sequence[Node], fuses: bool) -> tuple[list[Node], list[Node]]:
    """The nodes in running order, with each split's copies ahead of it; and those copies."""
    for gpus_only in (True, False):
        _spread(nodes, gpus_only)
        _spread(reversed(nodes), gpus_only)

    order: list[Node] = []
    split: list[Node] = []
    copies: dict[tuple[Node, int], Node] = {}
    current = UNASSIGNED
    for node in nodes:
        backend = node.backend
        sources = node.sources + node.keep if node.keep and fuses and backend == HERE else node.sources
        foreign = [source for source in sources if source.base.backend != backend]
        # A host weight starts a split of its own, so that the previous one's memory can be used again.
        if backend != current or (foreign and any(source.weight for source in node.sources)):
            order += split
            split, current = [], backend
        if foreign:
            for source in foreign:
                if (source, backend) not in copies:
                    copies[source, backend] = Node(source.span or source.size, (source,), backend)
                    order.append(copies[source, backend])
            sources = tuple(copies.get((source, backend), source) for source in sources)
        node.sources = sources
        split.append(node)
    return order + split, list(copies.values())


def _spread(nodes: Iterable[Node], gpus_only: bool) -> None:
    """Nodes with no weight join the one before them."""
    current = UNASSIGNED
    for node in nodes:
        if node.backend == UNASSIGNED:
            if node.tied_to is None or node.tied_to == current:
                node.backend = current
        else:
            current = UNASSIGNED if gpus_only and node.backend == HOST else node.backend
