"""Builds the graph that one device takes part in, and runs the scheduler and the allocator over it."""

from collections.abc import Sequence
from typing import NamedTuple

from ggplan.memory.graph.allocator import peak_bytes
from ggplan.memory.graph.attention import attention
from ggplan.memory.graph.builder import FLOAT, Builder
from ggplan.memory.graph.ffn import ffn, has_ffn
from ggplan.memory.graph.node import Node, ScratchRequest
from ggplan.memory.graph.recurrent import recurrent
from ggplan.memory.graph.scheduler import schedule
from ggplan.memory.layers import INPUT, Cache, Layer
from ggplan.memory.site import ELSEWHERE, HERE, Site

PIPELINE_COPIES = 4

# One layer of the graph; None stands for a run of layers on other GPUs.
Step = tuple[Layer, Site] | None


class Compute(NamedTuple):
    buffer_bytes: int
    scratch: frozenset[ScratchRequest]


def replay(g: Builder, steps: Sequence[Step], backend: int) -> Compute:
    """`steps` starts with the input layer, and may leave out blocks that repeat others."""
    x = Node(0)
    for step in steps:
        if step is None:
            x = _foreign_layers(g, x)
            g.expand()
            continue
        g.enter(*step)
        if g.layer.index == INPUT:
            x = _embed(g)
            g.expand()
        elif g.layer is g.layout.output:
            x = _output(g, x)
        else:
            x = _block(g, x)
    order, copies = schedule(g.nodes, g.kernels.local)
    inputs = list(g.inputs.values())
    # Under pipeline parallelism, inputs and whatever crosses devices exist several times, and are never reused.
    resident = {node for node in (*inputs, *copies) if node.backend == backend} if g.view.pipeline else set()
    size = peak_bytes(order, backend, inputs, resident) + PIPELINE_COPIES * sum(node.size for node in resident)
    return Compute(size, frozenset(node.scratch for node in g.nodes if node.scratch and node.backend == HERE))


def _embed(g: Builder) -> Node:
    """The graph holds a branch for tokens, one for embeddings, and one for a mix, whichever the batch is."""
    size, place = g.floats(g.layout.width), g.place("token_embd.weight")
    g.input("embeddings", size)
    x, mixed_rows = (g.op(size, g.input(name, g.floats(1)), on=place) for name in ("tokens", "mixed tokens"))
    mixed = g.op(size, g.input("mixed embeddings", size))
    g.op(0, mixed_rows, g.input("mixed slots", g.floats(2)), mixed)
    mixed.users += 1  # no later node reads it, so it is never freed
    return g.map(x) if g.layout.model.architecture.startswith("gemma") else x


def _foreign_layers(g: Builder, x: Node) -> Node:
    normed = g.map(x)
    if g.view.all_slots_on_gpus:
        normed.backend = ELSEWHERE
    return g.op(x.size, normed, x, on=ELSEWHERE)


def _select_outputs(g: Builder, x: Node) -> Node:
    g.tokens = min(g.config.ubatch, g.config.max_outputs)
    return g.op(g.floats(g.layout.width), x, g.input("output ids", g.floats(1)))


def _block(g: Builder, x: Node) -> Node:
    layer, tokens = g.layer, g.tokens
    attends = layer.cache is not Cache.NONE or (g.layout.rule.cacheless and layer.heads > 0)
    early_outputs = layer.index == g.layout.last_block and not g.layout.rule.late_outputs and not g.config.mtp
    pre_norm = g.first_of("attn_norm")
    if attends or layer.state:
        normed = g.norm(x, pre_norm) if pre_norm else x
        mixers = [attention(g, normed)] if attends else []
        mixers += [recurrent(g, normed)] if layer.state else []
        out = g.map(*mixers) if mixers[1:] else mixers[0]
        out = _select_outputs(g, out) if early_outputs else out
        if g.has("post_ffw_norm"):
            out = g.norm_if(out, "post_attention_norm")
        x = _select_outputs(g, x) if early_outputs else x
        x = g.norm_if(g.map(out, x), "attn_output_norm")
    if has_ffn(g):
        stem = g.first_of("ffn_norm", "post_attention_norm", "attn_norm")
        normed = g.norm(x, stem) if stem and not g.has("pre_ffw_norm_2") else x
        out = g.norm_if(ffn(g, normed, x), "post_ffw_norm")
        x = g.norm_if(g.map(x, out) if g.layout.rule.adds_to_residual else g.map(out, x), "layer_output_norm")
    if table := g.layout.input.tensors.get("per_layer_token_embd.weight"):
        # Every block reads its slice of one tensor, so a device holds all of it throughout.
        x = g.map(x, g.input("per-layer embeddings", FLOAT * table.shape[0] * tokens))
    return _unknown_weights(g, x, tokens)


def _unknown_weights(g: Builder, x: Node, tokens: int) -> Node:
    """Products with weights that no builder knows. All are taken to be alive together, beside a copy each."""
    unknown = [name for name, tensor in g.unused.items() if name.endswith(".weight") and tensor.shape[1:]]
    if not unknown:
        return x
    remaining, g.tokens = g.tokens, tokens
    products = []
    for stem in (name.removesuffix(".weight") for name in unknown):
        product = g.project_experts(x, stem, x) if stem.endswith("exps") else g.project(x, stem)
        products += [product, g.op(product.size, product)]
    g.tokens = remaining
    return g.op(x.size, x, *products)


def _output(g: Builder, x: Node) -> Node:
    if g.tokens == g.config.tokens:
        x = _select_outputs(g, x.view(min(x.size, g.floats(g.layout.width))))
    x = g.norm_if(x, "output_norm")
    if not g.has("output"):
        return x
    x.users += 1  # the embeddings are an output too
    return g.project(x, "output")
