"""What llama.cpp's converter is known to do to a tensor. Whole rows move, so blocks stay whole."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_qdq.export.gguf.container import Entry
from torch_qdq.export.gguf.origins import Origin, role_of
from torch_qdq.export.gguf.template import Template

PADDING = -1  # In place of a row's index, for a row of zeros.


@dataclass(frozen=True)
class Transform:
    """From the model's layout to the file's.

    Attributes:
        interleaves: Whether the rows of each head are in another order. For q and k, the two
            halves that RoPE pairs alternate. A fused qkv goes from head by head to q, k and v.
        adds_one: For a norm that multiplies by one more than its weight.
    """

    transposes: bool = False
    interleaves: bool = False
    adds_one: bool = False

    def as_rows(self, tensor: Tensor, entry: Entry) -> Tensor:
        """Those of one of the model's tensors, in the model's order."""
        if entry.is_vector:
            is_shifted = self.adds_one and entry.name.endswith(".weight")
            return (tensor.float() + 1 if is_shifted else tensor).reshape(-1, 1)
        return (tensor.mT if self.transposes else tensor).reshape(-1, entry.row_length)

    def order(
        self, entry: Entry, origin: Origin, shapes: list[torch.Size], template: Template
    ) -> Tensor | None:
        """For each row of the entry, which of the origin's it is. None if the shapes disagree."""
        axis, role = -2 if self.transposes else -1, role_of(entry.name)
        if not entry.is_vector and any(len(s) < 2 or s[axis] != entry.row_length for s in shapes):
            return None
        total = sum(map(math.prod, shapes)) // entry.row_length
        experts, count = math.prod(entry.shape[:-2]), entry.shape[-2:][0]
        if total % experts:
            return None
        order = torch.arange(total, device="cpu").view(experts, -1)
        if origin.share:
            first, together = origin.share
            order = order[:, first : first + count if order.size(1) == together else 0]
        elif role in ("token_embd", "output"):  # Either vocabulary may be padded.
            order = torch.nn.functional.pad(order, (0, count - total), value=PADDING)
        if order.size(1) != count:
            return None
        if not self.interleaves:
            return order.flatten()
        heads = template.count("attention.head_count")
        heads = (role == "attn_k" and template.count("attention.head_count_kv")) or heads
        parts = 3 if role == "attn_qkv" else 2
        if not heads or count % (heads * parts):
            return None
        by_head = order.reshape(heads, parts, -1)
        return (by_head.transpose(0, 1) if role == "attn_qkv" else by_head.mT).flatten()


def transforms_for(role: str) -> list[Transform]:
    """The simplest comes first."""
    interleaves = [False, True] if role in ("attn_q", "attn_k", "attn_qkv") else [False]
    adds_one = [False, True] if "norm" in role else [False]
    return list(
        itertools.starmap(Transform, itertools.product([False, True], interleaves, adds_one))
    )


def gathered(parts: list[Tensor], order: Tensor) -> Tensor:
    """Those rows of the parts laid end to end, on the CPU."""
    result = parts[0].new_zeros(len(order), parts[0].size(1), device="cpu")
    first = 0
    for part in parts:
        is_here = (first <= order) & (order < first + len(part))
        result[is_here] = part[order[is_here] - first].cpu()
        first += len(part)
    return result
