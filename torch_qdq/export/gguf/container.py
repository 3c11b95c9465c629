"""A GGUF file's header, and where its tensors lie.

The reader of the gguf package makes several arrays for each token of the tokenizer, which takes
seconds and more memory than a tensor. Here the metadata stays the bytes that it was.
"""

import math
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from torch import Tensor

_SCALARS = {
    GGUFValueType[name]: code
    for name, code in {
        **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q", "FLOAT32": "f"},
        **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FLOAT64": "d", "BOOL": "?"},
    }.items()
}


@dataclass(frozen=True)
class Entry:
    """A tensor. `shape` is in torch's order, and `offset` counts from the start of the data."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    offset: int = 0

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
    """Raises ValueError for one that cannot be read.

    Attributes:
        records: The bytes of each key of the metadata with its value.
        values: Those values, with None for an array.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, bytes] = {}
        self.values: dict[str, Any] = {}
        with path.open("rb") as stream:
            cursor = _Cursor(stream, path.stat().st_size)
            if stream.read(4) != b"GGUF":
                raise ValueError("it does not start as a GGUF file does")
            if cursor.number("I") not in (2, 3):
                raise ValueError("it is not a little-endian file of version 2 or 3")
            tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
            for _ in range(key_count):
                start, key = stream.tell(), cursor.text()
                self.values[key] = cursor.value(GGUFValueType(cursor.number("I")))
                self.records[key] = cursor.since(start)
            entries = [cursor.entry() for _ in range(tensor_count)]
            self.alignment = self.values.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
            if not (isinstance(self.alignment, int) and self.alignment.bit_count() == 1):
                raise ValueError("its alignment is no power of two")
            self._start = stream.tell() + -stream.tell() % self.alignment
        self.entries = {each.name: each for each in entries}
        for each in entries:
            if self._start + each.offset + each.size > cursor.size:
                raise ValueError(f"it is cut short, before the end of {each.name!r}")

    def stored(self, entry: Entry, rows: Tensor) -> np.ndarray[Any, Any]:
        """The bytes of those rows."""
        shape = entry.row_count, entry.size // entry.row_count
        whole = np.memmap(self.path, np.uint8, "r", self._start + entry.offset, shape)
        return np.asarray(whole[rows.numpy()])

    def floats(self, entry: Entry, rows: Tensor) -> Tensor:
        return torch.from_numpy(gguf.dequantize(self.stored(entry, rows), entry.type))


def header(records: Mapping[str, bytes], entries: Collection[Entry], alignment: int) -> bytes:
    """For data in the order of `entries`. It and each tensor need `pad` after them."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(records)), *records.values()]
    offset = 0
    for each in entries:
        rank = len(each.shape)
        facts = struct.pack(f"<I{rank}QIQ", rank, *each.shape[::-1], each.type, offset)
        parts += [_text(each.name), facts]
        offset += each.size + -each.size % alignment
    return b"".join(parts)


def pad(stream: BinaryIO, alignment: int) -> None:
    stream.write(bytes(-stream.tell() % alignment))


def integer_record(key: str, value: int) -> bytes:
    return _text(key) + struct.pack("<II", GGUFValueType.UINT32, value)


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


@dataclass(frozen=True)
class _Cursor:
    stream: BinaryIO
    size: int

    def take(self, count: int) -> bytes:
        # A damaged length could ask for more than memory holds.
        if count > self.size or len(found := self.stream.read(count)) < count:
            raise ValueError("it is cut short, or its header is damaged")
        return found

    def since(self, start: int) -> bytes:
        end = self.stream.tell()
        return self.take(end - self.stream.seek(start))

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: GGUFValueType) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self.number(_SCALARS[kind]) if kind in _SCALARS else self.text()
        kind, count = GGUFValueType(self.number("I")), self.number("Q")
        if kind in _SCALARS:
            self.take(count * struct.calcsize("<" + _SCALARS[kind]))
        else:
            for _ in range(count):
                self.value(kind)
        return None

    def entry(self) -> Entry:
        name, rank = self.text(), self.number("I")
        shape = tuple(self.number("Q") for _ in range(min(rank, 4)))[::-1]
        if not (1 <= rank <= 4 and all(shape)):
            raise ValueError(f"the shape of {name!r} is damaged")
        return Entry(name, shape, GGMLQuantizationType(self.number("I")), self.number("Q"))
