"""Fixtures for tests of remote models. A test module takes them with `pytest_plugins`."""

import os
from types import SimpleNamespace

import pytest

from ggplan.model import web
from tests.gguf_files import transformer
from tests.hub_server import File, Hub, gguf

REPO = "acme/tiny-GGUF"
PROJECTOR = (
    {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.vision.embedding_length": 64},
    [("v.patch_embd.weight", (64, 64), "F16")],
)


def tiny(kind="Q8_0", tokens=0, **shape):
    """The keys and tensors of a model of a few megabytes. Each of `tokens` adds 16 bytes to its header."""
    keys, tensors = transformer(**{"blocks": 2, "embd": 256, "ff": 512, "heads": 4, "kind": kind, **shape})
    return keys | ({"tokenizer.ggml.merges": ["12345678"] * tokens} if tokens else {}), tensors


@pytest.fixture
def pauses(monkeypatch):
    """The waits between tries, which are recorded instead of slept."""
    waited = []
    monkeypatch.setattr(web, "time", SimpleNamespace(sleep=waited.append, time=web.time.time))
    return waited


@pytest.fixture
def hub(monkeypatch, tmp_path, pauses):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("HF_", "HUGGINGFACE_", "LLAMA_CACHE", "MODEL_ENDPOINT")):
            monkeypatch.delenv(name)
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        kinds = {"BF16": "BF16", "F16": "F16", "Q4_K_M": "Q4_K", "Q8_0": "Q8_0"}
        server.repos[REPO] = {f"tiny-{tag}.gguf": gguf(*tiny(kind)) for tag, kind in kinds.items()}
        server.repos[REPO]["README.md"] = File(b"# tiny")
        yield server
