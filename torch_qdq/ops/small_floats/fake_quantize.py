"""Floats to the nearest values of a small float format, under a given or an observed scale."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq._integration import Derivative, OpDefinition, register
from torch_qdq.ops.arguments import Reals, as_optional_reals, check_tensor
from torch_qdq.ops.derivatives import Gradients, Tangent, derivative_of_backward, zeros_where_needed
from torch_qdq.ops.small_floats.onnx import FLOAT_FORM

_OPS = torch.ops.torch_qdq
_BACKWARD = _OPS._fake_quantize_float_backward.default


def fake_quantize_float(
    input: Tensor,
    scale: Reals | None = None,
    *,
    format: str = "e4m3",
    axis: int | None = None,
    block_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Rounds `input / scale` to the nearest value of `format`, and multiplies by `scale` again.

    Ties go to even, values past the format's largest saturate, and NaN stays NaN. The gradient
    passes where nothing saturates, or everywhere if the scale is observed. The scale is not
    learned: it gets a gradient of zero.

    Args:
        input: float16, bfloat16, float32 or float64. The result has the same dtype, but the
            arithmetic is in float32, to which float64 is rounded first.
        scale: Positive and finite. If it is None, each group takes the scale that puts its
            greatest finite magnitude on the format's largest value.
        format: "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1".
        axis: Gives each index along this axis its own scale. None is per tensor.
        block_size: Gives each block of this many elements along `axis` its own scale.
        out: Where to write the result, which may be `input` itself.
    """
    return _call(input, scale, format, axis, block_size, out=out)


def _save(ctx: Any, output: Tensor, input: Tensor, scale: Tensor | None) -> Gradients:
    return None if scale is None else input, scale


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    input, scale = ctx.saved_tensors
    if scale is None:
        return (grad,)
    input_needs_grad, options = ctx.needs_input_grad[0], ctx.options.values()
    grad_input = _call_backward(grad, input, scale, *options) if input_needs_grad else None
    return grad_input, *zeros_where_needed(ctx, (scale,), 1)


def _tangent(ctx: Any, saved: Any, of_input: Tangent, of_scale: Tangent) -> Tensor:
    input, scale = saved
    if of_input is None:
        return torch.zeros_like(input)
    return of_input.clone() if scale is None else _BACKWARD(of_input, input, scale, **ctx.options)


_call = register(
    OpDefinition(
        _OPS.fake_quantize_float.default,
        converters={"input": check_tensor, "scale": as_optional_reals},
        parameters=("scale",),
        observes_range=lambda arguments: arguments.get("scale") is None,
        derivative=Derivative(_backward, _tangent, _save),
        onnx=FLOAT_FORM,
    )
)
_call_backward = register(
    OpDefinition(
        _BACKWARD,
        data=("grad", "input"),
        parameters=("scale",),
        fake=lambda grad, input, *args: torch.empty_like(input),
        derivative=derivative_of_backward(_BACKWARD, parameters=1),
    )
)
