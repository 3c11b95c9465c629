"""Puts quantized tensors in place of a weight and its input, in whichever product they meet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import (
    attention_in_steps,
    constant_when_compiled,
    innermost_checkpoint,
    never_compile_alone,
    tree_map_only,
)
from torch_qdq.nn import QuantizedLayer
from torch_qdq.nn.gradients import with_gradient_of
from torch_qdq.nn.place import Place
from torch_qdq.nn.uses import announce
from torch_qdq.readers.parts import MOVES, Move, Part, as_rows, from_rows
from torch_qdq.readers.products import PRODUCTS, RECURRENT, Role, operands_of

# A place, the module and the attribute that hold its weight, and what adds adapters to that.
Reachable = tuple[Any, Any, str, Any]


@dataclass(frozen=True)
class Read:
    """`args` are the product's float arguments, and `axes` the weight's that it sums over."""

    part: Part
    role: Role
    axes: tuple[int, ...]
    args: list[Any]


class Quantizing(TorchFunctionMode):
    """For one call of a module. Anything else that it does with a weight sees the float one."""

    def __init__(self, reader: nn.Module, weights: list[Reachable]) -> None:
        super().__init__()
        self._reader, self._weights = reader, weights
        self._may_recompute = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        self._checkpoint = innermost_checkpoint() if self._may_recompute else None
        self._layers = self._layers_by_tensor()
        self._parts: dict[Tensor, Part] = {}
        self._simulated: dict[Any, tuple[Tensor, Tensor | None]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in PRODUCTS:
            return self._multiply(name, func, args, kwargs)
        if name in RECURRENT:
            return func(*map(self._recurrent, args), **kwargs)
        if func is functional.multi_head_attention_forward:
            with self:
                return attention_in_steps(*args, **kwargs)
        result = func(*args, **kwargs)
        if name in MOVES and args and (part := self._part(args[0])) is not None:
            is_one = not isinstance(result, tuple | list)
            for index, each in enumerate([result] if is_one else result):
                if isinstance(each, Tensor) and each is not args[0]:
                    move = Move(name, func, args[1:], kwargs, None if is_one else index)
                    self._parts[each] = part.moved(move, each)
        return result

    def with_idle_gains(self, output: Any) -> Any:
        """Gives a gradient of zero to the learned ranges of parameters that entered no product.

        Only a run shows which those are, and DDP waits for the gradient of each.
        """
        used = [layer for layer, _ in self._simulated]
        idle = [
            p for p in self._reader.children() if isinstance(p, Place) and p.alias and p not in used
        ]
        gains = [gain for place in idle for gain in place.parameters() if gain.requires_grad]
        if not (gains and torch.is_grad_enabled()):
            return output
        zero = 0 * torch.cat([*gains]).sum()
        return tree_map_only(
            Tensor, lambda t: with_gradient_of(zero, t) if t.requires_grad else t, output
        )

    def _layers_by_tensor(self) -> dict[Tensor, Any]:
        return {getattr(holder, name): layer for layer, holder, name, _ in self._weights}

    def _part(self, tensor: Any) -> Part | None:
        if not isinstance(tensor, Tensor):
            return None
        if isinstance(tensor, nn.Parameter) and tensor.dim() > 1 and tensor not in self._layers:
            self._layers = self._layers_by_tensor()  # Offloading replaces parameters as it goes.
        if tensor in self._layers:
            axes: list[tuple[int, ...]] = [(axis,) for axis in range(tensor.dim())]
            return Part(self._layers[tensor], tensor, tensor, axes, [])
        return self._parts.get(tensor)

    def _multiply(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given, options = operands_of(name, args, kwargs)
        parts = [self._part(each) for each in given]
        if all(each is None for each in parts):
            return func(*args, **kwargs)
        operands, last = list(given), None
        for role in PRODUCTS[name][1](given):
            if (part := parts[role.place]) is None:
                continue
            operands[role.place], bias = self._parameters(part, role, given)
            place = role.bias_place
            if bias is not None and place is not None and place < len(given):
                operands[place] = bias if given[place] is part.layer.bias else given[place]
            if role.input_place is not None and parts[role.input_place] is None:
                operands[role.input_place] = simulated_input(
                    part.layer, role, given[role.input_place]
                )
                last = part.layer, role
        result = func(*operands, **options)
        return result if last is None else simulated_output(*last, result)

    def _recurrent(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._recurrent(each) for each in argument]
        part = self._part(argument)
        return argument if part is None else self._parameters(part, Role(0, (-1,)), [])[0]

    def _parameters(self, part: Part, role: Role, args: list[Any]) -> tuple[Tensor, Tensor | None]:
        layer, axes = part.layer, part.summed_axes(role.summed)
        if self._may_recompute and innermost_checkpoint() != self._checkpoint:
            # The backward pass would repeat this product outside `forward`, with the float weight.
            raise NotImplementedError(
                f"{type(self._reader).__name__} multiplies by a quantized weight within a function "
                "that it checkpoints. Checkpoint a whole module that holds the weight instead"
            )
        if (layer, axes) not in self._simulated:
            self._simulated[layer, axes] = self._simulate(layer, part.weight, axes)
        weight, bias = self._simulated[layer, axes]
        if not torch.compiler.is_compiling() and axes not in layer.read_along:
            layer.read_along = *layer.read_along, axes
        announce(layer, part.weight, None, weight, Read(part, role, axes, args))
        if weight is part.weight:
            weight = weight.view_as(weight)  # Or an outer reader would take the product again.
        return part.of(weight), bias

    def _simulate(self, layer: Any, weight: Tensor, axes: tuple[int, ...]) -> Any:
        if isinstance(layer, QuantizedLayer):
            merges = [merge for each, *_, merge in self._weights if each is layer]
            return layer.simulated_parameters(merges[0])
        # Only a product shows which axes are the inputs, so the quantizer is given a matrix.
        rows = as_rows(weight, axes)
        result, _ = layer.simulated(rows, None)
        return weight if result is rows else from_rows(result, weight, axes), None


# After a graph break, Dynamo would reuse the code for one property of a tensor for all others.
never_compile_alone(Quantizing.__torch_function__)


@constant_when_compiled
def name_of(function: Any) -> str:
    """A property arrives as its getter, and an op of `torch.ops` may name its overload."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0]


def read_by(name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Without those that only lend their shape, dtype or device."""
    if name.partition("_")[0] == "new" or name.endswith("_like"):
        return arguments[1:]
    is_like_another = name in ("to", "type_as", "view_as", "reshape_as", "expand_as")
    return arguments[:1] if is_like_another else arguments


def simulated_input(layer: Any, role: Role, input: Tensor) -> Tensor:
    if role.is_convolution and layer.is_whole_layer:
        return layer.simulated_input(input)  # Its quantizer was made for a convolution.
    quantizer = layer.input_quantizer
    if role.is_convolution and quantizer is not None and quantizer.per_token:
        return quantizer(input.flatten()).view_as(input)
    return _along(role.input_dim, layer.simulated_input, input)


def simulated_output(layer: Any, role: Role, output: Tensor) -> Tensor:
    if not layer.is_whole_layer or role.is_convolution:
        return layer.simulated_output(output)
    has_channels_first = role.input_dim == -2 and output.dim() > 1
    return _along(-2 if has_channels_first else -1, layer.simulated_output, output)


def _along(dim: int, quantize: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Quantizers of tokens take the channels last."""
    if dim in (-1, tensor.dim() - 1):
        return quantize(tensor)
    return quantize(tensor.movedim(dim, -1)).movedim(-1, dim)
