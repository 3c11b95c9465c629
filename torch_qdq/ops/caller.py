"""How a Python function reaches its op: quickly when eager, and as a tracer needs it otherwise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function
from torch.utils._pytree import tree_map_only

from torch_qdq.ops.library import keyword_defaults
from torch_qdq.ops.onnx.symbolic import trace_as_onnx
from torch_qdq.ops.twins import RECORDERS


def _is_intercepted(args: tuple[Any, ...]) -> bool:
    """Whether a transform or a tracer is looking at each call."""
    return bool(
        has_torch_function(args)
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def caller_of(op: torch._ops.OpOverload) -> Callable[..., Any]:
    """Calls `op` without the options that equal their defaults, as each is slow to parse."""
    defaults = keyword_defaults(op)
    dispatch = op._op  # What `op(...)` calls, less a Python frame.
    record = RECORDERS.get(op)

    def call(*args: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            # Inductor may capture the op in a CUDA graph, which would freeze host parameters.
            if args[0].is_cuda:
                move = partial(torch.Tensor.to, device=args[0].device, non_blocking=True)
                args, options = tree_map_only(torch.Tensor, move, (args, options))
            return op(*args, **options)
        if torch.compiler._is_exporting_flag and torch.onnx.is_in_onnx_export():
            return trace_as_onnx(op, args, options)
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
            and not _is_intercepted(args)
        ):
            return record(*args, changed, None)
        return dispatch(*args, **changed)

    return call
