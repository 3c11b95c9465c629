"""Leaves the size of the batch free in a file, if nothing but shapes depends on it.

The graphs for two sizes show that: they then differ only in one size of some reshapes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_qdq.export.litert.graph import Graph, Operator, Value
from torch_qdq.graph.signature import Signature

_SMALLER, _LARGER = 2, 3  # Not 1, as an axis of that size can go anywhere.


def with_free_batch(
    build: Callable[[list[Tensor]], Graph], signature: Signature, inputs: list[Tensor]
) -> Graph | None:
    """Its tensors have their shapes for `inputs`. None if the batch has to be fixed."""
    is_free = [shape[:1] == [(0, None)] for shape in signature.tensors.values()]
    sizes = {len(each) for each, free in zip(inputs, is_free, strict=True) if free}
    if len(sizes) != 1:
        return None
    (batch,) = sizes

    def graph_for(size: int) -> Graph:
        pairs = zip(inputs, is_free, strict=True)
        return build([each[torch.arange(size) % batch] if free else each for each, free in pairs])

    try:
        graph, other = graph_for(_SMALLER), graph_for(_LARGER)
    except (RuntimeError, IndexError):  # The model may need more, or a multiple of some size.
        return None
    if _structure(graph) != _structure(other):
        return None
    for ours, theirs in zip(graph.operators, other.operators, strict=True):
        _free_reshape(ours, theirs)
    pairs = list(zip(graph.values(), other.values(), strict=True))
    if not all(_is_same_constant(*pair) for pair in pairs):
        return None
    for value, larger in pairs:
        both = list(zip(value.shape, larger.shape, strict=True))
        value.free_axes = tuple(axis for axis, (a, b) in enumerate(both) if a != b)
        value.shape = tuple(max(a + (b - a) * (batch - _SMALLER), min(a, 1)) for a, b in both)
    return graph


def _structure(graph: Graph) -> object:
    places = {value: (index, len(value.shape)) for index, value in enumerate(graph.values())}
    return [
        (each.code, each.options, [places[value] for value in (*each.inputs, each.output)])
        for each in graph.operators
    ]


def _free_reshape(ours: Operator, theirs: Operator) -> None:
    if ours.code == "RESHAPE":
        a, b = (torch.tensor(each.output.shape, dtype=torch.int32) for each in (ours, theirs))
        if (a != b).sum() == 1:
            ours.inputs[1].data = theirs.inputs[1].data = torch.where(a == b, a, -1)


def _is_same_constant(a: Value, b: Value) -> bool:
    return a.data is b.data if a.data is None or b.data is None else a.data.equal(b.data)
