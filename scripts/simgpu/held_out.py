"""Full-size models that were written after the formulas, to test them on shapes that they were not fitted to."""

from scripts.simgpu.families import GEMMA_NORMS, delta_net, dense, gemma4, mla, phi3
from scripts.simgpu.sparse_model import Model


def llama4(m, heads, kv, ff, moe):
    dense(m, heads, kv, 128, ff, moe=moe, rope_freqs=True).set(interleave_moe_layer_step=1)
    for i in range(m.layers):
        m.ffn(i, moe[0], "_shexp")
    return m


def granite_hybrid(m, heads, kv, ssm_heads, moe, shared_ff):
    inner, attends = 2 * m.embd, [i % 10 == 5 for i in range(m.layers)]
    m.ends(tied=True).heads(heads, [kv * a for a in attends], m.embd // heads, moe[0])
    m.set(ssm__conv_kernel=4, ssm__inner_size=inner, ssm__state_size=128, ssm__time_step_rank=ssm_heads)
    m.set(ssm__group_count=1, expert_shared_feed_forward_length=shared_ff, logit_scale=16.0)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        if attends[i]:
            m.attention(i, heads, kv, m.embd // heads)
        else:
            m.add(i, ssm_in=(m.embd, 2 * inner + 256 + ssm_heads), ssm_conv1d=(4, inner + 256))
            m.add(i, ssm_conv1d__bias=inner + 256, ssm_dt__bias=ssm_heads, ssm_a=(1, ssm_heads), ssm_d=(1, ssm_heads))
            m.add(i, ssm_norm=(inner, 1), ssm_out=(inner, m.embd))
        m.moe(i, *moe)
        m.ffn(i, shared_ff, "_shexp")
    return m


def bert(m, heads, ff):
    m.tied = False
    m.heads(heads, heads, m.embd // heads, ff).set(attention__layer_norm_epsilon=1e-12, attention__causal=False)
    m.set(pooling_type=1).add(None, token_embd=(m.embd, m.vocab), position_embd=(m.embd, m.context))
    m.add(None, token_embd_norm=m.embd, token_embd_norm__bias=m.embd)
    m.tensors.append(("token_types.weight", (m.embd, 2), "F32"))
    for i in range(m.layers):
        m.attention(i, heads, heads, m.embd // heads, bias=True)
        m.norms(i, "attn_output__bias", "attn_output_norm", "attn_output_norm__bias", "ffn_down__bias")
        m.norms(i, "layer_output_norm", "layer_output_norm__bias")
        m.add(i, ffn_up=(m.embd, ff), ffn_up__bias=ff, ffn_down=(ff, m.embd))
    return m


# fmt: off
HELD_OUT = {
    "qwen2.5-14b-Q6_K": dense(Model("qwen2", "Q6_K", 48, 5120, 152064, "qwen2", 32768), 40, 8, 128, 13824, bias=True),
    "qwen3-0.6b-Q8_0":
        dense(Model("qwen3", "Q8_0", 28, 1024, 151936, "qwen2", 40960), 16, 8, 128, 3072, tied=True, qk_norm=True),
    "mixtral-8x7b-Q4_0":
        dense(Model("llama", "Q4_0", 32, 4096, 32000, "llama-spm", 32768), 32, 8, 128, 14336, moe=(14336, 8, 2)),
    "gemma-2-9b-Q4_K_M": dense(Model("gemma2", "Q4_K_M", 42, 3584, 262144, "gemma-4", 8192), 16, 8, 256, 14336,
                               tied=True, norms=GEMMA_NORMS),
    "gemma-4-31b-Q8_0": gemma4(Model("gemma4", "Q8_0", 60, 5376, 262144, "gemma-4", 262144), 32, 16, 4, 21504),
    "phi-4-14b-Q4_K_M": phi3(Model("phi3", "Q4_K_M", 40, 5120, 100352, "phi-3", 16384), 40, 10, 17920),
    "qwen3.5-27b-Q6_K": delta_net(Model("qwen35", "Q6_K", 64, 5120, 248320, "qwen2", 262144), 24, 4, 48, 17408),
    "kimi-k2-IQ1_M": mla(Model("deepseek2", "IQ1_M", 61, 7168, 163840, "llama-bpe", 131072, 5), 64, 1536, 128, 128, 1,
                         18432, (2048, 384, 8)),
    "llama-4-scout-Q4_K_M":
        llama4(Model("llama4", "Q4_K_M", 48, 5120, 202048, "llama-bpe", 1048576, 2), 40, 8, 16384, (8192, 16, 1)),
    "granite-4.0-h-small-Q8_0": granite_hybrid(Model("granitehybrid", "Q8_0", 40, 4096, 128256, "llama-bpe", 1048576),
                                               32, 8, 128, (768, 72, 10), 1536),
}
ENCODERS = {"bge-large-F16": bert(Model("bert", "F16", 24, 1024, 30522, "bert-bge", 8192), 16, 4096)}
# fmt: on
