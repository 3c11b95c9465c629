"""Gives an op the differentiable twin that csrc/registration.h describes.

torch.library.register_autograd costs several times as much per call, and supports neither
torch.func nor forward mode.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_qdq._compat import (
    is_func_transform_active,
    may_record_tangents,
    schema_of,
)
from torch_qdq._compat import transform_levels as levels
from torch_qdq._integration.definition import Derivative, Gradients, OpDefinition
from torch_qdq._integration.direct import direct_caller

Modes = tuple[bool, bool]  # Whether gradients and tangents are being recorded.


def register(definition: OpDefinition) -> Callable[..., Any] | None:
    """Returns the autograd.Function's `apply(*positional arguments, all options, None)`."""
    if definition.derivative is None:
        return None
    op, positional_defaults = definition.op, definition.positional_defaults
    schema = str(schema_of(op)).removeprefix(f"{op.namespace}::")
    name = schema.partition("(")[0]
    # The class's name shows in grad_fn and in autograd's errors.
    title = name.partition(".")[0].title().replace("_", "")
    members = _function_members(definition, definition.derivative)
    function: Any = type(title, (torch.autograd.Function,), members)
    at_one_level: Any = levels and type(title, (levels.Function,), members)

    def twin(*args: Any, **options: Any) -> Any:
        # The dispatcher leaves out arguments that equal their defaults.
        arguments = *args, *positional_defaults[len(args) :], definition.option_defaults | options
        if not (levels and is_func_transform_active()):
            return function.apply(*arguments, None)
        # torch.func has chosen a level already, and we record that one as a built-in op would.
        with levels.allow_function():
            modes = torch.is_grad_enabled(), levels.records_tangents()
            return at_one_level.apply(*arguments, modes)

    definition.library.define(f"_differentiable_{schema}")
    definition.library.impl(f"_differentiable_{name}", twin, "CompositeImplicitAutograd")
    if levels and not levels.has_kernel(op.name(), "Autograd"):
        definition.library.impl(name, _python_front(op, twin), "Autograd")
    # Function.apply itself only adds steps for torch.func.
    return super(torch.autograd.Function, function).apply


def _function_members(definition: OpDefinition, derivative: Derivative) -> dict[str, Any]:
    op, save, gradients = definition.op, derivative.save, derivative.backward
    direct = direct_caller(op, definition)

    def forward(ctx: Any, *arguments: Any) -> Any:
        *args, options, modes = arguments
        if modes is not None:
            output = _at_outer_levels(modes, op, args, options)
        # Recording is off, so this reaches the kernel, and a traced graph holds only `op`.
        elif (output := direct(*args, *options.values())) is NotImplemented:
            output = op(*args, **options)
        ctx.options = options
        ctx.set_materialize_grads(False)
        kept = save(ctx, output, *args)
        ctx.save_for_backward(*kept)
        if modes is not None or may_record_tangents():
            ctx.save_for_forward(*kept)
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        is_unused = grads[0] is None and all(grad is None for grad in grads)
        given = () if is_unused else gradients(ctx, *grads)
        return given + (None,) * (len(ctx.needs_input_grad) - len(given))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        # Autograd turns tangents off here, which would hide them from a jvp around this one.
        is_nested = levels and is_func_transform_active()
        with levels.recording_tangents(True) if is_nested else contextlib.nullcontext():
            saved = [
                t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors
            ]
            return derivative.tangent(ctx, saved, *tangents[:-2])

    return {each.__name__: staticmethod(each) for each in (forward, backward, jvp)}


def _at_outer_levels(modes: Modes, op: Any, args: list[Any], options: dict[str, Any]) -> Any:
    """Skips this level's autograd, and leaves that of the transforms around it on."""
    with (
        torch.set_grad_enabled(modes[0]),
        levels.recording_tangents(modes[1]),
        levels.below_autograd(),
    ):
        return op(*args, **options)


def _python_front(op: Any, twin: Callable[..., Any]) -> Callable[..., Any]:
    """Does what `with_gradient()` does in C++, for an op that is tried out in Python first."""

    def needs_derivative(value: Any) -> bool:
        return isinstance(value, Tensor) and (
            (torch.is_grad_enabled() and value.requires_grad)
            or forward_ad.unpack_dual(value).tangent is not None
        )

    def front(*args: Any, **options: Any) -> Any:
        if any(map(needs_derivative, args)):
            return twin(*args, **options)
        with levels.below_autograd():
            return op(*args, **options)

    return front
