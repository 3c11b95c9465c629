"""Finds a model's quantized weights, which layers may share, and counts their bytes."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from torch_qdq.graph import QuantizedGraph, WeightedOp
from torch_qdq.graph.program import evaluate, fetch
from torch_qdq.nn import FakeQuantize, QuantizedLayer
from torch_qdq.workflow import eligibility, model_tree


@dataclass(eq=False)
class Weight:
    """All the layers that read it get one width, so that a file can store it once."""

    count: int
    quantizers: dict[nn.Module, FakeQuantize] = field(default_factory=dict)  # By layer.
    grids: set[Hashable] = field(default_factory=set)  # Each gives it other codes.

    def bytes_at(self, width: int, packing: str) -> int:
        if packing == "exported":
            width = next(stored for stored in (4, 8, 16) if width <= stored)
        return math.ceil(self.count * width / 8) * len(self.grids)


def quantized_weights(model: nn.Module) -> list[Weight]:
    found: dict[Hashable, Weight] = {}
    # A list keeps computed weights alive, or a later one could take the address of an earlier.
    for layer, tensor, identity in [*_of_layers(model), *_of_graphs(model)]:
        if (quantizer := layer.weight_quantizer) is not None:
            weight = found.setdefault(identity, Weight(tensor.numel()))
            weight.quantizers[layer] = quantizer
            # The stride names the same axis in a weight and in its transpose.
            along = None if quantizer.axis is None else tensor.stride(quantizer.axis)
            weight.grids.add((along, quantizer.block_size, quantizer.symmetric))
    return list(found.values())


def _of_layers(model: nn.Module) -> Iterator[tuple[Any, Tensor, Hashable]]:
    for layer in model_tree.modules_of(model, QuantizedLayer).values():
        tensor = eligibility.weight_of(layer)
        yield layer, tensor, _place_of(tensor)


def _of_graphs(model: nn.Module) -> Iterator[tuple[Any, Tensor, Hashable]]:
    for graph in model_tree.modules_of(model, QuantizedGraph).values():
        stored = {each.untyped_storage().data_ptr() for each in graph.parameters()}
        for node in graph.eval_trace.program.graph().nodes:
            if node.op == "call_module" and isinstance(op := fetch(graph, node.target), WeightedOp):
                tensor = evaluate(graph, node.args[0])
                is_view = tensor.untyped_storage().data_ptr() in stored
                yield op, tensor, _place_of(tensor) if is_view else _formula_of(graph, node.args[0])


def _place_of(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr() or id(tensor), tensor.numel()


def _formula_of(graph: nn.Module, node: fx.Node) -> str:
    """A layer that runs twice has its BatchNorm folded twice, with the same result."""
    if node.op == "get_attr":
        return str(id(fetch(graph, str(node.target))))
    arguments = fx.map_arg((node.args, node.kwargs), lambda each: hash(_formula_of(graph, each)))
    return f"{node.target}{arguments}"
