"""The ops that the layer builders are written in. Each appends nodes in the order in which ggml runs them."""

from ggplan.memory.cache import Caches
from ggplan.memory.config import Config
from ggplan.memory.graph.kernels import Kernels
from ggplan.memory.graph.node import UNASSIGNED, Node
from ggplan.memory.layers import Layer, Layout
from ggplan.memory.site import HOST, Site, View
from ggplan.memory.weights import tensor_bytes

FLOAT = 4
OFFLOAD_MIN_BATCH = 32


def host_weight(size: int) -> Node:
    weight = Node(size, backend=HOST)
    weight.weight = True
    return weight


class Builder:
    def __init__(self, layout: Layout, config: Config, caches: Caches, kernels: Kernels, view: View) -> None:
        self.layout, self.config, self.caches, self.kernels, self.view = layout, config, caches, kernels, view
        self.nodes: list[Node] = []
        self.expanded = 0
        self.inputs: dict[object, Node] = {}
        self.tokens = config.tokens  # falls to the number of outputs in the last block
        self.host_rope_factors = tuple(host_weight(tensor.nbytes) for tensor in layout.rope_tensors[:1])
        self.enter(layout.input, Site(HOST))

    def enter(self, layer: Layer, site: Site) -> None:
        self.layer, self.home = layer, site.home
        self.cache_home = site.home if self.config.kv_offload else HOST
        self.unused = dict(layer.tensors)
        self._moves = dict(site.moves)
        self._host_weights: dict[object, Node] = {}

    def has(self, stem: str) -> bool:
        return f"{stem}.weight" in self.layer.tensors

    def first_of(self, *stems: str) -> str | None:
        """The first of these weights that the layer has and has not used."""
        return next((stem for stem in stems if f"{stem}.weight" in self.unused), None)

    def shape(self, stem: str) -> tuple[int, ...]:
        return (*self.layer.tensors[f"{stem}.weight"].shape, 1, 1)

    def place(self, name: str) -> int:
        return self._moves.get(name, self.home)

    def floats(self, width: int) -> int:
        """The bytes of `width` floats for each token."""
        return FLOAT * width * self.tokens

    def input(self, name: object, size: int) -> Node:
        if name not in self.inputs:
            self.inputs[name] = Node(size, backend=HOST)
        return self.inputs[name]

    def op(self, size: int, *sources: Node, on: int = UNASSIGNED) -> Node:
        node = Node(size, sources, on)
        self.nodes.append(node)
        return node

    def map(self, *sources: Node) -> Node:
        """An element-wise op, which can work in place."""
        node = Node(sources[0].size, sources, UNASSIGNED, True)
        self.nodes.append(node)
        return node

    def expand(self) -> None:
        """Marks a ggml_build_forward_expand. Later nodes enter the real graph only when something needs them."""
        self.expanded = len(self.nodes)

    def cached(self, size: int) -> Node:
        """A view of the layer's cache."""
        return Node(size, backend=self.cache_home)

    def store(self, *sources: Node) -> None:
        """A write into the cache, which runs where the cache is."""
        self.op(0, *sources, on=self.cache_home)

    def with_weight(self, node: Node, place: int, name: object, weight_bytes: int) -> Node:
        """Runs `node` where its weight is; or, for a host weight and a prompt, on the first GPU with a copy."""
        node.backend = place
        if place == HOST and self.tokens >= OFFLOAD_MIN_BATCH and self.view.offload_to != HOST:
            weight = self._host_weights.setdefault(name, host_weight(weight_bytes))
            node.backend, node.sources = self.view.offload_to, (weight, *node.sources)
        return node

    def apply(self, node: Node, name: str) -> Node:
        self.unused.pop(name, None)
        place = self._moves.get(name, self.home)
        return self.with_weight(node, place, name, tensor_bytes(self.layer.tensors[name]) if place == HOST else 0)

    def adjust(self, x: Node, name: str) -> Node:
        """Adds a bias or applies a scale, if the layer has it."""
        if name not in self.layer.tensors:
            return x
        if x.backend == self.place(name) != HOST:  # in place on the same GPU, it changes no address
            self.unused.pop(name, None)
            return x
        return self.apply(self.map(x), name)

    def norm(self, x: Node, stem: str | None) -> Node:
        normed = self.map(x)
        if self.view.all_slots_on_gpus or self.config.tokens < OFFLOAD_MIN_BATCH:
            normed.backend = self.home
        return self.adjust(self.adjust(normed, f"{stem}.weight"), f"{stem}.bias")

    def norm_if(self, x: Node, *stems: str) -> Node:
        stem = self.first_of(*stems)
        return self.norm(x, stem) if stem else x

    def project(self, x: Node, stem: str) -> Node:
        """A matrix product, or one for each head if the weight has three dimensions."""
        name = f"{stem}.weight"
        inputs, outputs, heads = self.shape(stem)[:3]
        result = self.apply(self.op(self.floats(outputs * heads), x), name)
        result.scratch = (
            Kernels.matmul_scratch,
            self.layer.tensors[name].type,
            inputs,
            outputs,
            self.tokens * heads,
            heads,
        )
        return self._finish(result, x, stem)

    def project_experts(self, x: Node, stem: str, choice: Node) -> Node:
        name, used = f"{stem}.weight", max(1, self.layer.experts_used)
        inputs, outputs = self.shape(stem)[:2]
        result = self.apply(self.op(self.floats(outputs * used), x, choice), name)
        result.scratch = (Kernels.expert_scratch, self.layer.tensors[name].type, inputs, outputs, self.tokens, used)
        return self._finish(result, x, stem)

    def _finish(self, result: Node, x: Node, stem: str) -> Node:
        """A product's scale, LoRA terms and bias."""
        name = f"{stem}.weight"
        if f"{stem}.scale" in self.unused:
            result = self.adjust(result, f"{stem}.scale")
        adapters = self.layer.adapters.get(name, ())
        for down, up in zip(adapters[::2], adapters[1::2], strict=False):
            rank, inputs = min(down.shape[:2]), self.layer.tensors[name].shape[0]
            narrow = self.with_weight(self.op(self.floats(rank), x), self.place(name), down, down.nbytes)
            wide = self.with_weight(self.op(result.size, narrow), self.place(name), up, up.nbytes)
            narrow.scratch = (Kernels.matmul_scratch, down.type, inputs, rank, self.tokens)
            wide.scratch = (Kernels.matmul_scratch, up.type, rank, result.size // self.floats(1), self.tokens)
            result = self.map(result, wide)
        return self.adjust(result, f"{stem}.bias")
