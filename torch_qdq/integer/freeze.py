"""Freezes a prepared model: its weights become codes, and its grids and tables become fixed.

The result computes what the simulation does, bit for bit. An export's back end starts from it.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_qdq.nn import FakeQuantize, QuantizedLayer, QuantizedTensor, Table
from torch_qdq.nn.transposed import by_channel, by_group
from torch_qdq.ops.affine import dequantize_affine
from torch_qdq.workflow.model_tree import copy_of, modules_of, quantizers_of

M = TypeVar("M", bound=nn.Module)


class FrozenLayer(QuantizedLayer):
    """A layer that computes from the buffers of its codes, and no longer reads `weight`.

    `weight_codes` has the output channels along `weight_grouping["axis"]` unless it has blocks.
    The bias's buffers are None if it stays in float.
    """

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

    def dequantized_weight(self, dtype: torch.dtype = torch.float32) -> Tensor:
        grid = self.weight_scale, self.weight_zero_point
        return dequantize_affine(self.weight_codes, *grid, dtype=dtype, **self.weight_grouping)

    def simulated_parameters(self) -> tuple[Tensor, Tensor | None]:
        weight = by_group(self.dequantized_weight(), self.weight_groups)
        if self.bias_codes is None or self.bias_scale is None:
            return weight, getattr(self, "bias", None)
        return weight, dequantize_affine(self.bias_codes, self.bias_scale, axis=0)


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
            mixed_in(layer, FrozenLayer).store(weight, bias)
    for table in filter(_has_ranges, modules_of(frozen, Table).values()):
        table.register_buffer("stored_entries", table.entries())
        mixed_in(table, FrozenTable)
    for quantizer in modules_of(frozen, FakeQuantize).values():
        if not quantizer.per_call and quantizer.is_ready:
            scale, _ = quantizer.grid()
            quantizer.log_gain = None  # Before set_grid clears it, as the original shares it.
            quantizer.set_grid(scale, quantizer.zero_point)
            quantizer.zero_point = quantizer.zero_point.to(quantizer.code_dtype)
    return frozen


def mixed_in(module: nn.Module, mixin: type[M]) -> M:
    """Puts the methods of `mixin` before those of the module's own class."""
    module.__class__ = type(type(module).__name__, (mixin, type(module)), {})
    assert isinstance(module, mixin)
    return module


def _has_ranges(layer: nn.Module) -> bool:
    return all(each.is_ready for each in quantizers_of(layer).values())
