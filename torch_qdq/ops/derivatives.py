"""What the ops' derivatives share.

Each saves only inputs, and none drops a gradient or a tangent silently. A tangent of None is zero.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_qdq._compat import OpOverload
from torch_qdq._integration import Derivative
from torch_qdq._integration.definition import Gradients as Gradients

Tangent = Tensor | None


def zeros_where_needed(ctx: Any, tensors: Gradients, first_position: int) -> Gradients:
    needs = ctx.needs_input_grad[first_position:]
    return tuple(
        torch.zeros_like(tensor) if tensor is not None and needed else None
        for tensor, needed in zip(tensors, needs, strict=False)
    )


def derivative_of_backward(
    backward_op: OpOverload, transposed: Callable[..., Tensor] | None = None, parameters: int = 2
) -> Derivative:
    """For `backward_op(grad, input, *that many parameters, *other arguments)`.

    A straight-through gradient is linear in `grad` and flat in all else, so its own gradient is
    the forward op's tangent, which `transposed(ctx, saved, *gradients of the outputs)` gives.
    By default that is `backward_op` itself, as for a mask.
    """

    def save(ctx: Any, output: Any, grad: Tensor, *args: Any) -> Gradients:
        ctx.other_arguments, ctx.grad_dtype = args[1 + parameters :], grad.dtype
        return args[: 1 + parameters]

    def backward(ctx: Any, *grads: Tangent) -> Gradients:
        saved = ctx.saved_tensors  # Activation checkpointing lets them be read only once.
        if transposed is None:
            of_grad = backward_op(*grads, *saved, *ctx.other_arguments)
        else:
            of_grad = transposed(ctx, saved, *grads)
        return of_grad, *zeros_where_needed(ctx, saved, 1)

    def tangent(ctx: Any, saved: Any, of_grad: Tangent, *others: Tangent) -> Any:
        of_grad = torch.zeros_like(saved[0], dtype=ctx.grad_dtype) if of_grad is None else of_grad
        return backward_op(of_grad, *saved, *ctx.other_arguments)

    return Derivative(backward, tangent, save)
