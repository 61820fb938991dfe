"""The graph of a layer's recurrent mixer: gated delta net, Mamba-2, or a short convolution."""

from ggplan.memory.graph.builder import FLOAT, Builder
from ggplan.memory.graph.kernels import Kernels
from ggplan.memory.graph.node import Node

_SCAN_CHUNK = 256


def recurrent(g: Builder, x: Node) -> Node:
    if g.has("ssm_out") and g.has("attn_qkv") and g.has("attn_gate"):
        return _delta_net(g, x)
    if g.has("ssm_out") and g.has("ssm_in") and g.has("ssm_conv1d") and not g.has("ssm_x"):
        return _mamba2(g, x)
    if g.has("shortconv.in_proj") and g.has("shortconv.out_proj"):
        return _short_convolution(g, x)
    # The other mixers' projections are counted with the layer's unknown weights.
    return g.op(x.size, x, *(_state(g, part) for part in range(len(g.layer.state))))


def _state_bytes(g: Builder, part: int) -> int:
    return FLOAT * g.layer.state[part] * g.config.sequences


def _state(g: Builder, part: int) -> Node:
    """The sequences' states, gathered from the cache."""
    g.store()
    size = _state_bytes(g, part)
    gathered = g.op(size, g.cached(size * (1 + g.config.rollback)), g.input("sequences", FLOAT * g.config.sequences))
    g.store(gathered.view(0))
    return gathered


def _extend(g: Builder, history: Node, x: Node) -> Node:
    """The convolution's input: the stored history, then the new tokens."""
    window = g.op(history.size + x.size, history.view(), x)
    g.store(window.view(history.size))
    return window


def _convolve(g: Builder, window: Node, stem: str) -> Node:
    out = g.op(window.size - _state_bytes(g, 0), window)
    return g.adjust(g.apply(out, f"{stem}.weight") if g.has(stem) else out, f"{stem}.bias")


def _delta_net(g: Builder, x: Node) -> Node:
    number = g.layout.model.number
    inner, key_width = number("ssm.inner_size"), number("ssm.state_size") * number("ssm.group_count")
    history = _state(g, 0)
    window = _extend(g, history, g.project(x, "attn_qkv").view())
    state = _state(g, 1)
    mixed = g.map(_convolve(g, window, "ssm_conv1d"))
    query, key = (g.op(g.floats(key_width), mixed.view(g.floats(key_width))) for _ in range(2))
    gates: list[Node] = []
    for stem in ("ssm_alpha", "ssm_beta", "ssm_ba"):
        if g.has(stem):
            gate = g.project(x, stem).view()
            gates.append(g.map(gate) if gates else g.adjust(g.adjust(gate, "ssm_dt.bias"), "ssm_a"))
    snapshots = state.size * (1 + g.config.rollback)
    out = g.op(g.floats(inner) + snapshots, query, key, mixed.view(), *gates, state.view())
    g.store(out.view(snapshots))
    normed = g.norm(out.view(g.floats(inner)), "ssm_norm")
    return g.project(g.map(normed, g.map(g.project(x, "attn_gate").view())).view(), "ssm_out")


def _mamba2(g: Builder, x: Node) -> Node:
    number = g.layout.model.number
    inner, heads, state_size = number("ssm.inner_size"), number("ssm.time_step_rank"), number("ssm.state_size")
    # The history does not depend on the layers before, so it enters the graph ahead of their last nodes.
    pending = g.nodes[g.expanded :]
    del g.nodes[g.expanded :]
    history = _state(g, 0)
    g.nodes += pending
    projected = g.project(x, "ssm_in")
    channels = g.floats(g.shape("ssm_conv1d")[1])
    window = _extend(g, history, projected.columns(channels))
    g.store()
    mixed = g.map(_convolve(g, window, "ssm_conv1d"))
    steps = g.adjust(g.op(g.floats(heads), projected.columns(g.floats(heads))), "ssm_dt.bias")
    states = _state_bytes(g, 1) * (1 + g.config.rollback)
    scan = g.op(g.floats(inner) + states, g.cached(states), mixed.view(), steps)
    per_chunk = inner + heads * (3 * state_size + _SCAN_CHUNK) + 2 * _SCAN_CHUNK * number("ssm.group_count")
    scan.scratch = (Kernels.fixed_scratch, g.floats(2 * heads) + 2 * g.config.sequences * _SCAN_CHUNK * per_chunk)
    scan.backend = g.place("ssm_a")  # its result is one long row, which is never offloaded
    g.store(g.op(_state_bytes(g, 1) // g.config.sequences * (g.config.sequences - 1), g.cached(states)).view(0))
    g.store(scan.view(states))
    g.expand()
    gate = g.op(g.floats(inner), projected.columns(g.floats(inner)))
    skip = g.adjust(mixed.columns(g.floats(inner)), "ssm_d")
    gated = g.op(gate.size, gate, g.map(scan.view(gate.size), skip))
    return g.project(g.norm_if(gated.view(), "ssm_norm").view(), "ssm_out")


def _short_convolution(g: Builder, x: Node) -> Node:
    history = _state(g, 0)
    projected = g.project(x, "shortconv.in_proj")
    window = _extend(g, history, g.op(x.size, projected.view()).view())
    return g.project(g.map(projected.view(x.size), _convolve(g, window, "shortconv.conv")), "shortconv.out_proj")
