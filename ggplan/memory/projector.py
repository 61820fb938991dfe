"""A multimodal projector's memory, at the largest image or audio chunk that it accepts."""

from ggplan.memory.buffers import Buffers
from ggplan.memory.graph.kernels import FLASH_HEAD_SIZES, Kernels
from ggplan.memory.weights import tensor_bytes
from ggplan.model.model import Model

# Projectors that take images of any size: the most tokens in an image, and patches per token side.
_DYNAMIC = {
    "qwen2vl_merger": (4096, 2), "qwen2.5vl_merger": (4096, 2), "qwen2.5o": (4096, 2), "qwen3vl_merger": (4096, 2),
    "ling3vl": (4096, 2), "glm4v": (4096, 2), "glm5v": (4096, 2), "kimik25": (4096, 2), "kimik31": (4096, 2),
    "muse-glimmer": (4096, 2), "sensenova_u1": (4096, 2), "lfm3vl": (4096, 2), "inkling2v": (4096, 1),
    "hunyuanvl": (16384, 2), "youtuvl": (62500, 2), "pixtral": (1024, 1), "lightonocr": (4096, 1), "kimivl": (1024, 2),
    "gemma4v": (1120, 3), "gemma4uv": (1120, 1), "minimax_m3": (576, 2), "lfm2": (256, 2),
}  # fmt: skip
_WINDOWED = ("qwen2.5vl_merger", "qwen2.5o", "youtuvl", "exaone4_5", "mimovl")
_AUDIO_POSITIONS = 1500


def projector_buffers(projector: Model, kernels: Kernels, flash_attn: bool, image_max_tokens: int | None) -> Buffers:
    weights = sum(map(tensor_bytes, projector.tensors.values()))
    total = Buffers(weights)
    if projector.number("vision.block_count"):
        total = total.plus(_encoder(projector, "vision", _patches(projector, image_max_tokens), kernels, flash_attn))
    if projector.number("audio.block_count"):
        total = total.plus(_encoder(projector, "audio", _AUDIO_POSITIONS, kernels, flash_attn))
    return total


def _kind(projector: Model) -> str:
    return projector.text("clip.vision.projector_type") or projector.text("clip.projector_type")


def _patches(projector: Model, image_max_tokens: int | None) -> int:
    """The patches of the largest image."""
    patch = max(1, projector.number("vision.patch_size"))
    tokens, merge = _DYNAMIC.get(_kind(projector), (0, 1))
    merge = projector.number("vision.spatial_merge_size") or projector.number("vision.projector.scale_factor") or merge
    if not tokens and not projector.number("vision.image_max_pixels"):
        return max(1, (projector.number("vision.image_size") // patch) ** 2)
    if image_max_tokens:
        return image_max_tokens * merge**2
    return max(tokens * merge**2, projector.number("vision.image_max_pixels") // patch**2)


def _encoder(projector: Model, mode: str, patches: int, kernels: Kernels, flash_attn: bool) -> Buffers:
    width = projector.number(f"{mode}.embedding_length")
    heads = max(1, projector.number(f"{mode}.attention.head_count"))
    prefix = f"{mode[0]}.blk.0."
    block = [tensor for name, tensor in projector.tensors.items() if name.startswith(prefix) and tensor.shape[1:]]
    hidden = max((max(tensor.shape) for tensor in block if ".ffn_" in tensor.name), default=4 * width)
    pixels = 3 * projector.number("vision.patch_size") ** 2 if mode == "vision" else 2 * width
    # A gated FFN holds three hidden tensors; attention holds Q, K, V, their rotated copies and its result.
    copies = 3 if f"{prefix}ffn_gate.weight" in projector.tensors else 1
    deepstack = sum(name.startswith("v.deepstack.") and name.endswith("fc2.weight") for name in projector.tensors)
    held = 2 * pixels + 3 * width + 2 * deepstack * projector.number("vision.projection_dim") // 4
    compute = 4 * patches * (held + max(copies * hidden, 5 * width))
    pool = max((kernels.matmul_scratch(t.type, t.shape[0], t.shape[1], patches) for t in block), default=0)
    if _kind(projector) in _WINDOWED:
        compute += (2 if flash_attn else 4) * patches**2  # the window mask
    if flash_attn and width // heads in FLASH_HEAD_SIZES:
        return Buffers(0, 0, compute, max(pool, kernels.flash_attention_scratch(width // heads, patches * heads)))
    return Buffers(0, 0, compute + 4 * heads * patches * patches, pool)
