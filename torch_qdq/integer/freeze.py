"""Freezes a prepared model: its weights become codes, and its grids and tables become fixed.

The result computes what the simulation does, bit for bit. An export's back end starts from it.
"""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_qdq.graph import ElementwiseOp, QuantizedGraph, WeightedOp
from torch_qdq.graph.program import Program, erase_unused, evaluate
from torch_qdq.integer.factors import take_out_input_factors
from torch_qdq.nn import FakeQuantize, FakeQuantizeFloat, QuantizedLayer, QuantizedTensor, Table
from torch_qdq.nn.model_tree import copy_of, modules_of, prepared_layers, quantizers_of
from torch_qdq.nn.parameters import integers, refined
from torch_qdq.nn.small_floats import AnyFakeQuantize
from torch_qdq.nn.transposed import by_channel, by_group
from torch_qdq.ops.affine import dequantize_affine
from torch_qdq.readers.modules import QuantizedWeight, as_rows

M = TypeVar("M", bound=nn.Module)


class StoredParameters(nn.Module):
    """Computes from the buffers of its codes, and no longer reads the float weight.

    `weight_codes` has the output channels along `weight_grouping["axis"]` unless it has blocks.
    The bias's buffers are None if it stays in float.
    """

    weight_quantizer: AnyFakeQuantize | None
    weight_codes: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor
    weight_grouping: dict[str, Any]
    weight_groups: int
    bias_codes: Tensor | None
    bias_scale: Tensor | None

    def store(self, weight: QuantizedTensor, bias: QuantizedTensor | None) -> None:
        self.register_buffer("weight_codes", by_channel(weight.codes, weight.groups))
        self.register_buffer("weight_scale", weight.scale)
        self.register_buffer("weight_zero_point", weight.zero_point)
        self.weight_grouping = {"axis": weight.axis, "block_size": weight.block_size}
        self.weight_groups = weight.groups
        self.register_buffer("bias_codes", None if bias is None else bias.codes)
        self.register_buffer("bias_scale", None if bias is None else bias.scale)

    @property
    def num_bits(self) -> int:
        assert self.weight_quantizer is not None
        return self.weight_quantizer.num_bits

    def simulated_parameters(self) -> tuple[Tensor, Tensor | None]:
        stored = self.weight_codes, self.weight_scale, self.weight_zero_point
        weight = QuantizedTensor(*stored, **self.weight_grouping).dequantize()
        weight = by_group(weight, self.weight_groups)
        if self.bias_codes is None or self.bias_scale is None:
            return weight, getattr(self, "bias", None)
        return weight, dequantize_affine(self.bias_codes, self.bias_scale, axis=0)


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
            _, new_bias = refined(layer.weight, in_float, layer.weight_quantizer)
            if new_bias is not None and new_bias is not in_float:
                layer.bias = nn.Parameter(new_bias)
            mixed_in(layer, FrozenLayer).store(weight, bias)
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
                mixed_in(op, FrozenWeightedOp).store(codes, bias_codes)
                _, bias = refined(weight, bias, op.weight_quantizer)
                op.register_buffer("bias", bias if bias is None else bias.detach())
                node.args = ()
        elif isinstance(op, ElementwiseOp):
            constants = evaluate(model, node.args[1:])
            mixed_in(op, FrozenElementwiseOp).constants = [each.detach() for each in constants]
            node.args = node.args[:1]
        erase_unused(operands)
    take_out_input_factors(graph, model)
    model.eval_trace = model.train_trace = replace(model.eval_trace, program=Program(graph))


def mixed_in(module: nn.Module, mixin: type[M]) -> M:
    """Puts the methods of `mixin` before those of the module's own class."""
    bases = (mixin,) if issubclass(mixin, type(module)) else (mixin, type(module))
    module.__class__ = type(type(module).__name__, bases, {})
    assert isinstance(module, mixin)
    return module


def _has_ranges(layer: nn.Module) -> bool:
    return all(each.is_ready for each in quantizers_of(layer).values())
