"""The modules that `prepare(all_weights=True)` adds to a model."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import COMPILES_FUNCTION_MODES
from torch_qdq.graph import WeightedOp
from torch_qdq.nn import QuantizedLayer
from torch_qdq.nn.fake_quantize import load_refinements_anew
from torch_qdq.readers.mode import Quantizing

CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential


class QuantizedWeight(WeightedOp):
    """Has the quantizers of one of its parent's parameters, and of what that is multiplied by.

    Only a product shows which axes of a weight are its inputs. So the weight's quantizer sees a
    matrix, with a row for each output channel of each expert.

    Attributes:
        path: The parameter's name within the parent.
        is_stack: Whether the parameter has more than two dimensions, as fused experts do.
        summed_axes: Those of its product, which an export finds on its own copy of the model.
    """

    summed_axes: tuple[int, ...] | None = None

    def __init__(self, path: str, *, is_stack: bool) -> None:
        super().__init__(stands_for_parent=False)
        self.path, self.is_stack = path, is_stack

    def simulated(self, weight: Tensor, axes: tuple[int, ...]) -> Tensor:
        """On its grid, for a product that sums over these axes."""
        if self.weight_quantizer is None or not self.weight_quantizer.enabled:
            return weight
        rows, _ = self(as_rows(weight, axes), None)
        if weight.dim() == 2 and len(axes) == 1:
            return rows if axes == (1,) else rows.T
        order = _summed_last(weight, axes)
        rows = rows.reshape([weight.size(axis) for axis in order])
        return rows.permute([order.index(axis) for axis in range(weight.dim())])

    def simulated_input(self, input: Tensor) -> Tensor:
        return input if self.input_quantizer is None else self.input_quantizer(input)

    def extra_repr(self) -> str:
        return self.path


def as_rows(weight: Tensor, axes: tuple[int, ...]) -> Tensor:
    inputs = math.prod([weight.size(axis) for axis in axes])
    return weight.permute(_summed_last(weight, axes)).reshape(-1, inputs)


def _summed_last(weight: Tensor, axes: tuple[int, ...]) -> list[int]:
    return [*(axis for axis in range(weight.dim()) if axis not in axes), *axes]


class WeightReader(nn.Module):
    """`prepare` gives a module a subclass of this and of its own class, under the same name.

    Its `forward` is the original one. While that runs, its own weights and those of its
    children are quantized wherever they enter a product.
    """

    float_class: type[nn.Module]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, child in self.named_children():
            if isinstance(child, QuantizedWeight):
                weight = {prefix + child.path: self.get_parameter(child.path)}
                load_refinements_anew(child, state_dict, f"{prefix}{name}.", weight)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_reader, (self.float_class,), self.__getstate__()


def weights_within_reach(module: nn.Module) -> list[tuple[Any, Any, str]]:
    """As `Quantizing` takes them."""
    found = _own_weights(module)
    for child in module.children():
        holder, child = child, getattr(child, "base_layer", child)  # Within an adapter of peft.
        if isinstance(child, QuantizedLayer):
            found += [(child, holder, "weight")] if child.has_reader else []
        elif isinstance(child, CONTAINERS) and not isinstance(child, WeightReader):
            found += weights_within_reach(child)
        else:
            found += _own_weights(child)
    return found


def _own_weights(module: nn.Module) -> list[tuple[Any, Any, str]]:
    found = []
    for child in module.children():
        if isinstance(child, QuantizedWeight):
            holder, _, attribute = child.path.rpartition(".")
            found.append((child, getattr(module, holder) if holder else module, attribute))
    return found


@functools.cache
def reader_class(float_class: Any) -> type[WeightReader]:
    # Exporters and trainers read the names of the arguments.
    @functools.wraps(float_class.forward, updated=())
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with Quantizing(self, weights_within_reach(self)):
            return float_class.forward(self, *args, **kwargs)

    # transformers goes by these names to split, record and save a model.
    members = {"__module__": float_class.__module__, "__qualname__": float_class.__qualname__}
    compiled = forward if COMPILES_FUNCTION_MODES else torch.compiler.disable(forward)
    members |= {"float_class": float_class, "forward": compiled}
    return type(float_class.__name__, (WeightReader, float_class), members)


def _new_reader(float_class: type) -> WeightReader:
    return object.__new__(reader_class(float_class))
