"""Writes small GGUF headers for tests, byte by byte, so that they can also be wrong."""

import math
import struct

from ggplan.model.ggml_types import TYPES


def text(value):
    raw = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(raw)) + raw


def encode(value):
    """A metadata value with its type tag. Bytes are taken as already encoded."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, str):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(text, value))
    kind, code = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[type(first)]
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}{code}", 9, kind, len(value), *value)
    return struct.pack(f"<I{code}", kind, value)


def header_bytes(keys, tensors, version=3):
    """The header, and the size of the whole file. A tensor is (name, shape, type name or raw id)."""
    parts, body = [b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))], 0
    parts += [text(key) + encode(value) for key, value in keys.items()]
    for name, shape, kind in tensors:
        type_id = TYPES[kind].id if kind in TYPES else kind
        parts.append(text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, body))
        body += -(-TYPES.get(kind, TYPES["F32"]).row_bytes(math.prod(shape)) // 32) * 32
    header = b"".join(parts)
    return header, -(-len(header) // 32) * 32 + body


def write_gguf(path, keys, tensors, *, body=True):
    """With `body`, the tensor data is a hole in a sparse file."""
    header, size = header_bytes(keys, tensors)
    with open(path, "wb") as file:
        file.write(header)
        if body:
            file.truncate(size)
    return path


def transformer(blocks=4, embd=1024, ff=4096, heads=8, kv_heads=2, vocab=2048, context=8192, experts=0, kind="Q8_0"):
    """The keys and tensors of a llama-shaped model."""
    own = {"block_count": blocks, "embedding_length": embd, "context_length": context, "vocab_size": vocab}
    own |= {"feed_forward_length": ff, "attention.head_count": heads, "attention.head_count_kv": kv_heads}
    own |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    keys = {"general.architecture": "llama", **{f"llama.{key}": value for key, value in own.items()}}
    kv = embd // heads * kv_heads
    suffix, stack = ("_exps", (experts,)) if experts else ("", ())
    shapes = {"token_embd": (embd, vocab), "output_norm": (embd,), "output": (embd, vocab)}
    for block in range(blocks):
        layer = {"attn_norm": (embd,), "attn_q": (embd, embd), "attn_k": (embd, kv), "attn_v": (embd, kv)}
        layer |= {"attn_output": (embd, embd), "ffn_norm": (embd,)}
        layer |= {"ffn_gate_inp": (embd, experts)} if experts else {}
        layer |= {f"ffn_{part}{suffix}": (embd, ff, *stack) for part in ("gate", "up")}
        layer[f"ffn_down{suffix}"] = (ff, embd, *stack)
        shapes |= {f"blk.{block}.{name}": shape for name, shape in layer.items()}
    return keys, [(f"{name}.weight", shape, kind if shape[1:] else "F32") for name, shape in shapes.items()]
