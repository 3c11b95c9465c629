"""Reads and writes GGUF files through the gguf package, a tensor at a time."""

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValue
from torch import Tensor


@dataclass(frozen=True)
class Entry:
    """A tensor. `shape` is in torch's order."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1

    @property
    def row_length(self) -> int:
        """A vector has a row for each value, so that a bias moves as its weight's rows do."""
        return 1 if self.is_vector else self.shape[-1]

    @property
    def row_count(self) -> int:
        return math.prod(self.shape) // self.row_length

    @property
    def size(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // values * size


class File:
    """It keeps no reader, whose arrays for each token and whose pages would stay in memory."""

    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self.path, self.endianness = path, reader.endianess
        self.metadata = {
            key: GGUFValue(field.contents(), field.types[0], field.types[-1])
            for key, field in reader.fields.items()
            if not key.startswith("GGUF.")  # The reader's names for the header's counts.
        }
        self.entries = {
            each.name: Entry(each.name, tuple(each.shape.tolist()[::-1]), each.tensor_type)
            for each in reader.tensors
        }
        self._offsets = {each.name: each.data_offset for each in reader.tensors}

    def value(self, key: str) -> Any:
        return self.metadata[key].value if key in self.metadata else None

    def stored(self, entry: Entry, rows: Tensor) -> np.ndarray[Any, Any]:
        """The bytes of those rows."""
        shape = entry.row_count, entry.size // entry.row_count
        whole = np.memmap(self.path, np.uint8, "r", self._offsets[entry.name], shape)
        return np.asarray(whole[rows.numpy()])

    def floats(self, entry: Entry, rows: Tensor) -> Tensor:
        return torch.from_numpy(gguf.dequantize(self.stored(entry, rows), entry.type))


def write(
    path: Path,
    metadata: Mapping[str, GGUFValue],
    entries: Collection[Entry],
    tensors: Iterable[Tensor],
) -> None:
    """`tensors` has the bytes of each entry."""
    others = dict(metadata)
    writer = gguf.GGUFWriter(path, others.pop("general.architecture").value)
    if alignment := others.pop("general.alignment", None):
        writer.add_custom_alignment(alignment.value)
    for key, each in others.items():
        writer.add_key_value(key, each.value, each.type, each.sub_type)
    for entry in entries:
        # With any dtype but uint8, it takes the shape as that of the values.
        writer.add_tensor_info(
            entry.name, entry.shape, np.dtype(np.float32), entry.size, entry.type
        )
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(tensor.numpy())
