"""Each block's cache kind and sizes, from the header's keys and the architecture's rule (llama_hparams)."""

from ggplan.memory.architectures import Rule
from ggplan.model.model import Model

_MILLION_TOKENS = 1 << 20


class Shapes:
    def __init__(self, model: Model, rule: Rule, blocks: int) -> None:
        self._model, self._rule = model, rule
        self._width = model.number("embedding_length")
        self._trunk = blocks - min(model.number("nextn_predict_layers"), blocks - 1)
        self.heads = model.per_layer("attention.head_count", blocks)
        has_kv_heads = model.has("attention.head_count_kv")
        self.kv_heads = model.per_layer("attention.head_count_kv", blocks) if has_kv_heads else self.heads
        self.experts_used = model.per_layer("expert_used_count", blocks)
        self._ffn_widths = model.per_layer("feed_forward_length", blocks)
        self.mla = bool(model.number("attention.key_length_mla") and model.number("attention.value_length_mla"))

        window = model.number("attention.sliding_window", rule.default_window)
        applies = rule.window_period is not None and rule.window_needs_blocks in (0, self._trunk)
        self.window = (rule.forced_window or window) if window and applies else 0
        self._window_pattern = model.numbers("attention.sliding_window_pattern")
        self._recurrent_layers = model.numbers("attention.recurrent_layers")
        self._interval = model.number("full_attention_interval") or rule.attention_interval
        self._kv_layers = rule.kv_layers or blocks - model.number("attention.shared_kv_layers")
        self._kv_sources = model.numbers("attention.kv_source_map")

        # A recurrent first block has no heads to divide the width by.
        head_size = self._width // (self.heads[0] or max(self.heads) or 1)
        key, value = (model.number(f"attention.{kind}_length", head_size) for kind in ("key", "value"))
        self._head_sizes = {
            False: (key, value),
            True: (model.number("attention.key_length_swa", key), model.number("attention.value_length_swa", value)),
        }
        self._state = self._state_sizes() if rule.recurrent != "none" else ()

    def is_nextn(self, block: int) -> bool:
        return block >= self._trunk

    def is_windowed(self, block: int) -> bool:
        if not self.window:
            return False
        pattern = self._window_pattern
        if len(pattern) > 1:
            return block < len(pattern) and bool(pattern[block])
        period = pattern[0] if pattern else self._rule.window_period
        if self.is_nextn(block) or not period:
            return not self.is_nextn(block)
        return block % period != 0 if self._rule.dense_first else block % period < period - 1

    def head_sizes(self, windowed: bool) -> tuple[int, int]:
        return self._head_sizes[windowed]

    def has_kv(self, block: int) -> bool:
        attends = self.kv_heads[block] > 0 and not self._is_only_ffn(block)
        return attends and (self._rule.recurrent == "beside_kv" or not self._is_recurrent(block))

    def owns_cache(self, block: int) -> bool:
        if len(self._kv_sources) > max(1, block):
            return self._kv_sources[block] == block
        return block < self._kv_layers

    def state(self, block: int) -> tuple[int, ...]:
        if not self._is_recurrent(block):
            return ()
        number = self._model.number
        if block in self._model.numbers("ple.layers"):
            history = max(0, number("ple.conv_kernel") - 1) * number("ple.ngram_size")
            return (*self._state, history * number("hyper_connection.count") * self._width)
        return self._state

    def indexer_length(self, block: int) -> int:
        model, kind = self._model, self._rule.indexer
        types = model.numbers("attention.indexer.types")
        if kind == "none" or not model.number("attention.indexer.top_k", 1):
            return 0
        if kind == "all":
            indexed = True
        elif types:
            indexed = bool(types[min(block, len(types) - 1)])
        elif model.architecture == "glm-dsa" and model.number("context_length") >= _MILLION_TOKENS:
            indexed = block < 2 or block % 4 == 2  # GLM 5.2 shares one indexer among four blocks
        else:
            indexed = kind == "typed" or block >= model.number("leading_dense_block_count")
        pooled = model.number("attention.indexer.kpool") or model.number("attention.compress_ratios")
        return indexed * model.number("attention.indexer.key_length") * (self._rule.indexer_rows if pooled else 1)

    def _is_only_ffn(self, block: int) -> bool:
        return self._model.architecture.startswith("nemotron_h") and self._ffn_widths[block] > 0 and block < self._trunk

    def _is_recurrent(self, block: int) -> bool:
        kind = self._rule.recurrent
        if kind == "none" or self.is_nextn(block):
            return False
        if kind == "interval":
            listed = self._recurrent_layers
            return bool(listed[min(block, len(listed) - 1)]) if listed else (block + 1) % self._interval != 0
        if kind == "no_kv_heads":
            return not self.kv_heads[block] and not self._is_only_ffn(block)
        return True

    def _state_sizes(self) -> tuple[int, int]:
        """Floats in the convolution (or token shift) state and in the recurrent state of one sequence."""
        number, architecture, heads = self._model.number, self._model.architecture, self.heads[0]
        key_length, value_length = self._head_sizes[False]
        history = max(0, number("ssm.conv_kernel") - 1)
        if architecture.startswith("inkling2"):
            key_row = max(self._head_sizes[self.is_windowed(at)][0] * kv for at, kv in enumerate(self.kv_heads))
            return 2 * (key_row + self._width) * max(0, number("shortconv.l_cache") - 1), 0
        if architecture == "zaya1":
            return 2 * history * (heads + self.kv_heads[0]) * key_length, value_length * self.kv_heads[0] // 2
        if architecture == "minimax-01":
            return 0, key_length**2 * heads
        if "rwkv" in architecture:
            return number("token_shift_count", 2) * self._width, self._width * number("wkv.head_size")
        if architecture.startswith("lfm"):
            return self._width * max(0, number("shortconv.l_cache") - 1), 0
        if architecture.startswith(("kimi", "bailingmoe3", "glm5")):
            head_size = number("kda.head_dim")
            return 3 * (history or 3) * heads * head_size, head_size**2 * heads
        inner, state = number("ssm.inner_size"), number("ssm.state_size")
        groups = 0 if architecture in ("mamba", "jamba") else number("ssm.group_count")
        return history * (inner + 2 * groups * state), state * inner
