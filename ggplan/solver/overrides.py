"""Writes the solver's moves as the fewest flags that say them."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from ggplan.memory.layers import Layout
from ggplan.memory.placement import CPU, Moves, Placement
from ggplan.settings import Override

# Any override turns pipeline parallelism off, and llama.cpp has no flag for that. This one matches no tensor.
NO_PIPELINE = Override("^no-pipeline-parallelism$", "CPU")


class SpillFlags(NamedTuple):
    host_blocks: int  # for -ncmoe or -ncffn
    overrides: tuple[Override, ...]


def spill_flags(layout: Layout, placement: Placement, pinned: Moves, names: Mapping[int, str]) -> SpillFlags:
    homes = placement.homes(len(layout.slots))
    moved = {
        layer.index: {
            stem: placement.moves[layer.index][tensors[0]]
            for stem, tensors in layer.spillable.items()
            if tensors[0] in placement.moves.get(layer.index, ()) and tensors[0] not in pinned.get(layer.index, ())
        }
        for layer in layout.blocks
    }
    host_blocks = 0
    for layer in layout.blocks:
        if any(moved[layer.index].get(stem, homes[layer.index]) != CPU for stem in layer.spillable):
            break
        host_blocks = layer.index + 1 if moved[layer.index] else host_blocks

    # One pattern for each device, with an alternative for each set of parts that it takes.
    blocks: dict[int, dict[tuple[str, ...], list[int]]] = {}
    for index in range(host_blocks, len(layout.blocks)):
        for device in dict.fromkeys(moved[index].values()):
            stems = tuple(stem for stem, target in moved[index].items() if target == device)
            blocks.setdefault(device, {}).setdefault(stems, []).append(index)
    overrides = []
    for device, groups in blocks.items():
        parts = _either(rf"{_numbers(indices)}\.{_stems(stems)}" for stems, indices in groups.items())
        overrides.append(Override(rf"^blk\.{parts}\.", names[device]))
    return SpillFlags(host_blocks, tuple(overrides))


def _either(options: Iterable[str]) -> str:
    listed = list(options)
    return listed[0] if len(listed) == 1 else f"({'|'.join(listed)})"


def _stems(stems: tuple[str, ...]) -> str:
    suffix = "_exps" if all(stem.endswith("_exps") for stem in stems) else ""
    return f"ffn_{_either(stem.removeprefix('ffn_').removesuffix(suffix) for stem in stems)}{suffix}"


def _numbers(indices: list[int]) -> str:
    """8, 9, 10, 11, 12 gives ([89]|1[0-2])."""
    options = []
    for tens, group in groupby(indices, lambda index: index // 10):
        digits = "".join(str(index % 10) for index in group)
        if len(digits) > 2 and digits in "0123456789":
            digits = f"{digits[0]}-{digits[-1]}"
        options.append(f"{tens or ''}{digits if len(digits) == 1 else f'[{digits}]'}")
    return _either(options)
