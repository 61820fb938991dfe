"""The KV cache, recurrent state and indexer cache of each layer."""

from ggplan.memory.config import Config
from ggplan.memory.layers import Cache, Layer, Layout
from ggplan.memory.weights import CUDA_ALIGNMENT, cuda_bytes
from ggplan.model.ggml_types import GgmlType
from ggplan.units import pad

_FLOAT = 4
_SMALLEST_ROTATION = 64

Rows = list[tuple[GgmlType, int]]


class Caches:
    def __init__(self, layout: Layout, config: Config) -> None:
        self._layout, self._config = layout, config
        self._cells = {Cache.NONE: 0, Cache.FULL: config.cells, Cache.WINDOW: config.window_cells(layout.window)}
        self._sizes: dict[tuple[object, ...], int] = {}

    def cells(self, layer: Layer) -> int:
        return self._cells[layer.cache]

    def rows(self, layer: Layer) -> Rows:
        """The type and length of what one cell holds: K, then V unless the model keeps a latent only."""
        layout, config = self._layout, self._config
        key = (config.type_k, layer.key_length * layer.kv_heads)
        value_row = layer.value_length * layer.kv_heads if config.flash_attn else layout.widest_value_row
        return [key] if layout.mla else [key, (config.type_v, value_row)]

    def rotations(self, layer: Layer) -> tuple[int, int]:
        """The sides of the matrices that rotate K and V before they are quantized; 0 for none."""
        config = self._config
        rotates_v = config.type_v.quantized and layer.value_length % _SMALLEST_ROTATION == 0 and not self._layout.mla
        return _key_rotation(layer.key_length) * config.type_k.quantized, _SMALLEST_ROTATION * rotates_v

    def size(self, layer: Layer) -> int:
        """Bytes on the layer's device."""
        key = (layer.cache, layer.owns_cache, layer.kv_heads, layer.state, layer.indexer_length, layer.nextn)
        if key not in self._sizes:
            self._sizes[key] = self._size(layer)
        return self._sizes[key]

    def token_bytes(self, layer: Layer) -> int:
        """What one more token of context adds, and what attention reads for each."""
        if layer.cache is Cache.NONE or layer.nextn:
            return 0
        return sum(kind.row_bytes(length) for kind, length in self.rows(layer) + self._indexer_rows(layer))

    def read_bytes(self, layer: Layer, depth: int) -> int:
        """What decoding one token reads, with `depth` tokens in the cache."""
        visible = min(depth, self._layout.window) if layer.cache is Cache.WINDOW else depth
        return visible * self.token_bytes(layer) + _FLOAT * sum(layer.state)

    def checkpoint_bytes(self) -> int:
        """One of the server's checkpoints: what cannot be rolled back, for one sequence."""
        config, total = self._config, 0
        for layer in self._layout.blocks:
            total += _FLOAT * sum(layer.state)
            if layer.cache is Cache.WINDOW and layer.owns_cache and not config.swa_full:
                total += min(self.cells(layer), self._layout.window + config.ubatch) * self.token_bytes(layer)
        return total

    def _size(self, layer: Layer) -> int:
        config = self._config
        if layer.nextn and not config.mtp:
            return 0
        states = config.sequences * (1 + config.rollback)
        total = sum(pad(_FLOAT * floats * states, CUDA_ALIGNMENT) for floats in layer.state)
        if layer.cache is Cache.NONE:
            return total
        rows, rotations = (self.rows(layer), [*self.rotations(layer)]) if layer.owns_cache else ([], [])
        if layer.indexer_length:
            rows += self._indexer_rows(layer)
            rotated = config.type_k.quantized or self._layout.rule.rotates_indexer
            rotations.append(_key_rotation(layer.indexer_length) * rotated)
        cells = self.cells(layer) * config.streams
        total += sum(cuda_bytes(kind, length, kind.row_bytes(length) * cells) for kind, length in rows)
        return total + sum(_FLOAT * side * side for side in rotations)

    def _indexer_rows(self, layer: Layer) -> Rows:
        if not layer.indexer_length:
            return []
        config = self._config
        key = (config.type_k, layer.indexer_length)
        # Beside a plain K and V cache, the indexer's has a V too, which nothing uses.
        keys_only = self._layout.mla or self._layout.rule.recurrent != "none"
        return [key] if keys_only else [key, (config.type_v, layer.value_length)]


def _key_rotation(head_size: int) -> int:
    """The largest power of two that divides `head_size`, if that is at least 64."""
    return head_size & -head_size if head_size % _SMALLEST_ROTATION == 0 else 0
