"""A model as llama.cpp lays it out: the input, a slot per block, and the output."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from ggplan.errors import ModelError
from ggplan.memory.architectures import VERIFIED, Rule, rule_for
from ggplan.memory.layer_shapes import Shapes
from ggplan.model.header import Tensor
from ggplan.model.model import Model, block_of
from ggplan.model.roles import MAX_BLOCKS

INPUT = -1
_INPUT_TENSORS = ("token_embd.", "position_embd.", "token_types.", "per_layer_token_embd.", "value_embd.", "mask_embd.")
_FIRST_SLOT_TENSORS = ("token_embd_norm.", "token_embd_proj.", "per_layer_model_proj.", "per_layer_proj_norm.")
_ROPE_TENSORS = ("rope_freqs.", "rope_factors_")
_UNUSED_TENSORS = ("masked_embd_", "cross_attn_rel_b.")
# The tensors that -ncmoe and -ncffn move, in the order in which a block runs them.
_EXPERT_PARTS = tuple(f"ffn_{part}_{kind}" for kind in ("exps", "chexps") for part in ("gate_up", "gate", "up", "down"))
_DENSE_PARTS = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERT_TENSOR = re.compile(r"_(ch)?exps\.")


class Cache(Enum):
    """The attention cache of a layer. A recurrent state can stand beside any of them."""

    NONE = "none"
    FULL = "full"
    WINDOW = "window"


@dataclass(frozen=True, eq=False)
class Layer:
    index: int
    tensors: Mapping[str, Tensor]  # by name, less the "blk.N." prefix
    cache: Cache = Cache.NONE
    owns_cache: bool = True  # false if it attends over an earlier layer's
    heads: int = 0
    kv_heads: int = 0
    key_length: int = 0
    value_length: int = 0
    state: tuple[int, ...] = ()  # floats per sequence in each recurrent tensor
    indexer_length: int = 0
    experts_used: int = 0
    nextn: bool = False
    # The parts that the solver may move off the slot's device, each with the names of its tensors.
    spillable: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    adapters: Mapping[str, tuple[Tensor, ...]] = field(default_factory=dict)  # LoRA tensors, which follow their base

    def read_share(self, name: str) -> float:
        """How much of a tensor one token reads."""
        tensor = self.tensors[name]
        if self.index == INPUT or self.nextn:
            return 0.0
        if self.experts_used and _EXPERT_TENSOR.search(name):
            return min(1.0, self.experts_used / max(1, tensor.shape[-1]))
        return 1.0


@dataclass(frozen=True, eq=False)
class Layout:
    model: Model
    rule: Rule
    input: Layer
    slots: tuple[Layer, ...]  # the blocks, then the output
    rope_tensors: tuple[Tensor, ...]  # copied to every device that holds a block
    window: int
    mla: bool

    @property
    def blocks(self) -> tuple[Layer, ...]:
        return self.slots[:-1]

    @property
    def output(self) -> Layer:
        return self.slots[-1]

    @cached_property
    def width(self) -> int:
        return self.model.number("embedding_length")

    @cached_property
    def last_block(self) -> int:
        """The last block that the main graph runs."""
        return max((layer.index for layer in self.blocks if not layer.nextn), default=0)

    @cached_property
    def is_moe(self) -> bool:
        return any(part in _EXPERT_PARTS for layer in self.blocks for part in layer.spillable)

    @cached_property
    def attending(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.blocks if layer.cache is not Cache.NONE and not layer.nextn)

    @cached_property
    def widest_value_row(self) -> int:
        return max(layer.value_length * layer.kv_heads for layer in self.blocks)

    @property
    def verified(self) -> bool:
        return self.model.architecture in VERIFIED


def lay_out(model: Model, *, load_mtp: bool = False, loras: tuple[Model, ...] = ()) -> Layout:
    rule = rule_for(model)
    stored = model.number("block_count")
    count = stored * (max(1, model.number("num_loops")) if rule.looped else 1)
    if count > MAX_BLOCKS:
        raise ModelError(f"{model.path}: it runs {count:,} blocks, and llama.cpp's limit is {MAX_BLOCKS}.")
    shapes = Shapes(model, rule, stored)

    held: dict[int, dict[str, Tensor]] = {slot: {} for slot in range(INPUT, count + 1)}
    rope_tensors = []
    for name, tensor in model.tensors.items():
        block, local_name = block_of(name)
        if local_name.startswith(_UNUSED_TENSORS):
            continue
        if block is not None and block < stored:
            if load_mtp or not shapes.is_nextn(block):
                held[block][name if name.startswith("dec.") else local_name] = tensor
        elif name.startswith(_ROPE_TENSORS):
            rope_tensors.append(tensor)
        else:
            slot = INPUT if name.startswith(_INPUT_TENSORS) else 0 if name.startswith(_FIRST_SLOT_TENSORS) else count
            held[slot][name] = tensor
    embedding = model.tensors.get("token_embd.weight")
    if embedding and not rule.headless and (rule.always_tied or "output.weight" not in held[count]):
        held[count]["output.weight"] = embedding  # a second copy, which keeps the name token_embd.weight

    adapters: dict[str, tuple[Tensor, ...]] = {}
    for tensor in (tensor for lora in loras for tensor in lora.tensors.values()):
        base = tensor.name.rpartition(".lora_")[0]
        adapters[base] = (*adapters.get(base, ()), tensor)

    def adapters_of(tensors: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, ...]]:
        return {name: adapters[t.name] for name, t in tensors.items() if t.name in adapters} if adapters else {}

    moe = any(_EXPERT_TENSOR.search(name) for name in model.tensors)
    blocks = []
    for index in range(count):
        block, tensors = index % stored, held[index]
        windowed = shapes.is_windowed(block)
        attends = shapes.has_kv(block) and not rule.cacheless
        key_length, value_length = shapes.head_sizes(windowed)
        blocks.append(
            Layer(
                index,
                tensors,
                (Cache.WINDOW if windowed else Cache.FULL) if attends else Cache.NONE,
                shapes.owns_cache(block),
                shapes.heads[block],
                shapes.kv_heads[block],
                key_length,
                value_length,
                shapes.state(block),
                shapes.indexer_length(block) if attends else 0,
                shapes.experts_used[block],
                shapes.is_nextn(block),
                {} if shapes.is_nextn(block) else _spillable(tensors, _EXPERT_PARTS if moe else _DENSE_PARTS),
                adapters_of(tensors),
            )
        )
    ends = [Layer(slot, held[slot], adapters=adapters_of(held[slot])) for slot in (INPUT, count)]
    return Layout(model, rule, ends[0], (*blocks, ends[1]), tuple(rope_tensors), shapes.window, shapes.mla)


def _spillable(tensors: Mapping[str, Tensor], parts: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    return {
        part: tuple(name for name in tensors if name.startswith(f"{part}."))
        for part in parts
        if f"{part}.weight" in tensors
    }
