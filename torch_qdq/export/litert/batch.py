"""Leaves the size of the batch free in a file, if nothing but shapes depends on it.

The graphs for two sizes show that: they then differ only in one size of some reshapes. Two
small sizes can agree by chance, as in `x[::4]`, so the model's shapes are also found for others.
"""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from torch_qdq._compat import tree_leaves
from torch_qdq.export.litert.graph import Graph, Operator, Value
from torch_qdq.integer.model import IntegerModel
from torch_qdq.run.models import copy_of

_SMALLER, _LARGER = 2, 3  # Not 1, as an axis of that size can go anywhere.
_HUGE = 100_003


def with_free_batch(
    build: Callable[[list[Tensor]], Graph], model: IntegerModel, inputs: list[Tensor]
) -> Graph | None:
    """Its tensors have their shapes for `inputs`. None if the batch has to be fixed."""
    is_free = [shape[:1] == [(0, None)] for shape in model.traced_signature.tensors.values()]
    sizes = {len(each) for each, free in zip(inputs, is_free, strict=True) if free}
    if len(sizes) != 1:
        return None
    (batch,) = sizes

    def resized(size: int, device: str = "cpu") -> list[Tensor]:
        pairs = zip((each.to(device) for each in inputs), is_free, strict=True)
        return [each[torch.arange(size) % batch] if free else each for each, free in pairs]

    try:
        graph, other = build(resized(_SMALLER)), build(resized(_LARGER))
        shell = copy_of(model).to("meta")
        found = {n: _sizes(shell, resized(n, "meta")) for n in {_SMALLER, _LARGER, _HUGE, batch}}
    except (RuntimeError, IndexError):  # The model may need more, or a multiple of some size.
        return None
    if _structure(graph) != _structure(other) or not _grow_in_step(found):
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


def _sizes(model: IntegerModel, inputs: list[Tensor]) -> list[float]:
    """Those of every tensor in the model, and the numbers that it works out from them."""
    graph = model.trace.program.graph()
    interpreter = fx.Interpreter(model, garbage_collect_values=False, graph=graph)
    interpreter.run(*inputs)
    results = tree_leaves([*interpreter.env.values()])
    numbers = tree_leaves([[*each.shape] if isinstance(each, Tensor) else each for each in results])
    return [each for each in numbers if isinstance(each, int | float)]


def _grow_in_step(found: dict[int, list[float]]) -> bool:
    """`found` has the sizes for each batch."""
    pairs = list(zip(found[_SMALLER], found[_LARGER], strict=False))
    return all(
        sizes == [a + (b - a) * (batch - _SMALLER) for a, b in pairs]
        for batch, sizes in found.items()
    )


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
