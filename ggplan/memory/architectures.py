"""What llama.cpp fixes in C++ rather than reads from the header: one default rule, and its exceptions."""

from typing import Any, Literal, NamedTuple

from ggplan.model.model import Model


class Rule(NamedTuple):
    # Sliding windows. With a period p, layer i is windowed if i % p < p - 1; the header's pattern overrides it.
    window_period: int | None = None  # None: the header's window is ignored. 0: only the header has the pattern.
    dense_first: bool = False  # then layer i is windowed if i % p != 0
    default_window: int = 0
    forced_window: int = 0  # replaces any non-zero window
    window_needs_blocks: int = 0

    # Which layers keep a recurrent state in place of a KV cache.
    recurrent: Literal["none", "all", "no_kv_heads", "interval", "beside_kv"] = "none"
    attention_interval: int = 4
    rolls_back: bool = False  # keeps a state per drafted token

    cacheless: bool = False
    kv_layers: int = 0  # later layers reuse the cache of earlier ones
    indexer: Literal["none", "all", "typed", "after_dense"] = "none"
    indexer_rows: int = 1  # vectors kept per cell, where keys are pooled
    rotates_indexer: bool = False
    looped: bool = False  # block_count blocks run num_loops times, each with its own cache

    always_tied: bool = False
    headless: bool = False  # no logits
    late_outputs: bool = False  # the last FFN runs on every token, not only on those that need logits
    adds_to_residual: bool = False  # the sum after the FFN overwrites the residual, not the FFN's result
    flash_attn: bool = True
    rope: bool = True
    weights_first: bool = False  # the router's weights scale the experts' input, not their output
    # Tensors that its graph has and ggplan's lacks: of the residual's size, and of one head's scores.
    spare_residuals: int = 0
    spare_scores: int = 0


_ENCODER = Rule(cacheless=True, headless=True, spare_residuals=1)
_BY_KV_HEADS = Rule(recurrent="no_kv_heads")
_GROUPS = {
    "bert jina-bert-v2 jina-bert-v3 nomic-bert nomic-bert-moe neo-bert modern-bert eurobert gemma-embedding "
    "gemma-embedding2 t5encoder wavtokenizer-dec clef": _ENCODER,
    "dream llada llada-moe rnd1 kokoro tiny-voca": Rule(cacheless=True),
    "gemma command-r openelm pockettts bitnet": Rule(always_tied=True),
    "gemma2": Rule(2, default_window=4096, always_tied=True),
    "gemma3": Rule(6),
    "gemma3n": Rule(5, kv_layers=20, late_outputs=True),
    "gemma4": Rule(0, late_outputs=True),
    "gpt-oss": Rule(2),
    "plamo3": Rule(8),
    "ricursive": Rule(5),
    "cohere2": Rule(4, always_tied=True),
    "afmoe exaone-moe limite mellum muse-glimmer olmo2": Rule(4),
    "cohere2moe laguna": Rule(4, dense_first=True),
    "smallthinker": Rule(4, dense_first=True, forced_window=4096),
    "llama4": Rule(4, default_window=8192, forced_window=8192, weights_first=True),
    "exaone4": Rule(4, default_window=4096, window_needs_blocks=64),
    "beam dflash domynedge flint gemma4-assistant granite_swa kolibri1 maion-coder maple mimo2 muse-spark spark2_5 "
    "step35": Rule(0),
    "mamba mamba2 rwkv6 rwkv6qwen2 rwkv7 arwkv7": Rule(recurrent="all"),
    "jamba plamo2 granitehybrid kimi-linear metis16": _BY_KV_HEADS,
    "nemotron_h nemotron_h_moe lfm2moe bailingmoe3 kimi-k3": _BY_KV_HEADS._replace(rolls_back=True),
    "lfm2 lfm3": _BY_KV_HEADS._replace(window_period=0, rolls_back=True),
    "kimi-k31 glm5-next": _BY_KV_HEADS._replace(rolls_back=True, indexer="typed", indexer_rows=3),
    "qwen3next": Rule(recurrent="interval"),
    "qwen35 qwen35moe clover_moe": Rule(recurrent="interval", rolls_back=True),
    "qwen4exp": Rule(recurrent="interval", rolls_back=True, indexer="all", indexer_rows=2),
    "zonos3": Rule(recurrent="interval", always_tied=True),
    "minimax-01": Rule(recurrent="interval", attention_interval=8),
    "falcon-h1 zaya1": Rule(recurrent="beside_kv"),
    "inkling2": Rule(0, recurrent="beside_kv", rolls_back=True),
    "inkling2_loop": Rule(0, recurrent="beside_kv", rolls_back=True, looped=True),
    "nanbeige": Rule(looped=True),
    "deepseek32": Rule(indexer="all", rotates_indexer=True),
    "glm-dsa mistral-large4": Rule(indexer="typed", rotates_indexer=True),
    "dots3note": Rule(0, indexer="typed", rotates_indexer=True),
    "hy_v4": Rule(indexer="typed"),
    "minimax-m3": Rule(indexer="after_dense"),
    # Their compressed caches are not modelled: a full cache and indexer on every layer is an upper bound.
    "deepseek4 deepseek41": Rule(indexer="all"),
    "cogvlm": Rule(late_outputs=True),
    "phi3 phimoe": Rule(adds_to_residual=True),
    "grok": Rule(flash_attn=False),
}
_RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
_GRAPH_DETAILS: dict[str, dict[str, Any]] = {
    "bert jina-bert-v2 bloom gpt2 jais jamba mpt nemotron_h nemotron_h_moe refact starcoder": {"rope": False},
    "dream llada falcon-h1 hrm_text k2-horizon limite phi2 plamo ricursive": {"spare_residuals": 2},
    "deepseek4 deepseek41 minimax-m3": {"spare_scores": 3},
    "inkling2 inkling2_loop": {"spare_scores": 10},
}
for _names, _details in _GRAPH_DETAILS.items():
    _RULES |= {name: _RULES.get(name, Rule())._replace(**_details) for name in _names.split()}

# Weights and cache equal llama.cpp's, and the compute buffer is within tolerance, in the recorded sweep.
_VERIFIED_NAMES = """
afmoe arcee arctic baichuan bailingmoe bailingmoe2 bailingmoe3 beam bert bloom chatglm clover_moe codeshell cohere2
cohere2moe command-r dbrx deci deepseek deepseek2 domynedge dots1 dream ernie4_5 ernie4_5-moe exaone exaone-moe
exaone4 falcon falcon-h1 flint gemma gemma2 gemma3 gemma4 glm4 glm4moe gpt-oss gpt2 gptneox granite granite_swa
granitehybrid granitemoe grok grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 internlm2 jais jais2
k2-horizon kimi-k3 kimi-linear kolibri1 laguna lfm2 lfm2moe lfm3 limite llada llada-moe llama llama4 maincoder
maion-coder mamba2 maple mellum mimo2 minicpm minicpm3 minimax-m2 mistral3 mistral4 moshi mpt muse-glimmer muse-spark
nanbeige nemotron nemotron_h nemotron_h_moe olmo olmo2 olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe
plamo plamo2 plamo3 pockettts qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3tts qwen3vl
qwen3vlmoe refact ricursive rnd1 seed_oss smallthinker smollm3 spark2_5 stablelm starcoder starcoder2 talkie xverse
zaya1 zonos3
"""
VERIFIED = frozenset(_VERIFIED_NAMES.split())


def rule_for(model: Model) -> Rule:
    # An unknown model with a state is given both kinds of cache on every layer, which is the most it can need.
    unknown_state = model.architecture not in VERIFIED and model.has("ssm.state_size")
    default = Rule(recurrent="beside_kv") if unknown_state else Rule()
    return _RULES.get(model.architecture, default)
