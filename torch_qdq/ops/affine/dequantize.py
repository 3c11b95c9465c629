"""Affine codes to floats: ONNX's DequantizeLinear and LiteRT's DEQUANTIZE."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq import _groups
from torch_qdq._float64 import back_to, for_float64
from torch_qdq._integration import (
    Derivative,
    Fusion,
    OnnxForm,
    OpDefinition,
    register,
)
from torch_qdq._integration.inductor import Buffer, Element
from torch_qdq._integration.onnx.values import Value
from torch_qdq.ops.affine.shared import (
    CONVERTERS,
    PARAMETERS,
    fused_grid,
    has_operator,
    linear_operator,
)
from torch_qdq.ops.arguments import (
    Data,
    Integers,
    Reals,
    as_data,
    as_dtype,
)
from torch_qdq.ops.derivatives import Gradients, Tangent, derivative_of_backward, zeros_where_needed
from torch_qdq.ops.onnx_steps import spread, working_type

_OPS = torch.ops.torch_qdq
_BACKWARD = _OPS._dequantize_affine_backward.default
_SHORT_CODES = torch.uint8, torch.int8, torch.int16


def dequantize_affine(
    input: Data,
    scale: Reals,
    zero_point: Integers | None = None,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `(input - zero_point) * scale` as `dtype`. Differentiable in `scale`.

    Args:
        input: uint8, int8, uint16, int16 or int32. float16 is also taken, as in LiteRT, and is
            only converted: `scale` and `zero_point` are then ignored. May be a NumPy array.
        scale: Positive and finite.
        zero_point: An integer that fits the input's dtype. None is 0.
        axis: Gives each index along this axis its own parameters. None is per tensor.
        block_size: Gives each block of this many elements along `axis` its own parameters.
        dtype: float16, bfloat16, float32 or float64.
        out: Where to write the result.
    """
    return _call(input, scale, zero_point, axis, block_size, dtype, out=out)


def fake_floats(
    input: Tensor, *args: Any, dtype: torch.dtype = torch.float32, **options: Any
) -> Tensor:
    return torch.empty_like(input, dtype=dtype)


def dequantized_gradients(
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
        return grad_input, *zeros_where_needed(ctx, (scale,), scale_position)
    if not ctx.needs_input_grad[scale_position]:
        return None, None
    return None, _BACKWARD(
        grad, input, scale, zero_point, ctx.options["axis"], ctx.options.get("block_size")
    )


def dequantized_tangent(
    tangents: tuple[Tangent, Tangent],
    input: Tensor,
    zero_point: Tensor | None,
    axis: int | None,
    block_size: int | None,
    dtype: torch.dtype,
) -> Tensor:
    of_input, of_scale = tangents
    if input.is_floating_point() and of_input is not None:
        return of_input.to(dtype, copy=True)
    if input.is_floating_point() or of_scale is None:  # float16 is only converted.
        return torch.zeros_like(input, dtype=dtype)
    steps = _OPS.dequantize_affine.default(
        for_float64(input),
        torch.ones((), device="cpu"),
        None if zero_point is None else for_float64(zero_point),
        axis=axis,
        block_size=block_size,
        dtype=torch.float64,
    )
    terms = steps * _groups.spread(of_scale.to(steps.device), steps, axis, block_size)
    return back_to(input.device, dtype, terms)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    return dequantized_gradients(ctx, grad, *ctx.saved_tensors, scale_position=1)


def _tangent(ctx: Any, saved: Any, *given: Tangent) -> Tensor:
    return dequantized_tangent((given[0], given[1]), saved[0], saved[2], **ctx.options)


def _double_backward(ctx: Any, saved: Any, of_scale: Tensor) -> Tensor:
    axis, block_size = ctx.other_arguments
    return dequantized_tangent(
        (None, of_scale), saved[0], saved[2], axis, block_size, ctx.grad_dtype
    )


def _fused(
    fusion: Fusion, input: Buffer, scale: Buffer, zero_point: Buffer, **options: Any
) -> Buffer:
    dtype = input.get_dtype()
    if dtype not in _SHORT_CODES or options["dtype"] != torch.float32:
        return None

    def apply(code: Element, *grid: Element) -> Element:
        scale, _, zero_point, _, _ = grid
        return (fusion.ops.to_dtype(code, torch.float32, src_dtype=dtype) - zero_point) * scale

    codes = torch.iinfo(dtype)
    grid = fused_grid(fusion, input, (scale, zero_point), (codes.min, codes.max), options)
    return grid and fusion.elementwise(apply, input, grid, options["axis"])


def dequantize_in_onnx(
    input: Value,
    scale: Value,
    zero_point: Value | None,
    *,
    axis: int | None,
    block_size: int | None,
    dtype: torch.dtype,
) -> Value:
    if input.dtype == torch.float16:
        return input.cast(dtype)
    scale = scale.cast(working_type(dtype))
    may_wrap = input.dtype == torch.int32 and zero_point is not None
    if dtype != torch.float64 and not may_wrap and has_operator(input, input.dtype, block_size):
        parameters = [scale, zero_point.cast(input.dtype)] if zero_point else [scale]
        real = linear_operator("DequantizeLinear", input, parameters, scale.dtype, axis, block_size)
        return real.cast(dtype)
    steps = input.cast(torch.int64)
    if zero_point is not None:
        steps -= spread(zero_point.cast(torch.int64), input, axis, block_size)
    return (steps.cast(scale.dtype) * spread(scale, input, axis, block_size)).cast(dtype)


_call = register(
    OpDefinition(
        _OPS.dequantize_affine.default,
        converters={"dtype": as_dtype, "input": as_data, **CONVERTERS},
        parameters=PARAMETERS,
        fake=fake_floats,
        derivative=Derivative(_backward, _tangent),
        inductor=_fused,
        onnx=OnnxForm(dequantize_in_onnx),
    )
)
register(
    OpDefinition(
        _BACKWARD,
        data=("grad", "input"),
        parameters=PARAMETERS,
        outputs=("scale",),
        fake=lambda grad, input, scale, *args: scale.new_empty(scale.shape),
        derivative=derivative_of_backward(_BACKWARD, _double_backward),
    )
)
