"""The differentiable twins that csrc/registration.h describes.

torch.library.register_autograd costs several times as much per call, and supports neither
torch.func nor forward mode.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_fwd_grad_enabled
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from torch_qdq.ops.library import keyword_defaults, library

# For each op, its autograd.Function's `apply(*positional arguments, options, None)`.
RECORDERS: dict[torch._ops.OpOverload, Callable[..., Any]] = {}

Modes = tuple[bool, bool]  # Whether gradients and tangents are being recorded.


def register_derivatives(
    op: torch._ops.OpOverload,
    save: Callable[..., tuple[Tensor | None, ...]],
    backward: Callable[..., tuple[Tensor | None, ...]],
    tangent: Callable[..., Any],
) -> None:
    """Defines the twin of `op`, whose differentiable arguments are all positional.

    Args:
        op: An overload.
        save: `save(ctx, output, *positional arguments)` returns the tensors to keep.
            `ctx.options` holds the keyword-only arguments.
        backward: Returns gradients for the positional arguments. It may omit trailing Nones.
        tangent: `tangent(ctx, kept tensors, *tangents of the positional arguments)`.
    """
    positional_defaults = [
        each.default_value for each in op._schema.arguments if not each.kwarg_only
    ]
    defaults, dispatch = keyword_defaults(op), op._op

    def forward(ctx: Any, *arguments: Any) -> Any:
        *args, options, modes = arguments
        # Recording is off, so this reaches the kernel, and a traced graph holds only `op`.
        output = (
            dispatch(*args, **options)
            if modes is None
            else _at_outer_levels(modes, op, args, options)
        )
        ctx.options = defaults | options
        ctx.set_materialize_grads(False)
        kept = save(ctx, output, *args)
        ctx.save_for_backward(*kept)
        if modes is not None or forward_ad._current_level >= 0:
            ctx.save_for_forward(*kept)
        return output

    def padded_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = () if all(grad is None for grad in grads) else backward(ctx, *grads)
        return given + (None,) * (len(ctx.needs_input_grad) - len(given))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        # Autograd turns tangents off here, which would hide them from a jvp around this one.
        with forward_ad._set_fwd_grad_enabled(_are_functorch_transforms_active()):
            saved = [
                t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors
            ]
            return tangent(ctx, saved, *tangents[:-2])

    # The class's name shows in grad_fn and in autograd's errors.
    methods = {"forward": forward, "backward": padded_backward, "jvp": jvp}
    members = {name: staticmethod(method) for name, method in methods.items()}
    name = op._opname.title().replace("_", "")
    function: Any = type(name, (torch.autograd.Function,), members)
    at_one_level: Any = type(name, (_SingleLevelFunction,), members)
    RECORDERS[op] = function.apply

    def twin(*args: Any, **options: Any) -> Any:
        # The dispatcher leaves out arguments that equal their defaults.
        arguments = *args, *positional_defaults[len(args) :], options
        if not _are_functorch_transforms_active():
            return function.apply(*arguments, None)
        # torch.func has chosen a level already, and we record that one as a built-in op would.
        with enable_single_level_autograd_function():
            modes = torch.is_grad_enabled(), _is_fwd_grad_enabled()
            return at_one_level.apply(*arguments, modes)

    schema = "_differentiable_" + str(op._schema).removeprefix("torch_qdq::")
    library.define(schema)
    library.impl(schema.partition("(")[0], twin, "CompositeImplicitAutograd")


def _at_outer_levels(modes: Modes, op: Any, args: list[Any], options: dict[str, Any]) -> Any:
    """Skips this level's autograd, and leaves that of the transforms around it on."""
    with (
        torch.set_grad_enabled(modes[0]),
        forward_ad._set_fwd_grad_enabled(modes[1]),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        return op(*args, **options)
