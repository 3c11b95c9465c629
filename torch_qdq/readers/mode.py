"""Puts quantized tensors in place of a weight and its input, in whichever product they meet."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import attention_in_steps, constant_when_compiled
from torch_qdq.nn import QuantizedLayer
from torch_qdq.readers.parts import MOVES, Move, Part
from torch_qdq.readers.products import PRODUCTS, RECURRENT, Role
from torch_qdq.readers.reads import Read, announce


class Quantizing(TorchFunctionMode):
    """For one call of a module. Anything else that it does with a weight sees the float one.

    Args:
        weights: Each quantized layer or weight, with the module and the attribute that hold its
            tensor. That is looked up late, as offloading and FSDP replace it.
    """

    def __init__(self, weights: list[tuple[Any, Any, str]]) -> None:
        super().__init__()
        self._weights = weights
        self._parts: list[Part] = []
        self._simulated: dict[Any, tuple[Tensor, Tensor | None]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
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
                    self._parts.append(part.moved(move, each))
        return result

    def _part(self, tensor: Any) -> Part | None:
        for layer, holder, attribute in self._weights:
            if tensor is getattr(holder, attribute):
                return Part(layer, tensor, tensor, list(range(tensor.dim())), [])
        for part in reversed(self._parts):
            if tensor is part.tensor:
                return part
        return None

    def _multiply(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        (keywords, roles_of), given, options = PRODUCTS[name], list(args), dict(kwargs)
        while len(given) < len(keywords) and keywords[len(given)] in options:
            given.append(options.pop(keywords[len(given)]))
        if name == "einsum" and isinstance(given[-1], list | tuple):
            given = [*given[:-1], *given[-1]]
        parts = [self._part(each) for each in given]
        if all(each is None for each in parts):
            return func(*args, **kwargs)
        operands, last = list(given), None
        for role in roles_of(given):
            if (part := parts[role.place]) is None:
                continue
            operands[role.place], bias = self._parameters(part, role, given)
            place = role.bias_place
            if bias is not None and place is not None and place < len(given):
                operands[place] = bias if given[place] is part.layer.bias else given[place]
            if role.input_place is not None and parts[role.input_place] is None:
                operands[role.input_place] = _input(part.layer, role, given[role.input_place])
                last = part.layer, role
        result = func(*operands, **options)
        return result if last is None else _output(*last, result)

    def _recurrent(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._recurrent(each) for each in argument]
        part = self._part(argument)
        return argument if part is None else self._parameters(part, Role(0, (-1,)), [])[0]

    def _parameters(self, part: Part, role: Role, args: list[Any]) -> tuple[Tensor, Tensor | None]:
        layer, axes = part.layer, part.summed_axes(role.summed)
        announce(Read(part, role, axes, args))
        if (layer, axes) not in self._simulated:
            self._simulated[layer, axes] = (
                layer.simulated_parameters()
                if isinstance(layer, QuantizedLayer)
                else (layer.simulated(part.weight, axes), None)
            )
        weight, bias = self._simulated[layer, axes]
        return part.of(weight), bias


@constant_when_compiled
def _name_of(function: Any) -> str:
    """A property arrives as its getter, and an op of `torch.ops` may name its overload."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0]


def _input(layer: Any, role: Role, input: Tensor) -> Tensor:
    if role.is_convolution and isinstance(layer, QuantizedLayer):
        return layer.simulated_input(input)  # Its quantizer was made for a convolution.
    quantizer = layer.input_quantizer
    if role.is_convolution and quantizer is not None and quantizer.per_token:
        return quantizer(input.flatten()).view_as(input)
    return _along(role.input_dim, layer.simulated_input, input)


def _output(layer: Any, role: Role, output: Tensor) -> Tensor:
    if layer.output_quantizer is None:
        return output
    is_turned = role.input_dim == -2 and output.dim() > 1 and not role.is_convolution
    return _along(-2 if is_turned else -1, layer.output_quantizer, output)


def _along(dim: int, quantize: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Quantizers of tokens take the channels last."""
    if dim in (-1, tensor.dim() - 1):
        return quantize(tensor)
    return quantize(tensor.movedim(dim, -1)).movedim(-1, dim)
