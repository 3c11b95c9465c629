"""How a Python function reaches its op: quickly when eager, and as a tracer needs it otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from torch_qdq._compat import (
    count_dispatch_modes,
    is_func_transform_active,
    is_in_onnx_export,
    is_jit_tracing,
    without_python_frame,
)
from torch_qdq._integration.definition import OpDefinition
from torch_qdq._integration.onnx.traced import trace_as_onnx


def caller_of(definition: OpDefinition, record: Callable[..., Any] | None) -> Callable[..., Any]:
    """Calls the op without the options that equal their defaults, as each is slow to parse."""
    op, defaults = definition.op, definition.option_defaults
    dispatch = without_python_frame(op)

    def call(*args: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return op(
                *(_for_compiler(each, args[0]) for each in args),
                **{name: _for_compiler(each, args[0]) for name, each in options.items()},
            )
        has_modes = count_dispatch_modes()
        if has_modes and is_in_onnx_export():
            return trace_as_onnx(definition, args, options)
        changed = {}
        if options != defaults:
            for name, value in options.items():
                default = defaults[name]
                if value is not default and (type(value) is not type(default) or value != default):
                    changed[name] = value
        # The dispatcher would come back to Python for this, at twice the cost.
        if (
            args[0].requires_grad
            and record
            and torch.is_grad_enabled()
            and not (
                has_modes
                or has_torch_function(args)
                or is_func_transform_active()
                or is_jit_tracing()
            )
        ):
            return record(*args, changed, None)
        return dispatch(*args, **changed)

    return call


def _for_compiler(value: Any, input: Tensor) -> Any:
    if isinstance(value, np.ndarray):  # An option: Dynamo holds a NumPy scalar as an array.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(torch.as_tensor(value).item())
    # Inductor may capture the op in a CUDA graph, which would freeze host parameters.
    if input.is_cuda and isinstance(value, Tensor):
        return value.to(input.device, non_blocking=True)
    return value
