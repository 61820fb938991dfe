"""The graph of a layer's feed-forward network, dense or routed."""

from ggplan.memory.graph.builder import Builder
from ggplan.memory.graph.node import Node
from ggplan.memory.site import HOST

_MOST_FUSED_EXPERTS = 15


def has_ffn(g: Builder) -> bool:
    return (g.has("ffn_up") and g.has("ffn_down")) or _has_experts(g)


def ffn(g: Builder, x: Node, residual: Node) -> Node:
    """`x` is the normed `residual`."""
    if not _has_experts(g):
        return _dense(g, "", _activate(g, x, ""))
    shared = "_shexp" if g.has("ffn_up_shexp") and g.has("ffn_down_shexp") else None
    out, shared_hidden = _routed(g, x, shared)
    if shared:
        side = _dense(g, shared, shared_hidden or _activate(g, x, shared))
        if g.has("ffn_gate_inp_shexp"):
            side = g.map(side, g.map(g.project(x, "ffn_gate_inp_shexp")))
        out = g.map(out, side)
    if g.has("ffn_up") and g.has("ffn_down"):  # a dense FFN beside the experts, with norms of its own
        side = _dense(g, "", _activate(g, g.norm_if(residual, "ffn_norm", "ffn_norm_exps"), ""))
        out = g.map(g.norm_if(side, "post_ffw_norm_1"), g.norm_if(out, "post_ffw_norm_2"))
    return out


def _has_experts(g: Builder) -> bool:
    return g.has("ffn_down_exps") and (g.has("ffn_up_exps") or g.has("ffn_gate_up_exps"))


def _dense(g: Builder, suffix: str, hidden: Node) -> Node:
    return g.project(g.norm_if(hidden, "ffn_sub_norm"), f"ffn_down{suffix}")


def _activate(g: Builder, x: Node, suffix: str, choice: Node | None = None) -> Node:
    """The hidden layer: the up projection, gated if there is a gate."""

    def project(stem: str) -> Node:
        return g.project_experts(x, stem, choice) if choice else g.project(x, stem)

    gate, up = f"ffn_gate{suffix}", f"ffn_up{suffix}"
    if not g.has(up):
        up = f"ffn_gate_up{suffix}"
    if not g.has(gate):
        hidden = project(up)
        holds_gate = g.shape(up)[1] == 2 * g.shape(f"ffn_down{suffix}")[0]
        return g.op(hidden.size // 2, hidden) if holds_gate else g.map(hidden)
    gated, hidden = project(gate), project(up)
    out = g.op(hidden.size, gated, hidden)
    fusable = g.kernels.fuses_gate(g.layer.tensors[f"{up}.weight"].type, g.shape(up)[1])
    if fusable and gated.backend == hidden.backend and _is_plain_pair(g, gate, up):
        out.keep = gated.sources
    return out


def _is_plain_pair(g: Builder, gate: str, up: str) -> bool:
    """Whether nothing comes between the two products, not even a new split, and their weights are of one type."""
    tensors, gate, up = g.layer.tensors, f"{gate}.weight", f"{up}.weight"
    plain = up.replace(".weight", ".bias") not in tensors and up not in g.layer.adapters
    return plain and tensors[gate].type == tensors[up].type and g.place(up) != HOST


def _route(g: Builder, x: Node) -> tuple[Node, Node, tuple[Node, ...]]:
    """Each token's experts, their weights, and what a fused kernel holds on to.

    These tensors are small, but they decide where the large ones go.
    """
    model, count = g.layout.model, g.shape("ffn_down_exps")[2]
    start = len(g.nodes)
    logits = g.project(x, "ffn_gate_inp") if g.has("ffn_gate_inp") else g.op(g.floats(count), x)
    late_softmax = "ffn_gate_inp.bias" in g.layer.tensors
    probabilities = logits if late_softmax else g.map(logits)
    biased = "exp_probs_b.bias" in g.unused
    ranked = g.apply(g.map(probabilities), "exp_probs_b.bias") if biased else probabilities
    choice = g.op(logits.size, logits if g.layout.rule.weights_first else ranked).view()
    weights = g.op(g.floats(max(1, g.layer.experts_used)), probabilities.view(), choice)
    if g.layout.rule.weights_first:
        return choice, weights, ()
    if late_softmax:
        return choice, g.map(weights.view()), ()
    if model.number("expert_weights_norm", default=not biased and not model.has("expert_gating_func")):
        weights = g.op(weights.size, weights.view(), g.map(g.op(g.floats(1), weights.view())))
    if model.metadata.get(f"{model.architecture}.expert_weights_scale", 1) not in (0, 1):
        weights = g.map(weights.view())
    has_kernel = (count & (count - 1) == 0 and count <= 512) or count in (288, 384, 576)
    one_split = not (biased and g.place("exp_probs_b.bias") == HOST)
    fused = has_kernel and one_split and model.number("expert_group_count") <= 1
    return choice, weights, tuple(g.nodes[start:]) if fused else ()


def _routed(g: Builder, x: Node, shared: str | None) -> tuple[Node, Node | None]:
    """The experts' sum; and the shared expert's hidden layer, if CUDA computes it along with theirs."""
    used = max(1, g.layer.experts_used)
    own_norm = g.first_of("pre_ffw_norm_2")
    choice, weights, held = _route(g, g.adjust(g.map(x), "ffn_gate_inp.scale") if own_norm else x)
    following = len(g.nodes)
    rows = g.norm(x, own_norm) if own_norm else x
    (g.nodes[following] if own_norm else g.op(0)).keep = held
    weights_first = g.layout.rule.weights_first
    if weights_first:
        rows = g.map(g.op(rows.size * used, rows.view()), weights)
    hidden = _activate(g, rows.view(), "_exps", choice)
    shared_hidden = None
    if shared and not weights_first and _fuses_shared_expert(g, shared):
        shared_hidden = _activate(g, x, shared)
        shared_hidden.keep = (x, choice)
    experts = g.project_experts(hidden, "ffn_down_exps", choice)
    weighted = experts if weights_first else g.map(experts, weights)
    out = g.op(experts.size // used, weighted.view())
    if 1 < used <= _MOST_FUSED_EXPERTS:
        out.keep = (experts, weights)
    g.expand()
    return out, shared_hidden


def _fuses_shared_expert(g: Builder, shared: str) -> bool:
    stems = [f"ffn_{part}{suffix}" for suffix in ("_exps", shared) for part in ("gate", "up")]
    if not g.kernels.local or not all(map(g.has, stems)):
        return False
    routed, side = (g.layer.tensors[f"{stem}.weight"] for stem in stems[1::2])
    alike = routed.type.quantized and routed.type == side.type and routed.shape[:2] == side.shape
    together = len({g.place(f"{stem}.weight") for stem in (*stems, "ffn_down_exps")}) == 1
    return alike and together and _is_plain_pair(g, *stems[:2]) and _is_plain_pair(g, *stems[2:])
