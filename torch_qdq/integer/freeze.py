"""Freezes a prepared model: its weights become codes, and its grids and tables become fixed.

The result computes what the simulation does, bit for bit. An export's back end starts from it.
"""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from torch_qdq.graph import ElementwiseOp, QuantizedGraph, WeightedOp
from torch_qdq.graph.nodes import fixed_nodes
from torch_qdq.graph.program import NAME, Program, erase_unused, evaluate
from torch_qdq.integer.factors import fold_factors
from torch_qdq.nn import FakeQuantize, FakeQuantizeFloat, QuantizedLayer, QuantizedTensor, Table
from torch_qdq.nn.model_tree import copy_of, modules_of, prepared_layers, quantizers_of
from torch_qdq.nn.parameters import integers, refined
from torch_qdq.readers.modules import QuantizedWeight, as_rows

M = TypeVar("M", bound=nn.Module)
FACTORS = "factors"  # The buffer of a frozen graph's quantizer that has its input's factors.
StoredBias = QuantizedTensor | Tensor | None  # A plain tensor if it stays in float.


class StoredParameters(nn.Module):
    """Computes from its codes, and no longer reads the float parameters."""

    stored_weight: QuantizedTensor
    stored_bias: StoredBias

    def store(self, weight: QuantizedTensor, bias: StoredBias) -> None:
        self.stored_weight = weight
        self.stored_bias = bias.detach() if isinstance(bias, Tensor) else bias

    def simulated_parameters(self) -> tuple[Tensor, Tensor | None]:
        return self.stored_weight.dequantize(), floats_of(self.stored_bias)


def floats_of(bias: StoredBias) -> Tensor | None:
    return bias.dequantize() if isinstance(bias, QuantizedTensor) else bias


class FrozenLayer(StoredParameters, QuantizedLayer):
    pass


class FrozenWeightedOp(StoredParameters, WeightedOp):
    def forward(self, *floats: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self.simulated_parameters()


class FrozenElementwiseOp(ElementwiseOp):
    constants: list[Any]

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input, *self.constants)


class FrozenTable(Table):
    stored_entries: Tensor

    def entries(self) -> Tensor:
        return self.stored_entries


@torch.no_grad()
def freeze(model: M) -> M:
    """A copy of a float32 model. Layers with no range stay as they are, and raise if called."""
    frozen = copy_of(model, shares_parameters=True)
    for layer in filter(_has_ranges, modules_of(frozen, QuantizedLayer).values()):
        weight, bias = layer.integer_parameters()
        if weight is not None:
            in_float = getattr(layer, "bias", None)
            _, in_float = refined(layer.weight, in_float, layer.weight_quantizer)
            mixed_in(layer, FrozenLayer).store(weight, bias or in_float)
    for name, own in prepared_layers(frozen).items():
        if isinstance(own, QuantizedWeight) and own.summed_axes is not None:
            rows = as_rows(frozen.get_parameter(name), own.summed_axes)
            codes, _ = integers(rows, None, own.weight_quantizer, None)
            if codes is not None:
                mixed_in(own, FrozenWeightedOp).store(codes, None)
    for graph in modules_of(frozen, QuantizedGraph).values():
        _freeze_graph(graph.eval())
    for table in filter(_has_ranges, modules_of(frozen, Table).values()):
        table.register_buffer("stored_entries", table.entries())
        mixed_in(table, FrozenTable)
    for quantizer in modules_of(frozen, FakeQuantize).values():
        if not quantizer.per_call and quantizer.is_ready:
            scale, _ = quantizer.grid()
            quantizer.log_gain = None  # Before set_grid clears it, as the original shares it.
            quantizer.set_grid(scale, quantizer.zero_point)
            quantizer.zero_point = quantizer.zero_point.to(quantizer.code_dtype)
    for each in modules_of(frozen, FakeQuantizeFloat).values():
        if not each.per_call and each.is_ready:
            each.scale, each.log_gain = each.grid()[0], None
    return frozen


def _freeze_graph(model: QuantizedGraph) -> None:
    """Works out what the graph computes from parameters alone, and takes that out of it."""
    graph = model.eval_trace.program.graph()
    for node in graph.find_nodes(op="call_module"):
        op, operands = model.get_submodule(node.target), node.all_input_nodes
        if isinstance(op, WeightedOp) and _has_ranges(op):
            weight, bias = evaluate(model, node.args)
            codes, bias_codes = integers(weight, bias, op.weight_quantizer, op.input_quantizer)
            if codes is not None:
                _, bias = refined(weight, bias, op.weight_quantizer)
                mixed_in(op, FrozenWeightedOp).store(codes, bias_codes or bias)
                node.args = ()
        elif isinstance(op, ElementwiseOp):
            constants = evaluate(model, node.args[1:])
            mixed_in(op, FrozenElementwiseOp).constants = [each.detach() for each in constants]
            node.args = node.args[:1]
        erase_unused(operands)
    if factors := _multiply_by_input_factors(graph, model):
        state = [each for each in fixed_nodes(graph) if each.op == "get_attr"]
        fold_factors(graph, dict(zip(state, evaluate(model, state), strict=True)), factors)
    model.eval_trace = model.train_trace = replace(model.eval_trace, program=Program(graph))


def _multiply_by_input_factors(graph: fx.Graph, model: nn.Module) -> set[fx.Node]:
    """Takes that step out of the quantizers, into nodes. Returns those that fetch the factors."""
    factors: dict[FakeQuantize, fx.Node] = {}
    for node in graph.find_nodes(op="call_module"):
        quantizer = model.get_submodule(node.target)
        if isinstance(quantizer, FakeQuantize) and quantizer.refinement is not None:
            with graph.inserting_before(node):
                if quantizer not in factors:
                    quantizer.register_buffer(FACTORS, quantizer.refinement.input_factors)
                    factors[quantizer] = graph.get_attr(f"{node.target}.{FACTORS}")
                operands = *node.all_input_nodes, factors[quantizer]
                node.args = (graph.call_function(torch.ops.aten.mul.Tensor, operands),)
            node.all_input_nodes[0].meta[NAME] = node.meta[NAME]
    for quantizer in factors:
        quantizer.set_refinement(None)
    return set(factors.values())


def mixed_in(module: nn.Module, mixin: type[M]) -> M:
    """Puts the methods of `mixin` before those of the module's own class."""
    bases = (mixin,) if issubclass(mixin, type(module)) else (mixin, type(module))
    module.__class__ = type(type(module).__name__, bases, {})
    assert isinstance(module, mixin)
    return module


def _has_ranges(layer: nn.Module) -> bool:
    return all(each.is_ready for each in quantizers_of(layer).values())
