"""Derivatives. Each saves only inputs, and none drops a gradient or a tangent silently."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq.ops import tangents
from torch_qdq.ops.library import keyword_defaults, ops
from torch_qdq.ops.twins import register_derivatives

Gradients = tuple[Tensor | None, ...]
Tangent = Tensor | None

_NO_RANGE_GRADIENT = (
    "quantize and dequantize are not differentiable in min_range and max_range. Detach "
    "them, or learn a scale through fake_quantize_affine or dequantize_affine."
)


def _zeros_where_needed(ctx: Any, tensors: Gradients, first_position: int) -> Gradients:
    needs = ctx.needs_input_grad[first_position:]
    return tuple(
        torch.zeros_like(tensor) if tensor is not None and needed else None
        for tensor, needed in zip(tensors, needs, strict=False)
    )


def _save_arguments(ctx: Any, output: Any, *args: Any) -> Gradients:
    return args


def _save_quantize_and_dequantize(
    ctx: Any, output: Tensor, input: Tensor, input_min: Tensor | None, input_max: Tensor | None
) -> Gradients:
    ctx.clamps = input_min is not None and ctx.options["range_given"] is not False
    # A tangent of an ignored bound has to become zeros in the input's shape.
    return None if input_min is None and input_max is None else input, input_min, input_max


def _masked(ctx: Any, grad: Tensor, saved: Any) -> Tensor:
    if not ctx.clamps:
        return grad
    grouping = ctx.options["axis"], ctx.options["block_size"]
    return ops._quantize_and_dequantize_backward.default(grad, *saved, *grouping)


def _quantize_and_dequantize_backward(ctx: Any, grad: Tensor) -> Gradients:
    saved = ctx.saved_tensors
    grad_input = _masked(ctx, grad, saved) if ctx.needs_input_grad[0] else None
    return grad_input, *_zeros_where_needed(ctx, saved[1:], 1)


def _quantize_and_dequantize_tangent(
    ctx: Any, saved: Any, tangent: Tangent, *others: Any
) -> Tensor:
    if tangent is None:
        return torch.zeros_like(saved[0])
    return _masked(ctx, tangent, saved) if ctx.clamps else tangent.clone()


def _fake_quantize_affine_backward(ctx: Any, grad: Tensor) -> Gradients:
    input_needs_grad, scale_needs_grad = ctx.needs_input_grad[:2]
    # The options are in the schema's order, and keywords are slow to parse.
    grad_input, grad_scale = ops._fake_quantize_affine_backward.default(
        grad, *ctx.saved_tensors, *ctx.options.values(), scale_needs_grad
    )
    return grad_input if input_needs_grad else None, grad_scale if scale_needs_grad else None


def _fake_quantize_affine_tangent(ctx: Any, saved: Any, *given: Tangent) -> Tensor:
    input, scale, zero_point = saved
    return tangents.of_fake_quantize_affine(
        (given[0], given[1]), input, scale, zero_point, ctx.options
    )


def _dequantize_affine_backward(ctx: Any, grad: Tensor) -> Gradients:
    return _dequantized_gradients(ctx, grad, *ctx.saved_tensors, scale_position=1)


def _dequantize_affine_tangent(ctx: Any, saved: Any, *given: Tangent) -> Tensor:
    return tangents.of_dequantize_affine((given[0], given[1]), saved[0], saved[2], **ctx.options)


def _save_numeric_verify(
    ctx: Any, output: Tensor, input: Tensor, reference: Tensor, *parameters: Tensor | None
) -> Gradients:
    return input, *parameters


def _numeric_verify_backward(ctx: Any, grad: Tensor) -> Gradients:
    grad_input, grad_scale = _dequantized_gradients(ctx, grad, *ctx.saved_tensors, scale_position=2)
    return grad_input, -grad if ctx.needs_input_grad[1] else None, grad_scale


def _numeric_verify_tangent(ctx: Any, saved: Any, *given: Tangent) -> Tensor:
    of_input, of_reference, of_scale, _ = given
    tangent = tangents.of_dequantize_affine(
        (of_input, of_scale), saved[0], saved[2], ctx.options["axis"], None, torch.float32
    )
    return tangent if of_reference is None else tangent - of_reference.float()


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


def _save_range(
    ctx: Any, outputs: Any, input: Tensor, lo: Tensor, hi: Tensor, *args: Any
) -> Gradients:
    # quantize's bounds do not depend on its input.
    if input.is_floating_point() and not any(ctx.needs_input_grad[1:3]):
        ctx.mark_non_differentiable(*outputs)
    return lo, hi


def _range_backward(ctx: Any, *grads: Tensor | None) -> Gradients:
    floats = [grad for grad in grads if grad is not None and grad.is_floating_point()]
    if torch._C._are_functorch_transforms_active() and any(ctx.needs_input_grad[1:3]):
        raise NotImplementedError(_NO_RANGE_GRADIENT)  # torch.func cannot run the op below.
    bounds = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=False)
    return None, *(
        _refuse_range_gradient(floats, bound) if needed else None for bound, needed in bounds
    )


def _range_tangent(ctx: Any, saved: Any, of_input: Tangent, *of_bounds: Tangent) -> Gradients:
    if any(each is not None for each in of_bounds):
        raise NotImplementedError(_NO_RANGE_GRADIENT)
    return None, None, None


# An op, so that it raises when a gradient arrives. torch.compile traces the backward of
# `quantize(w, w.min(), w.max())` whether or not it is used, and feeds unused outputs zeros.
@torch.library.custom_op(
    "torch_qdq::_refuse_range_gradient", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _refuse_range_gradient(grads: list[Tensor], bound: Tensor) -> Tensor:
    if any(grad.any() for grad in grads):
        raise NotImplementedError(_NO_RANGE_GRADIENT)
    return torch.zeros_like(bound)


_refuse_range_gradient.register_fake(lambda grads, bound: torch.empty_like(bound))


# The backward ops are linear in grad, and flat in all else.


def _save_all_but_grad(ctx: Any, output: Any, grad: Tensor, *args: Any) -> Gradients:
    ctx.other_arguments, ctx.grad_dtype = args[3:], grad.dtype
    return args[:3]


def _tangent_of(backward_op: torch._ops.OpOverload) -> Any:
    def tangent(ctx: Any, saved: Any, of_grad: Tangent, *others: Tangent) -> Any:
        of_grad = torch.zeros_like(saved[0], dtype=ctx.grad_dtype) if of_grad is None else of_grad
        return backward_op(of_grad, *saved, *ctx.other_arguments)

    return tangent


def _quantize_and_dequantize_double_backward(ctx: Any, grad: Tensor) -> Gradients:
    saved = ctx.saved_tensors
    masked = ops._quantize_and_dequantize_backward.default(grad, *saved, *ctx.other_arguments)
    return masked, *_zeros_where_needed(ctx, saved, 1)


def _fake_quantize_affine_double_backward(
    ctx: Any, of_input: Tangent, of_scale: Tangent
) -> Gradients:
    *values, scale_needs_grad = ctx.other_arguments
    options = dict(zip(keyword_defaults(ops.fake_quantize_affine.default), values, strict=True))
    input, scale, zero_point = saved = ctx.saved_tensors
    given = of_input, of_scale if scale_needs_grad else None
    tangent = tangents.of_fake_quantize_affine(given, input, scale, zero_point, options)
    return tangent, *_zeros_where_needed(ctx, saved, 1)


def _dequantize_affine_double_backward(ctx: Any, of_scale: Tensor) -> Gradients:
    input, _, zero_point = saved = ctx.saved_tensors
    axis, block_size = ctx.other_arguments
    tangent = tangents.of_dequantize_affine(
        (None, of_scale), input, zero_point, axis, block_size, ctx.grad_dtype
    )
    return tangent, *_zeros_where_needed(ctx, saved, 1)


for _overload in ops.quantize_and_dequantize.default, ops.quantize_and_dequantize.tensor_bits:
    register_derivatives(
        _overload,
        _save_quantize_and_dequantize,
        _quantize_and_dequantize_backward,
        _quantize_and_dequantize_tangent,
    )
register_derivatives(
    ops.fake_quantize_affine.default,
    _save_arguments,
    _fake_quantize_affine_backward,
    _fake_quantize_affine_tangent,
)
register_derivatives(
    ops.dequantize_affine.default,
    _save_arguments,
    _dequantize_affine_backward,
    _dequantize_affine_tangent,
)
register_derivatives(
    ops.numeric_verify.default,
    _save_numeric_verify,
    _numeric_verify_backward,
    _numeric_verify_tangent,
)
for _overload in ops.quantize.default, ops.dequantize.default:
    register_derivatives(_overload, _save_range, _range_backward, _range_tangent)
_DOUBLE_BACKWARDS: dict[torch._ops.OpOverload, Any] = {
    ops._quantize_and_dequantize_backward.default: _quantize_and_dequantize_double_backward,
    ops._fake_quantize_affine_backward.default: _fake_quantize_affine_double_backward,
    ops._dequantize_affine_backward.default: _dequantize_affine_double_backward,
}
for _overload, _double_backward in _DOUBLE_BACKWARDS.items():
    register_derivatives(_overload, _save_all_but_grad, _double_backward, _tangent_of(_overload))
