"""Finds a model's quantized weights, which layers may share, and counts their bytes."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from torch_qdq.graph import QuantizedGraph, WeightedOp
from torch_qdq.graph.program import evaluate, fetch
from torch_qdq.nn import FakeQuantize, QuantizedLayer, model_tree
from torch_qdq.preparation import eligibility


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


@dataclass(frozen=True, eq=False)
class PlacedWeight:
    """The float weight of one layer, and the parameters of its size that it is made from."""

    layer: Any
    tensor: Tensor
    identity: Hashable
    sources: Sequence[Tensor]


def placed_weights(model: nn.Module) -> list[PlacedWeight]:
    # A list keeps computed weights alive, or a later one could take the address of an earlier.
    return [*_of_layers(model), *_of_graphs(model)]


def quantized_weights(model: nn.Module) -> list[Weight]:
    found: dict[Hashable, Weight] = {}
    for each in placed_weights(model):
        layer, tensor = each.layer, each.tensor
        if (quantizer := layer.weight_quantizer) is not None:
            weight = found.setdefault(each.identity, Weight(tensor.numel()))
            weight.quantizers[layer] = quantizer
            # The stride names the same axis in a weight and in its transpose.
            along = None if quantizer.axis is None else tensor.stride(quantizer.axis)
            weight.grids.add((along, quantizer.block_size, quantizer.symmetric))
    return list(found.values())


def _of_layers(model: nn.Module) -> Iterator[PlacedWeight]:
    for name, layer in model_tree.prepared_layers(model).items():
        if isinstance(layer, QuantizedLayer):
            tensor = eligibility.weight_of(layer)
            parameters = layer.named_parameters()
            sources = [
                p
                for key, p in parameters
                if p.shape == tensor.shape and "weight" in key and "_quantizer" not in key
            ]
        else:
            sources = [tensor := model.get_parameter(name)]
        yield PlacedWeight(layer, tensor, _place_of(tensor), sources)


def _of_graphs(model: nn.Module) -> Iterator[PlacedWeight]:
    for graph in model_tree.modules_of(model, QuantizedGraph).values():
        stored = {each.untyped_storage().data_ptr() for each in graph.parameters()}
        for node in graph.eval_trace.program.graph().nodes:
            if node.op == "call_module" and isinstance(op := fetch(graph, node.target), WeightedOp):
                tensor = evaluate(graph, node.args[0])
                is_view = tensor.untyped_storage().data_ptr() in stored
                identity = _place_of(tensor) if is_view else _formula_of(graph, node.args[0])
                yield PlacedWeight(op, tensor, identity, list(_matrices_in(graph, node.args[0])))


def _matrices_in(graph: nn.Module, node: fx.Node) -> Iterator[Tensor]:
    value = fetch(graph, str(node.target)) if node.op == "get_attr" else None
    if isinstance(value, nn.Parameter) and value.dim() > 1:
        yield value
    for operand in () if node.target is getattr else node.all_input_nodes:
        yield from _matrices_in(graph, operand)


def _place_of(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr() or id(tensor), tensor.numel()


def _formula_of(graph: nn.Module, node: fx.Node) -> str:
    """A layer that runs twice has its BatchNorm folded twice, with the same result."""
    if node.op == "get_attr":
        return str(id(fetch(graph, str(node.target))))
    arguments = fx.map_arg((node.args, node.kwargs), lambda each: hash(_formula_of(graph, each)))
    return f"{node.target}{arguments}"
