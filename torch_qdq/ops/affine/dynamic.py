"""Dynamic fake quantization: finds each group's range, fits a grid to it, and applies that."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq import _groups
from torch_qdq._compat import is_exporting
from torch_qdq._integration import Derivative, OnnxForm, OpDefinition, Per, register
from torch_qdq._integration.onnx.values import Operand, Value
from torch_qdq.ops.affine.fake_quantize import (
    call_backward,
    fake_quantize_in_onnx,
    fake_quantized_tangent,
)
from torch_qdq.ops.arguments import Reals, as_optional_reals, check_tensor
from torch_qdq.ops.derivatives import Gradients, Tangent
from torch_qdq.ops.onnx_steps import clamp, observed_range, working_type

# For a group of zeros. The product of two of these, a bias's scale, is still a normal float32.
LEAST_SCALE = 2.0**-60

# For each index of a contiguous tensor's first axis, and for each element at one such index.
KernelFactors = tuple[Tensor | None, Tensor | None]


def fake_quantize_dynamic(
    input: Tensor,
    gain: Reals | None = None,
    min_scale: Reals | None = None,
    *,
    quant_min: int = -128,
    quant_max: int = 127,
    axis: int | None = None,
    block_size: int | None = None,
    round_mode: str = "HALF_TO_EVEN",
    reciprocal: bool = False,
    symmetric: bool = False,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`fake_quantize_affine` on the finest grid that covers zero and each group's finite values.

    Returns `(output, scale, zero_point)`. The last two are float32 and int32, and are constants:
    no gradient flows through them, or through the range.

    Args:
        input: float16, bfloat16, float32 or float64.
        gain: Multiplies each group's scale. Positive and finite. Its gradient is that of learned
            step size quantization.
        min_scale: The scale is raised to this where it is less, after the gain.
        quant_min: The lowest code, from -32768.
        quant_max: The highest code, up to 65535.
        axis: As for `quantize_affine`, as are `block_size`, `round_mode` and `reciprocal`.
        symmetric: Keeps the zero point at 0.
        out: Where to write the three results.
    """
    return call_dynamic(
        input,
        gain,
        min_scale,
        quant_min,
        quant_max,
        axis,
        block_size,
        round_mode,
        reciprocal,
        symmetric,
        out=out,
    )


def fake_quantize_refined(
    input: Tensor,
    offsets: Tensor | None,
    factors: KernelFactors,
    gain: Tensor | None,
    min_scale: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The output and scale of `fake_quantize_dynamic` for `input * factors`, with moved codes."""
    in_order = map(options.__getitem__, _DYNAMIC.option_defaults)
    return _call_refined(input, offsets, *factors, gain, min_scale, *in_order)


def _fake(
    input: Tensor,
    *args: Any,
    axis: int | None = None,
    block_size: int | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    _groups.check_grouping(input.dim(), axis, block_size)
    shape: list[Any] = list(_groups.group_shape(input.shape, axis, block_size))
    if axis is not None and block_size and is_exporting() and type(shape[axis]) is not int:
        # Otherwise torch would hold the graph to inputs of more than one block.
        shape[axis] = torch.library.get_ctx().new_dynamic_size()
    scale = input.new_empty(shape, dtype=torch.float32)
    return torch.empty_like(input), scale, scale.new_empty(shape, dtype=torch.int32)


def _fake_refined(input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    options = zip(reversed(_DYNAMIC.option_defaults), reversed(args), strict=False)
    return _fake(input, **dict(options))[:2]


def _save(ctx: Any, outputs: Any, *args: Tensor | None) -> Gradients:
    _, scale, zero_point = outputs
    ctx.mark_non_differentiable(scale, zero_point)
    return *args, scale, zero_point


def _affine_options(ctx: Any) -> dict[str, Any]:
    return {name: value for name, value in ctx.options.items() if name != "symmetric"}


def _beside(scale: Any, parameter: Tensor) -> Tensor:
    """A parameter may be on the host, or be a plain tensor beside a DTensor."""
    parameter = parameter.detach().to(scale.device, scale.dtype)
    if hasattr(scale, "device_mesh") and not hasattr(parameter, "device_mesh"):
        return type(scale).from_local(parameter, scale.device_mesh)
    return parameter


def _slopes(gain: Tensor | None, min_scale: Tensor | None, scale: Tensor) -> tuple[Any, Any]:
    """Of the scale, in the gain and in the least scale."""
    in_gain = None if gain is None else scale / _beside(scale, gain)
    if min_scale is None:
        return in_gain, None
    is_raised = scale == _beside(scale, min_scale)
    return None if in_gain is None else in_gain.masked_fill(is_raised, 0), is_raised


def _backward(ctx: Any, grad: Tensor, *of_constants: Any) -> Gradients:
    input, gain, min_scale, scale, zero_point = ctx.saved_tensors
    input_needs_grad, *needs = ctx.needs_input_grad[:3]
    *options, _ = ctx.options.values()
    grad_input, grad_scale = call_backward(grad, input, scale, zero_point, *options, any(needs))
    grad_input = grad_input if input_needs_grad else None
    if not any(needs):
        return (grad_input,)

    def total(parameter: Tensor, slope: Tensor) -> Tensor:
        terms: Any = grad_scale * slope
        terms = terms if terms.shape == parameter.shape else terms.sum().reshape(parameter.shape)
        is_spread = hasattr(terms, "device_mesh") and not hasattr(parameter, "device_mesh")
        return (terms.full_tensor() if is_spread else terms).to(parameter.device).to(parameter)

    parts = zip((gain, min_scale), _slopes(gain, min_scale, scale), needs, strict=True)
    return grad_input, *(total(each, slope) if needed else None for each, slope, needed in parts)


def _tangent(ctx: Any, saved: Any, of_input: Tangent, *given: Tangent) -> Gradients:
    input, gain, min_scale, scale, zero_point = saved
    parts = zip(given, _slopes(gain, min_scale, scale), strict=True)
    terms = [
        each.to(scale.device, scale.dtype) * slope for each, slope in parts if each is not None
    ]
    of_scale = sum(terms[1:], terms[0]) if terms else None
    grid = input, scale, zero_point
    return fake_quantized_tangent(_affine_options(ctx), grid, of_input, of_scale), None, None


def grid_in_onnx(
    lo: Value,
    hi: Value,
    gain: Value | None,
    min_scale: Value | None,
    *,
    codes: tuple[int, int],
    symmetric: bool,
) -> tuple[Value, Value]:
    """The scale and the zero point, both in float32, for a range that takes in zero."""

    def at_least(v: Value, bound: Operand) -> Value:
        return (v < bound).where(bound, v)

    limits, (qmin, qmax) = torch.finfo(torch.float32), codes
    if symmetric:
        scale = hi / max(qmax, 1)
        scale = at_least(at_least(scale, lo / qmin) if qmin < 0 else scale, LEAST_SCALE)
        zero_point = scale * 0
    else:
        scale = at_least((hi * 0.5 - lo * 0.5) / ((qmax - qmin) / 2), LEAST_SCALE)
        zero_point = (scale.like(qmin) - (lo / scale).node("Round")).node("Min", qmax)
    if gain:
        scale = clamp(scale * gain.cast(torch.float32), limits.tiny, limits.max)
    if min_scale:
        scale = at_least(scale, min_scale.cast(torch.float32)).node("Min", limits.max)
    return scale, zero_point


def dynamic_in_onnx(
    input: Value, gain: Value | None, min_scale: Value | None, *, symmetric: bool, **options: Any
) -> tuple[Value, Value, Value]:
    limits, codes = torch.finfo(torch.float32), (options["quant_min"], options["quant_max"])
    x = input.cast(working_type(input.dtype))
    bounds = observed_range(x, options["axis"], options["block_size"])
    if x.dtype == torch.float64:
        bounds = clamp(bounds[0], limits.min, 0), clamp(bounds[1], 0, limits.max)
    lo, hi = (each.cast(torch.float32) for each in bounds)
    scale, zero_point = grid_in_onnx(lo, hi, gain, min_scale, codes=codes, symmetric=symmetric)
    if options["axis"] is None:
        scale, zero_point = scale.reshape([]), zero_point.reshape([])
    zero_point = zero_point.cast(torch.int32)
    output = fake_quantize_in_onnx(input, scale, None if symmetric else zero_point, **options)
    return output, scale, zero_point


_DYNAMIC = OpDefinition(
    torch.ops.torch_qdq.fake_quantize_dynamic.default,
    converters={
        "input": check_tensor,
        "gain": as_optional_reals,
        "min_scale": as_optional_reals,
    },
    parameters=("gain", "min_scale"),
    outputs=(Per.ELEMENT, Per.GROUP, Per.GROUP),
    observes_range=lambda arguments: True,
    fake=_fake,
    derivative=Derivative(_backward, _tangent, _save),
    onnx=OnnxForm(dynamic_in_onnx),
)
call_dynamic = register(_DYNAMIC)
# A shortcut for eager calls, with no gradients.
_call_refined = register(
    OpDefinition(
        torch.ops.torch_qdq._fake_quantize_refined.default,
        fake=_fake_refined,
        is_elementwise=False,
    )
)
