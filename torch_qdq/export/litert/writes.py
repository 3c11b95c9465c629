"""Writes into a part of a tensor, which in a file gives a new tensor."""

import torch
from torch import Tensor

from torch_qdq.export.litert.builder import Builder, Operand
from torch_qdq.export.litert.graph import Unsupported
from torch_qdq.export.litert.moves import joined, selected


def written_into(add: Builder, whole: Operand, base: Tensor, view: Tensor, new: Operand) -> Operand:
    """`base` and its `view` are examples, which show where in `whole` `new` goes."""
    if not view.numel():
        return whole
    size = base.untyped_storage().nbytes() // base.itemsize
    sources = torch.full([size], -1)
    sources[_places_of(view, size)] = torch.arange(view.numel()).view(view.shape)
    sources = sources[_places_of(base, size)]  # For each element of `whole`, that of `new`.
    kept = [each.unique() for each in (sources >= 0).nonzero().unbind(1)]
    box = sources[torch.meshgrid(*kept, indexing="ij")] if kept else sources
    if box.numel() != view.numel() or (box < 0).any():
        raise Unsupported("in place, on a part that is no slice")
    new = new if new.rank else add.reshape(new, [1])
    part = selected(add, new, [each.float() for each in torch.unravel_index(box, new.shape)])
    return _with_box(add, whole, part, [each.tolist() for each in kept], 0)


def _places_of(tensor: Tensor, size: int) -> Tensor:
    return torch.arange(size).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _with_box(add: Builder, x: Operand, part: Operand, box: list[list[int]], axis: int) -> Operand:
    if axis == len(box):
        return part
    indices, size = box[axis], x.shape[axis]
    inner = _with_box(add, add.take(x, axis, indices), part, box, axis + 1)
    if indices[-1] - indices[0] >= len(indices):  # With a step.
        places = {index: size + place for place, index in enumerate(indices)}
        return add.take(
            joined(add, [x, inner], axis), axis, [places.get(i, i) for i in range(size)]
        )
    before, after = (
        [add.take(x, axis, each)] if each else []
        for each in (range(indices[0]), range(indices[-1] + 1, size))
    )
    return joined(add, [*before, inner, *after], axis)
