"""What the file is to hold for each tensor, and the check that it does."""

import collections
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from gguf import GGMLQuantizationType, LlamaFileType
from torch import Tensor

from torch_qdq.export.checkpoint import Checkpoint
from torch_qdq.export.gguf import blocks
from torch_qdq.export.gguf.container import Entry, File
from torch_qdq.export.gguf.matching import Match
from torch_qdq.export.gguf.origins import EMBEDDING, HEAD
from torch_qdq.export.gguf.template import Template
from torch_qdq.export.gguf.transforms import gathered
from torch_qdq.nn.settings import GGML_BLOCK

# llama.cpp takes their head if a file has one, and else the embedding.
_WITH_OPTIONAL_HEAD = {"llama", "qwen2", "qwen3", "qwen3moe", "gemma3", "gpt2"}
_VALUES_AT_ONCE = 1 << 20


class Contents:
    """`entries` are those of the file, in its order and with its types."""

    def __init__(
        self, checkpoint: Checkpoint, template: Template, matches: dict[str, Match]
    ) -> None:
        self._checkpoint, self._template = checkpoint, template
        self._matches = {
            name: replace(each, entry=replace(each.entry, type=self._type_of(each)))
            for name, each in matches.items()
        }
        self.entries = template.entries | {k: v.entry for k, v in self._matches.items()}
        if {EMBEDDING, HEAD} <= matches.keys() and not self._needs_head():
            del self.entries[HEAD]

    def file_type(self) -> LlamaFileType:
        """That of most quantized weights. The embedding and the head count only if alone."""
        inner, ends = collections.Counter[Any](), collections.Counter[Any]()
        for name, each in self.entries.items():
            if kind := blocks.FILE_TYPES.get(each.type):
                (ends if name in (EMBEDDING, HEAD) else inner)[kind] += math.prod(each.shape)
        counts = inner or ends
        return max(counts, key=counts.__getitem__, default=LlamaFileType.ALL_F32)

    def stored(self, name: str) -> Iterator[Tensor]:
        """A tensor's bytes, some rows at a time."""
        entry, match = self.entries[name], self._matches.get(name)
        if match is None:
            for rows in _runs_of_rows(entry):
                yield torch.from_numpy(self._template.stored(entry, rows))
            return
        parts = [self._bytes(each, match) for each in match.names]
        for rows in _runs_of_rows(entry):
            yield gathered(parts, match.order[rows])

    def check(self, written: File, name: str) -> None:
        """Against the weights that the model computes with, and not the codes that were written."""
        entry, match = written.entries[name], self._matches.get(name)
        parts = [self._simulated(each, match) for each in match.names] if match else []
        for rows in _runs_of_rows(entry):
            if match is None:
                expected = self._template.floats(self._template.entries[name], rows)
            else:
                expected = gathered(parts, match.order[rows])
            # A model in half precision rounds the product of each code and its scale.
            found = written.floats(entry, rows).to(expected.dtype)
            if not found.float().equal(expected.float()):
                raise RuntimeError(
                    f"The file's {name!r} differs from the simulation by up to "
                    f"{(found - expected).abs().max():.3g}, so it was not kept"
                )

    def _type_of(self, match: Match) -> GGMLQuantizationType:
        kinds = {self._type_of_source(name, match.entry): name for name in match.names}
        if len(kinds) > 1:
            listed = ", ".join(f"{name!r} as {kind.name}" for kind, name in kinds.items())
            raise ValueError(
                f"model has {listed}, but llama.cpp holds them in the one tensor "
                f"{match.entry.name!r}; give them the same override"
            )
        return next(iter(kinds))

    def _type_of_source(self, name: str, entry: Entry) -> GGMLQuantizationType:
        place: Any = self._checkpoint.places.get(name)
        if place is not None:
            return GGMLQuantizationType[place.prepared_with.weights.format.upper()]
        if entry.type == GGMLQuantizationType.F32:  # Some of llama.cpp's ops take no other.
            return entry.type
        dtype = operator.attrgetter(name)(self._checkpoint.model).dtype
        return blocks.FLOAT_TYPES.get(dtype, GGMLQuantizationType.F32)

    def _needs_head(self) -> bool:
        is_optional = self._template.architecture in _WITH_OPTIONAL_HEAD
        if HEAD in self._template.entries and not is_optional:
            return True
        pairs = zip(self.stored(EMBEDDING), self.stored(HEAD), strict=True)
        embedding, head = self._matches[EMBEDDING], self._matches[HEAD]
        is_alike = (head.entry.type, head.entry.shape) == (
            embedding.entry.type,
            embedding.entry.shape,
        )
        if is_alike and all(one.equal(other) for one, other in pairs):
            return False
        if not is_optional:
            raise ValueError(
                f"model's {head.names[0]!r} differs from {embedding.names[0]!r}, but template has "
                "one tensor for both; keep them tied, and give them the same override"
            )
        return True

    def _bytes(self, name: str, match: Match) -> Tensor:
        if name not in self._checkpoint.places:
            return blocks.float_bytes(self._simulated(name, match), match.entry.type)
        weight, entry = self._checkpoint.quantized(name), match.entry
        axis = len(weight.shape) - (2 if match.transform.transposes else 1)
        has_blocks = weight.rows.block_size == GGML_BLOCK and entry.row_length % GGML_BLOCK == 0
        if weight.axes != (axis,) or not has_blocks:
            raise ValueError(
                f"model's {name!r} has no blocks of {GGML_BLOCK} along the rows of template's "
                f"{entry.name!r}; leave it in float with overrides"
            )
        return blocks.block_bytes(weight.rows, entry.type)

    def _simulated(self, name: str, match: Match) -> Tensor:
        if name in self._checkpoint.places:
            return self._checkpoint.simulated(name)
        return match.transform.as_rows(self._checkpoint.floats(name), match.entry)


def _runs_of_rows(entry: Entry) -> tuple[Tensor, ...]:
    rows = torch.arange(entry.row_count, device="cpu")
    return rows.split(max(_VALUES_AT_ONCE // entry.row_length, 1))
