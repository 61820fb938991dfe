"""The buffers that one context allocates on one device."""

from collections.abc import Sequence
from typing import NamedTuple

from ggplan.memory.cache import Caches
from ggplan.memory.config import Config
from ggplan.memory.graph.builder import FLOAT, Builder
from ggplan.memory.graph.kernels import Kernels, kernel_class
from ggplan.memory.graph.replay import Compute, Step, replay
from ggplan.memory.layers import INPUT, Layer, Layout
from ggplan.memory.site import HERE, HOST, Site, View
from ggplan.memory.weights import tensor_bytes, weight_sizes
from ggplan.units import MiB

_UNVERIFIED_BYTES = 64 * MiB
_FOREIGN = -1
_REPEATS = 3  # addresses take a few layers to settle into a cycle
_CPU_KERNELS = Kernels((0, 0), 0, local=False)


class Buffers(NamedTuple):
    weights: int = 0
    cache: int = 0
    compute: int = 0
    pool: int = 0

    def plus(self, other: "Buffers") -> "Buffers":
        return Buffers(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


class _Share(NamedTuple):
    """One layer's part in a device's buffers."""

    weights: int
    holds_cache: bool
    graph: int  # equal for layers that add the same nodes to the graph


class Weights:
    """What does not depend on the context, worked out once for a model."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.sizes = {layer.index: weight_sizes(layer) for layer in (layout.input, *layout.slots)}
        self._shares: dict[tuple[int, Site, int], _Share] = {}
        self._graphs: dict[object, int] = {}

    def share(self, layer: Layer, site: Site, place: int) -> _Share:
        key = (layer.index, site, place)
        if key not in self._shares:
            sizes, moves = self.sizes[layer.index], dict(site.moves)
            weights = sum(size for name, size in sizes.items() if moves.get(name, site.home) == place)
            # A weight's own type matters only when it is copied from the host.
            tensors = tuple(
                (name, tensor.shape, tensor.type if moves.get(name, site.home) == HOST else kernel_class(tensor.type))
                for name, tensor in layer.tensors.items()
            )
            shape = (layer.cache, layer.heads, layer.kv_heads, layer.indexer_length, tuple(layer.adapters))
            graph = (tensors, shape, site, layer.index == self.layout.last_block)
            self._shares[key] = _Share(weights, site.home == place, self._graphs.setdefault(graph, len(self._graphs)))
        return self._shares[key]


class BufferSizer:
    def __init__(self, weights: Weights, config: Config) -> None:
        self.weights, self.layout, self.config = weights, weights.layout, config
        self.caches = Caches(self.layout, config)
        self.cache_sizes = [self.caches.size(layer) for layer in self.layout.slots]
        self._replays: dict[object, Compute] = {}
        self._computes: dict[object, tuple[int, int]] = {}

    def on_device(self, view: View, kernels: Kernels) -> Buffers:
        return self._buffers(view, HERE, kernels)

    def on_host(self, view: View) -> Buffers:
        return self._buffers(view, HOST, _CPU_KERNELS)

    def _buffers(self, view: View, place: int, kernels: Kernels) -> Buffers:
        layout, config = self.layout, self.config
        weights = cache = 0
        steps: list[Step] = []
        graphs: list[int] = []
        expected = INPUT
        for step in view.layers:
            layer, site = step
            share = self.weights.share(layer, site, place)
            weights += share.weights
            if layer.index != INPUT and (share.holds_cache if config.kv_offload else place == HOST):
                cache += self.cache_sizes[layer.index]
            if layer.nextn:
                continue
            if layer.index > expected and expected <= layout.last_block:
                steps.append(None)
                graphs.append(_FOREIGN)
            steps.append(step)
            graphs.append(share.graph)
            expected = layer.index + 1
        if expected <= len(layout.blocks):
            steps.append(None)
            graphs.append(_FOREIGN)

        kept = _representatives(graphs, 1 if view.rough else _REPEATS)
        key = (tuple([graphs[at] for at in kept]), view[1:], place, kernels.graph_class)
        if (key, kernels) not in self._computes:
            if key not in self._replays:
                builder = Builder(layout, config, self.caches, kernels, view)
                self._replays[key] = replay(builder, [steps[at] for at in kept], place)
            size, requests = self._replays[key]
            self._computes[key, kernels] = self._with_allowance(size, kernels.pool_bytes(requests))
        return Buffers(weights + self._shared_weights(view, place), cache, *self._computes[key, kernels])

    def _shared_weights(self, view: View, place: int) -> int:
        """RoPE factors go to every device with a block; a tied head is not copied beside its original."""
        layout = self.layout
        (_, input_site), (last, last_site) = view.layers[0], view.layers[-1]
        size = sum(map(tensor_bytes, layout.rope_tensors)) if any(s.home == place for _, s in view.layers[1:]) else 0
        head = last.tensors.get("output.weight")
        if head and head is layout.input.tensors.get("token_embd.weight"):
            original = dict(input_site.moves).get(head.name, HOST)
            if original == dict(last_site.moves).get("output.weight", last_site.home) == place:
                size -= tensor_bytes(head)
        return size

    def _with_allowance(self, size: int, pool: int) -> tuple[int, int]:
        """Room for what an architecture's graph has beyond the one that was replayed."""
        layout, config, rule = self.layout, self.config, self.layout.rule
        if not size:
            return size, pool
        per_token = rule.spare_residuals * layout.width + rule.spare_scores * config.cells
        size += FLOAT * config.tokens * per_token
        if layout.verified:
            return size, pool
        streams = max(1, layout.model.number("hyper_connection.count"))
        pairs = max(layer.heads for layer in layout.blocks) * config.tokens if rule.recurrent != "none" else 0
        size += FLOAT * config.tokens * (4 * streams * layout.width + 2 * pairs)
        return size * 5 // 4 + _UNVERIFIED_BYTES, pool * 5 // 4 + _UNVERIFIED_BYTES


def _representatives(graphs: Sequence[int], repeats: int) -> list[int]:
    """The positions worth replaying: a stretch is cut out once each of its steps has been seen `repeats` times."""
    seen: dict[tuple[int, ...], int] = {}
    kept: list[int] = []
    start = 0  # kept[start:] has shown nothing new
    for at, graph in enumerate(graphs):
        recent = tuple(graphs[max(0, at - min(repeats, 2)) : at + 1])
        seen[recent] = count = seen.get(recent, 0) + 1
        if count <= repeats:
            kept.append(at)
            start = len(kept) - 1
            continue
        # Cutting back to an earlier step of the same graph leaves only neighbours that really occur.
        for index in range(start, len(kept)):
            if graphs[kept[index]] == graph:
                del kept[index + 1 :]
                break
        else:
            kept.append(at)
    return kept
