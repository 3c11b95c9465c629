"""Puts quantized tensors in place of a weight and its input, in whichever product they meet."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import attention_in_steps, constant_when_compiled, never_compile_alone
from torch_qdq.nn import QuantizedLayer
from torch_qdq.readers.parts import MOVES, Move, Part
from torch_qdq.readers.products import PRODUCTS, RECURRENT, Role
from torch_qdq.readers.reads import Read, announce


class Quantizing(TorchFunctionMode):
    """For one call of a module. Anything else that it does with a weight sees the float one.

    Args:
        weights: Each quantized layer or weight, with the module and the attribute that hold its
            tensor.
    """

    def __init__(self, reader: nn.Module, weights: list[tuple[Any, Any, str]]) -> None:
        super().__init__()
        self._reader, self._weights = reader, weights
        self._records_gradients = torch.is_grad_enabled()
        self._layers = self._layers_by_tensor()
        self._parts: dict[Tensor, Part] = {}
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
                    self._parts[each] = part.moved(move, each)
        return result

    def _layers_by_tensor(self) -> dict[Tensor, Any]:
        return {getattr(holder, name): layer for layer, holder, name in self._weights}

    def _part(self, tensor: Any) -> Part | None:
        if not isinstance(tensor, Tensor):
            return None
        if isinstance(tensor, nn.Parameter) and tensor.dim() > 1 and tensor not in self._layers:
            self._layers = self._layers_by_tensor()  # Offloading replaces parameters as it goes.
        if tensor in self._layers:
            axes: list[tuple[int, ...]] = [(axis,) for axis in range(tensor.dim())]
            return Part(self._layers[tensor], tensor, tensor, axes, [])
        return self._parts.get(tensor)

    def _merge_for(self, layer: Any) -> Any:
        """A LoRA layer shows its base's weight as its own, and can add its adapters to that."""
        holders = [holder for each, holder, _ in self._weights if each is layer]
        return getattr(holders[0], "merge_adapters", None)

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
        if self._records_gradients and not torch.compiler.is_dynamo_compiling():
            _refuse_inner_checkpoint(self._reader)
        announce(Read(part, role, axes, args))
        if (layer, axes) not in self._simulated:
            self._simulated[layer, axes] = (
                layer.merged_parameters(self._merge_for(layer))
                if isinstance(layer, QuantizedLayer)
                else (layer.simulated(part.weight, axes), None)
            )
        weight, bias = self._simulated[layer, axes]
        if weight is part.weight:
            weight = weight.view_as(weight)  # Or an outer reader would take the product again.
        return part.of(weight), bias


# After a graph break, Dynamo would reuse the code for one property of a tensor for all others.
never_compile_alone(Quantizing.__torch_function__)


@constant_when_compiled
def _name_of(function: Any) -> str:
    """A property arrives as its getter, and an op of `torch.ops` may name its overload."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0]


def _refuse_inner_checkpoint(reader: nn.Module) -> None:
    """The backward pass would repeat that product outside `forward`, with the float weight."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            raise NotImplementedError(
                f"{type(reader).__name__} multiplies by a quantized weight within a function that "
                "it checkpoints. Checkpoint a whole module that holds the weight instead"
            )
        if frame.f_code.co_name == "forward" and frame.f_locals.get("self") is reader:
            return
        frame = frame.f_back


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
