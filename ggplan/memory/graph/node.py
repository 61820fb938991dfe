"""A tensor of the graph, reduced to what the scheduler and the allocator look at."""

from typing import Any

UNASSIGNED = -1

# A method of Kernels and its arguments. It is sized later, so that one replay serves every card.
ScratchRequest = tuple[Any, ...]


class Node:
    # Defaults live on the class: thousands of nodes are made for a plan, and few change any.
    weight = False
    keep: tuple["Node", ...] = ()  # held until this node has run, for a fused CUDA kernel
    tied_to: int | None = None  # it reads a GPU's own buffer, so no other GPU can run it
    scratch: ScratchRequest | None = None
    span = 0  # of a view with gaps: the bytes that a copy of it takes
    users = 0
    offset = 0
    held = False  # it has a block of the compute buffer

    def __init__(
        self, size: int, sources: tuple["Node", ...] = (), backend: int = UNASSIGNED, inplace: bool = False
    ) -> None:
        self.size = size
        self.sources = sources
        self.backend = backend
        self.inplace = inplace  # may overwrite a source of its size that nothing else needs
        self.base = self  # the tensor that it is a view of

    def view(self, size: int | None = None) -> "Node":
        view = Node(self.size if size is None else size)
        view.base = self.base
        return view

    def columns(self, size: int) -> "Node":
        """A view of some of each row."""
        view = self.view(size)
        view.span = self.size
        return view
