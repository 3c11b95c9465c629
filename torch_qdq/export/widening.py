"""A model of 16-bit floats as one that computes in float32, with the codes and grids that it had.

To cast it would not do. `refine`'s factors are applied in the weight's dtype, and a product that
is not rounded to it may get another code.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_qdq.integer.freeze import floats_of
from torch_qdq.nn.mixins import Mixin, mix_in
from torch_qdq.nn.model_tree import placed_weights
from torch_qdq.nn.parameters import IntegerParameters
from torch_qdq.nn.place import Parameters, Place
from torch_qdq.nn.uses import announce
from torch_qdq.run import models

M = TypeVar("M", bound=nn.Module)
_NARROW = torch.bfloat16, torch.float16


class WidenedPlace(Mixin, Place):
    """`computed` has a weight and a bias that are no parameters, as they came out in `narrow`."""

    narrow: torch.dtype
    computed: Parameters | None

    def integers(self, weight: Tensor, bias: Tensor | None) -> IntegerParameters:
        floats = weight.to(self.narrow), None if bias is None else bias.to(self.narrow)
        return super().integers(*(self.computed or floats))

    def simulated(self, weight: Tensor, bias: Tensor | None) -> Parameters:
        codes, bias_codes = self.integers(weight, bias)
        if codes is None:
            return super().simulated(weight, bias)
        result = codes.dequantize()
        announce(self, weight, bias, result)
        return result, bias if bias is None else floats_of(
            bias_codes or self.refined(weight, bias)[1]
        )


def is_narrow(model: nn.Module) -> bool:
    return any(each.dtype in _NARROW for each in model.parameters())


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor


@torch.no_grad()
def widened_copy(model: M) -> M:
    for name, parameter in model.named_parameters():
        models.check_in_memory(name, parameter)
    copy = models.copy_of(model, on_cpu=True).eval()
    for place, placed in placed_weights(copy).items():
        weight, bias = placed.floats()
        if weight.dtype in _NARROW:
            mixed = mix_in(place, WidenedPlace)
            mixed.narrow, mixed.computed = weight.dtype, None
            if not isinstance(weight, nn.Parameter):
                mixed.computed = weight, bias if bias is None else bias.clone()
    for module in copy.modules():
        state: dict[str, Any] = vars(module)  # `float` passes over plain attributes.
        state |= {name: widened(each) for name, each in state.items() if isinstance(each, Tensor)}
    return copy.float()
