"""Finds the shards of a model from any one of them, and checks that they belong together."""

import re
from collections.abc import Sequence

from ggplan.errors import ModelError
from ggplan.model.model import Model, Shard
from ggplan.model.urls import shown_if_url

MAX_SHARDS = 1024
_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


def shard_names(name: str) -> list[str]:
    """Every shard of the set that `name` belongs to, by llama.cpp's naming rule; else `name` alone."""
    match = _SHARD_NAME.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]) <= MAX_SHARDS:
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


def shard_count(shard: Shard) -> int:
    count = shard.header.metadata.get("split.count")
    return max(1, count) if isinstance(count, int) else 1


def join_shards(shards: Sequence[Shard], remote_args: tuple[str, ...] = ()) -> Model:
    model = Model(tuple(shards), remote_args)
    count = shard_count(shards[0])
    if count != len(shards):
        raise ModelError(
            f"{model.path}: this is one of {count} shards, and llama.cpp finds the others by name. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on, in one folder."
        )
    if count == 1:
        return model
    again = "Download all shards again, from one quantization."
    for number, shard in enumerate(shards):
        if shard.header.metadata.get("split.no") != number or shard_count(shard) != count:
            place = shown_if_url(shard.location)
            raise ModelError(f"{place}: its header does not say shard {number + 1} of {count}. {again}")
    listed = sum(len(shard.header.tensors) for shard in shards)
    if not listed == len(model.tensors) == model.metadata.get("split.tensors.count", listed):
        raise ModelError(f"{model.path}: the shards repeat or lack some tensors. {again}")
    return model
