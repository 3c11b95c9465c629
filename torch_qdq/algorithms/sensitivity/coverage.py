"""How much of a model is quantized, and the bytes that it would take."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from torch_qdq._groups import group_shape
from torch_qdq.algorithms.sensitivity.weights import placed_weights
from torch_qdq.integrations import adapters
from torch_qdq.nn import FakeQuantizeMicroscaled, QuantizedLayer, Quantizer, model_tree
from torch_qdq.nn.layer_types import registered_base
from torch_qdq.preparation import eligibility
from torch_qdq.readers import QuantizedWeight
from torch_qdq.readers.modules import as_rows


def coverage(
    model: nn.Module, called: Collection[nn.Module], axes: Mapping[Any, tuple[int, ...]]
) -> tuple[float, int]:
    """The share of the parameters, and the bytes of all. Only the layers that ran count.

    `axes` has those that the product of each `QuantizedWeight` sums over.
    """
    stored: dict[Any, int] = {}
    quantized: set[Tensor] = set()
    for each in placed_weights(model):
        quantizer, weight = each.layer.weight_quantizer, each.tensor
        if quantizer is not None and each.layer in called:
            if isinstance(each.layer, QuantizedWeight):
                weight = as_rows(weight.detach().to("meta"), axes[each.layer])
            kind = getattr(quantizer, "format", quantizer.quant_max), quantizer.symmetric
            key = each.identity, kind, quantizer.axis, quantizer.block_size
            stored[key] = _bytes_of(weight, quantizer)
            quantized.update(each.sources)

    passed = adapters.merged_modules(model) | {*model_tree.modules_of(model, Quantizer).values()}
    modules = [each for each in model.modules() if each not in passed]
    parameters = {each for module in modules for each in module.parameters(recurse=False)}
    in_float = parameters - quantized
    for module in filter(_needs_floats, modules):
        in_float.update(module.parameters(recurse=False))  # Also if they are tied to others.
    share = sum(each.numel() for each in quantized - in_float) / max(
        sum(p.numel() for p in parameters), 1
    )
    return share, sum(stored.values()) + sum(p.numel() * p.element_size() for p in in_float)


def _needs_floats(module: nn.Module) -> bool:
    if isinstance(module, QuantizedLayer):
        return module.weight_quantizer is None
    is_left = registered_base(type(module)) is not None and not any(module.children())
    return is_left and (eligibility.is_embedding(module) or "prepared_with" in vars(module))


def _bytes_of(weight: Tensor, quantizer: Any) -> int:
    groups = math.prod(group_shape(weight.shape, **quantizer.grouping(weight)))
    groups *= getattr(quantizer, "groups", 1)
    bits_of_grid = 8 if isinstance(quantizer, FakeQuantizeMicroscaled) else 32
    bits_of_grid += 0 if quantizer.symmetric else quantizer.num_bits
    return math.ceil((weight.numel() * quantizer.num_bits + groups * bits_of_grid) / 8)
