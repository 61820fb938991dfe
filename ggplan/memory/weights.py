"""The size of a tensor in a CUDA buffer."""

from ggplan.memory.layers import Layer
from ggplan.model.ggml_types import GgmlType
from ggplan.model.header import Tensor
from ggplan.units import pad

CUDA_ALIGNMENT = 128
ROW_PADDING = 512


def cuda_bytes(kind: GgmlType, row: int, nbytes: int) -> int:
    """Quantized kernels read whole groups of 512, so the last row is padded."""
    if kind.block_size > 1 and row % ROW_PADDING:
        nbytes += kind.row_bytes(ROW_PADDING - row % ROW_PADDING)
    return pad(nbytes, CUDA_ALIGNMENT)


def tensor_bytes(tensor: Tensor) -> int:
    return cuda_bytes(tensor.type, tensor.shape[0], tensor.nbytes)


def weight_sizes(layer: Layer) -> dict[str, int]:
    """Each weight of `layer`, with its LoRA tensors."""
    sizes = {name: tensor_bytes(tensor) for name, tensor in layer.tensors.items()}
    for name, adapters in layer.adapters.items():
        sizes[name] += sum(map(tensor_bytes, adapters))
    return sizes
