"""Gradient formulas. Each saves only inputs and runs one kernel; none drops a gradient silently."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_qdq.ops.library import ops, register_gradient

Gradients = tuple[Tensor | None, ...]


def _zeros_where_needed(ctx: Any, tensors: Gradients, first_position: int) -> Gradients:
    needs = ctx.needs_input_grad[first_position:]
    return tuple(
        torch.zeros_like(tensor) if tensor is not None and needed else None
        for tensor, needed in zip(tensors, needs, strict=False)
    )


def _save_nothing(ctx: Any, output: Any, *args: Any) -> None:
    pass


def _save_arguments(ctx: Any, output: Any, *args: Any) -> None:
    ctx.save_for_backward(*args)


def _save_quantize_and_dequantize(
    ctx: Any, output: Tensor, input: Tensor, input_min: Tensor | None, input_max: Tensor | None
) -> None:
    clamps = input_min is not None and ctx.options["range_given"] is not False
    ctx.save_for_backward(input if clamps else None, input_min, input_max)


def _quantize_and_dequantize_backward(ctx: Any, grad: Tensor) -> Gradients:
    input, *bounds = ctx.saved_tensors
    if input is not None and ctx.needs_input_grad[0]:
        grad = ops._quantize_and_dequantize_backward.default(
            grad, input, *bounds, ctx.options["axis"], ctx.options["block_size"]
        )
    grad_input = grad if ctx.needs_input_grad[0] else None
    return grad_input, *_zeros_where_needed(ctx, tuple(bounds), 1)


def _fake_quantize_affine_backward(ctx: Any, grad: Tensor) -> Gradients:
    input_needs_grad, scale_needs_grad = ctx.needs_input_grad[:2]
    # The options are in the schema's order, and keywords are slow to parse.
    grad_input, grad_scale = ops._fake_quantize_affine_backward.default(
        grad, *ctx.saved_tensors, *ctx.options.values(), scale_needs_grad
    )
    return grad_input if input_needs_grad else None, grad_scale if scale_needs_grad else None


def _dequantize_affine_backward(ctx: Any, grad: Tensor) -> Gradients:
    return _dequantized_gradients(ctx, grad, *ctx.saved_tensors, scale_position=1)


def _save_numeric_verify(
    ctx: Any, output: Tensor, input: Tensor, reference: Tensor, *parameters: Tensor | None
) -> None:
    ctx.save_for_backward(input, *parameters)


def _numeric_verify_backward(ctx: Any, grad: Tensor) -> Gradients:
    grad_input, grad_scale = _dequantized_gradients(ctx, grad, *ctx.saved_tensors, scale_position=2)
    return grad_input, -grad if ctx.needs_input_grad[1] else None, grad_scale


def _dequantized_gradients(
    ctx: Any,
    grad: Tensor,
    input: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    *,
    scale_position: int,
) -> Gradients:
    if input.is_floating_point():  # Only converted, so the scale plays no part.
        grad_input = grad if ctx.needs_input_grad[0] else None
        return grad_input, *_zeros_where_needed(ctx, (scale,), scale_position)
    if not ctx.needs_input_grad[scale_position]:
        return None, None
    return None, ops._dequantize_affine_backward.default(
        grad, input, scale, zero_point, ctx.options["axis"], ctx.options.get("block_size")
    )


def _save_range(ctx: Any, outputs: Any, input: Tensor, lo: Tensor, hi: Tensor, *args: Any) -> None:
    ctx.save_for_backward(lo, hi)
    # quantize's bounds do not depend on its input.
    if input.is_floating_point() and not any(ctx.needs_input_grad[1:3]):
        ctx.mark_non_differentiable(*outputs)


def _range_backward(ctx: Any, *grads: Tensor | None) -> Gradients:
    floats = [grad for grad in grads if grad is not None and grad.is_floating_point()]
    bounds = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=False)
    return None, *(
        _refuse_range_gradient(floats, bound) if needed else None for bound, needed in bounds
    )


# An op, so that it raises when a gradient arrives. torch.compile traces the backward of
# `quantize(w, w.min(), w.max())` whether or not it is used, and feeds unused outputs zeros.
@torch.library.custom_op(
    "torch_qdq::_refuse_range_gradient", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _refuse_range_gradient(grads: list[Tensor], bound: Tensor) -> Tensor:
    if any(grad.any() for grad in grads):
        raise NotImplementedError(
            "quantize and dequantize are not differentiable in min_range and max_range. Detach "
            "them, or learn a scale through fake_quantize_affine or dequantize_affine."
        )
    return torch.zeros_like(bound)


_refuse_range_gradient.register_fake(lambda grads, bound: torch.empty_like(bound))


# Second derivatives. A straight-through gradient is linear in grad and flat in all else.


def _save_all_but_grad(ctx: Any, output: Any, grad: Tensor, *args: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*args[:3])
    ctx.other_arguments = args[3:]


def _quantize_and_dequantize_double_backward(ctx: Any, grad: Tensor | None) -> Gradients:
    if grad is None:
        return ()
    tensors = ctx.saved_tensors
    masked = ops._quantize_and_dequantize_backward.default(grad, *tensors, *ctx.other_arguments)
    return masked, *_zeros_where_needed(ctx, tensors, 1)


def _fake_quantize_affine_double_backward(
    ctx: Any, grad: Tensor | None, grad_of_grad_scale: Tensor | None
) -> Gradients:
    if grad_of_grad_scale is not None:
        _refuse_second_scale_gradient(ctx)
    if grad is None:
        return ()
    tensors = ctx.saved_tensors
    masked, _ = ops._fake_quantize_affine_backward.default(
        grad, *tensors, *ctx.other_arguments[:-1], scale_needs_grad=False
    )
    return masked, *_zeros_where_needed(ctx, tensors, 1)


def _refuse_second_scale_gradient(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError("The gradient of scale cannot be differentiated again.")


for _overload in ops.quantize_and_dequantize.default, ops.quantize_and_dequantize.tensor_bits:
    register_gradient(_overload, _save_quantize_and_dequantize, _quantize_and_dequantize_backward)
register_gradient(ops.fake_quantize_affine.default, _save_arguments, _fake_quantize_affine_backward)
register_gradient(ops.dequantize_affine.default, _save_arguments, _dequantize_affine_backward)
register_gradient(ops.numeric_verify.default, _save_numeric_verify, _numeric_verify_backward)
register_gradient(ops.quantize.default, _save_range, _range_backward)
register_gradient(ops.dequantize.default, _save_range, _range_backward)
register_gradient(
    ops._quantize_and_dequantize_backward.default,
    _save_all_but_grad,
    _quantize_and_dequantize_double_backward,
)
register_gradient(
    ops._fake_quantize_affine_backward.default,
    _save_all_but_grad,
    _fake_quantize_affine_double_backward,
)
register_gradient(
    ops._dequantize_affine_backward.default, _save_nothing, _refuse_second_scale_gradient
)
