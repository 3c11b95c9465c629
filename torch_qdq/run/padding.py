"""Finds the values that a batch's padding alone accounts for, by a second run with other padding.

If the model's real outputs stay as they were, then whatever else has moved cannot matter.
"""

import collections
import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_qdq.run.masks import layouts_of

_NOISE = 1e-5  # Of a row's size. Experts' sums change their order with the other tokens.
_SKETCH = 4  # Values that stand for a row.


@dataclass
class Padding:
    """True at the padding. Each tensor goes by its owner, and by how often that has shown one."""

    tensors: dict[tuple[Hashable, int], Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    counts: collections.Counter[Hashable] = field(default_factory=collections.Counter)

    def nan_at_padding(self, owner: Hashable, tensor: Tensor, axis: int | None = None) -> Tensor:
        """Statistics pass over NaN. `axis` is that of the channels, if it is known."""
        self.counts[owner] += 1
        padded = self.tensors.get((owner, self.counts[owner]))
        if padded is None or padded.shape != tensor.shape:
            return tensor
        return tensor.masked_fill(padded, torch.nan)


@dataclass
class Probe(Padding):
    """Takes the place of a `Padding` in each of the two runs, and notes what it is shown."""

    seen: dict[tuple[Hashable, int], "_Seen"] = field(default_factory=dict)

    def nan_at_padding(self, owner: Hashable, tensor: Tensor, axis: int | None = None) -> Tensor:
        self.counts[owner] += 1
        if tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel():
            self.seen[owner, self.counts[owner]] = _Seen(tensor, axis)
        return tensor

    def compared_with(self, other: "Probe", masks: list[Tensor]) -> Padding:
        """`outputs` has the runs' outputs. If the padding reaches a real one, it is data."""
        found = Padding()
        if not self.outputs or self.outputs.keys() != other.outputs.keys():
            return found
        for name, ours in self.outputs.items():
            padded = _padding_of_output(ours, other.outputs[name], masks)
            if padded is None:
                return Padding()
            found.outputs |= {name: padded.expand_as(ours)} if padded.any() else {}
        share = max(_share_of(each) for each in masks)
        for key in self.seen.keys() & other.seen.keys():
            padded = self.seen[key].moved_in(other.seen[key], share)
            found.tensors |= {key: padded.expand(self.seen[key].shape)} if padded.any() else {}
        return found


class _Seen:
    """A few values for each row of channels. Without an axis, it takes the whole tensor too."""

    def __init__(self, tensor: Tensor, axis: int | None) -> None:
        has_axis = axis is not None and -axis <= tensor.dim()
        self.shape, self.axis = tensor.shape, axis if has_axis and axis else -1
        self.whole = None if has_axis else tensor.clone()
        rows = tensor.movedim(self.axis, -1).flatten(0, -2).float().nan_to_num(0, 0, 0)
        with torch.autocast(rows.device.type, enabled=False):
            self.sketch = rows @ _directions(rows.size(1)).to(rows.device)
        self.noise = _noise_of(tensor) * _SKETCH * rows.norm(dim=1)

    def moved_in(self, other: "_Seen", padded_share: float) -> Tensor:
        # A row may turn up anywhere, as when tokens are sorted by their experts.
        is_alike = self.shape == other.shape
        moved = (
            ~((self.sketch - other.sketch).norm(dim=1) <= self.noise)
            if is_alike
            else self.noise >= 0
        )
        for rows in moved.nonzero().flatten().split(256):
            gaps = torch.cdist(
                self.sketch[rows], other.sketch, compute_mode="donot_use_mm_for_euclid_dist"
            )
            moved[rows] = gaps.amin(1) > self.noise[rows]
        sizes = [*self.shape]
        sizes[self.axis] = 1
        if self.whole is not None and other.whole is not None and is_alike:
            return moved.view(sizes) & _moved(self.whole, other.whole, _noise_of(self.whole))
        # More rows than that are no tokens, and each may hold real values too.
        return moved.view(sizes) & (_share_of(moved) <= padded_share + 1e-9)


def _share_of(flags: Tensor) -> float:
    return int(flags.count_nonzero()) / max(flags.numel(), 1)


def _padding_of_output(ours: Tensor, theirs: Tensor, masks: Iterable[Tensor]) -> Tensor | None:
    """None if it has moved in a place that no mask explains."""
    if ours.shape != theirs.shape:
        return None
    moved = _moved(ours, theirs, _NOISE)
    if not moved.any():
        return moved.any()
    layouts = [each for mask in masks for each in layouts_of(mask, ours)]
    candidates = moved.any(-1, keepdim=True), moved
    return next(
        (each for each in candidates if any(not (each & ~at).any() for at in layouts)), None
    )


def _moved(ours: Tensor, theirs: Tensor, noise: float) -> Tensor:
    """By more than its own rounding, and than `noise` of the largest in its row."""
    sizes = torch.atleast_1d(ours).nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    allowed = (noise * sizes).maximum(_noise_of(ours) * ours.nan_to_num(0, 0, 0).abs())
    return ~(is_same | ((ours - theirs).abs() <= allowed))


def _noise_of(tensor: Tensor) -> float:
    return max(_NOISE, 2 * torch.finfo(tensor.dtype).eps)


@functools.lru_cache(maxsize=64)
def _directions(channels: int) -> Tensor:
    options: Any = {"dtype": torch.float32, "device": "cpu"}
    return torch.randn(channels, _SKETCH, generator=torch.Generator().manual_seed(0), **options)
