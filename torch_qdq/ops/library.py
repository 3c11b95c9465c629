"""The registered ops, and the means to add Python kernels to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.overrides import has_torch_function
from torch.utils._pytree import tree_map_only

import torch_qdq._extension  # noqa: F401  Defines the ops.
from torch_qdq.ops.onnx.symbolic import trace_as_onnx

ops = torch.ops.torch_qdq
library = torch.library.Library("torch_qdq", "FRAGMENT")

# For each differentiable op, `apply(*positional arguments, options)` of its autograd.Function.
_recorders: dict[torch._ops.OpOverload, Callable[..., Any]] = {}


def keyword_defaults(op: torch._ops.OpOverload) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in op._schema.arguments if each.kwarg_only}
    return defaults | {"dtype": torch.float32} if "dtype" in defaults else defaults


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
    record = _recorders.get(op)

    def call(*args: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            # Inductor may capture the op in a CUDA graph, which would freeze host parameters.
            if args[0].is_cuda:
                move = partial(torch.Tensor.to, device=args[0].device, non_blocking=True)
                args, options = tree_map_only(torch.Tensor, move, (args, options))
            return op(*args, **options)
        if is_exporting() and torch.onnx.is_in_onnx_export():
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
            return record(*args, changed)
        return dispatch(*args, **changed)

    return call


def register_gradient(
    op: torch._ops.OpOverload,
    save: Callable[..., None],
    backward: Callable[..., tuple[torch.Tensor | None, ...]],
) -> None:
    """Gives `op` the differentiable twin that csrc/registration.h describes.

    torch.library.register_autograd would do the same at several times the cost per call.

    Args:
        op: Its differentiable arguments are all positional.
        save: Called as `save(ctx, output, *positional arguments)`. `ctx.options` holds the
            keyword-only arguments and `ctx.needs_input_grad` follows the positional ones.
        backward: Returns gradients for the positional arguments. It may omit trailing Nones.
    """
    arguments = op._schema.arguments
    positional_defaults = [each.default_value for each in arguments if not each.kwarg_only]
    defaults = keyword_defaults(op)
    dispatch = op._op

    def forward(ctx: Any, *args_and_options: Any) -> Any:
        *args, options = args_and_options
        # Grad mode is off, so this reaches the kernel, and a traced graph holds only `op`.
        output = dispatch(*args, **options)
        ctx.options = defaults | options
        save(ctx, output, *args)
        return output

    def padded_backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        given = backward(ctx, *grads)
        return given + (None,) * (len(ctx.needs_input_grad) - len(given))

    # The class's name shows in grad_fn and in autograd's errors.
    function: Any = type(
        op._opname.title().replace("_", ""),
        (torch.autograd.Function,),
        {"forward": staticmethod(forward), "backward": staticmethod(padded_backward)},
    )
    _recorders[op] = function.apply

    def twin(*args: Any, **options: Any) -> Any:
        # The dispatcher leaves out arguments that equal their defaults.
        return function.apply(*args, *positional_defaults[len(args) :], options)

    schema = "_differentiable_" + str(op._schema).removeprefix("torch_qdq::")
    library.define(schema)
    library.impl(schema.partition("(")[0], twin, "CompositeImplicitAutograd")
