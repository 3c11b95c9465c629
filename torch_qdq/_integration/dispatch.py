"""How a Python function reaches its op: quickly when eager, and as a tracer needs it otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from torch_qdq._compat import is_in_onnx_export, is_traced, schema_of
from torch_qdq._integration.definition import Arguments, OpDefinition
from torch_qdq._integration.direct import direct_caller
from torch_qdq._integration.onnx.traced import trace_as_onnx


def caller_of(definition: OpDefinition, record: Callable[..., Any] | None) -> Callable[..., Any]:
    """Returns `call(*all arguments in the schema's order, out=None)`."""
    op, out_op = definition.op, definition.out_op
    names, options = list(definition.defaults), list(definition.option_defaults)
    out_names = [each.name for each in schema_of(out_op).arguments[len(names) :]] if out_op else []
    converters = [(names.index(name), name, each) for name, each in definition.converters.items()]
    first_option = len(names) - len(options)
    direct = direct_caller(op, definition)
    direct_to_out = direct_caller(out_op, definition)

    def call(*args: Any, out: Any = None) -> Any:
        is_compiling = is_dynamo_compiling()
        if not is_compiling:
            result = direct(*args) if out is None else direct_to_out(*args, out)
            if result is not NotImplemented:
                return result

        values = list(args)
        for position, name, convert in converters:
            values[position] = convert(name, values[position])
        if is_compiling:
            values = [_for_compiler(each, values[0]) for each in values]
        positional, named = (
            values[:first_option],
            dict(zip(options, values[first_option:], strict=True)),
        )
        if out is not None:
            outs = _checked_outs(out, out_names)
            if not is_compiling and is_in_onnx_export():
                return _copy_to(outs, trace_as_onnx(definition, positional, named))
            result = NotImplemented if is_compiling else direct_to_out(*values, *outs.values())
            return out_op(*positional, **named, **outs) if result is NotImplemented else result
        if is_traced():
            if not is_compiling and is_in_onnx_export():
                return trace_as_onnx(definition, positional, named)
        # The dispatcher would come back to Python for this, at twice the cost.
        elif (
            record
            and values[0].requires_grad
            and torch.is_grad_enabled()
            and not has_torch_function(positional)
        ):
            return record(*positional, named, None)
        return op(*positional, **named)

    return call


def _checked_outs(out: Any, names: list[str]) -> Arguments:
    outs = list(out) if len(names) > 1 and isinstance(out, (tuple, list)) else [out]
    if len(outs) != len(names) or not all(isinstance(each, Tensor) for each in outs):
        expected = "a tensor" if len(names) == 1 else f"a tuple of {len(names)} tensors"
        raise TypeError(f"out must be {expected}, but got {type(out).__name__}")
    return dict(zip(names, outs, strict=True))


def _copy_to(outs: Arguments, result: Any) -> Any:
    if isinstance(result, Tensor):
        return next(iter(outs.values())).copy_(result)
    return tuple(out.copy_(each) for out, each in zip(outs.values(), result, strict=True))


def _for_compiler(value: Any, input: Tensor) -> Any:
    # An option. Dynamo holds a NumPy scalar as an array, until the graph breaks.
    if isinstance(value, (np.ndarray, np.generic)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(torch.as_tensor(value).item())
    # Inductor may capture the op in a CUDA graph, which would freeze host parameters.
    if input.is_cuda and isinstance(value, Tensor):
        return value.to(input.device, non_blocking=True)
    return value
