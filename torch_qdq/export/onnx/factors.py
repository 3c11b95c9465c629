"""Folds the factors of SmoothQuant into the normalization before them.

They are powers of two, so a result has the same bits on whichever side of a rounding they apply.
"""

from typing import Any

import torch
from onnxscript import ir
from torch import Tensor

from torch_qdq.export.onnx.builder import Builder, constant_of, rank_of

_RESHAPES = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_Scaling = tuple[Any, Tensor]  # The floats that a Mul reads, and its factor for each channel.


def fold_factors(model: ir.Model) -> None:
    """Where they cannot be folded, the layers that read one tensor share one Mul."""
    _merge_equal_scalings(model.graph)
    add = Builder(model, [])
    # Backwards, as a Mul that takes factors in may then be folded itself.
    for node in reversed(list(model.graph.all_nodes())):
        if places := _places_of_parameters(node):
            _fold_into(add, node, places)


def _merge_equal_scalings(graph: ir.Graph) -> None:
    """The exporter merges only those with few channels."""
    first: dict[Any, ir.Node] = {}
    for node in list(graph.all_nodes()):
        if (scaling := _scaling_of(node)) is not None:
            input, factors = scaling
            kept = first.setdefault((node.graph, input, factors.numpy().tobytes()), node)
            if kept is not node:
                _bypass(node, kept.outputs[0])


def _fold_into(add: Builder, node: Any, places: list[int]) -> None:
    readers = _readers_of(node.outputs[0])
    scalings = {each: found for each in readers if (found := _scaling_of(each)) is not None}
    if not readers or scalings.keys() != set(readers):
        return
    factors, *others = (each for _, each in scalings.values())
    scaled = [_times(node.inputs[place], factors) for place in places]
    products = [each for each in scaled if each is not None]
    if len(products) < len(places) or not all(factors.equal(each) for each in others):
        return
    for place, product in zip(places, products, strict=True):
        # A new constant, as the exporter lets all ops with equal parameters read the same one.
        node.replace_input_with(place, add.stored(f"{node.inputs[place].name}_smoothed", product))
    for reader, (input, _) in scalings.items():
        _bypass(reader, input)


def _places_of_parameters(node: Any) -> list[int]:
    """The inputs by which the channels of the node's result can be scaled."""
    if node.op_type == "LayerNormalization":
        return [place for place, each in enumerate(node.inputs) if place and each is not None]
    if node.op_type == "Mul":  # The last step of an RMSNorm.
        return [place for place, each in enumerate(node.inputs) if _floats_of(each) is not None][:1]
    return []


def _times(parameter: ir.Value, factors: Tensor) -> Tensor | None:
    """None if it is no constant, if the product is inexact, or if it would take more room."""
    values = _floats_of(parameter)
    if values is None:
        return None
    product = values * factors
    is_small = product.numel() <= max(values.numel(), factors.numel())
    return product if is_small and (product / factors == values).all() else None


def _readers_of(value: ir.Value) -> list[ir.Node | None]:
    """Of its values, beyond the nodes that leave its channels in place. None is the caller."""
    readers: list[ir.Node | None] = [None] if value.is_graph_output() else []
    for node, place in value.uses():
        if place == 0 and _keeps_channels(node):
            readers += _readers_of(node.outputs[0])
        elif node.op_type != "Shape":
            readers.append(node)
    return readers


def _keeps_channels(node: Any) -> bool:
    channels = _channels_of(node.inputs[0])
    if channels is None or channels != _channels_of(node.outputs[0]):
        return False
    if node.op_type == "Slice" and any(node.inputs[4:]):  # With steps, it may be a flip.
        steps = constant_of(node.inputs[4])
        return steps is not None and bool((steps > 0).all())
    if node.op_type == "Gather":
        return node.attributes.get_int("axis", 0) not in (-1, rank_of(node.inputs[0]) - 1)
    return node.op_type == "Slice" or node.op_type in _RESHAPES


def _scaling_of(node: Any) -> _Scaling | None:
    if node is None or node.op_type != "Mul" or node.outputs[0].is_graph_output():
        return None
    for input, other in node.inputs, node.inputs[::-1]:
        factors = _floats_of(other)
        is_vector = factors is not None and factors.shape == (_channels_of(input),)
        if factors is not None and is_vector and (torch.frexp(factors)[0] == 0.5).all():
            return input, factors
    return None


def _channels_of(value: ir.Value) -> int | None:
    """The size of the last axis, if it is fixed."""
    size = value.shape[-1] if value.shape else None
    return size if isinstance(size, int) else None


def _floats_of(value: ir.Value) -> Tensor | None:
    return constant_of(value) if value.dtype == ir.DataType.FLOAT else None


def _bypass(node: Any, value: ir.Value) -> None:
    ir.convenience.replace_all_uses_with(node.outputs[0], value)
    node.graph.remove(node, safe=True)
