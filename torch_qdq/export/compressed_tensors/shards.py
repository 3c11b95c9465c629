"""The safetensors files of a folder, under the names that transformers gives them."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

MOST_BYTES = 1 << 30  # Of a shard, which is held in memory, unless one layer alone has more.
_INDEX = "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def weight_files(folder: Path) -> set[str]:
    return {each.name for each in folder.iterdir() if _WEIGHTS.fullmatch(each.name)}


def write(folder: Path, layers: Iterable[dict[str, Tensor]]) -> None:
    """The tensors of one layer stay together."""
    keys, size = list[list[str]](), 0
    for shard in _shards(layers):
        save_file(shard, folder / str(len(keys)), metadata={"format": "pt"})
        keys.append(list(shard))
        size += sum(each.nbytes for each in shard.values())
    files: dict[str, str] = {}
    for index, own in enumerate(keys):
        name = "model" + f"-{index + 1:05}-of-{len(keys):05}" * (len(keys) > 1) + ".safetensors"
        (folder / str(index)).rename(folder / name)
        files |= dict.fromkeys(own, name)
    if len(keys) > 1:
        contents = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / _INDEX).write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")


class Reader:
    """Keeps no file open, so that what it has read leaves the memory."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        for name in weight_files(folder) - {_INDEX}:
            with safe_open(folder / name, framework="pt") as file:
                self.files |= dict.fromkeys(file.keys(), folder / name)

    def get(self, key: str) -> Tensor | None:
        if key not in self.files:
            return None
        with safe_open(self.files[key], framework="pt") as file:
            return file.get_tensor(key)


def _shards(layers: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard, size = dict[str, Tensor](), 0
    for tensors in layers:
        more = sum(each.nbytes for each in tensors.values())
        if shard and size + more > MOST_BYTES:
            yield shard
            shard.clear()
            size = 0
        # Copies, as safetensors refuses tensors that share memory.
        for key, each in tensors.items():
            shard[key] = each.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += more
    yield shard
