"""The graph of a layer's attention."""

from ggplan.memory.graph.builder import FLOAT, Builder
from ggplan.memory.graph.kernels import Kernels, has_flash_attention
from ggplan.memory.graph.node import Node
from ggplan.memory.layers import Cache
from ggplan.memory.site import HOST
from ggplan.memory.weights import cuda_bytes
from ggplan.model.ggml_types import TYPES

_HALF = 2
_INDEX = 8


def attention(g: Builder, x: Node) -> Node:
    out = _latent(g, x) if g.has("attn_kv_a_mqa") else _heads(g, x)
    g.expand()
    if g.first_of("attn_gate"):
        out = g.map(out, g.map(g.project(x, "attn_gate")))
    out = g.norm_if(out, "attn_sub_norm")
    return g.project(out, "attn_output") if g.has("attn_output") else out


def _rope(g: Builder, x: Node) -> Node:
    if not g.layout.rule.rope:
        return x
    axes = 4 if g.layout.model.has("rope.dimension_sections") else 1
    node = g.map(x, g.input("positions", g.floats(axes)))
    if g.host_rope_factors and not (g.layer.cache is Cache.WINDOW and g.layout.rule.window_period == 0):
        if g.home == HOST:
            node.sources += g.host_rope_factors
        else:
            node.tied_to = g.home
    return node


def _heads(g: Builder, x: Node) -> Node:
    layer = g.layer
    sizes = {
        "q": g.floats(layer.heads * layer.key_length),
        "k": g.floats(layer.kv_heads * layer.key_length),
        "v": g.floats(layer.kv_heads * layer.value_length),
    }
    fused = g.project(x, "attn_qkv") if g.first_of("attn_qkv") else None
    rotations = dict(zip("kv", g.caches.rotations(layer), strict=True)) if layer.cache is not Cache.NONE else {}
    raw: dict[str, Node] = {}
    made: dict[str, Node] = {}
    # The order in which llama.cpp adds them to the graph differs between its caches.
    for part in "qkv" if g.layout.window or layer.cache is Cache.NONE else "qvk":
        if fused or g.has(f"attn_{part}"):
            raw[part] = fused or g.project(x, f"attn_{part}")
        elif part == "v" and "k" in raw:
            raw[part] = raw["k"]
        elif part == "q":
            raw[part] = g.op(sizes[part], x)
        else:
            continue
        node = raw[part].columns(sizes[part]) if raw[part].size > sizes[part] else raw[part].view()
        if part != "v":
            node = _rope(g, g.norm_if(node, f"attn_{part}_norm"))
        elif g.layout.model.architecture in ("gemma3n", "gemma4"):
            node = g.map(node)
        elif fused and rotations.get("v"):
            node = g.op(node.size, node)  # made contiguous
        rotation = "v" if part == "v" else "k"
        made[part] = _rotate(g, node, rotations.get(rotation, 0), rotation)
    out = _attend(g, made["q"], [made[part] for part in "kv" if part in made])
    out = _rotate(g, out, rotations.get("v", 0), "v")
    if not fused and raw["q"].size == 2 * sizes["q"]:  # half of the projection is a gate
        out = g.map(out, g.map(g.op(sizes["q"], raw["q"].view())))
    return out


def _latent(g: Builder, x: Node) -> Node:
    """Multi-head latent attention. Older files expand the latent into a full K and V."""
    layer = g.layer
    rope_length = g.layout.model.number("rope.dimension_count")
    if g.has("attn_q_a") and g.has("attn_q_b"):
        query = g.project(g.norm(g.project(x, "attn_q_a"), "attn_q_a_norm"), "attn_q_b")
    else:
        query = g.project(x, "attn_q") if g.has("attn_q") else x
    absorbed = g.project(query.view(), "attn_k_b") if g.has("attn_k_b") else query.view()
    positional = _rope(g, query.view(g.floats(layer.heads * rope_length)))
    query = g.op(g.floats(layer.heads * layer.key_length), absorbed, positional)
    rotation = 0 if g.layout.mla else g.caches.rotations(layer)[0]  # a latent cache has the matrix, and no use for it
    query = _rotate(g, query, rotation)

    compressed = g.project(x, "attn_kv_a_mqa")
    latent = g.norm(compressed.view(max(0, compressed.size - g.floats(rope_length))), "attn_kv_a_norm")
    stored = []
    if g.has("attn_kv_b"):
        latent = g.project(latent, "attn_kv_b")
        stored.append(g.op(g.floats(layer.kv_heads * layer.value_length), latent.view()))
    key = g.op(
        g.floats(layer.kv_heads * layer.key_length), latent.view(), _rope(g, compressed.view(g.floats(rope_length)))
    )
    return _attend(g, query, [_rotate(g, key, rotation), *stored], "attn_v_b" if g.has("attn_v_b") else None)


def _rotate(g: Builder, x: Node, side: int, which: str = "k") -> Node:
    return g.with_weight(g.op(x.size, x.view()), g.cache_home, which, FLOAT * side * side).view() if side else x


def _attend(g: Builder, query: Node, new: list[Node], expansion: str | None = None) -> Node:
    layer, config = g.layer, g.config
    if layer.cache is Cache.NONE:
        cells, streams, kinds = g.tokens, 1, [TYPES["F16" if config.flash_attn else "F32"]] * 2
        cache = [g.op(node.size // 2, node.view()) if config.flash_attn else node.view() for node in new]
    else:
        cells, streams = g.caches.cells(layer), config.streams
        rows = g.caches.rows(layer)
        kinds = [kind for kind, _ in rows]
        for part, node in enumerate(new):
            # A transposed V is written element by element, with an index for each.
            scattered = part == 1 and not config.flash_attn
            indices = _INDEX * g.tokens * (rows[-1][1] if scattered else 1)
            if scattered and node.span:
                node = g.op(node.size, node)
            g.store(node, g.input((layer.cache, "indices", part), indices))
        cache = [
            g.cached(cuda_bytes(kind, layer.key_length, kind.row_bytes(length) * cells * streams))
            for kind, length in rows
        ]
        if g.layout.mla:
            cache.append(cache[0].view())
    if g.layout.mla and g.cache_home == HOST and len(kinds) == 1:
        kinds *= 2  # V is a view of K, but each is copied to the GPU, and then converted, on its own
    lengths = [layer.key_length, layer.value_length][: len(kinds)]
    elements = [length * layer.kv_heads * cells * streams for length in lengths]
    mask = g.input((layer.cache, "mask"), cells * g.tokens * (_HALF if config.flash_attn else FLOAT))
    if g.layout.rule.indexer != "none":
        mask = _select_cells(g, query, mask, cells)
    queries = g.tokens * layer.heads
    out_bytes = FLOAT * queries * layer.value_length

    if config.flash_attn:
        for part, length in enumerate((layer.key_length, layer.value_length)):
            if (kinds * 2)[part].name == "F32":
                cache[part] = g.op(_HALF * length * layer.kv_heads * cells * streams, cache[part])
        converted = sum(
            _HALF * count for kind, count in zip(kinds, elements, strict=True) if kind.name not in ("F16", "F32")
        )
        if has_flash_attention(layer, kinds[0], kinds[-1]):
            out = g.op(out_bytes + converted, query.view(), *cache, mask)
            out.tied_to = None if g.cache_home == HOST else g.cache_home
            if config.lists_cells and layer.cache is not Cache.NONE:
                out.sources += (g.input((layer.cache, "rows"), FLOAT * cells * config.sequences),)
            out.scratch = (Kernels.flash_attention_scratch, layer.value_length, queries)
        else:
            out = g.op(out_bytes, query.view(), *cache, mask, on=HOST)
        if expansion:
            expanded = g.project(out.view(out_bytes), expansion)
            return g.op(expanded.size, expanded.view()).view()
        return out.view(out_bytes)

    if not cache:
        return query
    value, kv_heads = cache[-1], layer.kv_heads * streams
    if g.layout.mla or layer.cache is Cache.NONE:
        value = g.op(kinds[-1].row_bytes(layer.value_length * kv_heads * cells), value)
    scores = g.op(FLOAT * cells * queries, cache[0], query.view())
    scores.scratch = (Kernels.scores_scratch, kinds[0], layer.key_length, cells, queries, kv_heads)
    scores = g.map(scores, mask)
    if "attn_sinks.weight" in layer.tensors:
        g.apply(scores, "attn_sinks.weight")
    out = g.op(out_bytes, value, scores)
    out.scratch = (Kernels.matmul_scratch, kinds[-1], cells, layer.value_length, queries, kv_heads)
    if expansion:
        out = g.project(out, expansion)
    out = g.op(out.size, out.view())
    if not config.kv_offload:
        out.backend = HOST
    return out


def _select_cells(g: Builder, query: Node, mask: Node, cells: int) -> Node:
    """Sparse attention: an indexer scores every cell, and the best go into a new mask."""
    scores = g.op(g.floats(cells), query.view(), g.input("indexer mask", g.floats(cells)))
    scores.scratch = (Kernels.fixed_scratch, 2 * scores.size)  # sorting them
    return g.op(mask.size, g.op(mask.size, mask), scores, mask)
