"""The tensors and keys of each model family. Each function fills in a Model and returns it."""

GEMMA_NORMS = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")


def dense(
    m, heads, kv, dim, ff, *, tied=False, norms=("attn_norm", "ffn_norm"), moe=None, rope_freqs=False, **attention
):
    m.ends(tied).heads(heads, kv, dim, ff)
    if rope_freqs:
        m.add(None, rope_freqs=dim // 2)
    for i in range(m.layers):
        m.norms(i, *norms)
        m.attention(i, heads, kv, dim, **attention)
        m.moe(i, *moe) if moe else m.ffn(i, ff)
    return m


def phi3(m, heads, kv, ff):
    dim = m.embd // heads
    m.ends().heads(heads, kv, dim, ff).add(None, rope_factors_long=dim // 2, rope_factors_short=dim // 2)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.add(
            i,
            attn_qkv=(m.embd, m.embd + 2 * kv * dim),
            attn_output=(m.embd, m.embd),
            ffn_up=(m.embd, 2 * ff),
            ffn_down=(ff, m.embd),
        )
    return m.set(attention__sliding_window=262144, rope__scaling__original_context_length=4096)


def phimoe(m):
    norms = ("attn_norm", "ffn_norm", "attn_norm__bias", "ffn_norm__bias", "attn_output__bias")
    dense(m, 32, 8, 128, 6400, norms=norms, moe=(6400, 16, 2), bias=True)
    m.add(None, output_norm__bias=m.embd, output__bias=m.vocab, rope_factors_long=64, rope_factors_short=64)
    return m.set(rope__scaling__original_context_length=4096)


def gpt_oss(m, experts):
    norms = ("attn_norm", "post_attention_norm", "attn_output__bias")
    dense(m, 64, 8, 64, 2880, norms=norms, moe=(2880, experts, 4), bias=True)
    for i in range(m.layers):
        m.add(
            i,
            attn_sinks=64,
            ffn_gate_inp__bias=experts,
            **{f"ffn_{p}_exps__bias": (2880, experts) for p in ("gate", "up", "down")},
        )
    return m.set(attention__sliding_window=128)


def routed_ffn(m, i, lead, ff, moe):
    m.set(leading_dense_block_count=lead, expert_shared_count=1, expert_gating_func=2)
    if i < lead:
        return m.ffn(i, ff)
    m.moe(i, *moe)
    m.ffn(i, moe[0], "_shexp")
    m.add(i, exp_probs_b__bias=moe[1])


def mla(m, heads, q_rank, nope, v_dim, lead, ff, moe):
    m.ends().heads(heads, 1, 576, ff).set(
        attention__value_length=512,
        attention__key_length_mla=nope + 64,
        attention__value_length_mla=v_dim,
        attention__q_lora_rank=q_rank,
        attention__kv_lora_rank=512,
        rope__dimension_count=64,
    )
    for i in range(m.layers):
        m.norms(i, "attn_norm", "ffn_norm")
        m.add(
            i,
            attn_q_a=(m.embd, q_rank),
            attn_q_a_norm=q_rank,
            attn_q_b=(q_rank, heads * (nope + 64)),
            attn_kv_a_mqa=(m.embd, 576),
            attn_kv_a_norm=512,
            attn_k_b=(nope, 512, heads),
            attn_v_b=(512, v_dim, heads),
            attn_output=(heads * v_dim, m.embd),
        )
        routed_ffn(m, i, lead, ff, moe)
    return m


def glm4moe(m, lead, ff, moe, qk_norm=False):
    m.ends().heads(96, 8, 128, ff).set(nextn_predict_layers=1, rope__dimension_count=64)
    for i in range(m.layers):
        m.norms(i, "attn_norm", "post_attention_norm")
        m.attention(i, 96, 8, 128, bias=True, qk_norm=qk_norm)
        routed_ffn(m, i, lead, ff, moe)
    m.add(
        m.layers - 1,
        nextn__eh_proj=(2 * m.embd, m.embd),
        nextn__enorm=m.embd,
        nextn__hnorm=m.embd,
        nextn__shared_head_norm=m.embd,
        nextn__embed_tokens=(m.embd, m.vocab),
        nextn__shared_head_head=(m.embd, m.vocab),
    )
    return m


def delta_net(m, heads, kv, v_heads, ff, moe=None):
    inner = v_heads * 128
    conv = 2 * 16 * 128 + inner
    m.ends().heads(heads, kv, 256, ff).set(
        ssm__conv_kernel=4,
        ssm__inner_size=inner,
        ssm__state_size=128,
        ssm__time_step_rank=v_heads,
        ssm__group_count=16,
        full_attention_interval=4,
        rope__dimension_count=64,
        rope__dimension_sections=[11, 11, 10, 0],
    )
    for i in range(m.layers):
        m.norms(i, "attn_norm", "post_attention_norm")
        if i % 4 == 3:
            m.attention(i, heads, kv, 256, q_factor=2, qk_norm=True)
        else:
            m.add(
                i,
                attn_qkv=(m.embd, conv),
                attn_gate=(m.embd, inner),
                ssm_conv1d=(4, conv),
                ssm_dt__bias=v_heads,
                ssm_a=v_heads,
                ssm_beta=(m.embd, v_heads),
                ssm_alpha=(m.embd, v_heads),
                ssm_norm=128,
                ssm_out=(inner, m.embd),
            )
        if moe:
            m.moe(i, *moe)
            m.set(expert_shared_feed_forward_length=ff).add(i, ffn_gate_inp_shexp=m.embd)
        m.ffn(i, ff, "_shexp" if moe else "")
    return m


def gemma4(m, heads, kv_local, kv_global, ff, moe=None):
    local = [i % 6 != 5 for i in range(m.layers)]
    m.ends(tied=True).heads(heads, [kv_local if s else kv_global for s in local], 512, ff).set(
        attention__sliding_window=1024,
        attention__sliding_window_pattern=local,
        attention__key_length_swa=256,
        attention__value_length_swa=256,
        rope__dimension_count=512,
        rope__dimension_count_swa=256,
        embedding_length_per_layer_input=0,
        attention__shared_kv_layers=0,
        final_logit_softcapping=30.0,
    )
    m.add(None, rope_freqs=256)
    for i in range(m.layers):
        m.norms(i, *GEMMA_NORMS)
        m.attention(i, heads, *((kv_local, 256) if local[i] else (kv_global, 512)), qk_norm=True)
        m.tensors = [t for t in m.tensors if local[i] or t[0] != f"blk.{i}.attn_v.weight"]
        m.ffn(i, ff)
        if moe:
            width, count, used = moe
            m.set(expert_count=count, expert_used_count=used, expert_feed_forward_length=width)
            m.norms(i, "ffn_gate_inp__scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
            m.add(
                i,
                ffn_gate_inp=(m.embd, count),
                ffn_gate_up_exps=(m.embd, 2 * width, count),
                ffn_down_exps=(width, m.embd, count),
            )
    return m


def nemotron_h(m):
    pattern = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    m.ends().heads(32, [2 * (c == "*") for c in pattern], 128, [1856 * (c == "E") for c in pattern]).set(
        ssm__conv_kernel=4,
        ssm__inner_size=4096,
        ssm__state_size=128,
        ssm__time_step_rank=64,
        ssm__group_count=8,
        expert_count=128,
        expert_used_count=6,
        expert_feed_forward_length=1856,
        expert_shared_count=1,
        expert_shared_feed_forward_length=3712,
        attention__layer_norm_epsilon=1e-5,
    )
    for i, kind in enumerate(pattern):
        m.norms(i, "attn_norm")
        if kind == "M":
            m.add(
                i,
                ssm_in=(m.embd, 10304),
                ssm_conv1d=(4, 6144),
                ssm_conv1d__bias=6144,
                ssm_dt__bias=64,
                ssm_a=(1, 64),
                ssm_d=(1, 64),
                ssm_norm=(512, 8),
                ssm_out=(4096, m.embd),
            )
        elif kind == "*":
            m.attention(i, 32, 2, 128)
        else:
            m.add(
                i,
                ffn_gate_inp=(m.embd, 128),
                exp_probs_b__bias=128,
                ffn_up_exps=(m.embd, 1856, 128),
                ffn_down_exps=(1856, m.embd, 128),
                ffn_up_shexp=(m.embd, 3712),
                ffn_down_shexp=(3712, m.embd),
            )
    return m
