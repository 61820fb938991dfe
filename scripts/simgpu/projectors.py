"""Full-size multimodal projectors and a LoRA adapter, as sparse files."""

from pathlib import Path

from scripts.simgpu.sparse_model import Model, write_file


def _vision(kind, width, ff, blocks, heads, patch, image, out, gated=False, **keys):
    own = {"image_size": image, "patch_size": patch, "embedding_length": width, "feed_forward_length": ff}
    own |= {"projection_dim": out, "block_count": blocks, "attention.head_count": heads, **keys}
    own |= {"attention.layer_norm_epsilon": 1e-6, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    metadata = {"general.architecture": "clip", "clip.projector_type": kind, "clip.has_vision_encoder": True}
    metadata |= {"clip.use_silu" if gated else "clip.use_gelu": True} | {f"clip.vision.{k}": v for k, v in own.items()}
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (width, width))
    matrices |= {"ffn_up": (width, ff), "ffn_down": (ff, width)} | ({"ffn_gate": (width, ff)} if gated else {})
    tensors = [("v.patch_embd.weight", (patch, patch, 3, width), "F16"), ("v.post_ln.weight", (width,), "F32")]
    for i in range(blocks):
        tensors += [(f"v.blk.{i}.{name}.weight", shape, "F16") for name, shape in matrices.items()]
        tensors += [(f"v.blk.{i}.{name}.bias", shape[1:], "F32") for name, shape in matrices.items()]
        tensors += [(f"v.blk.{i}.{name}.weight", (width,), "F32") for name in ("ln1", "ln2")]
    return metadata, tensors


def write_gemma3_projector(path: Path, out: int) -> None:
    metadata, tensors = _vision("gemma3", 1152, 4304, 27, 16, 14, 896, out)
    tensors += [("v.position_embd.weight", (1152, 4096), "F32"), ("mm.soft_emb_norm.weight", (1152,), "F32")]
    write_file(path, metadata, [*tensors, ("mm.input_projection.weight", (out, 1152), "F16")])


def write_qwen25vl_projector(path: Path, out: int) -> None:
    metadata, tensors = _vision("qwen2.5vl_merger", 1280, 3420, 32, 16, 14, 560, out, gated=True, n_wa_pattern=8)
    tensors += [("v.patch_embd.weight.1", (14, 14, 3, 1280), "F16")]
    tensors += [("mm.0.weight", (5120, 5120), "F16"), ("mm.0.bias", (5120,), "F32")]
    write_file(path, metadata, [*tensors, ("mm.2.weight", (5120, out), "F16"), ("mm.2.bias", (out,), "F32")])


def write_lora(path: Path, base: Model, rank: int) -> None:
    metadata = {"general.architecture": base.arch, "general.type": "adapter", "adapter.type": "lora"}
    tensors = []
    for name, shape, _ in base.tensors:
        if name.startswith("blk.") and len(shape) == 2:
            tensors += [(f"{name}.lora_a", (shape[0], rank), "F16"), (f"{name}.lora_b", (rank, shape[1]), "F16")]
    write_file(path, metadata | {"adapter.lora.alpha": 16.0}, tensors)
