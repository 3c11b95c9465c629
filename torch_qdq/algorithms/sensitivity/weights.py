"""Finds a model's quantized weights, which places may share, and counts their bytes."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from torch_qdq._groups import group_shape
from torch_qdq.integrations import adapters
from torch_qdq.nn import FakeQuantizeMicroscaled, Quantizer, model_tree
from torch_qdq.nn.host import PlacedWeight
from torch_qdq.nn.layer_types import registered_base
from torch_qdq.nn.place import Place
from torch_qdq.preparation import eligibility
from torch_qdq.readers.parts import as_rows


@dataclass(eq=False)
class SharedWeight:
    """All the places that read it get one width, so that a file can store it once."""

    count: int
    quantizers: dict[Place, Any] = field(default_factory=dict)
    grids: set[Hashable] = field(default_factory=set)  # Each gives it other codes.

    def bytes_at(self, width: int, packing: str) -> int:
        if packing == "exported":
            width = next(stored for stored in (4, 8, 16) if width <= stored)
        return math.ceil(self.count * width / 8) * len(self.grids)


def quantized_weights(model: nn.Module) -> list[SharedWeight]:
    found: dict[Hashable, SharedWeight] = {}
    for place, placed in model_tree.placed_weights(model).items():
        if (quantizer := place.weight_quantizer) is not None:
            tensor, identity = _identified(placed)
            weight = found.setdefault(identity, SharedWeight(tensor.numel()))
            weight.quantizers[place] = quantizer
            # The stride names the same axis in a weight and in its transpose.
            along = None if quantizer.axis is None else tensor.stride(quantizer.axis)
            weight.grids.add((along, quantizer.block_size, quantizer.symmetric))
    return list(found.values())


def coverage(model: nn.Module, used: Mapping[Place, tuple[int, ...] | None]) -> tuple[float, int]:
    """The share of the parameters that is quantized, and the bytes of all.

    Only the places that were `used` count. It has the summed axes of a module's own weight.
    """
    stored: dict[Any, int] = {}
    quantized: set[Tensor] = set()
    for place, placed in model_tree.placed_weights(model).items():
        if (quantizer := place.weight_quantizer) is not None and place in used:
            weight, identity = _identified(placed)
            if axes := used[place]:
                weight = as_rows(weight.detach().to("meta"), axes)
            kind = getattr(quantizer, "format", quantizer.quant_max), quantizer.symmetric
            stored[identity, kind, quantizer.axis, quantizer.block_size] = _bytes_of(
                weight, quantizer
            )
            quantized.update(placed.tensors)
    passed = adapters.merged_modules(model) | {*model_tree.modules_of(model, Quantizer).values()}
    modules = [each for each in model.modules() if each not in passed]
    parameters = {each for module in modules for each in module.parameters(recurse=False)}
    in_float = parameters - quantized
    for module in filter(_needs_floats, modules):
        in_float.update(module.parameters(recurse=False))  # Also if they are tied to others.
    total = max(sum(each.numel() for each in parameters), 1)
    share = sum(each.numel() for each in quantized - in_float) / total
    return share, sum(stored.values()) + sum(p.numel() * p.element_size() for p in in_float)


def _identified(placed: PlacedWeight) -> tuple[Tensor, Hashable]:
    """A layer that runs twice in a graph has its BatchNorm folded twice, with the same result."""
    weight, sources = placed.floats()[0].detach(), placed.tensors
    memory = weight.untyped_storage().data_ptr()
    if any(memory == each.untyped_storage().data_ptr() for each in sources):
        return weight, (weight.device, weight.data_ptr() or id(sources[0]), weight.numel())
    return weight, (tuple(map(id, sources)), weight.numel(), str(weight.sum().item()))


def _needs_floats(module: nn.Module) -> bool:
    if isinstance(module, Place):
        return module.is_whole_layer and module.weight_quantizer is None
    is_left = registered_base(type(module)) is not None and not any(module.children())
    return is_left and (eligibility.is_embedding(module) or "prepared_with" in vars(module))


def _bytes_of(weight: Tensor, quantizer: Any) -> int:
    groups = math.prod(group_shape(weight.shape, **quantizer.grouping(weight)))
    groups *= getattr(quantizer, "groups", 1)
    bits_of_grid = 16 if quantizer.rounds_scales else 32
    bits_of_grid = 8 if isinstance(quantizer, FakeQuantizeMicroscaled) else bits_of_grid
    bits_of_grid += 0 if quantizer.symmetric else quantizer.num_bits
    return math.ceil((weight.numel() * quantizer.num_bits + groups * bits_of_grid) / 8)
